"""The user's model with its real weights and inputs, and how to run one pass of it call by call."""

import argparse
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opvary.capture.dispatch import CallMode, arguments_by_name, is_dense, map_tensors, tensors_of
from opvary.capture.model_capture import explain_errors, find_model, imported_function
from opvary.capture.models import Arguments, CallableModel, ModelRequest, as_arguments, import_library
from opvary.capture.options import InputSize
from opvary.capture.seeding import seeded
from opvary.errors import UserError
from opvary.ops.call import flat_outputs
from opvary.programs.impact.checkpoints import watch_checkpoints
from opvary.words import count, truncated_list

Outputs = list[list[torch.Tensor]]  # the model's output tensors in each step
_MODEL_FORMS = "torchvision:NAME, timm:NAME, hf:NAME or FILE.py:FUNCTION"
_DEFAULT_TOKENS = 8


class CallSite(NamedTuple):
    """Identifies a call in every pass over the same input."""

    step: int  # 0, or which token is being decoded
    layer: str  # `layer1.0.conv1:convolution`; the module's second such call ends in `#2`


class LayerCall:
    """One ATen call that the model makes."""

    def __init__(self, site: CallSite, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.site, self.op, self._args, self._kwargs = site, op, args, kwargs
        self.arguments = arguments_by_name(op, args, kwargs)
        self.outputs: list[Any] = []
        self.is_view = op.is_view or torch.Tag.inplace_view in op.tags

    def run(self) -> Any:
        """Run the call in torch. `outputs` then has its results, followed by the arguments that it wrote."""
        result = self.op(*self._args, **self._kwargs)
        self.outputs = flat_outputs(result)
        schema = self.op._schema
        if schema.is_mutable:
            names = [arg.name for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
            written = tensors_of([self.arguments.get(name) for name in names])
            self.outputs += [tensor for tensor in written if not any(tensor is out for out in self.outputs)]
        elif not self.is_view:  # some schemas do not declare that they return a view
            sources = set(map(storage_of, tensors_of(self.arguments))) - {0}
            self.is_view = any(storage_of(output) in sources for output in tensors_of(self.outputs))
        return result


def storage_of(tensor: torch.Tensor) -> int:
    """Return a number that a tensor shares with its views, or 0 if it has no memory."""
    return tensor.untyped_storage().data_ptr() if is_dense(tensor) else 0


class ModelPass(CallMode):
    """Names each call that a model makes, and hands it to `on_call`, which subclasses override."""

    def __init__(self) -> None:
        super().__init__()
        self._step = 0
        self._call_counts: Counter[str] = Counter()

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        self._step, self._call_counts = number, Counter()
        with ExitStack() as cleanup:
            self.install(cleanup)
            yield

    def next_site(self, op_name: str) -> CallSite:
        name = f"{self.tracker.current}:{op_name}".removeprefix(":")
        self._call_counts[name] += 1
        number = self._call_counts[name]
        return CallSite(self._step, name if number == 1 else f"{name}#{number}")

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.on_call(LayerCall(self.next_site(op._opname), op, args, kwargs))

    def on_call(self, call: LayerCall) -> Any:
        return call.run()


@dataclass
class Example:
    """One input of the model."""

    name: str
    arguments: Arguments
    generates: bool = False
    steps: int = 1  # one for each generated token
    tokens: list[torch.Tensor] = field(default_factory=list)  # chosen by the first pass, and fed to all
    has_scores: bool = True  # False if the model names its outputs and none is `logits`


@dataclass(frozen=True)
class LoadedModel:
    name: str
    source: str
    subject: CallableModel
    examples: list[Example]
    caveats: list[str]

    @property
    def module(self) -> torch.nn.Module:
        return self.subject.model if isinstance(self.subject.model, torch.nn.Module) else torch.nn.Module()

    def run(
        self, example: Example, model_pass: ModelPass, *, steps: int | None = None, gradients: bool = False
    ) -> Outputs:
        """Run one pass. Each starts from the same inputs, buffers and random state."""
        outputs: Outputs = []
        with (
            explain_errors(self.source),
            seeded(),
            torch.set_grad_enabled(gradients),
            self._restoring_buffers(),
        ):
            args, keywords = map_tensors(lambda tensor: _input_copy(tensor, gradients), example.arguments)
            for step in range(steps or example.steps):
                with model_pass.step(step):
                    output = self.subject.model(*args, **keywords)
                outputs.append(_compared_tensors(output))
                example.has_scores = not isinstance(output, Mapping) or "logits" in output
                if step + 1 < example.steps and self.subject.next_step:
                    keywords = self.subject.next_step(keywords, output)
                    fed = "decoder_input_ids" if "decoder_input_ids" in keywords else "input_ids"
                    if step == len(example.tokens):
                        example.tokens.append(keywords[fed])
                    keywords[fed] = example.tokens[step]
        if not outputs[0]:
            raise UserError(f"{self.source}: the model returns no tensor, so there is nothing to compare")
        return outputs

    @contextmanager
    def _restoring_buffers(self) -> Iterator[None]:
        saved = [
            (module, name, buffer, buffer.clone())
            for module in self.module.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        try:
            yield
        finally:
            for module, name, buffer, values in saved:
                module._buffers[name] = buffer
                if not torch.equal(buffer, values):
                    buffer.data.copy_(values)


def _input_copy(tensor: torch.Tensor, gradients: bool) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor.clone()
    return tensor.detach().float().requires_grad_(gradients).clone()


def _compared_tensors(output: Any) -> list[torch.Tensor]:
    """Return the logits, or else the floating-point outputs, or else all outputs."""
    logits = output.get("logits") if isinstance(output, Mapping) else None
    tensors = [tensor for tensor in tensors_of(output if logits is None else logits) if tensor.numel()]
    return [tensor.clone() for tensor in tensors if tensor.is_floating_point()] or tensors


@dataclass(frozen=True)
class ModelOptions:
    """Which model to load, and with which inputs. The fields are the options of `opvary impact`."""

    model: str
    image: Sequence[Path] = ()
    prompt: Sequence[str] = ()
    tokens: int | None = None
    inputs_from: str | None = None
    input: Sequence[Sequence[InputSize]] = ()
    weights: str | None = None
    model_settings: Sequence[tuple[str, Any]] = ()

    @classmethod
    def from_namespace(cls, args: argparse.Namespace) -> "ModelOptions":
        return cls(**{option.name: getattr(args, option.name) for option in fields(cls)})


@contextmanager
def load_model(options: ModelOptions) -> Iterator[LoadedModel]:
    """Build the model and its inputs. Weights that it uses and that failed to load are an error."""
    if options.model.startswith("ttnn:"):
        raise UserError(
            "impact measures torch models. To find where a ttnn program loses accuracy, "
            f"run `opvary check {shlex.quote(options.model)}`"
        )
    images = [(path.name, _read_image(path)) for path in options.image]
    with ExitStack() as imports:
        with watch_checkpoints() as checkpoints:
            found = imports.enter_context(find_model(options.model))
            if found is None:
                raise UserError(
                    f"{options.model}: not a model that can be run with its weights; give {_MODEL_FORMS}"
                )
            weights = _weights_option(options, found.has_own_weights)
            with explain_errors(found.source), seeded():
                subject = found.build(
                    ModelRequest(found.argument, weights, False, dict(options.model_settings))
                )
        with explain_errors(found.source), seeded():
            examples = _preprocess(subject, images, options, found.source)
            examples += [Example(",".join(map(str, size)), subject.arguments(size)) for size in options.input]
        if options.inputs_from:
            examples += _examples_from_function(options.inputs_from, imports)
        with explain_errors(found.source):
            examples = examples or [Example("its own input", subject.arguments(()))]
        caveats = ["The weights are random."] if weights == "random" else []
        if options.input:
            caveats.append("The values of --input are made up.")
        model = LoadedModel(found.name, found.source, subject, examples, caveats)
        model.module.eval().float()
        _refuse_unloaded_weights(model, checkpoints.unloaded(model.module))
        yield model


def _weights_option(options: ModelOptions, has_own_weights: bool) -> str:
    """Return which weights to build the model with, after checking the options that depend on its source."""
    if has_own_weights:
        if options.weights:
            raise UserError(f"--weights is for a library's model; {options.model} brings its own weights")
        return "own"
    if not (options.image or options.prompt or options.inputs_from or options.input):
        raise UserError(f"{options.model} needs an input: give --image FILE, --prompt TEXT or --inputs-from")
    if options.weights != "random" and not dict(options.model_settings).get("weights", True):
        raise UserError("--set weights leaves the model without its weights; use --weights random for that")
    return options.weights or "pretrained"


class _StorageReads(ModelPass):
    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def on_call(self, call: LayerCall) -> Any:
        self.storages.update(map(storage_of, tensors_of(call.arguments)))
        return call.run()


def _refuse_unloaded_weights(model: LoadedModel, unloaded: dict[str, torch.Tensor]) -> None:
    """Raise if the model reads one of these weights. Sound checkpoints omit some that only training reads."""
    if not unloaded:
        return
    reads = _StorageReads()
    for example in model.examples:
        model.run(example, reads)
    if used := [name for name, tensor in unloaded.items() if storage_of(tensor) in reads.storages - {0}]:
        raise UserError(
            f"{model.source}: {count(len(used), 'weight')} failed to load: {truncated_list(used, 3)}. The checkpoint "
            "lacks them or has other shapes, so the answer would not be that of the trained model"
        )


def _read_image(path: Path) -> Any:
    images, operations = import_library("PIL.Image", "vision"), import_library("PIL.ImageOps", "vision")
    try:
        with images.open(path) as image:
            return operations.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, images.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path}: cannot be read as an image: {cause}") from None


def _preprocess(
    subject: CallableModel, images: Sequence[tuple[str, Any]], options: ModelOptions, source: str
) -> list[Example]:
    """Turn images and prompts into inputs, with the model's own preprocessing."""
    generates = subject.next_step is not None
    steps = (options.tokens or _DEFAULT_TOKENS) if generates else 1
    examples = []
    for name, image in images:
        if subject.from_image is None:
            raise UserError(f"{source} has no preprocessing of its own for --image; use --inputs-from")
        examples.append(Example(name, subject.from_image(image)))
    for prompt in options.prompt:
        if subject.from_text is None:
            raise UserError(f"{source} has no tokenizer of its own for --prompt; use --inputs-from")
        arguments = subject.from_text(prompt)
        if not arguments[1]["input_ids"].numel():
            raise UserError(f"--prompt {prompt!r:.60} gives no token")
        name = prompt if len(prompt) <= 30 else f"{prompt[:27]}..."
        examples.append(Example(name, arguments, generates, steps))
    if options.tokens and not (generates and options.prompt):
        raise UserError("--tokens needs --prompt, and a model that generates text")
    return examples


def _examples_from_function(spec: str, imports: ExitStack) -> list[Example]:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"--inputs-from {spec}: name a function, as in inputs.py:examples")
    function = imports.enter_context(imported_function(Path(file), name))
    with explain_errors(spec), seeded():
        returned = function()
        inputs = list(returned) if isinstance(returned, list | Iterator) else [returned]
    if not inputs or not all(map(tensors_of, inputs)):
        raise UserError(f"{spec} must return a tensor, a tuple or a dict of arguments, or a list of those")
    return [Example(f"{name} {number}", as_arguments(value)) for number, value in enumerate(inputs, 1)]

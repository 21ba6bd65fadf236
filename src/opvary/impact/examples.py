"""A model with its real weights, the user's inputs, and one pass of it on one of them."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from opvary.capture.calls import map_tensors, tensors_of
from opvary.capture.drive import explained, found_model, imported
from opvary.capture.seeding import seeded
from opvary.capture.subject import Arguments, Request, Subject, library
from opvary.capture.user_code import as_arguments
from opvary.errors import UserError
from opvary.impact.walk import Walk, storage_of

Outputs = list[list[torch.Tensor]]  # of each step
_FORMS = "torchvision:NAME, timm:NAME, hf:NAME or FILE.py:FUNCTION"


@dataclass
class Example:
    name: str
    arguments: Arguments
    generates: bool = False
    steps: int = 1  # one for each token that is generated
    tokens: list[torch.Tensor] = field(default_factory=list)  # what the first pass chose, and all are fed
    has_scores: bool = True  # not where the model names its outputs, and none is `logits`


@dataclass(frozen=True)
class Model:
    name: str
    source: str
    subject: Subject
    examples: list[Example]
    caveats: list[str]

    @property
    def module(self) -> torch.nn.Module:
        return self.subject.model if isinstance(self.subject.model, torch.nn.Module) else torch.nn.Module()

    def weights(self) -> set[int]:
        return set(map(storage_of, self.module.parameters()))

    def constants(self) -> set[int]:
        return set(map(storage_of, self.module.buffers()))

    def run(
        self, example: Example, walk: Walk, *, steps: int | None = None, gradients: bool = False
    ) -> Outputs:
        """Every pass starts from the same inputs, buffers and random state, whatever the last one wrote."""
        outputs: Outputs = []
        with explained(self.source), seeded(), torch.set_grad_enabled(gradients), self._buffers_kept():
            args, keywords = map_tensors(lambda it: _fresh(it, gradients), example.arguments)
            for step in range(steps or example.steps):
                with walk.step(step):
                    output = self.subject.model(*args, **keywords)
                outputs.append(_results(output))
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
    def _buffers_kept(self) -> Iterator[None]:
        kept = [
            (module, name, buffer, buffer.clone())
            for module in self.module.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        try:
            yield
        finally:
            for module, name, buffer, values in kept:
                module._buffers[name] = buffer
                if not torch.equal(buffer, values):
                    buffer.data.copy_(values)


def _fresh(tensor: torch.Tensor, gradients: bool) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor.clone()
    return tensor.detach().float().requires_grad_(gradients).clone()


def _results(output: Any) -> list[torch.Tensor]:
    logits = output.get("logits") if isinstance(output, Mapping) else None
    tensors = [it for it in tensors_of(output if logits is None else logits) if it.numel()]
    return [it.clone() for it in tensors if it.is_floating_point()] or tensors


@contextmanager
def loaded(args: argparse.Namespace) -> Iterator[Model]:
    """The model and the inputs that a command line names."""
    images = [(path.name, _image(path)) for path in args.image]
    with ExitStack() as stack:
        found = stack.enter_context(found_model(args.model))
        if found is None:
            raise UserError(f"{args.model}: not a model that can be run with its weights; give {_FORMS}")
        if not (found.has_own_weights or images or args.prompt or args.inputs_from or args.input):
            raise UserError(f"{args.model} needs an input: give --image FILE, --prompt TEXT or --inputs-from")
        weights = "own" if found.has_own_weights else args.weights
        request = Request(found.argument, weights, False, dict(args.model_settings))
        with explained(found.source), seeded():
            subject = found.build(request)
            examples = _preprocessed(subject, images, args.prompt, args.tokens, found.source)
            examples += [Example(",".join(map(str, it)), subject.arguments(it)) for it in args.input]
        if args.inputs_from:
            examples += _returned_by(args.inputs_from, stack)
        with explained(found.source):
            examples = examples or [Example("its own input", subject.arguments(()))]
        caveats = ["The weights are random."] if weights == "random" else []
        caveats += ["The values of --input are made up."] if args.input else []
        model = Model(found.name, found.source, subject, examples, caveats)
        model.module.eval().float()
        yield model


def _image(path: Path) -> Any:
    images, operations = library("PIL.Image", "vision"), library("PIL.ImageOps", "vision")
    try:
        with images.open(path) as image:
            return operations.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, images.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path}: cannot be read as an image: {cause}") from None


def _preprocessed(
    subject: Subject, images: Sequence[tuple[str, Any]], prompts: Sequence[str], tokens: int, source: str
) -> list[Example]:
    examples = []
    for name, image in images:
        if subject.from_image is None:
            raise UserError(f"{source} has no preprocessing of its own for --image; use --inputs-from")
        examples.append(Example(name, subject.from_image(image)))
    for prompt in prompts:
        if subject.from_text is None:
            raise UserError(f"{source} has no tokenizer of its own for --prompt; use --inputs-from")
        arguments = subject.from_text(prompt)
        if not arguments[1]["input_ids"].numel():
            raise UserError(f"--prompt {prompt!r:.60} gives no token")
        name, generates = prompt if len(prompt) <= 30 else f"{prompt[:27]}...", subject.next_step is not None
        examples.append(Example(name, arguments, generates, tokens if generates else 1))
    return examples


def _returned_by(spec: str, stack: ExitStack) -> list[Example]:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"--inputs-from {spec}: name a function, as in inputs.py:examples")
    function = stack.enter_context(imported(Path(file), name))
    with explained(spec), seeded():
        made = function()
        several = list(made) if isinstance(made, list | Iterator) else [made]
    if not several or not all(map(tensors_of, several)):
        raise UserError(f"{spec} must return a tensor, a tuple or a dict of arguments, or a list of those")
    return [Example(f"{name} {number}", as_arguments(it)) for number, it in enumerate(several, 1)]

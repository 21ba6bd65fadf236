"""Finding the model that a MODEL argument names, running it, and returning its calls as a variation file."""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opvary.capture.dispatch import tensors_of
from opvary.capture.hugging_face import from_hugging_face
from opvary.capture.models import (
    CallableModel,
    ModelRequest,
    find_function,
    from_function,
    from_timm,
    from_torchvision,
)
from opvary.capture.options import MODEL_FORMS
from opvary.capture.seeding import seeded
from opvary.capture.session import Capture
from opvary.capture.shape_only import weightless
from opvary.data.environment import NOT_STORED
from opvary.errors import UserError
from opvary.inputs.variation_file import VariationFile

ModelBuilder = Callable[[ModelRequest], CallableModel]
_LIBRARIES: dict[str, ModelBuilder] = {
    "torchvision": from_torchvision,
    "timm": from_timm,
    "hf": from_hugging_face,
}


@dataclass(frozen=True)
class ModelSource:
    """A model that can be built."""

    build: ModelBuilder
    argument: str  # the name that `build` receives in its request
    source: str  # how messages and the file's header name the model
    name: str  # the default for `--name`
    has_own_weights: bool = False


@contextmanager
def find_model(spec: str) -> Iterator[ModelSource | None]:
    """Yield the library model or function that `spec` names, or None if it names neither."""
    prefix, _, name = spec.partition(":")
    file, _, function_name = spec.rpartition(":")
    if prefix in _LIBRARIES and name:
        short_name = Path(name).resolve().name if Path(name).is_dir() else name.rpartition("/")[2]
        yield ModelSource(_LIBRARIES[prefix], name, spec, short_name)
    elif file.endswith(".py"):
        path = Path(file)
        with imported_function(path, function_name) as function:
            source, name = f"{path.name}:{function_name}", f"{path.stem}_{function_name}"
            yield ModelSource(partial(from_function, function), spec, source, name, has_own_weights=True)
    elif spec.endswith(".py"):
        raise UserError(f"{spec}: name the function that gives the model, as in {spec}:build")
    else:
        yield None


@contextmanager
def imported_function(path: Path, function_name: str) -> Iterator[Callable[..., Any]]:
    """Yield a function from a user's file, keeping the file's folder on `sys.path` during the block."""
    with mock.patch.object(sys, "path", [str(path.resolve().parent), *sys.path]):
        with explain_errors(f"{path}:{function_name}"), seeded():
            function = find_function(path, function_name)
        yield function


def capture_spec(spec: str, options: argparse.Namespace, dtype: str) -> VariationFile:
    """Capture the library model, function or archive that `spec` names."""
    with find_model(spec) as model:
        if model:
            request = make_request(model.argument, options, "own" if model.has_own_weights else "none")
            return capture_source(model.build, request, options, dtype, source=model.source, name=model.name)
    if Path(spec).is_file():
        from opvary.capture.archive import capture_archive

        with explain_errors(f"{spec}: its graph cannot be replayed"):
            return capture_archive(Path(spec), options, dtype)
    raise UserError(f"{spec}: no such file or kind of model; give {MODEL_FORMS}")


def make_request(name: str, options: argparse.Namespace, default_weights: str) -> ModelRequest:
    """Return the request that the options describe, refusing options that conflict."""
    if options.train and options.decode:
        raise UserError("--train and --decode cannot be combined")
    if getattr(options, "optimizer", None) and not options.train:
        raise UserError("--optimizer is used only with --train")
    return ModelRequest(name, options.weights or default_weights, options.train, dict(options.model_settings))


def capture_source(
    build: ModelBuilder,
    request: ModelRequest,
    options: argparse.Namespace,
    dtype: str,
    *,
    source: str,
    name: str,
) -> VariationFile:
    """Build the model, run it on each `--input`, and return the recorded calls."""
    has_real_weights = request.weights in ("own", "pretrained")
    capture = Capture(dtype=dtype, decompose=options.decompose, float_ranges=has_real_weights)
    if source.partition(":")[0] in (*_LIBRARIES, "zoo"):  # their inputs are seeded, not the user's
        capture.keep_exact_ranges()
    is_weightless = request.weights == "none"
    hint = "; if the model needs real values, try --weights random" if is_weightless else ""
    with explain_errors(source, hint), seeded(), weightless() if is_weightless else nullcontext():
        with explain_errors(source):
            built = build(request)
        if options.decode and built.next_step is None:
            raise UserError(f"{source}: --decode needs an hf: model that generates text")
        needs_gradients = True  # a plain function may call backward() itself
        if isinstance(built.model, torch.nn.Module):
            needs_gradients = built.model.train(options.train).training
        for sizes in options.input or [()]:
            args, keywords = built.arguments(sizes)
            with torch.set_grad_enabled(needs_gradients), capture:
                output = built.model(*args, **keywords)
                if options.train:
                    _finish_training_step(built, output, options.optimizer)
                elif options.decode and built.next_step is not None:
                    with capture.decoding():
                        built.model(**built.next_step(keywords, output))
    if not capture.variations:
        raise UserError(f"{source}: no torch op was called")
    optimizer = options.optimizer or "sgd"
    about = {
        "source": source,
        "inputs": [",".join(map(str, sizes)) for sizes in options.input],
        "settings": _without_text(request.settings) if ".py:" in source else request.settings,
        "weights": request.weights,
        "train": optimizer if options.train else None,
        "decode": options.decode,
        "decompose": options.decompose,
        "unseen": capture.header.get("unseen"),
        "stopped": capture.header.get("stopped"),
        "versions": {
            key: import_module(key).__version__.partition("+")[0] for key in ("torch", *built.libraries)
        },
    }
    optimizer = options.optimizer or "sgd"
    about = {key: value for key, value in about.items() if value}
    return VariationFile(options.model_name or name, capture.variations, about)


def _without_text(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Keep only the numbers and flags among a user's keywords. Any other may be a prompt or an access token."""
    return {
        name: value if isinstance(value, int | float | None) else NOT_STORED
        for name, value in keywords.items()
    }


def _finish_training_step(built: CallableModel, output: Any, optimizer: str | None) -> None:
    """Run the backward pass and one optimizer step, with a generic loss if the model returns none."""
    loss = output.get("loss") if isinstance(output, Mapping) else None
    if loss is None:
        results = [tensor for tensor in tensors_of(output) if tensor.requires_grad]
        if not results:
            raise UserError("--train: nothing that the model returns has a gradient")
        losses = [_loss(result, built.classifies) for result in results]
        loss = sum(losses[1:], losses[0])
    loss.backward()
    parameters = list(built.model.parameters()) if isinstance(built.model, torch.nn.Module) else []
    if parameters:
        optimizer_class = torch.optim.AdamW if optimizer == "adamw" else torch.optim.SGD
        updater = optimizer_class(parameters, lr=1e-3, foreach=False)
        updater.step()
        updater.zero_grad()


def _loss(result: torch.Tensor, classifies: bool) -> torch.Tensor:
    """Return a scalar loss for one output: cross entropy for class scores, and otherwise mean squared error."""
    if result.dim() == 0:
        return result
    if classifies and result.dim() in (2, 4):
        labels = torch.zeros(result.shape[:1] + result.shape[2:], dtype=torch.int64)
        return torch.nn.functional.cross_entropy(result, labels)
    return torch.nn.functional.mse_loss(result, torch.zeros_like(result))


@contextmanager
def explain_errors(source: str, hint: str = "") -> Iterator[None]:
    """Turn a failure of the model's code into one message that names its line."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        library_folders = (Path(torch.__file__).parent, Path(__file__).parents[1])
        frames = [
            f" ({Path(frame.filename).name}, line {frame.lineno})"
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).is_file()
            and not any(Path(frame.filename).is_relative_to(folder) for folder in library_folders)
            and Path(frame.filename).name != "contextlib.py"
        ]
        cause = " ".join(str(error).split())[:400]
        raise UserError(f"{source}: {type(error).__name__}: {cause}{''.join(frames[-1:])}{hint}") from error

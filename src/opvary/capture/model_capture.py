"""From a model's name and the options to its variation file."""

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
from opvary.errors import UserError
from opvary.inputs.variation_file import VariationFile

Source = Callable[[ModelRequest], CallableModel]
_LIBRARIES: dict[str, Source] = {"torchvision": from_torchvision, "timm": from_timm, "hf": from_hugging_face}


@dataclass(frozen=True)
class ModelSource:
    """A model that can be built."""

    build: Source
    argument: str  # what `build` knows it by
    source: str
    name: str
    has_own_weights: bool = False


@contextmanager
def find_model(spec: str) -> Iterator[ModelSource | None]:
    """None where `spec` names neither a library's model nor a function."""
    prefix, _, name = spec.partition(":")
    file, _, function = spec.rpartition(":")
    if prefix in _LIBRARIES and name:
        short = Path(name).resolve().name if Path(name).is_dir() else name.rpartition("/")[2]
        yield ModelSource(_LIBRARIES[prefix], name, spec, short)
    elif file.endswith(".py"):
        path = Path(file)
        with imported(path, function) as found:
            source, name = f"{path.name}:{function}", f"{path.stem}_{function}"
            yield ModelSource(partial(from_function, found), spec, source, name, has_own_weights=True)
    elif spec.endswith(".py"):
        raise UserError(f"{spec}: name the function that gives the model, as in {spec}:build")
    else:
        yield None


@contextmanager
def imported(path: Path, function: str) -> Iterator[Callable[..., Any]]:
    """A user's function, with its folder on the path for as long as it may be called."""
    with mock.patch.object(sys, "path", [str(path.resolve().parent), *sys.path]):
        with explain_errors(f"{path}:{function}"), seeded():
            found = find_function(path, function)
        yield found


def capture_spec(spec: str, options: argparse.Namespace, dtype: str) -> VariationFile:
    with find_model(spec) as found:
        if found:
            request = make_request(found.argument, options, "own" if found.has_own_weights else "none")
            return capture_source(found.build, request, options, dtype, source=found.source, name=found.name)
    if Path(spec).is_file():
        from opvary.capture.archive import capture_archive

        with explain_errors(f"{spec}: its graph cannot be replayed"):
            return capture_archive(Path(spec), options, dtype)
    raise UserError(f"{spec}: no such file or kind of model; give {MODEL_FORMS}")


def make_request(name: str, options: argparse.Namespace, usual_weights: str) -> ModelRequest:
    if options.train and options.decode:
        raise UserError("--train and --decode cannot be combined")
    if getattr(options, "optimizer", None) and not options.train:
        raise UserError("--optimizer is used only with --train")
    return ModelRequest(name, options.weights or usual_weights, options.train, dict(options.model_settings))


def capture_source(
    build: Source, request: ModelRequest, options: argparse.Namespace, dtype: str, *, source: str, name: str
) -> VariationFile:
    real = request.weights in ("own", "pretrained")
    capture = Capture(dtype=dtype, decompose=options.decompose, float_ranges=real)
    if source.partition(":")[0] in (*_LIBRARIES, "zoo"):  # their inputs are seeded, not the user's
        capture.keep_exact_ranges()
    fake = request.weights == "none"
    hint = "; if the model needs real values, try --weights random" if fake else ""
    with explain_errors(source, hint), seeded(), weightless() if fake else nullcontext():
        with explain_errors(source):
            subject = build(request)
        if options.decode and subject.next_step is None:
            raise UserError(f"{source}: --decode needs an hf: model that generates text")
        gradients = True  # a plain function may call backward() itself
        if isinstance(subject.model, torch.nn.Module):
            gradients = subject.model.train(options.train).training
        for sizes in options.input or [()]:
            args, keywords = subject.arguments(sizes)
            with torch.set_grad_enabled(gradients), capture:
                output = subject.model(*args, **keywords)
                if options.train:
                    _finish_training_step(subject, output, options.optimizer)
                elif options.decode and subject.next_step is not None:
                    with capture.decoding():
                        subject.model(**subject.next_step(keywords, output))
    if not capture.variations:
        raise UserError(f"{source}: no torch op was called")
    about = {
        "source": source,
        "inputs": [",".join(map(str, sizes)) for sizes in options.input],
        "settings": request.settings,
        "weights": request.weights,
        "train": options.train and (options.optimizer or "sgd"),
        "decode": options.decode,
        "decompose": options.decompose,
        "unseen": capture.header.get("unseen"),
        "stopped": capture.header.get("stopped"),
        "versions": {
            key: import_module(key).__version__.partition("+")[0] for key in ("torch", *subject.libraries)
        },
    }
    about = {key: value for key, value in about.items() if value}
    return VariationFile(options.model_name or name, capture.variations, about)


def _finish_training_step(subject: CallableModel, output: Any, optimizer: str | None) -> None:
    loss = output.get("loss") if isinstance(output, Mapping) else None
    if loss is None:
        results = [tensor for tensor in tensors_of(output) if tensor.requires_grad]
        if not results:
            raise UserError("--train: nothing that the model returns has a gradient")
        losses = [_loss(result, subject.classifies) for result in results]
        loss = sum(losses[1:], losses[0])
    loss.backward()
    parameters = list(subject.model.parameters()) if isinstance(subject.model, torch.nn.Module) else []
    if parameters:
        update = torch.optim.AdamW if optimizer == "adamw" else torch.optim.SGD
        step = update(parameters, lr=1e-3, foreach=False)
        step.step()
        step.zero_grad()


def _loss(result: torch.Tensor, classifies: bool) -> torch.Tensor:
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
        ours = (Path(torch.__file__).parent, Path(__file__).parents[1])
        frames = [
            f" ({Path(frame.filename).name}, line {frame.lineno})"
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).is_file()
            and not any(Path(frame.filename).is_relative_to(folder) for folder in ours)
            and Path(frame.filename).name != "contextlib.py"
        ]
        cause = " ".join(str(error).split())[:400]
        raise UserError(f"{source}: {type(error).__name__}: {cause}{''.join(frames[-1:])}{hint}") from error

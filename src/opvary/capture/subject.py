"""A model that is ready to be called, wherever it came from."""

import difflib
import importlib
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opvary.capture.calls import Layout
from opvary.capture.hollow import Hollow
from opvary.capture.options import Input
from opvary.errors import UserError
from opvary.inputs import torch_dtype
from opvary.inputs.generator import generate
from opvary.variation import Values

Arguments = tuple[Sequence[Any], dict[str, Any]]


@dataclass(frozen=True)
class Request:
    """What a source needs to know to build a model."""

    name: str
    weights: str
    train: bool
    settings: dict[str, Any]

    def tensor(self, given: Input, dtype: str = "float32", high: int = 2) -> torch.Tensor:
        """A seeded input: floats in [0, 1), which suits images, or integers below `high`."""
        own = torch_dtype(given.dtype or dtype)
        if own.is_floating_point and self.weights == "none":
            return Hollow(Layout.of(torch.empty(given.shape, dtype=own, device="meta")))
        top = 1 if own.is_floating_point or own == torch.bool else high
        return generate(Values("uniform", (0, top)), given.shape, own, f"input/{given}")


@dataclass(frozen=True)
class Subject:
    model: Callable[..., Any]
    arguments: Callable[[Sequence[Input]], Arguments]  # with no sizes, the model's usual ones
    libraries: tuple[str, ...] = ()
    # The keywords of the next step of generation, from those of the last one and its output.
    next_step: Callable[[dict[str, Any], Any], dict[str, Any]] | None = None
    classifies: bool = False
    # The model's own preprocessing, of a PIL image and of a text.
    from_image: Callable[[Any], Arguments] | None = None
    from_text: Callable[[str], Arguments] | None = None
    name_of: Callable[[int], str | None] = lambda _: None  # a class or a token


def library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        # By this Python, and by the library's own name: the pip on PATH may serve another environment.
        command = shlex.join([sys.executable, "-m", "pip", "install", name.partition(".")[0]])
        raise UserError(
            f"this model needs {name} ({error}), of the extra `{extra}`. Run: {command}"
        ) from None


def unknown_model(source: str, name: str, known: Iterable[str]) -> UserError:
    close = difflib.get_close_matches(name, list(known), n=3)
    return UserError(
        f"{source} has no model {name!r}" + (f"; did you mean {', '.join(close)}?" if close else "")
    )

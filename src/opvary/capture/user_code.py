"""Models from a function in a Python file."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from opvary.capture.options import Input
from opvary.capture.subject import Arguments, Request, Subject
from opvary.errors import UserError


def find_function(path: Path, name: str) -> Callable[..., Any]:
    """Import the file as a module. The caller puts its folder on `sys.path`."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    # A second import would define the file's custom ops twice.
    module_name = f"opvary_model_{path.stem}"
    module = sys.modules.get(module_name)
    stamp = (path.resolve(), path.read_bytes())
    if module is None or getattr(module, "__stamp__", None) != stamp:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        vars(module)["__stamp__"] = stamp
    function = getattr(module, name, None)
    if not callable(function):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module_name]
        raise UserError(f"{path} has no function {name!r}; it defines {', '.join(own) or 'none'}")
    return function


def from_function(function: Callable[..., Any], request: Request) -> Subject:
    """`function` gives a model, or a model and its inputs, or else is itself the code to record."""
    model = function if isinstance(function, torch.nn.Module) else partial(function, **request.settings)
    example: Any = None
    if not isinstance(function, torch.nn.Module) and not _needs_arguments(model):
        made = model()
        if isinstance(made, tuple | list) and len(made) > 1 and callable(made[0]):
            model, example = made[0], made[1] if len(made) == 2 else made[1:]
        elif callable(made):
            model = made

    def arguments(sizes: Sequence[Input]) -> Arguments:
        if sizes:
            return [request.tensor(size) for size in sizes], {}
        if example is not None:
            return as_arguments(example)
        if _needs_arguments(model.forward if isinstance(model, torch.nn.Module) else model):
            raise UserError(f"{request.name} needs inputs: give --input, or return (model, inputs)")
        return (), {}

    return Subject(model, arguments)


def as_arguments(example: Any) -> Arguments:
    if isinstance(example, Mapping):
        return (), dict(example)
    return example if isinstance(example, tuple | list) else (example,), {}


def _needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # it has no signature to look at
        pass
    return False

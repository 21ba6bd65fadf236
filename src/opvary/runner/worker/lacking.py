"""A function that this ttnn lacks costs only the kernels that call it, not their whole file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from opvary.native.interceptor import op_namespaces
from opvary.targets.model import NotModelled


class Lacking(AttributeError):
    """The installed ttnn has no such function."""


class _Placeholder:
    def __init__(self, path: str, modelled: bool) -> None:
        self._path, self._modelled = path, modelled

    def __getattr__(self, name: str) -> _Placeholder:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Placeholder(f"{self._path}.{name}", self._modelled)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise _error(self._path, self._modelled)

    def __or__(self, other: Any) -> _Placeholder:  # as a type, in `ttnn.Thing | None`
        return self

    __ror__ = __or__


def _error(path: str, modelled: bool) -> Exception:
    return NotModelled(f"the model has no {path}") if modelled else Lacking(f"this ttnn has no {path}")


@contextmanager
def tolerating_lacks(ttnn: ModuleType, *, modelled: bool) -> Iterator[None]:
    """Inside, an unknown name is a placeholder that raises when it is called. Afterwards it raises at once."""
    loading = True

    def patch(module: ModuleType) -> None:
        def missing(name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            if loading:
                return _Placeholder(f"{module.__name__}.{name}", modelled)
            raise _error(f"{module.__name__}.{name}", modelled)

        vars(module).setdefault("__getattr__", missing)

    for module in op_namespaces(ttnn):
        patch(module)
    try:
        yield
    finally:
        loading = False

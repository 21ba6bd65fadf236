"""Seeing each ttnn call that a kernel makes, by wrapping ttnn's functions where they stand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from opvary.runner.worker.host_watch import HostWatch, unmarked
from opvary.runner.worker.lacking import namespaces
from opvary.runner.worker.script import Transcriber

_READING_METHODS = ("cpu", "to_torch", "to_numpy", "to_list", "item")


class _Traced:
    def __init__(self, tracer: Tracer, path: str, function: Any) -> None:
        self._tracer, self._path, self._function = tracer, path, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.call(self._path, self._function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


class Tracer:
    """Keeps no tensor: holding one would change when its memory is freed."""

    def __init__(self, ttnn: ModuleType) -> None:
        self._inside = False  # ttnn's calls to itself are its own business
        self._watching = False
        self.recorder: Transcriber | None = None
        self.reset()
        for module in namespaces(ttnn):
            for name, value in list(vars(module).items()):
                if callable(value) and not isinstance(value, type) and not name.startswith("_"):
                    setattr(module, name, _Traced(self, f"{module.__name__}.{name}", value))
        for name in _READING_METHODS:
            if hasattr(ttnn.Tensor, name):
                setattr(ttnn.Tensor, name, self._method(name, getattr(ttnn.Tensor, name)))

    def reset(self) -> None:
        self.calls: list[str] = []
        self.host = HostWatch()
        self.raised: BaseException | None = None  # the last exception that came out of ttnn

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The calls made inside are the kernel's."""
        self._watching = True
        try:
            yield
        finally:
            self._watching = False

    def _method(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.call(f"ttnn.Tensor.{name}", function, args, kwargs)

    def call(self, path: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._inside:
            return function(*args, **kwargs)
        first = args[0] if args else next(iter(kwargs.values()), None)
        if self._watching:
            self.calls.append(path)
            args, kwargs = (
                unmarked((args, kwargs)) if "from_torch" in path or "as_tensor" in path else (args, kwargs)
            )
        self._inside = True
        try:
            if self.recorder:
                result = self.recorder.call(path, function, args, kwargs)
            else:
                result = function(*args, **kwargs)
        except Exception as error:
            self.raised = error
            raise
        finally:
            self._inside = False
        return self.host.after(path.rpartition(".")[2], first, result) if self._watching else result

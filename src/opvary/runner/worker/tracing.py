"""Seeing each ttnn call that a kernel makes, by wrapping ttnn's functions where they stand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from opvary.ops.compute import Compute, compute_of
from opvary.runner.worker.host_watch import HostWatch, unmarked
from opvary.runner.worker.lacking import namespaces
from opvary.runner.worker.script import Transcriber
from opvary.variation.call import FIDELITIES

_READING_METHODS = ("cpu", "to_torch", "to_numpy", "to_list", "item")
_CONFIG_KEYWORDS = ("compute_kernel_config", "compute_config")
_OUTPUT_KEYWORDS = (
    "output_tensor",
    "optional_output_tensor",
    "optional_tensor",
    "output",
    "out",
    "input_grad",
    "input_grad_tensor",
)
_PRODUCTS = ("ttnn.matmul", "ttnn.linear", "ttnn.addmm", "ttnn.conv")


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
        self.raised_by = ""
        self.destinations: set[int] = set()  # the ids of the tensors that ttnn was told to write into
        self._configs: list[tuple[str, Compute | None]] = []

    @property
    def compute(self) -> Compute | None:
        """The least exact config that the kernel gave. Where it multiplied matrices, only those calls count."""
        products = [config for path, config in self._configs if path.startswith(_PRODUCTS)]
        given = filter(None, products or [config for _, config in self._configs])
        return min(given, key=lambda it: (FIDELITIES.index(it.fidelity), it.fp32_accumulate), default=None)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The calls made inside are the kernel's."""
        self._watching = True
        try:
            yield
        finally:
            self._watching = False

    def traced(self, path: str, function: Any) -> Callable[..., Any]:
        return function if isinstance(function, _Traced) else _Traced(self, path, function)

    def _method(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.call(f"ttnn.Tensor.{name}", function, args, kwargs)

    def call(self, path: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._inside:
            return function(*args, **kwargs)
        first = args[0] if args else next(iter(kwargs.values()), None)
        if self._watching:
            self.calls.append(path)
            self.destinations.update(id(kwargs[key]) for key in _OUTPUT_KEYWORDS if key in kwargs)
            config = next((kwargs[key] for key in _CONFIG_KEYWORDS if key in kwargs), None)
            self._configs.append((path, compute_of(config)))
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
            self.raised, self.raised_by = error, path if self._watching else ""
            raise
        finally:
            self._inside = False
        return self.host.after(path.rpartition(".")[2], first, result) if self._watching else result

"""The listener that notes what a kernel does with ttnn: its calls, its settings and its trips to the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from opvary.native.interceptor import Interceptor, TtnnCall
from opvary.ops.compute import Compute, compute_of
from opvary.runner.worker.host_watch import READING_METHODS, HostWatch, unmarked
from opvary.variation.call import FIDELITIES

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


class Tracer:
    """Listens for the life of the worker. Create it before the kernels load, since they may keep ttnn's functions.

    It keeps no tensor, because holding one would change when its memory is freed.
    """

    def __init__(self, ttnn: ModuleType) -> None:
        self._is_watching = False
        self.reset()
        self._interceptor = Interceptor(ttnn, self._on_call)
        self._interceptor.public_functions()
        self._interceptor.methods(READING_METHODS)

    def reset(self) -> None:
        """Forget the calls so far."""
        self.calls: list[str] = []
        self.host = HostWatch()
        self.raised: BaseException | None = None  # the last exception that came out of ttnn
        self.raised_by = ""
        self.destinations: set[int] = set()  # the ids of the tensors that ttnn was told to write into
        self._configs: list[tuple[str, Compute | None]] = []

    @property
    def compute(self) -> Compute | None:
        """The least exact config that the kernel gave. Where it multiplied matrices, only those calls count."""
        products = [config for name, config in self._configs if name.startswith(_PRODUCTS)]
        given = filter(None, products or [config for _, config in self._configs])
        return min(
            given,
            key=lambda config: (FIDELITIES.index(config.fidelity), config.fp32_accumulate),
            default=None,
        )

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Count the calls inside the block as the kernel's."""
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False

    def traced(self, name: str, function: Any) -> Callable[..., Any]:
        """Return `function` so that its calls are traced, wherever ttnn keeps it."""
        return self._interceptor.wrap(name, function)

    def _on_call(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        first_argument = next(iter([*call.args, *call.kwargs.values()]), None)
        if self._is_watching:
            self._note(call)
        try:
            result = proceed()
        except Exception as error:
            self.raised, self.raised_by = error, call.name if self._is_watching else ""
            raise
        if not self._is_watching:
            return result
        return self.host.after(call.name.rpartition(".")[2], first_argument, result)

    def _note(self, call: TtnnCall) -> None:
        kwargs = call.kwargs
        self.calls.append(call.name)
        self.destinations.update(id(kwargs[key]) for key in _OUTPUT_KEYWORDS if key in kwargs)
        config = next((kwargs[key] for key in _CONFIG_KEYWORDS if key in kwargs), None)
        self._configs.append((call.name, compute_of(config)))
        if "from_torch" in call.name or "as_tensor" in call.name:
            call.args, call.kwargs = unmarked((call.args, kwargs))

"""The listener that notes what a kernel does with ttnn: its calls, its settings, and its work on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from opvary.data.variation import FIDELITIES
from opvary.ops.compute import Compute, compute_of
from opvary.ttnn_api.interceptor import Interceptor, TtnnCall

READING_METHODS = ("cpu", "to_torch", "to_numpy", "to_list", "item")
_DOWNLOAD_CALLS = frozenset({"from_device", *READING_METHODS})
_UPLOAD_CALLS = frozenset({"from_torch", "as_tensor", "from_buffer"})
_FILL_CALLS = frozenset({"full", "full_like", "fill"})
_MOVEMENT_CALLS = frozenset({"to_device", "to_layout", "to_memory_config", "reshape"})
_METADATA_METHODS = frozenset(
    {"__get__", "size", "dim", "numel", "stride", "is_contiguous", "__len__", "__repr__"}
)
_UNTRACKABLE_METHODS = frozenset(
    {"numpy", "tolist", "item", "__array__", "__float__", "__int__", "__index__", "__bool__"}
)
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
_MATMUL_CALLS = ("ttnn.matmul", "ttnn.linear", "ttnn.addmm", "ttnn.conv")


class _FromDevice(torch.Tensor):
    """Values that came from a ttnn tensor. torch passes the class on to whatever is made of them."""

    watch: HostWatch

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", str(func))
        if name in _UNTRACKABLE_METHODS:
            cls.watch.escaped = True
        elif name not in _METADATA_METHODS:
            cls.watch.work.append(name.removesuffix(".default").strip("_"))
        return super().__torch_function__(func, types, args, kwargs)


def unmarked(value: Any) -> Any:
    """Return the value with each `_FromDevice` tensor turned back into a plain torch tensor."""
    with torch._C.DisableTorchFunctionSubclass():
        return tree_map_only(_FromDevice, lambda tensor: tensor.as_subclass(torch.Tensor), value)


class HostWatch:
    """Detects a kernel that computes on the host instead of on the device."""

    def __init__(self) -> None:
        self.trips = 0  # reads from the device
        self.work: list[str] = []  # what was computed on the host
        self.escaped = False  # device values went to Python or NumPy, where they cannot be tracked
        self._uploaded: set[int] = set()
        _FromDevice.watch = self

    def after(self, name: str, first: Any, result: Any) -> Any:
        """Record a finished ttnn call, given its first argument, and return the result to pass to the kernel."""
        self._follow_uploads(name, first, result)
        if self.escaped and name in _UPLOAD_CALLS | _FILL_CALLS:
            self.work.append("Python or NumPy")
        if name not in _DOWNLOAD_CALLS:
            return result
        self.trips += first.device() is not None
        if isinstance(result, torch.Tensor):
            return result.as_subclass(_FromDevice)
        self.escaped |= name not in ("from_device", "cpu")
        return result

    def _follow_uploads(self, name: str, first: Any, result: Any) -> None:
        """Track the device tensors whose values were made on the host and have only been moved since."""
        made_on_host = name in _UPLOAD_CALLS and not isinstance(first, _FromDevice)
        if made_on_host or (name in _MOVEMENT_CALLS and id(first) in self._uploaded):
            self._uploaded.add(id(result))
        else:  # the id of a freed tensor is used again
            self._uploaded.difference_update(
                map(id, result if isinstance(result, list | tuple) else [result])
            )

    def check_outputs(self, outputs: list[Any]) -> None:
        """Record host work if an output is a host value, or only an upload of one."""
        for output in outputs:
            if isinstance(output, torch.Tensor | int | float) or id(output) in self._uploaded:
                self.work.append("the output itself")
                return


class Tracer:
    """Records a kernel's ttnn calls. Create it before the kernels load, since they may keep ttnn's functions.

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
        products = [config for name, config in self._configs if name.startswith(_MATMUL_CALLS)]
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
            self._record_call(call)
        try:
            result = proceed()
        except Exception as error:
            self.raised, self.raised_by = error, call.name if self._is_watching else ""
            raise
        if not self._is_watching:
            return result
        return self.host.after(call.name.rpartition(".")[2], first_argument, result)

    def _record_call(self, call: TtnnCall) -> None:
        kwargs = call.kwargs
        self.calls.append(call.name)
        self.destinations.update(id(kwargs[key]) for key in _OUTPUT_KEYWORDS if key in kwargs)
        config = next((kwargs[key] for key in _CONFIG_KEYWORDS if key in kwargs), None)
        self._configs.append((call.name, compute_of(config)))
        if "from_torch" in call.name or "as_tensor" in call.name:
            call.args, call.kwargs = unmarked((call.args, kwargs))

"""Seeing each ATen call that torch code makes, with its arguments and the module that makes it."""

from __future__ import annotations

import bisect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as hooks
from torch.utils._python_dispatch import TorchDispatchMode

_INDEXING = ("index", "_unsafe_index")


class TensorMetadata(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorMetadata:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")


class Opaque(NamedTuple):
    """An argument that a variation cannot describe."""

    kind: str


def tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items if type(item) is not int for tensor in tensors_of(item)]
    return []


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def frozen(value: Any) -> Any:
    """A hashable form that tells apart all that a variation does, such as 1, 1.0 and True."""
    if type(value) is int or value is None:
        return value
    if isinstance(value, torch.Tensor):
        return TensorMetadata.of(value) if is_plain(value) else Opaque("a sparse, nested or quantized tensor")
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    if isinstance(value, dict):
        return tuple((key, frozen(item)) for key, item in value.items())
    if isinstance(value, torch.ScriptObject | torch.Generator | torch.UntypedStorage):
        return Opaque(type(value).__name__)
    return repr(value)


def is_mask(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)


def has_dynamic_shape(op: Any, args: Any) -> bool:
    """Whether the values of the arguments decide the shape of the result."""
    if op._opname in _INDEXING and op.namespace == "aten":
        return any(map(is_mask, args[1]))
    return torch.Tag.dynamic_output_shape in op.tags or op._opname == "nms"


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stack: list[str] = []
        self.is_tracked = False


class ModuleTracker:
    """Submodules are named by their path, and the outermost module by its class."""

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self._thread = _ThreadState()
        # Called with the name of each module that runs on a thread that is not tracked.
        self.on_untracked: Callable[[str], None] = lambda name: None
        # Autograd numbers its nodes in order: from each of these numbers on, that module made them.
        self._first_nodes: list[int] = []
        self._makers: list[str] = []

    def install(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(self.tracking())
        self._mkldnn = torch._C._get_mkldnn_enabled()
        cleanup.callback(torch._C._set_mkldnn_enabled, self._mkldnn)
        cleanup.enter_context(hooks.register_module_forward_pre_hook(self._enter))
        cleanup.enter_context(hooks.register_module_forward_hook(self._leave, always_call=True))

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Track the modules that the calling thread runs."""
        was_tracked, self._thread.is_tracked = self._thread.is_tracked, True
        try:
            yield
        finally:
            self._thread.is_tracked = was_tracked

    @property
    def is_tracking(self) -> bool:
        return self._thread.is_tracked

    @property
    def _stack(self) -> list[str]:
        return self._thread.stack

    @property
    def current(self) -> str:
        if self._stack:
            return self._stack[-1]
        node = torch._C._current_autograd_node()
        if node is None:
            return ""
        place = bisect.bisect_right(self._first_nodes, node._sequence_nr())
        return self._makers[place - 1] if place else ""

    @contextmanager
    def inside(self, name: str) -> Iterator[None]:
        self._stack.append(name)
        try:
            yield
        finally:
            self._stack.pop()

    def _enter(self, module: torch.nn.Module, _: Any) -> None:
        if not self.is_tracking:
            self.on_untracked(self._names.get(module, type(module).__name__))
            return
        if module not in self._names:
            own = ".".join([*self._stack[-1:], type(module).__name__])
            for path, child in module.named_modules(prefix=own if self._stack else ""):
                self._names.setdefault(child, path or own)
        self._stack.append(self._names[module])
        self._mark()
        if isinstance(module, torch.nn.RNNBase):  # or the whole layer is one op that only x86 has
            torch._C._set_mkldnn_enabled(False)

    def _leave(self, module: torch.nn.Module, *_: Any) -> None:
        if not self.is_tracking or not self._stack:
            return
        self._stack.pop()
        self._mark()
        if isinstance(module, torch.nn.RNNBase):
            torch._C._set_mkldnn_enabled(self._mkldnn)

    def _mark(self) -> None:
        if torch.is_grad_enabled():
            self._first_nodes.append(torch.autograd._get_sequence_nr())
            self._makers.append(self._stack[-1] if self._stack else "")


_NOT_TENSOR_WORK = ("prim", "profiler")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@cache
def _is_composite(op: Any) -> bool:
    """Autograd takes these apart before a mode sees them, except in inference mode."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    known = op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name())
    return known and has_kernel(op.name(), _COMPOSITE) and not has_kernel(op.name(), "CPU")


def by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given, in the order of the schema."""
    names = [argument.name for argument in op._schema.arguments]
    return dict(zip(names, args, strict=False)) | {name: kwargs[name] for name in names if name in kwargs}


class CallMode(TorchDispatchMode):
    """A subclass makes each call itself."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.tracker = ModuleTracker()

    def install(self, cleanup: ExitStack) -> None:
        # The fast path runs a whole transformer layer as one op that only torch has.
        cleanup.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        self.tracker.install(cleanup)
        cleanup.enter_context(self)

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def note_unopened(self, name: str) -> None:
        """A higher-order op runs, and the calls inside it will not be seen."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.HigherOrderOperator):
            if op.name() == "cond":
                branch = args[1] if args[0] else args[2]
                with self:
                    return branch(*args[3])
            self.note_unopened(op.name())
            return op(*args, **kwargs)
        if op.namespace in _NOT_TENSOR_WORK:
            return op(*args, **kwargs)
        if _is_composite(op):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        return self.call(op, args, kwargs)

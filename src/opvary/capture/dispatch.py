"""A dispatch mode that sees each ATen call, with its arguments and the module that makes it."""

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

_INDEXING_OPS = ("index", "_unsafe_index")
_IGNORED_NAMESPACES = ("prim", "profiler")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class TensorMetadata(NamedTuple):
    """A tensor's shape, strides and dtype, without its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorMetadata:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def meta_tensor(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")


class Opaque(NamedTuple):
    """An argument that a variation cannot describe."""

    kind: str


def tensors_of(value: Any) -> list[torch.Tensor]:
    """Return the tensors in a value, searching nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items if type(item) is not int for tensor in tensors_of(item)]
    return []


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Return a copy of a nested value in which each tensor is replaced by `change(tensor)`."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is an ordinary dense one: not sparse, nested or quantized."""
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def hashable_key(value: Any) -> Any:
    """Return a hashable key for an argument. Like a variation, it distinguishes 1, 1.0 and True."""
    if type(value) is int or value is None:
        return value
    if isinstance(value, torch.Tensor):
        return TensorMetadata.of(value) if is_dense(value) else Opaque("a sparse, nested or quantized tensor")
    if isinstance(value, list | tuple):
        return tuple(map(hashable_key, value))
    if isinstance(value, dict):
        return tuple((key, hashable_key(item)) for key, item in value.items())
    if isinstance(value, torch.ScriptObject | torch.Generator | torch.UntypedStorage):
        return Opaque(type(value).__name__)
    return repr(value)


def is_mask(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)


def has_dynamic_shape(op: Any, args: Any) -> bool:
    """Return whether the shape of the result depends on the values of the arguments."""
    if op._opname in _INDEXING_OPS and op.namespace == "aten":
        return any(map(is_mask, args[1]))
    return torch.Tag.dynamic_output_shape in op.tags or op._opname == "nms"


class _ModuleStack(threading.local):
    """The modules that one thread is running, outermost first."""

    def __init__(self) -> None:
        self.stack: list[str] = []
        self.is_tracked = False


class ModuleTracker:
    """Tracks which torch module is running, in the forward and the backward pass.

    Submodules are named by their path, and the outermost module by its class.
    """

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self._thread = _ModuleStack()
        # Called with the name of each module that runs on a thread that is not tracked.
        self.on_untracked: Callable[[str], None] = lambda name: None
        # Autograd numbers its nodes in order. `_node_modules[i]` made those from `_first_node_numbers[i]` on.
        self._first_node_numbers: list[int] = []
        self._node_modules: list[str] = []

    def install(self, cleanup: ExitStack) -> None:
        """Track the calling thread's modules until `cleanup` is closed."""
        cleanup.enter_context(self.tracking())
        self._was_mkldnn_enabled = torch._C._get_mkldnn_enabled()
        cleanup.callback(torch._C._set_mkldnn_enabled, self._was_mkldnn_enabled)
        cleanup.enter_context(hooks.register_module_forward_pre_hook(self._before_forward))
        cleanup.enter_context(hooks.register_module_forward_hook(self._after_forward, always_call=True))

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
        """The running module's name, or in a backward pass that of the forward op's module. May be empty."""
        if self._stack:
            return self._stack[-1]
        node = torch._C._current_autograd_node()
        if node is None:
            return ""
        position = bisect.bisect_right(self._first_node_numbers, node._sequence_nr())
        return self._node_modules[position - 1] if position else ""

    @contextmanager
    def inside(self, name: str) -> Iterator[None]:
        """Attribute the calls in this block to the module `name`."""
        self._stack.append(name)
        try:
            yield
        finally:
            self._stack.pop()

    def _before_forward(self, module: torch.nn.Module, _: Any) -> None:
        if not self.is_tracking:
            self.on_untracked(self._names.get(module, type(module).__name__))
            return
        if module not in self._names:
            class_path = ".".join([*self._stack[-1:], type(module).__name__])
            for path, child in module.named_modules(prefix=class_path if self._stack else ""):
                self._names.setdefault(child, path or class_path)
        self._stack.append(self._names[module])
        self._mark_autograd_nodes()
        if isinstance(module, torch.nn.RNNBase):  # with MKL-DNN, the layer is one op that only x86 has
            torch._C._set_mkldnn_enabled(False)

    def _after_forward(self, module: torch.nn.Module, *_: Any) -> None:
        if not self.is_tracking or not self._stack:
            return
        self._stack.pop()
        self._mark_autograd_nodes()
        if isinstance(module, torch.nn.RNNBase):
            torch._C._set_mkldnn_enabled(self._was_mkldnn_enabled)

    def _mark_autograd_nodes(self) -> None:
        """Attribute the autograd nodes that are made from now on to the running module."""
        if torch.is_grad_enabled():
            self._first_node_numbers.append(torch.autograd._get_sequence_nr())
            self._node_modules.append(self._stack[-1] if self._stack else "")


@cache
def _is_composite(op: Any) -> bool:
    """Return whether the op is defined only in terms of other ops.

    Autograd decomposes these before a mode sees them, except in inference mode.
    """
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    is_registered = op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name())
    return is_registered and has_kernel(op.name(), _COMPOSITE) and not has_kernel(op.name(), "CPU")


def arguments_by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the given arguments by name, in the order of the op's schema."""
    names = [argument.name for argument in op._schema.arguments]
    return dict(zip(names, args, strict=False)) | {name: kwargs[name] for name in names if name in kwargs}


class CallMode(TorchDispatchMode):
    """A dispatch mode that passes each ATen call to `call`, which subclasses implement."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.tracker = ModuleTracker()

    def install(self, cleanup: ExitStack) -> None:
        """Enter the mode and track modules until `cleanup` is closed."""
        # The fast path runs a whole transformer layer as one op that only torch has.
        cleanup.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        self.tracker.install(cleanup)
        cleanup.enter_context(self)

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the op and return its result."""
        raise NotImplementedError

    def on_higher_order_op(self, name: str) -> None:
        """Handle a higher-order op whose inner calls the mode cannot see. By default, do nothing."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, torch._ops.HigherOrderOperator):
            if op.name() == "cond":
                branch = args[1] if args[0] else args[2]
                with self:
                    return branch(*args[3])
            self.on_higher_order_op(op.name())
            return op(*args, **kwargs)
        if op.namespace in _IGNORED_NAMESPACES:
            return op(*args, **kwargs)
        if _is_composite(op):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        return self.call(op, args, kwargs)

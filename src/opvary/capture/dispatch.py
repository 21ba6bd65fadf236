"""Seeing each ATen call that torch code makes, with the module that makes it."""

from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opvary.capture.modules import ModuleTracker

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

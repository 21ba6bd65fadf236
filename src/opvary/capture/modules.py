"""Which module is making a call, in the forward and in the backward pass."""

import bisect
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules import module as hooks


class ModuleTracker:
    """Submodules are named by their path, and the outermost module by its class."""

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self._stack: list[str] = []
        # Autograd numbers its nodes in order: from each of these numbers on, that module made them.
        self._first_nodes: list[int] = []
        self._makers: list[str] = []

    def install(self, cleanup: ExitStack) -> None:
        self._thread = threading.get_ident()
        self._mkldnn = torch._C._get_mkldnn_enabled()
        cleanup.callback(torch._C._set_mkldnn_enabled, self._mkldnn)
        cleanup.enter_context(hooks.register_module_forward_pre_hook(self._enter))
        cleanup.enter_context(hooks.register_module_forward_hook(self._leave, always_call=True))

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
        if threading.get_ident() != self._thread:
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
        if threading.get_ident() != self._thread or not self._stack:
            return
        self._stack.pop()
        self._mark()
        if isinstance(module, torch.nn.RNNBase):
            torch._C._set_mkldnn_enabled(self._mkldnn)

    def _mark(self) -> None:
        if torch.is_grad_enabled():
            self._first_nodes.append(torch.autograd._get_sequence_nr())
            self._makers.append(self._stack[-1] if self._stack else "")

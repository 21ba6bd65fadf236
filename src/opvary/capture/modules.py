"""Which module is making a call, in the forward and in the backward pass."""

import bisect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules import module as hooks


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

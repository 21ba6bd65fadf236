"""From an exception in a kernel, or a function that this ttnn lacks, to an outcome."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from opvary.data.reason import Reason, make_reason
from opvary.data.result import Outcome
from opvary.files import bundled_folder
from opvary.kernel_api.registry import Decline, is_from_helper
from opvary.ops import record_of
from opvary.targets.model import NotModelled
from opvary.ttnn_api.convert import ttnn_error_text
from opvary.ttnn_api.interceptor import op_namespaces


class MissingFunction(AttributeError):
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
    return (
        NotModelled(f"the model has no {path}") if modelled else MissingFunction(f"this ttnn has no {path}")
    )


@contextmanager
def tolerating_missing_functions(ttnn: ModuleType, *, modelled: bool) -> Iterator[None]:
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


_OUT_OF_MEMORY = re.compile(
    r"out of memory|bad_alloc|beyond max L1 size|clash with L1 buffers|can't allocate memory"
    r"|available memory|exceeds? (the )?(available )?L1",
    re.IGNORECASE,
)
DEVICE_TIMEOUT = "potential hang detected"  # raised under TT_METAL_OPERATION_TIMEOUT_SECONDS
# In an op that computes, these only bring tensors into the form that its own call wants.
_ARRANGING = """
    to_layout to_memory_config typecast reshape permute transpose slice pad concat repeat expand clone copy
    from_torch empty full
"""
_PACKAGE = Path(__file__).resolve().parents[2]


class CaseStopped(Exception):
    """Ends a case with an outcome that is already known."""

    def __init__(self, outcome: Outcome, reason: Reason) -> None:
        super().__init__(str(reason))
        self.outcome, self.reason = outcome, reason


def classify(error: BaseException, *, in_ttnn: bool) -> tuple[Outcome, Reason]:
    if isinstance(error, CaseStopped):
        return error.outcome, error.reason
    text = ttnn_error_text(error)
    said = make_reason("said", text=text)
    if isinstance(error, Decline):
        return "fallback", make_reason("declined", text=text)
    if isinstance(error, NotModelled):
        return "sim_limit", said
    if DEVICE_TIMEOUT in text:
        return "hang", said
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(text)):
        return "out_of_memory", said
    if in_ttnn and not isinstance(error, TypeError):  # a TypeError is the kernel's misuse of ttnn
        return "rejected", said
    frames = [
        (path, frame.lineno)
        for frame in traceback.extract_tb(error.__traceback__)
        if "site-packages" not in (path := Path(frame.filename)).parts
        or path.parent == bundled_folder("kernels")
        if not path.is_relative_to(_PACKAGE) or path.parent == bundled_folder("kernels")
    ]
    # In a user's own kernel, a name that ttnn lacks is more likely a slip, and must not skip.
    if isinstance(error, MissingFunction) and all(
        path.parent == bundled_folder("kernels") for path, _ in frames
    ):
        return "no_kernel", said
    place = f" at {frames[-1][0].name}:{frames[-1][1]}" if frames else ""
    return "error", make_reason("kernel_raised", error=f"{type(error).__name__}{place}", text=text)


def refused_call(op: str, call: str, error: BaseException) -> Reason:
    """Which of a kernel's calls ttnn refused, and whether that was the op itself."""
    only_arranges = call.removeprefix("ttnn.") in _ARRANGING.split() and record_of(op).kind not in (
        "exact",
        "fill",
    )
    return make_reason(
        "refused_helper" if only_arranges or is_from_helper(error) else "refused_call", call=call
    )

"""Turning a kernel's exception, or its use of a function that this ttnn lacks, into an outcome."""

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

_OUT_OF_MEMORY = re.compile(
    r"out of memory|bad_alloc|beyond max L1 size|clash with L1 buffers|can't allocate memory"
    r"|available memory|exceeds? (the )?(available )?L1",
    re.IGNORECASE,
)
DEVICE_TIMEOUT = "potential hang detected"  # raised under TT_METAL_OPERATION_TIMEOUT_SECONDS
# In an op that computes, these only bring tensors into the form that its own call wants.
_DATA_MOVEMENT_CALLS = """
    to_layout to_memory_config typecast reshape permute transpose slice pad concat repeat expand clone copy
    from_torch empty full
"""
_PACKAGE = Path(__file__).resolve().parents[2]


class MissingFunction(AttributeError):
    """The installed ttnn has no such function."""


class _Placeholder:
    """Stands for a name that ttnn lacks, so that a kernel file that mentions it still loads."""

    def __init__(self, path: str, is_model: bool) -> None:
        self._path, self._is_model = path, is_model

    def __getattr__(self, name: str) -> _Placeholder:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Placeholder(f"{self._path}.{name}", self._is_model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise _missing_function_error(self._path, self._is_model)

    def __or__(self, other: Any) -> _Placeholder:  # as a type, in `ttnn.Thing | None`
        return self

    __ror__ = __or__


def _missing_function_error(path: str, is_model: bool) -> Exception:
    if is_model:
        return NotModelled(f"the model has no {path}")
    return MissingFunction(f"this ttnn has no {path}")


@contextmanager
def tolerating_missing_functions(ttnn: ModuleType, *, is_model: bool) -> Iterator[None]:
    """Inside the block, make an unknown ttnn name a placeholder that raises only when it is called.

    After the block, looking up such a name raises at once.
    """
    loading = True

    def patch(module: ModuleType) -> None:
        def missing(name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            if loading:
                return _Placeholder(f"{module.__name__}.{name}", is_model)
            raise _missing_function_error(f"{module.__name__}.{name}", is_model)

        vars(module).setdefault("__getattr__", missing)

    for module in op_namespaces(ttnn):
        patch(module)
    try:
        yield
    finally:
        loading = False


class CaseStopped(Exception):
    """Ends a case with an outcome that is already known."""

    def __init__(self, outcome: Outcome, reason: Reason) -> None:
        super().__init__(str(reason))
        self.outcome, self.reason = outcome, reason


def classify(error: BaseException, *, in_ttnn: bool) -> tuple[Outcome, Reason]:
    """Return the outcome and the reason for an exception. `in_ttnn` says that a ttnn call raised it."""
    if isinstance(error, CaseStopped):
        return error.outcome, error.reason
    text = ttnn_error_text(error)
    reason = make_reason("said", text=text)
    if isinstance(error, Decline):
        return "fallback", make_reason("declined", text=text)
    if isinstance(error, NotModelled):
        return "sim_limit", reason
    if DEVICE_TIMEOUT in text:
        return "hang", reason
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(text)):
        return "out_of_memory", reason
    if in_ttnn and not isinstance(error, TypeError):  # a TypeError is the kernel's misuse of ttnn
        return "rejected", reason
    frames = _kernel_frames(error)
    # In a user's own kernel, a name that ttnn lacks is more likely a typo, so the case must not be skipped.
    is_bundled = all(path.parent == bundled_folder("kernels") for path, _ in frames)
    if isinstance(error, MissingFunction) and is_bundled:
        return "no_kernel", reason
    place = f" at {frames[-1][0].name}:{frames[-1][1]}" if frames else ""
    return "error", make_reason("kernel_raised", error=f"{type(error).__name__}{place}", text=text)


def _kernel_frames(error: BaseException) -> list[tuple[Path, int | None]]:
    """Return the file and line of each traceback frame that is in a bundled kernel or in the user's code."""
    frames = []
    for frame in traceback.extract_tb(error.__traceback__):
        path = Path(frame.filename)
        is_library = "site-packages" in path.parts or path.is_relative_to(_PACKAGE)
        if not is_library or path.parent == bundled_folder("kernels"):
            frames.append((path, frame.lineno))
    return frames


def refused_call(op: str, call: str, error: BaseException) -> Reason:
    """Return a reason that names the call that ttnn refused, and says whether it was only a helper call."""
    op_computes = record_of(op).kind not in ("exact", "fill")
    only_arranges = op_computes and call.removeprefix("ttnn.") in _DATA_MOVEMENT_CALLS.split()
    return make_reason(
        "refused_helper" if only_arranges or is_from_helper(error) else "refused_call", call=call
    )

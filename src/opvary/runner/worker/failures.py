"""From an exception in a kernel to an outcome."""

import re
import traceback
from pathlib import Path

from opvary.files import bundled
from opvary.native.errors import reason_of
from opvary.ops import record_of
from opvary.registry import Decline
from opvary.registry.api import is_from_helper
from opvary.result import Outcome, Reason, because
from opvary.runner.worker.lacking import Lacking
from opvary.targets.model import NotModelled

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


class Stop(Exception):
    """Ends a case with an outcome that is already known."""

    def __init__(self, outcome: Outcome, reason: Reason) -> None:
        super().__init__(str(reason))
        self.outcome, self.reason = outcome, reason


def classify(error: BaseException, *, in_ttnn: bool) -> tuple[Outcome, Reason]:
    if isinstance(error, Stop):
        return error.outcome, error.reason
    text = reason_of(error)
    said = because("said", text=text)
    if isinstance(error, Decline):
        return "fallback", because("declined", text=text)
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
        if "site-packages" not in (path := Path(frame.filename)).parts or path.parent == bundled("kernels")
        if not path.is_relative_to(_PACKAGE) or path.parent == bundled("kernels")
    ]
    # In a user's own kernel, a name that ttnn lacks is more likely a slip, and must not skip.
    if isinstance(error, Lacking) and all(path.parent == bundled("kernels") for path, _ in frames):
        return "no_kernel", said
    place = f" at {frames[-1][0].name}:{frames[-1][1]}" if frames else ""
    return "error", because("kernel_raised", error=f"{type(error).__name__}{place}", text=text)


def refused_call(op: str, call: str, error: BaseException) -> Reason:
    """Which of a kernel's calls ttnn refused, and whether that was the op itself."""
    only_arranges = call.removeprefix("ttnn.") in _ARRANGING.split() and record_of(op).kind not in (
        "exact",
        "fill",
    )
    return because("refused_helper" if only_arranges or is_from_helper(error) else "refused_call", call=call)

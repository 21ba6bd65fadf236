"""Per-op tests for Tenstorrent hardware.

Names load on first use, so that work on stored runs imports neither torch nor ttnn.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opvary.api import assert_right, judge, run
    from opvary.capture.session import Capture as capture
    from opvary.data.store import load_run
    from opvary.data.variation import Variation
    from opvary.errors import UserError
    from opvary.kernel_api.registry import Decline, Meta, decomposed, helper, kernel
    from opvary.ops import op
    from opvary.programs.live.block import Check as check

__version__ = "0.1.0"
__all__ = ["Decline", "Meta", "UserError", "Variation", "assert_right", "capture", "check", "decomposed"]
__all__ += ["helper", "judge", "kernel", "load_run", "op", "run"]

_DEFINING_MODULES = {
    **dict.fromkeys(("Decline", "Meta", "decomposed", "helper", "kernel"), "opvary.kernel_api.registry"),
    **dict.fromkeys(("assert_right", "judge", "run"), "opvary.api"),
    "load_run": "opvary.data.store",
    "op": "opvary.ops",
    "Variation": "opvary.data.variation",
    "UserError": "opvary.errors",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name == "capture":  # a package that can be called
        return import_module("opvary.capture")
    if name == "check":
        return import_module("opvary.programs.live.block").Check
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'opvary' has no attribute {name!r}")
    return getattr(import_module(_DEFINING_MODULES[name]), name)

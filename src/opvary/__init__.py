"""Per-op tests for Tenstorrent hardware.

Names load on first use, so that work on stored runs imports neither torch nor ttnn.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opvary.api.judging import assert_right, judge
    from opvary.api.running import run
    from opvary.capture.session import Capture as capture
    from opvary.errors import UserError
    from opvary.ops import op
    from opvary.registry import Decline, Meta, decomposed, helper, kernel
    from opvary.result import load_run
    from opvary.variation import Variation

__version__ = "0.1.0"
__all__ = ["Decline", "Meta", "UserError", "Variation", "assert_right", "capture", "decomposed"]
__all__ += ["helper", "judge", "kernel", "load_run", "op", "run"]

_HOMES = {
    **dict.fromkeys(("Decline", "Meta", "decomposed", "helper", "kernel"), "opvary.registry"),
    **dict.fromkeys(("assert_right", "judge"), "opvary.api.judging"),
    "run": "opvary.api.running",
    "load_run": "opvary.result",
    "op": "opvary.ops",
    "Variation": "opvary.variation",
    "UserError": "opvary.errors",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name == "capture":  # a package that can be called
        return import_module("opvary.capture")
    if name not in _HOMES:
        raise AttributeError(f"module 'opvary' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

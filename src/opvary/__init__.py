"""Per-op tests for Tenstorrent hardware.

Names load on first use, so that work on stored runs imports neither torch nor ttnn.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from opvary.moved import keep_old_paths

if TYPE_CHECKING:
    from opvary.capture.session import Capture as capture
    from opvary.registry import Decline, Meta, decomposed, kernel

__version__ = "0.1.0"
__all__ = ["Decline", "Meta", "capture", "decomposed", "kernel"]

_HOMES = dict.fromkeys(("Decline", "Meta", "decomposed", "kernel"), "opvary.registry")

keep_old_paths()


def __getattr__(name: str) -> Any:
    if name == "capture":  # a package that can be called
        return import_module("opvary.capture")
    if name not in _HOMES:
        raise AttributeError(f"module 'opvary' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

"""The kernel API: what a file in `kernels/` imports, and how such files are loaded."""

from opvary.registry.api import Decline, Kernel, Meta, decomposed, helper, kernel

__all__ = ["Decline", "Kernel", "Meta", "decomposed", "helper", "kernel"]

"""A stand-in for the part of ttnn that kernels use, computed in torch with Tensix's rounding.

Each module here is one family of ttnn's API and registers its part with `api.provide`.
"""

import pkgutil
import sys
from importlib import import_module
from types import ModuleType

from opvary.targets.model.api import PROVIDED, NotModelled
from opvary.targets.model.types import DEVICE

__all__ = ["NotModelled", "build", "install"]


def build(chip: str = "blackhole") -> ModuleType:
    """Return a module that stands in for `ttnn`. A process can model only one chip at a time."""
    DEVICE.chip = chip
    for family in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{family.name}")
    ttnn = ModuleType("ttnn")
    for path, value in PROVIDED.items():
        *parents, name = path.split(".")
        module = ttnn
        for parent in parents:
            module = vars(module).setdefault(parent, ModuleType(f"{module.__name__}.{parent}"))
        setattr(module, name, value)
    return ttnn


def install(chip: str = "blackhole") -> ModuleType:
    """Make `import ttnn` give the stand-in in this process."""
    ttnn = sys.modules["ttnn"] = build(chip)
    return ttnn

"""The records of ttnn's own ops. Each has a reference, written in torch, that takes ttnn's arguments."""

import pkgutil
from importlib import import_module

for _family in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")

"""The records of the bundled ops, one file for each family. A file here needs no other mention."""

import pkgutil
from importlib import import_module

for _family in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")

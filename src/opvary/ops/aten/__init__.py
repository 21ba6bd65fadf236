"""The records of torch's ops, one module for each family. Every module here is imported automatically."""

import pkgutil
from importlib import import_module

for _family in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")

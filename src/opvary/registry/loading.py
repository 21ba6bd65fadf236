"""Loading folders of kernel files. They import ttnn, so this happens only in a worker."""

from __future__ import annotations

import importlib
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from opvary.errors import UserError
from opvary.files import bundled
from opvary.registry.api import Kernel, registered

# A file of this name in a kernel folder defines custom torch ops. It is loaded outside the worker too.
OPS_FILE = "torch_ops.py"
_BUNDLED_PACKAGE = "opvary_kernels"


def load_kernels(folders: Sequence[Path]) -> dict[str, Kernel]:
    """Each op's kernel. Users' folders win over the bundled one, and a later folder over an earlier one."""
    kernels = _load_folder(bundled("kernels"), _BUNDLED_PACKAGE)
    for number, folder in enumerate(folders):
        sys.path.append(str(folder))  # last, so that a kernel file named select.py hides no library
        kernels |= _load_folder(folder, f"{_BUNDLED_PACKAGE}_{number}")
    return kernels


def _load_folder(folder: Path, package_name: str) -> dict[str, Kernel]:
    # As a package, its files can share code through `from ._helpers import …`.
    package = sys.modules[package_name] = ModuleType(package_name)
    package.__path__ = [str(folder)]
    registered.clear()
    for file in sorted(folder.glob("[!._]*.py")):
        if file.name != OPS_FILE:
            _import(file, f"{package_name}.{file.stem}")
    kernels: dict[str, Kernel] = {}
    for kernel in registered:
        first = kernels.setdefault(kernel.op, kernel)
        if first is not kernel and not _is_same_definition(first, kernel):
            raise UserError(f"{kernel.file}: {kernel.op} already has a kernel in {first.file}")
    return kernels


def _is_same_definition(first: Kernel, second: Kernel) -> bool:
    """True when one file was loaded twice: by us, and by a neighbour's plain `import`."""
    modules = {getattr(kernel.function, "__module__", None) for kernel in (first, second)}
    return first.file == second.file and len(modules) == 2 and None not in modules


def _import(file: Path, name: str) -> None:
    # Bytecode is trusted by size and whole seconds, and would hide a quick edit.
    writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
        ]
        place = f"{file}: line {lines[-1]}" if lines else file
        raise UserError(f"{place}: the kernel file does not load: {type(error).__name__}: {error}") from None
    finally:
        sys.dont_write_bytecode = writes_bytecode

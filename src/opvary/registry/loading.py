"""Loading folders of kernel files. They import ttnn, so this happens only in a worker."""

from __future__ import annotations

import importlib
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from opvary.errors import UserError
from opvary.files import bundled
from opvary.registry.api import Kernel, registered
from opvary.registry.sources import forget_sources

# A file of this name in a kernel folder defines custom torch ops. It is loaded outside the worker too.
OPS_FILE = "torch_ops.py"
_BUNDLED_PACKAGE = "opvary_kernels"
# What the last load added to sys.modules and to sys.path.
_imported: list[str] = []
_searched: list[str] = []


def load_kernels(folders: Sequence[Path]) -> dict[str, Kernel]:
    """Each op's kernel. Users' folders win over the bundled one, and a later folder over an earlier one."""
    _forget_earlier_load()
    known = set(sys.modules)
    ours = str(bundled("kernels"))
    sys.path_importer_cache[ours] = FileFinder(ours, (_CompiledOnce, [".py"]))
    try:
        kernels = _load_folder(bundled("kernels"), _BUNDLED_PACKAGE)
        for number, folder in enumerate(folders):
            sys.path.append(str(folder))  # last, so that a kernel file named select.py hides no library
            _searched.append(str(folder))
            kernels |= _load_folder(folder, f"{_BUNDLED_PACKAGE}_{number}")
    finally:
        _imported.extend(name for name in set(sys.modules) - known if _is_kernel_code(name, folders))
    return kernels


def compile_bundled() -> None:
    """So that the processes forked from this one need not."""
    for file in bundled("kernels").glob("*.py"):
        with suppress(OSError, SyntaxError, ValueError):  # loading it will say what is wrong
            _compiled(file.read_bytes(), str(file))


@cache
def _compiled(source: bytes, path: str) -> CodeType:
    return compile(source, path, "exec", dont_inherit=True)


class _CompiledOnce(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return _compiled(self.get_data(self.path), self.path)


def _is_kernel_code(name: str, folders: Sequence[Path]) -> bool:
    file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
    return name.startswith(_BUNDLED_PACKAGE) or (file.parent in folders and file.name != OPS_FILE)


def _forget_earlier_load() -> None:
    """A file registers its kernels while it is imported, and Python imports it only once."""
    while _imported:
        sys.modules.pop(_imported.pop(), None)
    while _searched:
        with suppress(ValueError):
            sys.path.remove(_searched.pop())
    importlib.invalidate_caches()
    forget_sources()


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

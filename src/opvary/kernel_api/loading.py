"""Loading folders of kernel files, and hashing their sources. Kernels import ttnn, so only a worker loads them."""

from __future__ import annotations

import ast
import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from opvary.errors import UserError
from opvary.files import bundled_folder
from opvary.kernel_api.registry import Kernel, registered

_CPP_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp", ".inl")
_PART_OF_THE_STACK = ("opvary", "torch", "ttnn", "numpy")  # these are hashed or versioned with the run
# A file of this name in a kernel folder defines custom torch ops. It is loaded outside the worker too.
OPS_FILE = "torch_ops.py"
_BUNDLED_PACKAGE = "opvary_kernels"
# What the last load added to sys.modules and to sys.path.
_added_modules: set[str] = set()
_added_paths: list[str] = []


@cache
def sources_of(file: Path) -> set[Path]:
    """Return the file, everything that it imports, and the C++ and data files that any of those name."""
    seen = {file}
    waiting = [file]
    while waiting:
        found = set(_direct_dependencies(waiting.pop())) - seen
        seen |= found
        waiting += found
    return seen


@cache
def source_hash(file: Path) -> str:
    """Return a hash of the file and of everything that it depends on."""
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in sources_of(file))
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def kernel_files(folders: Sequence[Path]) -> dict[str, str]:
    """Return a hash of each kernel source file, by its path within its folder, so that checkouts compare equal."""
    prefixes = ["bundled/", "", *(f"folder {place}/" for place in range(2, len(folders) + 1))]
    return {
        f"{prefix}{path.relative_to(folder)}": hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        for prefix, folder in zip(prefixes, [bundled_folder("kernels"), *folders], strict=False)
        for path in sorted([*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")])
        if path.suffix in (".py", *_CPP_SUFFIXES) and path.is_file()
    }


@cache
def _direct_dependencies(file: Path) -> list[Path]:
    """Return the files that this file imports or names in a string."""
    if file.suffix in _CPP_SUFFIXES:
        return list(_cpp_files(file.parent))
    if file.suffix != ".py":
        return []
    imports, strings = _imports_and_strings(file.read_bytes())
    used = [path for text in strings for path in _named_files(file.parent, text)]
    for name, level in imports:
        used += _relative_files(file.parents[level - 1], name) if level else _module_files(name)
    return used


@cache
def _imports_and_strings(source: bytes) -> tuple[set[tuple[str, int]], set[str]]:
    """Return the names that the source imports, each with its number of leading dots, and its strings."""
    imports: set[tuple[str, int]] = set()
    strings = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imports.update((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in ("", *(alias.name for alias in node.names)):
                imports.add((".".join(filter(None, (node.module, name))), node.level))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            strings.add(node.value)
    return imports, strings


def _cpp_files(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.suffix in _CPP_SUFFIXES and path.is_file())


def _named_files(folder: Path, text: str) -> Iterator[Path]:
    """Yield the files under `folder` that a string constant may refer to."""
    if text.endswith(_CPP_SUFFIXES):  # the rest of its path may be computed
        yield from _cpp_files(folder)
    if text.isprintable() and 0 < len(text.encode()) < 255 and (folder / text).is_file():
        yield folder / text
    if re.fullmatch(r"[\w-]{1,200}\.\w{1,20}", text):  # as in `HERE / "lib" / "tuning.json"`
        below = [*folder.glob(f"[!.]*/{text}"), *folder.glob(f"[!.]*/[!.]*/{text}")]
        yield from filter(Path.is_file, below)


def _relative_files(folder: Path, name: str) -> list[Path]:
    base = folder.joinpath(*name.split("."))
    return [path for path in (base.with_name(f"{base.name}.py"), base / "__init__.py") if path.is_file()]


def _module_files(name: str) -> list[Path]:
    """Return the source file of a module, unless it belongs to Python, opvary, torch, ttnn or NumPy."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top in _PART_OF_THE_STACK:
        return []
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError, AttributeError):
        return []  # a name within a module, not a module
    return [Path(spec.origin)] if spec and spec.origin and Path(spec.origin).is_file() else []


def load_kernels(folders: Sequence[Path]) -> dict[str, Kernel]:
    """Return each op's kernel. Users' folders override the bundled one, and a later folder an earlier one."""
    _forget_earlier_load()
    known = set(sys.modules)
    ours = str(bundled_folder("kernels"))
    sys.path_importer_cache[ours] = FileFinder(ours, (_CompiledOnce, [".py"]))
    try:
        kernels = _load_folder(bundled_folder("kernels"), _BUNDLED_PACKAGE)
        for number, folder in enumerate(folders):
            sys.path.append(str(folder))  # last, so that a kernel file named select.py hides no library
            _added_paths.append(str(folder))
            kernels |= _load_folder(folder, f"{_BUNDLED_PACKAGE}_{number}")
    finally:
        _added_modules.update(name for name in set(sys.modules) - known if _is_kernel_code(name, folders))
    return kernels


def load_copies(folders: Sequence[Path], *, with_bundled: bool) -> dict[str, Kernel]:
    """Import the files of the last load again, and return their kernels. The loaded ones stay as they are."""

    def take_modules() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name in _added_modules or name.startswith(_BUNDLED_PACKAGE)]
        spared = () if with_bundled else (_BUNDLED_PACKAGE,)
        return {name: sys.modules.pop(name) for name in names if name.partition(".")[0] not in spared}

    loaded = take_modules()
    try:
        kernels = _load_folder(bundled_folder("kernels"), _BUNDLED_PACKAGE) if with_bundled else {}
        for number, folder in enumerate(folders):
            kernels |= _load_folder(folder, f"{_BUNDLED_PACKAGE}_{number}")
        return kernels
    finally:
        take_modules()
        sys.modules.update(loaded)


def is_kernel_module(name: str) -> bool:
    """Return whether the last load imported a module of this name from a kernel folder."""
    return name in _added_modules


@cache
def bundled_kernels(ttnn: ModuleType) -> dict[str, Kernel]:
    """Return the bundled kernels for the ttnn that is imported, without undoing what `load_kernels` loaded."""
    return _load_folder(bundled_folder("kernels"), f"{_BUNDLED_PACKAGE}_for_{id(ttnn)}")


def compile_bundled() -> None:
    """Compile and scan the bundled kernel files, so that processes forked from this one need not."""
    for file in bundled_folder("kernels").glob("*.py"):
        with suppress(OSError, SyntaxError, ValueError):  # loading it will say what is wrong
            _compiled(file.read_bytes(), str(file))
            _imports_and_strings(file.read_bytes())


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
    """Undo the last load. A file registers its kernels while it is imported, and Python imports it only once."""
    while _added_modules:
        sys.modules.pop(_added_modules.pop(), None)
    while _added_paths:
        with suppress(ValueError):
            sys.path.remove(_added_paths.pop())
    importlib.invalidate_caches()
    for cached in (source_hash, sources_of, _direct_dependencies):  # the files may have been edited since
        cached.cache_clear()


def _load_folder(folder: Path, package_name: str) -> dict[str, Kernel]:
    # As a package, its files can share code through `from ._helpers import …`.
    package = sys.modules[package_name] = ModuleType(package_name)
    package.__path__ = [str(folder)]
    registered.clear()
    for file in sorted(folder.glob("[!._]*.py")):
        if file.name != OPS_FILE:
            _import_kernel_file(file, f"{package_name}.{file.stem}")
    kernels: dict[str, Kernel] = {}
    for kernel in registered:
        first = kernels.setdefault(kernel.op, kernel)
        if first is not kernel and not _is_same_definition(first, kernel):
            raise UserError(f"{kernel.file}: {kernel.op} already has a kernel in {first.file}")
    return kernels


def _is_same_definition(first: Kernel, second: Kernel) -> bool:
    """Return whether one file was loaded twice: by opvary, and by another kernel file's plain `import`."""
    modules = {getattr(kernel.function, "__module__", None) for kernel in (first, second)}
    return first.file == second.file and len(modules) == 2 and None not in modules


def _import_kernel_file(file: Path, name: str) -> None:
    # Python validates bytecode by size and whole seconds, so it could hide a quick edit.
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

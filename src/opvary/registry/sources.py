"""A hash of everything that a kernel file is made of."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from opvary.files import bundled

_NATIVE_SUFFIXES = (".c", ".cc", ".cpp", ".h", ".hpp", ".inl")
_PART_OF_THE_STACK = ("opvary", "torch", "ttnn", "numpy")  # these are hashed or versioned with the run


@cache
def sources_of(file: Path) -> set[Path]:
    """The file, all that it imports, and the C++ and data files that any of those name."""
    seen = {file}
    waiting = [file]
    while waiting:
        found = set(_uses(waiting.pop())) - seen
        seen |= found
        waiting += found
    return seen


@cache
def source_hash(file: Path) -> str:
    digests = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in sources_of(file))
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def kernel_files(folders: Sequence[Path]) -> dict[str, str]:
    """A hash of each source file, named within its folder, so that two checkouts compare."""
    prefixes = ["bundled/", "", *(f"folder {place}/" for place in range(2, len(folders) + 1))]
    return {
        f"{prefix}{path.relative_to(folder)}": hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        for prefix, folder in zip(prefixes, [bundled("kernels"), *folders], strict=False)
        for path in sorted([*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")])
        if path.suffix in (".py", *_NATIVE_SUFFIXES) and path.is_file()
    }


def forget_sources() -> None:
    """The files may have been edited since they were hashed."""
    source_hash.cache_clear()
    sources_of.cache_clear()
    _uses.cache_clear()


@cache
def _uses(file: Path) -> list[Path]:
    if file.suffix in _NATIVE_SUFFIXES:
        return list(_native_files(file.parent))
    if file.suffix != ".py":
        return []
    used: list[Path] = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            used += (path for alias in node.names for path in _module_files(alias.name))
        elif isinstance(node, ast.ImportFrom):
            names = [
                ".".join(filter(None, (node.module, name))) for name in ("", *(a.name for a in node.names))
            ]
            for name in names:
                used += (
                    _relative_files(file.parents[node.level - 1], name) if node.level else _module_files(name)
                )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used += _named_files(file.parent, node.value)
    return used


def _native_files(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.suffix in _NATIVE_SUFFIXES and path.is_file())


def _named_files(folder: Path, text: str) -> Iterator[Path]:
    if text.endswith(_NATIVE_SUFFIXES):  # the rest of its path may be computed
        yield from _native_files(folder)
    if text.isprintable() and 0 < len(text.encode()) < 255 and (folder / text).is_file():
        yield folder / text
    if re.fullmatch(r"[\w-]{1,200}\.\w{1,20}", text):  # as in `HERE / "lib" / "tuning.json"`
        below = [*folder.glob(f"[!.]*/{text}"), *folder.glob(f"[!.]*/[!.]*/{text}")]
        yield from filter(Path.is_file, below)


def _relative_files(folder: Path, name: str) -> list[Path]:
    base = folder.joinpath(*name.split("."))
    return [path for path in (base.with_name(f"{base.name}.py"), base / "__init__.py") if path.is_file()]


def _module_files(name: str) -> list[Path]:
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top in _PART_OF_THE_STACK:
        return []
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError, AttributeError):
        return []  # a name within a module, not a module
    return [Path(spec.origin)] if spec and spec.origin and Path(spec.origin).is_file() else []

"""Several runs: their order, and how they were made differently."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opvary.files import parse_json, read_text
from opvary.result.store import INFO_FILE, RESULTS_FILE, RunInfo
from opvary.words import setting_text

_HASH_DIGITS = 12


def in_order(paths: Sequence[Path]) -> list[Path]:
    """The runs at or directly under these paths, by their start; as given if that does not tell."""
    folders: list[Path] = []
    for path in paths:
        path = path.parent if path.name in (INFO_FILE, RESULTS_FILE) else path
        inside = [] if (path / INFO_FILE).exists() else sorted(path.glob(f"*/{INFO_FILE}"))
        folders += [found.parent for found in inside] or [path]
    real = {folder.resolve() for folder in folders if not folder.is_symlink()}
    folders = [folder for folder in folders if not (folder.is_symlink() and folder.resolve() in real)]
    starts = [_started(folder / INFO_FILE) for folder in folders]
    if all(starts) and len(set(starts)) == len(starts):
        return [folder for _, folder in sorted(zip(starts, folders, strict=True))]
    return folders


def _started(path: Path) -> str:
    """Without loading the results. What is wrong with a run is said when it is loaded."""
    info = parse_json(read_text(path), path) if path.is_file() else None
    return str(info.get("started") or "") if isinstance(info, dict) else ""


def differences(old: RunInfo, new: RunInfo) -> dict[str, tuple[Any, Any]]:
    """The versions, options and settings that are not the same, by names such as `versions.ttnn`."""
    before, after = _setup(old), _setup(new)
    return {
        name: (before.get(name), after.get(name))
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    }


def difference_text(name: str, values: tuple[Any, Any]) -> str:
    old, new = ("unset" if value is None else setting_text(value) for value in values)
    if name.endswith("_hash"):  # the JSON has them whole
        old, new = old[:_HASH_DIGITS], new[:_HASH_DIGITS]
    return f"{name}: {old} → {new}"


def _setup(info: RunInfo) -> dict[str, Any]:
    setup: dict[str, Any] = {"target": info.target, "chip": info.chip}
    for part in ("versions", "options", "stack", "environment"):
        setup.update({f"{part}.{name}": value for name, value in getattr(info, part).items()})
    return setup

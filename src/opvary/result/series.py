"""Several runs: their order, and how they were made differently."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opvary.files import parse_json, read_text
from opvary.groups import grouped
from opvary.result.store import INFO_FILE, RESULTS_FILE, RunInfo
from opvary.words import setting_text, some

_HASH_DIGITS = 12
_MAX_FILES = 20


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
    if not all(starts):
        return folders
    return sorted(folders, key=dict(zip(folders, starts, strict=True)).__getitem__)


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
        # An older run lacks a newer switch, and so had it off.
        if before.get(name) != after.get(name)
        and not (_is_off(before.get(name)) and _is_off(after.get(name)))
    }


def _is_off(value: Any) -> bool:
    return value is None or value is False


def kernel_changes(old: RunInfo, new: RunInfo) -> dict[str, str]:
    """Each kernel file that was `changed`, `added` or `removed`. A run of the first release records none."""
    before, after = old.kernel_files, new.kernel_files
    return {
        name: "added" if name not in before else "removed" if name not in after else "changed"
        for name in (sorted({*before, *after}) if before and after else ())
        if before.get(name) != after.get(name)
    }


def what_differs(old: RunInfo, new: RunInfo) -> list[str]:
    files = kernel_changes(old, new)
    lines = [
        f"kernel files {how}: {some(names, _MAX_FILES)}" for how, names in grouped(files, files.get).items()
    ]
    return lines + [difference_text(*item) for item in differences(old, new).items()]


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

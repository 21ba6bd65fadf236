"""The surveys of ttnn's releases: the bundled ones, and that of the installed ttnn.

A survey lists a release's operations, config classes and enums. `introspection.survey` makes one from an imported
ttnn. A process that must not import ttnn gets it from a child process, once, and then from `OPVARY_HOME`.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from opvary.cleanup import ScratchFolder

# The first file is a whole survey. Each later one has only what differs from the one before it.
BUNDLED_FILES = tuple(
    Path(__file__).with_name(name) for name in ("signatures.json", "signatures-0.81.1.json")
)
_SECTIONS = ("aliases", "enums", "classes", "ops")
_SURVEY_SECONDS = 300
_IN_CHILD = "OPVARY_SURVEYING_TTNN"  # importing ttnn may import opvary, which must not start another child
_SURVEY_PROGRAM = """
import json, os, pathlib, sys
import ttnn
from opvary.ttnn_api.introspection import survey
pathlib.Path(sys.argv[1]).write_text(json.dumps(survey(ttnn)))
os._exit(0)
"""

# `ttnn` is the version. `enums` and `classes` give each one's path under ttnn. `ops` and `aliases` are keyed by full name.
Survey = dict[str, Any]


def from_file_form(raw: dict[str, Any], earlier: Survey | None = None) -> Survey:
    """Return the survey in a bundled file. With `earlier`, the file holds only the changes to that survey."""
    ops = {f"ttnn.{name}": group["takes"] for group in raw["ops"] for name in group["names"].split()}
    given = raw | {"ops": ops}
    removed = raw.get("removed", ())
    survey = {"ttnn": raw["ttnn"]}
    for section in _SECTIONS:
        kept = {name: entry for name, entry in (earlier or given)[section].items() if name not in removed}
        survey[section] = kept | given[section]
    return survey


def to_file_form(survey: Survey, earlier: Survey) -> dict[str, Any]:
    """Return what a bundled file holds of a survey: its changes, with the ops of one signature in a group."""
    changed = {
        section: {
            name: entry for name, entry in survey[section].items() if entry != earlier[section].get(name)
        }
        for section in _SECTIONS
    }
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, signatures in changed["ops"].items():
        groups.setdefault(tuple(signatures), []).append(name.removeprefix("ttnn."))
    return {
        "ttnn": survey["ttnn"],
        "removed": [
            name for section in _SECTIONS for name in earlier[section] if name not in survey[section]
        ],
        **changed,
        "ops": [{"names": " ".join(names), "takes": list(takes)} for takes, names in groups.items()],
    }


@cache
def bundled_surveys() -> tuple[Survey, ...]:
    """Return the surveys that come with opvary, the oldest first."""
    surveys: list[Survey] = []
    for path in BUNDLED_FILES:
        raw = json.loads(path.read_text(encoding="utf-8"))
        surveys.append(from_file_form(raw, surveys[-1] if surveys else None))
    return tuple(surveys)


@cache
def stored_survey() -> Survey | None:
    """Return the survey of the ttnn that this Python would import, or None if there is none that imports."""
    if _IN_CHILD in os.environ:
        return None
    try:
        spec = importlib.util.find_spec("ttnn")
    except ValueError:  # the `model` target has replaced ttnn in this process
        return None
    if spec is None or spec.origin is None:
        return None
    package = Path(spec.origin).resolve().parent
    # Only a wheel has its metadata beside it. A source build keeps its version when its code changes.
    wheels = [wheel.version for wheel in metadata.distributions(name="ttnn", path=[str(package.parent)])]
    for survey in bundled_surveys():
        if wheels == [survey["ttnn"]] and (package / "tt_metal").is_dir():
            return survey
    return _cached_survey(package)


def _cached_survey(package: Path) -> Survey | None:
    """Return the survey of the ttnn in this folder. It is made again when ttnn's bindings or opvary change."""
    from opvary.files import home, write_atomically  # the Python of a captured program may lack its imports

    files = [*package.glob("*.so"), package / "__init__.py", Path(__file__).with_name("introspection.py")]
    stamp = [
        (str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(files) if path.exists()
    ]
    cache_file = home() / "signatures" / f"{hashlib.sha256(repr(stamp).encode()).hexdigest()[:12]}.json"
    with suppress(OSError, ValueError):
        return dict(json.loads(cache_file.read_text(encoding="utf-8")))
    text = _survey_in_child(package)
    if text is None:
        return None
    with suppress(OSError):  # a read-only home only costs time
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(cache_file, text)
    return dict(json.loads(text))


def _survey_in_child(package: Path) -> str | None:
    """Import ttnn in another process, and return its survey as JSON. A worker reports why an import fails."""
    paths = [str(package.parent), str(Path(__file__).parents[2])]
    program = f"import sys; sys.path[:0] = {paths!r}{_SURVEY_PROGRAM}"
    with ScratchFolder() as folder:  # ttnn writes into the current folder
        output = folder / "survey.json"
        try:
            command = [sys.executable, "-c", program, str(output)]
            variables = os.environ | {_IN_CHILD: "1"}
            subprocess.run(
                command, cwd=folder, env=variables, capture_output=True, timeout=_SURVEY_SECONDS, check=True
            )
            return output.read_text()
        except (OSError, subprocess.SubprocessError):
            return None

"""Released import paths whose modules have moved."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# Under `opvary.`, old path to new. A package brings its modules along, unless they have their own row.
MOVED = {
    "catalog": "ops",
    "verdict.banded": "ops.banded",
    "runner.batch": "api.running",
    "plugin.plan": "api.plan",
    "plugin.recorder": "plugin.controller",
    "triage.constraints": "ops.constraints",
    #
    "reports.cause": "result.cause",
    "reports.triage_file": "formats.triage_file",
    "reports.collector": "memory",
    "reports.coverage_export": "export",
    "reports.coverage_keys": "formats.kernel_keys",
    "reports.coverage_names": "formats.op_names",
    "reports.known_draft": "reports.known.draft",
    "reports.known_file": "formats.known_file",
    "reports.merge": "result.merge",
    "reports.output": "cli.output",
    "reports.page_data": "reports.page.data",
    "reports.score_markdown": "reports.score.markdown",
    "reports.summary": "reports.score.terminal",
    **{f"reports.{name}": f"reports.regressions.{name}" for name in ("baseline", "compare", "diff")},
    **{f"reports.{name}": f"reports.regressions.{name}" for name in ("diff_text", "history", "history_text")},
    #
    "triage.ladder": "bringup.ladder",
    "triage.probing": "triage.features",
    "triage.repro": "repro",
    "triage.selftest": "selftest",
    #
    "triage.explore": "explore",
    **{f"triage.{name}": f"search.{name}" for name in ("errors", "mutation", "patterns")},
    **{f"triage.explore.{name}": f"search.{name}" for name in ("arguments", "bench", "seeds")},
    "triage.explore.elements": "verdict.elements",
    **{f"triage.{name}": f"search.{name}" for name in ("shrink", "signature", "slots")},
}


def _new_path(path: str) -> str | None:
    old, rest = path.removeprefix("opvary."), ""
    while old and old not in MOVED:
        old, _, last = old.rpartition(".")
        rest = f".{last}{rest}"
    return f"opvary.{MOVED[old]}{rest}" if old else None


class _OldPaths(MetaPathFinder, Loader):
    """An old path gives the very module of the new one, so classes and patches are shared."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        new = _new_path(fullname) if fullname.startswith("opvary.") else None
        return ModuleSpec(fullname, self, loader_state=new) if new and find_spec(new) else None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)


def keep_old_paths() -> None:
    sys.meta_path.insert(0, _OldPaths())

"""Count what each check caught in a self-test, and print the tables."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from opvary.data.result import RIGHT, Result
from opvary.diagnose.selftest.detectors import DETECTORS
from opvary.diagnose.selftest.faults import Fault
from opvary.diagnose.selftest.faulty_kernels import CHECKS, Detection
from opvary.reports import formatting
from opvary.reports.layout import Terminal
from opvary.runner.trial import Trial

_REQUIRED_SHARE_OF_INJECTED = 0.98
_REQUIRED_SHARE_OF_KERNELS = 0.92
_TOTAL = "cases"


@dataclass
class DetectionCounts:
    """The results of a self-test. Each counter holds the number of cases and the alarms of each check."""

    by_kind: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    sound: Counter[str] = field(default_factory=Counter)
    faulty_kernels: Counter[str] = field(default_factory=Counter)
    missed_kernels: list[str] = field(default_factory=list)
    imprecise: int = 0  # of the sound results
    missed: list[str] = field(default_factory=list)
    false_alarms: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # kernels that did not work to begin with

    def add_injected(self, fault: Fault | None, trial: Trial) -> None:
        result = trial.result
        if fault is None:
            if result.outcome not in RIGHT:
                self._leave_out(result)
        elif "opvary" not in _count_alarms(self.by_kind[fault.kind], trial):
            self.missed.append(f"{_case_text(result)}: {fault.kind}: {fault.name} ({result.outcome})")

    def add_faulty_kernel(self, detection: Detection) -> None:
        self.faulty_kernels.update([_TOTAL, *detection.caught_by])
        if "opvary" not in detection.caught_by:
            self.missed_kernels.append(detection.name)
        for result in detection.sound_failures:
            self._leave_out(result)

    def _leave_out(self, result: Result) -> None:
        self.left_out.append(
            f"{_case_text(result)}: {result.outcome}: {formatting.first_line(result.message)}"
        )

    def add_sound(self, trial: Trial) -> None:
        self.imprecise += trial.result.outcome == "imprecise"
        if "opvary" in _count_alarms(self.sound, trial):
            self.false_alarms.append(f"{trial.result.variation()}: {trial.result.message}")

    @property
    def faults(self) -> Counter[str]:
        return sum(self.by_kind.values(), Counter())

    @property
    def is_good(self) -> bool:
        """Whether opvary caught enough faults, with no false alarm and no case left out."""
        required = (
            (self.faults, _REQUIRED_SHARE_OF_INJECTED),
            (self.faulty_kernels, _REQUIRED_SHARE_OF_KERNELS),
        )
        has_caught = all(counter["opvary"] >= share * counter[_TOTAL] for counter, share in required)
        return has_caught and not self.false_alarms and not self.left_out

    def to_json(self) -> dict[str, Any]:
        def counts(counter: Counter[str]) -> dict[str, int]:
            return {name: counter[name] for name in (_TOTAL, *DETECTORS)}

        return {
            "faulty_kernels_caught": {name: self.faulty_kernels[name] for name in (_TOTAL, *CHECKS)},
            "faulty_kernels_missed": self.missed_kernels,
            "caught": counts(self.faults),
            "caught_by_kind": {kind: counts(counter) for kind, counter in self.by_kind.items()},
            "false_alarms": counts(self.sound),
            "sound_but_imprecise": self.imprecise,
            "opvary_missed": self.missed,
            "opvary_false_alarms": self.false_alarms,
            "left_out": self.left_out,
        }

    def write(self, terminal: Terminal, target: str, source: str) -> None:
        if self.faulty_kernels:
            terminal.heading(f"Kernels with a mistake in their logic, caught on {target}")
            terminal.table(
                _header(CHECKS), [_row("Faulty kernels", self.faulty_kernels, CHECKS)], styles=["bold"]
            )
        if self.by_kind:
            terminal.heading(f"Faults caught, of those injected into working kernels on {target}")
            rows = [_row(kind, counter, DETECTORS, share=False) for kind, counter in self.by_kind.items()]
            total = _row("All faults", self.faults, DETECTORS)
            terminal.table(_header(DETECTORS), [*rows, total], styles=[""] * len(rows) + ["bold"])
        if self.sound:
            terminal.heading(f"False alarms, on sound results recorded from {source}")
            terminal.table(
                _header(DETECTORS), [_row("Sound results", self.sound, DETECTORS)], styles=["bold"]
            )
            terminal.line(f"opvary calls {self.imprecise} of them imprecise, which passes and is listed.")
        lists = {
            "Faulty kernels that opvary missed": self.missed_kernels,
            "Faults that opvary missed": self.missed,
            "False alarms of opvary": self.false_alarms,
            "Left out, because the kernel does not work without a fault": self.left_out,
        }
        for title, lines in lists.items():
            if lines:
                terminal.heading(title, style="warn")
            for line in lines:
                terminal.item(line)


def _case_text(result: Result) -> str:
    return f"{result.op} {formatting.shapes_text(result)}"


def _header(checks: Iterable[str]) -> list[str]:
    return ["", "Cases", *(name.replace(" ", "\N{NO-BREAK SPACE}") for name in checks)]


def _row(name: str, counter: Counter[str], checks: Iterable[str], share: bool = True) -> list[str]:
    total = counter[_TOTAL]
    cells = [
        f"{counter[check]} ({counter[check] / total:.1%})" if share else str(counter[check])
        for check in checks
    ]
    return [name, str(total), *cells]


def _count_alarms(counter: Counter[str], trial: Trial) -> list[str]:
    """Add the trial to the counter, and return the checks that reject it."""
    alarms = [name for name, is_alarmed in DETECTORS.items() if is_alarmed(trial)]
    counter.update([_TOTAL, *alarms])
    return alarms

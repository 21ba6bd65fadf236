"""The counts of a selftest, and its table."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from opvary.reports import wording
from opvary.reports.layout import Terminal
from opvary.result import RIGHT
from opvary.runner.trial import Trial
from opvary.selftest.detectors import DETECTORS
from opvary.selftest.faults import Fault

_WANTED_SHARE = 0.98
_TOTAL = "cases"


@dataclass
class Tally:
    by_kind: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    sound: Counter[str] = field(default_factory=Counter)
    imprecise: int = 0  # of the sound results
    missed: list[str] = field(default_factory=list)
    false_alarms: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # kernels that did not work to begin with

    def add_injected(self, fault: Fault | None, trial: Trial) -> None:
        result = trial.result
        case = f"{result.op} {wording.shapes_text(result)}"
        if fault is None:
            if result.outcome not in RIGHT:
                self.left_out.append(f"{case}: {result.outcome}: {wording.first_line(result.message)}")
        elif "opvary" not in _count(self.by_kind[fault.kind], trial):
            self.missed.append(f"{case}: {fault.kind}: {fault.name} ({result.outcome})")

    def add_sound(self, trial: Trial) -> None:
        self.imprecise += trial.result.outcome == "imprecise"
        if "opvary" in _count(self.sound, trial):
            self.false_alarms.append(f"{trial.result.variation()}: {trial.result.message}")

    @property
    def faults(self) -> Counter[str]:
        return sum(self.by_kind.values(), Counter())

    @property
    def is_good(self) -> bool:
        caught, total = self.faults["opvary"], self.faults[_TOTAL]
        return total > 0 and caught >= _WANTED_SHARE * total and not self.false_alarms and not self.left_out

    def to_json(self) -> dict[str, Any]:
        def counts(counter: Counter[str]) -> dict[str, int]:
            return {name: counter[name] for name in (_TOTAL, *DETECTORS)}

        return {
            "caught": counts(self.faults),
            "caught_by_kind": {kind: counts(counter) for kind, counter in self.by_kind.items()},
            "false_alarms": counts(self.sound),
            "sound_but_imprecise": self.imprecise,
            "opvary_missed": self.missed,
            "opvary_false_alarms": self.false_alarms,
            "left_out": self.left_out,
        }

    def write(self, terminal: Terminal, target: str, source: str) -> None:
        def row(name: str, counter: Counter[str], share: bool = True) -> list[str]:
            total = max(counter[_TOTAL], 1)
            cells = [
                f"{counter[it]} ({counter[it] / total:.1%})" if share else str(counter[it])
                for it in DETECTORS
            ]
            return [name, str(counter[_TOTAL]), *cells]

        header = ["", "Cases", *(name.replace(" ", "\N{NO-BREAK SPACE}") for name in DETECTORS)]
        terminal.heading(f"Faults caught, of those injected into working kernels on {target}")
        rows = [row(kind, counter, share=False) for kind, counter in self.by_kind.items()]
        terminal.table(header, [*rows, row("All faults", self.faults)], styles=[""] * len(rows) + ["bold"])
        terminal.heading(f"False alarms, on sound results recorded from {source}")
        terminal.table(header, [row("Sound results", self.sound)], styles=["bold"])
        terminal.line(f"opvary calls {self.imprecise} of them imprecise, which passes and is listed.")
        lists = {
            "Faults that opvary missed": self.missed,
            "False alarms of opvary": self.false_alarms,
            "Left out, because the kernel does not work without a fault": self.left_out,
        }
        for title, lines in lists.items():
            if lines:
                terminal.heading(title, style="warn")
            for line in lines:
                terminal.item(line)


def _count(counter: Counter[str], trial: Trial) -> list[str]:
    alarms = [name for name, is_alarmed in DETECTORS.items() if is_alarmed(trial)]
    counter.update([_TOTAL, *alarms])
    return alarms

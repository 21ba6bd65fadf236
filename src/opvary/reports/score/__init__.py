"""The score table's metrics, by op and by model."""

from collections.abc import Iterable
from dataclasses import dataclass

from opvary.groups import grouped
from opvary.reports.wording import NO_CORRELATION, gain_text, is_uncorrelated
from opvary.result import FAILING, RIGHT, Result
from opvary.result.messages import pcc_text

COVERAGE_COLUMNS = ("Input Variations", "Converted", "Removed", "Fallback", "Completed", "Score")
ACCURACY_COLUMNS = ("Right", "Imprecise", "Failing", "Lowest PCC", "Worst gain")
COLUMNS = COVERAGE_COLUMNS + ACCURACY_COLUMNS
_SOUND = RIGHT | {"accepted"}


@dataclass(slots=True)
class Score:
    """One row of the table. `score` says what ran; `right` says what gave the right values."""

    name: str
    variations: int = 0
    converted: int = 0  # ran on the device, right or not
    removed: int = 0  # needed no device op
    fallback: int = 0
    right: int = 0
    imprecise: int = 0
    failing: int = 0
    lowest_pcc: float | None = None
    worst_gain: float | None = None  # the furthest from 1
    accepted: int = 0
    unjudged: int = 0
    known: int = 0  # of the failing
    uncorrelated: int = 0  # wrong, with no PCC to show it

    def add(self, result: Result) -> None:
        outcome = result.outcome
        self.variations += 1
        if outcome in _SOUND and not result.device_ops:
            self.removed += 1
        elif outcome in _SOUND or outcome in ("wrong", "unjudged"):
            self.converted += 1
        self.fallback += outcome in ("fallback", "no_kernel")
        self.right += outcome == "pass"
        self.imprecise += outcome == "imprecise"
        self.failing += outcome in FAILING
        self.accepted += outcome == "accepted"
        self.unjudged += outcome == "unjudged"
        self.known += outcome in FAILING and result.known is not None
        self.uncorrelated += is_uncorrelated(result)
        self._add_metrics(result.pcc, result.gain)
        if result.probe and outcome == "wrong":
            self._add_metrics(result.deciding.pcc, result.deciding.gain)

    def _add_metrics(self, pcc: float | None, gain: float | None) -> None:
        if pcc is not None and (self.lowest_pcc is None or pcc < self.lowest_pcc):
            self.lowest_pcc = pcc
        if gain is not None and (self.worst_gain is None or abs(gain - 1) > abs(self.worst_gain - 1)):
            self.worst_gain = gain

    @property
    def score(self) -> float:
        return (self.converted + self.removed) / self.variations if self.variations else 0.0

    @property
    def completed(self) -> str:
        return "✅" if self.score == 1 else "🚧" if self.score else "✘"

    def cells(self) -> list[str]:
        """The name, then a text for each of COLUMNS. A partial score never reads as 0.00 or 1.00."""
        score = min(max(self.score, 0.01), 0.99) if 0 < self.score < 1 else self.score
        return [
            self.name,
            *map(str, (self.variations, self.converted, self.removed, self.fallback)),
            self.completed,
            f"{score:.2f}",
            *map(str, (self.right, self.imprecise, self.failing)),
            NO_CORRELATION if self.uncorrelated else pcc_text(self.lowest_pcc),
            gain_text(self.worst_gain),
        ]

    def by_column(self) -> dict[str, str]:
        return dict(zip(COLUMNS, self.cells()[1:], strict=True))

    def share_text(self, part: int) -> str:
        """Only all is 100 %, and only none is 0 %."""
        if part in (0, self.variations):
            return "100 %" if part else "0 %"
        return f"{min(max(100 * part / self.variations, 0.1), 99.9):.1f} %"

    def good(self, target: str) -> tuple[int, str]:
        """How many cases are as good as this target can show, and the word for that."""
        return (self.accepted, "accepted") if target == "dry" else (self.right, "right")

    def answer(self, target: str) -> str:
        """Such as `96.7 % right (29 of 30), 1 failing`."""
        good, word = self.good(target)
        others = {"imprecise": self.imprecise, "unjudged": self.unjudged}
        others["skipped"] = self.variations - self.right - self.accepted - self.failing - sum(others.values())
        parts = [
            f"{self.share_text(good)} {word} ({good:,} of {self.variations:,})",
            f"{self.failing:,} failing" + (f" ({self.known:,} known)" if self.known else ""),
        ]
        parts += [f"{n:,} {name}" for name, n in others.items() if n]
        return ", ".join(parts)


def total(results: Iterable[Result], name: str = "Total") -> Score:
    score = Score(name)
    for result in results:
        score.add(result)
    return score


def by_op(results: Iterable[Result]) -> list[Score]:
    return [total(cases, op) for op, cases in sorted(grouped(results, lambda result: result.op).items())]


def by_model(results: Iterable[Result]) -> list[Score]:
    """A variation that several models use counts for each of them."""
    uses = grouped(((model, result) for result in results for model in result.models), lambda use: use[0])
    return [total((result for _, result in uses[model]), model) for model in sorted(uses)]

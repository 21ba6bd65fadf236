"""A series of runs: the trend, the run in which each regression began, and the cases that flip."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from opvary.reports import score
from opvary.reports.regressions.compare import accuracy_change, outcome_change
from opvary.reports.regressions.diff import Change
from opvary.reports.score import Score
from opvary.result import FAILING, RIGHT, Result, Run, RunInfo


@dataclass(frozen=True)
class Point:
    """One run of the trend."""

    name: str
    info: RunInfo
    score: Score


@dataclass(slots=True)
class Track:
    """One case through the runs. A run that lacks it, or did not run it, says nothing about it."""

    last: Result
    last_seen: int
    first_right: Result | None = None
    outcomes: dict[int, str] = field(default_factory=dict)  # by the run's place
    turns: int = 0  # how often it went from better to worse, or back
    direction: str | None = None
    flaky: bool = False  # within one run, by its retry
    last_good: tuple[int, Result] | None = None  # set while the case stands regressed
    first_bad: int = 0
    probed: tuple[int, Result] | None = None  # the latest result on more than the first probe

    def add(self, place: int, result: Result) -> None:
        """A quick run says nothing of what only a further probe shows."""
        if self.last.probe and result.outcome in RIGHT and not result.probes:
            return
        before = (self.last_seen, self.last)
        if result.probe and self.probed and self.last.outcome in RIGHT and not self.last.probes:
            before = self.probed
        if result.probes:
            self.probed = (place, result)
        kind = outcome_change(before[1], result)
        if kind in ("regressions", "fixes") and kind != self.direction:
            self.turns += 1
            self.direction = kind
        if kind == "regressions" and self.last_good is None:
            self.last_good, self.first_bad = before, place
        elif self.last_good and outcome_change(self.last_good[1], result) != "regressions":
            self.last_good = None
        if self.first_right is None and result.outcome in RIGHT:
            self.first_right = result
        self.flaky |= result.retry == "flaky"
        self.outcomes[place] = result.outcome
        self.last, self.last_seen = result, place


@dataclass(frozen=True)
class History:
    points: list[Point]
    tracks: list[Track]

    def first_bad(self) -> dict[tuple[int, int], list[Change]]:
        """Cases that stand regressed, by the places of their last good run and their first bad one."""
        found: dict[tuple[int, int], list[Change]] = defaultdict(list)
        for track in self.tracks:
            if track.last_good:
                found[track.last_good[0], track.first_bad].append(Change(track.last_good[1], track.last))
        return dict(sorted(found.items(), reverse=True))

    def standing(self) -> list[Change]:
        """The last run's failures that no earlier run had right, on the same probes."""
        latest = (
            track for track in self.tracks if track.last_seen == len(self.points) - 1 and not track.last_good
        )
        return [Change(None, track.last) for track in latest if track.last.outcome in FAILING]

    def flips(self) -> list[Track]:
        flipping = [track for track in self.tracks if track.turns > 1 or track.flaky]
        return sorted(flipping, key=lambda track: -track.turns)

    def drift(self) -> list[Change]:
        """Since each case's first right result, which shows a slide too slow for any one night's diff."""
        changes = [Change(track.first_right, track.last) for track in self.tracks]
        return [c for c in changes if c.old and c.new and accuracy_change(c.old, c.new) == "drift"]


def history_of(runs: Iterable[Run]) -> History:
    """`runs` come oldest first, and are needed only one at a time."""
    points: list[Point] = []
    tracks: dict[str, Track] = {}
    for place, run in enumerate(runs):
        name = run.path.resolve().name if run.path else f"run {place + 1}"
        points.append(Point(name, run.info, score.total(run.results, name)))
        for result in run.results:
            if result.outcome != "not_run":
                tracks.setdefault(result.id, Track(result, place)).add(place, result)
    return History(points, [tracks[name] for name in sorted(tracks)])

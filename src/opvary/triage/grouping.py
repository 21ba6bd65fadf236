"""Sorting failures into groups that each have one cause. Nothing here imports torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from statistics import median

from opvary import groups as sorting
from opvary.result import Result
from opvary.result.cause import cause_of
from opvary.search import signature as names
from opvary.search.signature import Pattern, Signature, subject_of
from opvary.triage.features import ELEMENTS, OUTPUT_ELEMENTS, Features
from opvary.triage.rules import Rule, is_telling, rules_for
from opvary.triage.symptoms import Failure

_MAX_CASES = 400  # on each side of a rule; more say nothing new
_FEW = 16  # so few elements may come out right by chance
_SPECIFIC = (
    names.NAN_TO_INF,
    names.EDGE,
    names.ONE_TILE,
    names.ONE_CHANNEL,
    names.TRANSPOSED,
    names.SHIFTED,
    names.SATURATION,
    *names.EFFECTS.values(),
)


@dataclass
class Group:
    failures: list[Failure]
    signature: Signature
    unsteady: str | None = None

    @property
    def results(self) -> list[Result]:
        return [failure.result for failure in self.failures]

    @property
    def outcome(self) -> str:
        return self.signature.outcome

    @property
    def pattern(self) -> Pattern | None:
        return self.signature.pattern

    @property
    def subjects(self) -> list[str]:
        return list(dict.fromkeys(map(subject_of, self.ops)))

    @property
    def ops(self) -> list[str]:
        return [op for op, _ in Counter(result.op for result in self.results).most_common()]

    @property
    def calls(self) -> Counter[str]:
        """By model."""
        total: Counter[str] = Counter()
        for result in self.results:
            total.update(result.calls or dict.fromkeys(result.models, 1))
        return total

    def share(self, pattern: Pattern) -> float:
        """Of its cases that fit the pattern."""
        return sum(failure.fits(pattern) for failure in self.failures) / len(self.failures)

    @property
    def device_ops(self) -> set[str]:
        """Those that every case ran."""
        return set.intersection(*(set(result.device_ops) for result in self.results))


class Evidence:
    """The cases of a run on either side of a group's boundary."""

    def __init__(self, results: Iterable[Result], describe: Callable[[Result], Features]) -> None:
        self._describe = describe
        self._features: dict[str, Features] = {}
        passed = (it for it in results if it.outcome in ("pass", "imprecise", "accepted"))
        self._passed = sorting.grouped(passed, lambda it: subject_of(it.op))

    def features(self, result: Result) -> Features:
        if result.id not in self._features:
            self._features[result.id] = self._describe(result)
        return self._features[result.id]

    def failing(self, group: Group) -> list[Result]:
        return _thinned(group.results)

    def passing(self, group: Group) -> list[Result]:
        results = [
            it for op in group.subjects for it in self._passed.get(op, ()) if it.outcome != group.outcome
        ]
        return list(filter(self.proves_a_pass(group), _thinned(results)))

    def proves_a_pass(self, group: Group) -> Callable[[Result], bool]:
        """A wrong kernel may get a few elements, or an output of zeros, right by chance."""

        def is_slight(result: Result) -> bool:
            features = self.features(result)
            size = features.get(OUTPUT_ELEMENTS) or features.get(ELEMENTS) or _FEW
            return size < _FEW or (result.gain is None and result.outcome != "accepted")

        failing = self.failing(group)
        if group.pattern is None or 2 * sum(map(is_slight, failing)) > len(failing):
            return lambda _: True
        return lambda result: not is_slight(result)

    def rule(self, group: Group, *, telling: bool = False) -> Rule | None:
        failing, passing = self.described(self.failing(group)), self.described(self.passing(group))
        rules = rules_for(failing, passing)
        return next((it for it in rules if not telling or is_telling(it, len(failing), len(passing))), None)

    def described(self, results: Iterable[Result]) -> list[Features]:
        return list(map(self.features, results))


def _thinned(results: list[Result]) -> list[Result]:
    return results[:: len(results) // _MAX_CASES + 1]


def grouped(failures: Sequence[Failure], evidence: Evidence) -> list[Group]:
    """In rank order: by the models that each group blocks, then by their calls."""
    buckets = sorting.grouped(sorted(failures, key=lambda it: it.result.id), _bucket)
    pieces = [piece for bucket in buckets.values() for piece in _split(bucket, evidence)]
    groups: list[Group] = []
    for piece in sorted(pieces, key=lambda it: -len(it.failures)):
        kin = next((at for at, group in enumerate(groups) if _have_one_cause(group, piece, evidence)), None)
        if kin is None:
            groups.append(piece)
        else:
            groups[kin] = _joined(groups[kin], piece)
    return sorted(groups, key=lambda it: (-len(it.calls), -it.calls.total(), -len(it.failures), it.ops))


def _bucket(failure: Failure) -> tuple[object, ...]:
    result = failure.result
    if failure.unsteady == "board":
        return "board", result.board
    if failure.patterns:
        return result.outcome, subject_of(result.op), failure.unsteady is not None
    return result.outcome, subject_of(result.op), cause_of(result)


def _split(bucket: list[Failure], evidence: Evidence) -> Iterator[Group]:
    first = bucket[0]
    if first.unsteady == "board":
        commonest = Counter(it.result.outcome for it in bucket).most_common(1)[0][0]
        yield Group(bucket, Signature(commonest), "board")
    elif not first.patterns:
        yield Group(bucket, Signature(first.result.outcome, cause_of(first.result)))
    elif first.unsteady:
        kind = "order" if any(it.unsteady == "order" for it in bucket) else "flaky"
        yield Group(bucket, Signature(first.result.outcome, None, Pattern(names.UNNAMED)), kind)
    else:
        yield from _with_strays_placed(_with_amounts_joined(_by_pattern(bucket)), evidence)


def _by_pattern(failures: list[Failure]) -> list[Group]:
    """The pattern that fits the most cases takes them all, since a small case fits several."""
    groups = []
    while failures:
        best = _widest(failures) or failures[0].patterns[0]
        taken = [failure for failure in failures if failure.fits(best)]
        groups.append(Group(taken, Signature(taken[0].result.outcome, None, _typical(best, taken))))
        failures = [failure for failure in failures if not failure.fits(best)]
    return groups


def _widest(failures: list[Failure]) -> Pattern | None:
    """Of the named patterns that some case shows, the one that fits the most."""
    sample = failures[:: len(failures) // _MAX_CASES + 1]
    ranks: dict[Pattern, int] = {}
    for failure in failures:
        for rank, pattern in enumerate(failure.patterns):
            if (
                pattern.is_shown
                and pattern.name != names.UNNAMED
                and (pattern.amount is None or len(ranks) < 50)
            ):
                ranks[pattern] = min(rank, ranks.get(pattern, rank))
    if not ranks and len(failures) > 2:  # but so many would not fit one amount by chance
        amounts = [it for it in failures[0].patterns if it.amount is not None]
        ranks = {it: 0 for it in amounts if all(failure.fits(it) for failure in failures)}
    return max(ranks, key=lambda it: (sum(f.fits(it) for f in sample), -ranks[it], -it.margin), default=None)


def _joined(first: Group, second: Group) -> Group:
    """Named after the pattern that fits the most of both."""
    failures = first.failures + second.failures
    if first.pattern is None or second.pattern is None:
        return replace(first, failures=failures)

    def share(pattern: Pattern) -> float:
        """A gain of 1.03 says more than a gain, and that more than no name."""
        weight = 0.5 if pattern.name == names.UNNAMED else 1 if pattern.amount is None else 1.25
        return weight * sum(failure.fits(pattern) for failure in failures)

    patterns = (first.pattern, second.pattern, Pattern(first.pattern.name), Pattern(second.pattern.name))
    return Group(failures, replace(first.signature, pattern=max(patterns, key=share)), first.unsteady)


def _typical(pattern: Pattern, failures: list[Failure]) -> Pattern:
    if pattern.amount is None:
        return pattern
    fits = [next(it for it in failure.patterns if pattern.matches(it)) for failure in failures]
    return replace(
        pattern, amount=median(it.amount or 0 for it in fits), margin=median(it.margin for it in fits)
    )


def _with_amounts_joined(groups: list[Group]) -> list[Group]:
    """Within one op, many different gains are one fault whose gain varies; two sharp ones are two."""
    for name in (names.GAIN, names.OFFSET):
        alike = [group for group in groups if group.pattern and group.pattern.name == name]
        if len(alike) < 2 or (len(alike) == 2 and all(len(group.failures) > 2 for group in alike)):
            continue
        groups = [reduce(_joined, alike), *(group for group in groups if group not in alike)]
    return groups


def _with_strays_placed(groups: list[Group], evidence: Evidence) -> Iterator[Group]:
    """One fault may look different at different shapes. Its boundary then gives it away."""
    main, *rest = sorted(groups, key=lambda it: -len(it.failures))
    for group in rest:
        if _is_stray(group, main, evidence):
            main = _joined(main, group)
        else:
            yield group
    yield main


def _is_stray(group: Group, main: Group, evidence: Evidence) -> bool:
    kinds = {it.pattern.name for it in (main, group) if it.pattern}
    joint = replace(main, failures=main.failures + group.failures)
    rule, own = evidence.rule(joint, telling=True), evidence.rule(main)
    if rule and own and rule.cost <= own.cost + 0.3:
        # What NaN and inf turn into is another matter, unless both meet the very same boundary.
        return not kinds & set(names.SPECIAL) or str(rule) == str(evidence.rule(group, telling=True))
    if names.UNNAMED not in kinds or kinds & set(names.SPECIAL) or evidence.rule(main, telling=True):
        return False
    ours, theirs = (evidence.described(evidence.failing(side)) for side in (group, main))
    return not any(is_telling(it, len(ours), len(theirs)) for it in rules_for(ours, theirs))


def _have_one_cause(group: Group, piece: Group, evidence: Evidence) -> bool:
    kinds = [(it.outcome, it.signature.cause, it.unsteady) for it in (group, piece)]
    if kinds[0] != kinds[1] or group.unsteady == "board" or set(group.subjects) & set(piece.subjects):
        return False
    if group.signature.cause and group.outcome not in ("crash", "hang", "wrong"):
        return True  # the message names the cause
    if group.pattern and piece.pattern and not _look_alike(group, piece):
        return False
    joint = replace(group, failures=group.failures + piece.failures)
    rules = [evidence.rule(it, telling=True) for it in (group, piece)]
    tests = [rule and [(it.test, it.given) for it in rule.conditions] for rule in rules]
    if tests[0] and tests[0] == tests[1]:  # one boundary, though each op has its own name for the size
        return True
    joint_rule = evidence.rule(joint)
    simplest = min((len(rule.conditions) for rule in rules if rule), default=None)
    if simplest is not None:
        return joint_rule is not None and len(joint_rule.conditions) <= simplest
    looks = [it.pattern for it in (group, piece) if it.pattern]
    if len({it.name for it in looks}) > 1:  # a narrow output of zeros is also a lost last tile
        if any(_is_specific(it) and joint.share(it) == 1 for it in looks):
            return joint_rule is not None
    elif all(map(_is_specific, looks)) or (group.device_ops and group.device_ops == piece.device_ops):
        return True
    # Where an op never passes, a rule would only tell its cases from those of the other op.
    return all(map(evidence.passing, (group, piece))) and evidence.rule(joint, telling=True) is not None


def _look_alike(first: Group, second: Group) -> bool:
    ours, theirs = first.pattern, second.pattern
    assert ours is not None and theirs is not None
    if ours.name == theirs.name:  # a gain that varies is not a fixed one
        return ours.matches(theirs) and (ours.amount is None) == (theirs.amount is None)
    shares = {ours: second.share(ours), theirs: first.share(theirs)}
    # Each op may have another mix of the shapes at which one fault takes either look.
    return min(shares.values()) >= 0.2 or any(_is_specific(it) and shares[it] == 1 for it in shares)


def _is_specific(pattern: Pattern) -> bool:
    """So much that two ops would hardly show it for different reasons."""
    return pattern.amount is not None or pattern.name in _SPECIFIC

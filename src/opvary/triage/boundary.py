"""Finding what separates failing from passing cases, and putting it to the test with new ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opvary.ops.cost import cost
from opvary.result import Result
from opvary.search.mutation import bulk, resized, sizes, with_args
from opvary.search.slots import slots_of
from opvary.triage.features import Features
from opvary.triage.grouping import Evidence, Group
from opvary.triage.probing import Probes, measured_features, neighbours
from opvary.triage.rules import Condition, Rule, roundest, rules_for
from opvary.variation import Variation

_RIVALS = 40
_CONFIRMATIONS = 3  # new cases on each side
_MAX_OPS = 4
_OPEN_PROBES = 12  # where nothing passes yet


@dataclass(frozen=True)
class Boundary:
    rule: Rule | None
    smallest: Result  # of all the failing cases that were run
    failed: int = 0  # new cases that failed as the rule foretold
    passed: int = 0
    nearest_pass: Variation | None = None


def find_boundary(group: Group, evidence: Evidence, probes: Probes, shrunk: Result) -> Boundary:
    search = _Search(group, evidence, probes, shrunk.variation())
    search.look_for_a_pass()
    rule, outcomes = None, [0, 0]
    while rules := search.rules():
        rule, outcomes = rules[0], [0, 0]
        if probes.left > 2 * _CONFIRMATIONS and (case := search.most_telling(rules)):
            probes.attempt(case)
        elif search.confirm(rule, outcomes):
            break
    else:
        rule = None
    failed = [shrunk, *(it for it in probes.failing if it.outcome == shrunk.outcome)]
    smallest = min(failed, key=lambda it: bulk(it.variation()))
    return Boundary(
        rule, smallest, outcomes[True], outcomes[False], search.nearest_pass(smallest.variation())
    )


class _Search:
    def __init__(self, group: Group, evidence: Evidence, probes: Probes, smallest: Variation) -> None:
        self._evidence, self._probes, self._smallest = evidence, probes, smallest
        self._failing, self._passing = evidence.failing(group), evidence.passing(group)
        self._known = {result.id for result in (*self._failing, *self._passing)} | {smallest.id}
        self._pool: dict[str, tuple[Variation, Features]] = {}
        self._seeds = [smallest]
        for op in group.ops[:_MAX_OPS]:
            for side in (self._failing, self._passing):
                cases = [it.variation() for it in side if it.op == op]
                # A case of a few elements has few neighbours that prove anything.
                self._seeds += sorted(cases, key=lambda it: (bulk(it) < 64, cost(it), it.id))[:1]
        for seed in self._seeds:
            for case in neighbours(seed):
                self._pool.setdefault(case.id, (case, measured_features(case)))

    def _sides(self) -> tuple[list[Result], list[Result]]:
        return self._failing + self._probes.failing, self._passing + self._probes.passing

    def _untried(self) -> list[tuple[Variation, Features]]:
        """Cheapest first, but for those too small to prove a pass."""
        left = [
            it
            for name, it in self._pool.items()
            if name not in self._known and name not in self._probes.tried
        ]
        return sorted(left, key=lambda it: (bulk(it[0]) < 32, cost(it[0])))

    def rules(self) -> list[Rule]:
        failing, passing = ([self._evidence.features(it) for it in side] for side in self._sides())
        return rules_for(failing, passing, _RIVALS)

    def look_for_a_pass(self) -> None:
        """While every case fails, try those that are least like any seen so far."""
        for _ in range(_OPEN_PROBES):
            failing, passing = self._sides()
            if passing or not (untried := self._untried()):
                return
            seen = {trait for result in failing for trait in _traits(self._evidence.features(result))}
            case, features = max(untried, key=lambda it: sum(weight for *_, weight in _traits(it[1]) - seen))
            if self._probes.left <= _CONFIRMATIONS or _traits(features) <= seen:
                return
            self._probes.attempt(case)

    def most_telling(self, rules: list[Rule]) -> Variation | None:
        """The case that may refute the best rule in favour of its rivals, or else narrow its threshold."""
        best = rules[0]
        rivals = [rule for rule in rules[1:] if rule.cost <= best.cost + 1]

        def dissent(features: Features) -> float:
            return sum(2**-rule.cost for rule in rivals if rule.holds(features) != best.holds(features))

        for condition in best.conditions:
            if case := next(self._inside_the_gap(best, condition), None):
                return case
        case, features = max(self._untried(), key=lambda it: dissent(it[1]), default=(None, {}))
        return case if case and dissent(features) else None

    def _inside_the_gap(self, rule: Rule, condition: Condition) -> Iterator[Variation]:
        """Limits tend to be round numbers, so those are tried first, and then their neighbours."""
        if condition.gap is None or not all(type(end) is int and end >= 0 for end in condition.gap):
            return
        low, high = condition.gap
        wanted = max(low + 1, min(roundest(low, high), high - 1))
        others = replace(rule, conditions=tuple(it for it in rule.conditions if it is not condition))
        nearest = min(
            self._sides()[0], key=lambda it: (abs((self._value(it, condition) or math.inf) - wanted), it.id)
        )
        found = []
        # The smallest may have too few elements for its pass to prove anything.
        for seed in (*self._seeds[:2], nearest.variation()) if high - low > 1 else ():
            for case in _scaled(
                seed, (measured_features(seed).get(condition.feature) or 1), wanted, condition
            ):
                features = measured_features(case)
                value = features.get(condition.feature)
                is_deciding = not others.conditions or others.holds(features) != rule.is_either
                if (
                    type(value) is int
                    and low < value < high
                    and is_deciding
                    and case.id not in self._probes.tried
                ):
                    found.append((abs(value - wanted), cost(case), case))
        yield from (case for *_, case in sorted(found, key=lambda it: it[:2]))

    def _value(self, result: Result, condition: Condition) -> int | None:
        value = self._evidence.features(result).get(condition.feature)
        return value if type(value) is int else None

    def confirm(self, rule: Rule, outcomes: list[int]) -> bool:
        """Run new cases on both sides, of as many ops as there are. False if one contradicts the rule."""
        for side in (True, False):
            used: list[str] = []
            cases = [case for case, features in self._untried() if rule.holds(features) == side]
            while cases and outcomes[side] < _CONFIRMATIONS and self._probes.left > 0:
                cases.remove(case := min(cases, key=lambda it: used.count(it.op)))
                used.append(case.op)
                failed = self._probes.fails(case)
                if failed is not None and failed != side:
                    return False
                outcomes[side] += failed is not None
        return True

    def nearest_pass(self, failing: Variation) -> Variation | None:
        cases = [result.variation() for result in self._sides()[1] if result.op == failing.op]
        return min(cases, key=lambda it: (_distance(failing, it), it.id), default=None)


def _traits(features: Features) -> set[tuple[object, object, float]]:
    return {
        (
            feature,
            (min(value, 2), value % 32 == 0, value > 32) if feature.is_size else value,
            2**-feature.obscurity,
        )
        for feature, value in features.items()
        if feature.obscurity < 0.4
    }


def _scaled(seed: Variation, value: float, wanted: int, condition: Condition) -> Iterator[Variation]:
    """Cases in which a feature that is `value` in `seed` may be about `wanted`."""
    found = sizes(seed) if condition.feature.is_size else []
    cases = [resized(seed, {size: max(round(size.of(seed) * wanted / value), 1)}) for size in found]
    for size in found[-2:]:  # a count of elements need not have other factors
        cases.append(resized(seed, {other: wanted if other is size else 1 for other in found}))
    if (own := seed.args.get(name := condition.feature.name)) is not None:
        cases.append(with_args(seed, **{name: [wanted] * len(own) if isinstance(own, list) else wanted}))
    yield from filter(None, cases)


def _distance(first: Variation, second: Variation) -> float:
    ours, theirs = ({slot[:3]: size for slot, size in slots_of(it).items()} for it in (first, second))
    ratios = [abs(math.log2(ours.get(slot, 1) / theirs.get(slot, 1))) for slot in ours.keys() | theirs.keys()]
    left, right = measured_features(first), measured_features(second)
    others = sum(left.get(it) != right.get(it) for it in left.keys() | right.keys() if not it.is_size)
    return sum(1 + ratio / 4 for ratio in ratios if ratio) + others

"""Finding what separates failing from passing cases, and putting it to the test with new ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from opvary.ops.cost import cost
from opvary.result import Result
from opvary.runner.trial import Trial
from opvary.search.bench import Bench
from opvary.search.mutation import bulk, neighbours, resized, sizes, with_args
from opvary.search.patterns import shows
from opvary.search.signature import Signature
from opvary.search.slots import slots_of
from opvary.triage.features import Features, measured_features
from opvary.triage.grouping import Evidence, Group
from opvary.triage.rules import Condition, Rule, roundest, rules_for
from opvary.variation import Variation
from opvary.words import count

_RIVALS = 40
_CONFIRMATIONS = 3  # new cases on each side
_MAX_OPS = 4
_OPEN_ATTEMPTS = 12  # where nothing passes yet
_REDRAWS, _REDRAWN_BULK = 5, 2**12


class Boundary:
    """The cases on either side of one group's boundary, and the search for the rule that parts them."""

    def __init__(self, group: Group, evidence: Evidence, bench: Bench, signature: Signature) -> None:
        self._group, self._evidence, self._bench, self._signature = group, evidence, bench, signature
        self._failing, self._passing = evidence.failing(group), evidence.passing(group)
        self._proves_a_pass = evidence.proves_a_pass(group)
        self._known = {result.id for result in (*self._failing, *self._passing)}
        self._pool: dict[str, tuple[Variation, Features]] = {}
        self.rule: Rule | None = None
        self.new_failures: list[Result] = []
        self.foretold = [0, 0]  # new cases that passed, and that failed, as the rule said

    def attempt(self, case: Variation) -> Trial:
        """Run a case, and put it on its side. One that fails in another way has none."""
        trial = self._bench.attempt(case)
        self._known.add(case.id)
        if is_alike := shows(self._signature, trial):
            self.new_failures.append(trial.result)
        if is_alike or self._fails_with_other_values(case, trial):
            self._failing.append(trial.result)
        elif trial.result.outcome in ("pass", "imprecise", "accepted") and self._proves_a_pass(trial.result):
            self._passing.append(trial.result)
        return trial

    def _fails_with_other_values(self, case: Variation, trial: Trial) -> bool:
        """A few wrong elements may be right by chance."""
        if not self._signature.pattern or trial.result.outcome != "pass" or bulk(case) > _REDRAWN_BULK:
            return False
        redrawn = (self._bench.attempt(case, key=f"{case.id}/{draw}") for draw in range(_REDRAWS))
        return any(shows(self._signature, it) for it in redrawn)

    def search(self, smallest: Variation) -> None:
        """When the budget ends it, `rule` is the best so far."""
        self._seeds = [smallest]
        for op in self._group.ops[:_MAX_OPS]:
            for side in (self._evidence.failing(self._group), self._evidence.passing(self._group)):
                cases = [it.variation() for it in side if it.op == op]
                # A case of a few elements has few neighbours that prove anything.
                self._seeds += sorted(cases, key=lambda it: (bulk(it) < 64, cost(it), it.id))[:1]
        near = (case for seed in self._seeds for case in neighbours(seed) if case)
        self._pool = {case.id: (case, measured_features(case)) for case in near}
        with self._bench.limited():
            self._look_for_a_pass()
        while rules := self._rules():
            if self._bench.left > 2 * _CONFIRMATIONS and (case := self._most_telling(rules)):
                self.attempt(case)
            elif self._confirm(rules[0]):
                return

    def __str__(self) -> str:
        rule, (passed, failed) = self.rule, self.foretold
        if rule is None:
            return "no simple rule on sizes and arguments separates the cases; the values may decide"
        if not rule.conditions:
            return f"none: every case that was tried fails, {len(self.new_failures)} new ones among them"
        said = f"{rule}, but for {count(rule.exceptions, 'case')} that passed" if rule.exceptions else rule
        if failed and passed:
            return f"{said}. Confirmed by new cases: {failed} failed and {passed} passed, as foretold"
        return f"{said}. Not confirmed: {failed} new cases failed and {passed} passed; raise --attempts or --budget"

    def _untried(self) -> list[tuple[Variation, Features]]:
        """Cheapest first, but for those too small to prove a pass."""
        left = [it for name, it in self._pool.items() if name not in self._known]
        return sorted(left, key=lambda it: (bulk(it[0]) < 32, cost(it[0])))

    def _rules(self) -> list[Rule]:
        failing, passing = (self._evidence.described(it) for it in (self._failing, self._passing))
        rules = rules_for(failing, passing, _RIVALS)
        self.rule, self.foretold = next(iter(rules), None), [0, 0]
        return rules

    def _look_for_a_pass(self) -> None:
        """While every case fails, try those that are least like any seen so far."""
        for _ in range(_OPEN_ATTEMPTS):
            if self._passing or not (untried := self._untried()):
                return
            seen = {trait for result in self._failing for trait in _traits(self._evidence.features(result))}
            case, features = max(untried, key=lambda it: sum(weight for *_, weight in _traits(it[1]) - seen))
            if self._bench.left <= _CONFIRMATIONS or _traits(features) <= seen:
                return
            self.attempt(case)

    def _most_telling(self, rules: list[Rule]) -> Variation | None:
        """The case that may refute the best rule in favour of its rivals, or else narrow its threshold."""
        best = rules[0]
        rivals = [rule for rule in rules[1:] if rule.cost <= best.cost + 1]

        def dissent(features: Features) -> float:
            return sum(2**-rule.cost for rule in rivals if rule.holds(features) != best.holds(features))

        for condition in best.conditions:
            if case := self._inside_the_gap(best, condition):
                return case
        case, features = max(self._untried(), key=lambda it: dissent(it[1]), default=(None, {}))
        return case if case and dissent(features) else None

    def _inside_the_gap(self, rule: Rule, condition: Condition) -> Variation | None:
        """Limits tend to be round numbers, so those are tried first, and then their neighbours."""
        low, high = condition.gap or (0, 0)
        if not (type(low) is type(high) is int and 0 <= low < high - 1):
            return None
        wanted = max(low + 1, min(roundest(low, high), high - 1))
        others = replace(rule, conditions=tuple(it for it in rule.conditions if it is not condition))

        def miss(features: Features) -> float:
            value = features.get(condition.feature)
            return abs(value - wanted) if type(value) is int else math.inf

        nearest = min(self._failing, key=lambda it: (miss(self._evidence.features(it)), it.id))
        found = []
        # The smallest may have too few elements for its pass to prove anything.
        for seed in (*self._seeds[:2], nearest.variation()):
            for case in _scaled(seed, wanted, condition):
                features = measured_features(case)
                is_inside = miss(features) < math.inf and low < features[condition.feature] < high
                is_deciding = not others.conditions or others.holds(features) != rule.is_either
                if is_inside and is_deciding and case.id not in self._known:
                    found.append((miss(features), cost(case), case))
        return min(found, key=lambda it: it[:2])[2] if found else None

    def _confirm(self, rule: Rule) -> bool:
        """Run new cases on both sides, of as many ops as there are. False if one contradicts the rule."""
        sides = (self._passing, self._failing)
        for fails in (True, False):
            used: list[str] = []
            cases = [case for case, features in self._untried() if rule.holds(features) == fails]
            while cases and self.foretold[fails] < _CONFIRMATIONS:
                cases.remove(case := min(cases, key=lambda it: used.count(it.op)))
                used.append(case.op)
                result = self.attempt(case).result
                if result in sides[not fails]:
                    return False
                self.foretold[fails] += result in sides[fails]
        return True

    def nearest_pass(self, failing: Variation) -> Variation | None:
        cases = [result.variation() for result in self._passing if result.op == failing.op]
        return min(cases, key=lambda it: (_distance(failing, it), it.id), default=None)


def _traits(features: Features) -> set[tuple[object, object, float]]:
    def kind(size: int) -> tuple[int, bool, bool]:
        return min(size, 2), size % 32 == 0, size > 32

    plain = (it for it in features if it.obscurity < 0.4)
    return {(it, kind(features[it]) if it.is_size else features[it], 2**-it.obscurity) for it in plain}


def _scaled(seed: Variation, wanted: int, condition: Condition) -> Iterator[Variation]:
    """Cases in which the condition's feature may be about `wanted`."""
    value = measured_features(seed).get(condition.feature) or 1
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

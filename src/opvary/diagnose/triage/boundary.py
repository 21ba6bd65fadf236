"""Find the rule that separates a group's failures from passing cases, and test it on new cases."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from opvary.data.failures import FailureGroup
from opvary.data.result import Result
from opvary.data.signature import op_family
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Variation
from opvary.diagnose.reducer import TrialTest
from opvary.diagnose.search_runner import SearchRunner
from opvary.diagnose.triage.rules import (
    ELEMENTS,
    OUTPUT_ELEMENTS,
    Condition,
    Features,
    Rule,
    features_of,
    roundest,
    rules_for,
)
from opvary.errors import UserError
from opvary.inputs.mutator import neighbours, with_args
from opvary.inputs.resizing import free_sizes, resize
from opvary.inputs.slots import element_count, slots_of
from opvary.ops.cost import cost
from opvary.runner.trial import Trial
from opvary.words import count, truncated_list

_PASSING = ("pass", "imprecise", "accepted")
_MAX_STORED_CASES = 400  # on each side; more say nothing new
_MAX_CANDIDATE_RULES = 40
_MAX_OPS = 4
_CONFIRMATIONS = 3  # new cases on each side
_TRIES_FOR_A_PASS = 12  # where nothing passes yet
_FEW_ELEMENTS = 16  # so few may come out right by chance
_REDRAWS, _MAX_REDRAWN_ELEMENTS = 5, 2**12


class BoundarySearch:
    """The cases on either side of one group's boundary, and the search for the rule between them.

    A rule is only a guess until it has predicted a new failure and a new pass of the same op, and a guess
    is never shown.
    """

    def __init__(
        self, group: FailureGroup, results: Sequence[Result], search: SearchRunner, is_alike: TrialTest
    ) -> None:
        self.alike: list[Result] = []  # the new cases for which `is_alike` holds
        self._group, self._search, self._is_alike = group, search, is_alike
        self._families = list(dict.fromkeys(map(op_family, group.ops)))
        self._feature_cache: dict[str, Features] = {}
        self._failing = _subsample([result for result in group.results if result.retry in (None, "steady")])
        self._judges_values = group.outcome in ("wrong", "imprecise")
        small_failures = sum(map(self._may_pass_by_chance, self._failing))
        self._distrusts_chance_passes = self._judges_values and 2 * small_failures <= len(self._failing)
        same_ops = _subsample(
            [result for result in results if op_family(result.op) in self._families and self._passes(result)]
        )
        self._passing = list(filter(self._proves_a_pass, same_ops))
        self._tried = {result.id for result in (*self._failing, *self._passing)}
        self._new_cases: Counter[str] = Counter()  # by side: failing, passing or neither
        self._seeds: list[Variation] = []
        self._pool: dict[str, tuple[Variation, Features]] = {}
        self._rule: Rule | None = None
        self._is_finished = False
        # The ops of the new cases that failed (True) and passed (False) as the rule predicted.
        self._predicted: dict[bool, list[str]] = {True: [], False: []}

    def attempt(self, case: Variation) -> Trial:
        """Run a case, and add it to its side. One that fails in another way is on neither."""
        trial, side = self._search.attempt(case), "neither"
        self._tried.add(case.id)
        if self._is_alike(trial):
            self.alike.append(trial.result)
        if self._is_in_group(trial) or self._fails_with_other_values(case, trial):
            self._failing.append(trial.result)
            side = "failing"
        elif self._passes(trial.result) and self._proves_a_pass(trial.result):
            self._passing.append(trial.result)
            side = "passing"
        self._new_cases[side] += 1
        return trial

    def run(self, smallest: Variation) -> None:
        """Run cases until a rule is confirmed or none fits. Raises `BudgetSpent` if the budget ends first."""
        self._add_seed(smallest)
        for op in self._group.ops[:_MAX_OPS]:
            for side in (self._failing, self._passing):
                if results := [result for result in side if result.op == op]:
                    self._add_seed(min(results, key=self._unsuitability_as_seed).variation())
        with self._search.limited():
            self._look_for_a_pass()
        while rules := self._fit_rules():
            case = None
            if self._search.attempts_left > 2 * _CONFIRMATIONS:
                case = self._most_informative(rules)
                # Rivals such as "last dimension" and "number of elements" may differ only near the limit.
                if case is None and (nearest := self.nearest_pass(smallest)):
                    self._add_seed(nearest)
                    case = self._most_informative(rules)
            if case:
                self.attempt(case)
            elif self._confirm(rules[0]):
                break
        self._is_finished = True

    def describe(self) -> str:
        """Return the confirmed rule with its evidence, or why there is none."""
        rule, new = self._rule, self._new_cases
        if families := self._confirmed_families():
            assert rule is not None
            text = str(rule)
            if rule.exceptions:
                text += f", except for {count(rule.exceptions, 'case')} that passed"
            scope = "" if families == self._families else f" for {truncated_list(families, _MAX_OPS)} only,"
            failed, passed = (len(self._predicted[fails]) for fails in (True, False))
            return f"{text}. Confirmed{scope} by new cases: {failed} failed and {passed} passed, as predicted"
        tried = f"{new['failing']} failed like the group and {new['passing']} passed"
        text = f"none was confirmed. Of {count(new.total(), 'new case')}, {tried}"
        if not self._is_finished:
            return f"{text}; raise --attempts or --budget"
        if rule is None:
            return f"{text}. No simple rule on sizes and arguments fits, so the values may decide"
        return text

    def rule_for_whole_group(self) -> str | None:
        """Return the rule if it is confirmed for each of the group's ops, and has no exception."""
        if self._rule and not self._rule.exceptions and self._confirmed_families() == self._families:
            return str(self._rule)
        return None

    def nearest_pass(self, failing: Variation) -> Variation | None:
        """Return the passing case of the same op that differs least from this one."""
        features = features_of(failing)

        def distance(result: Result) -> tuple[float, str]:
            return _distance(failing, features, result.variation(), self._features(result)), result.id

        nearest = min(
            (result for result in self._passing if result.op == failing.op), key=distance, default=None
        )
        return nearest.variation() if nearest else None

    def _unsuitability_as_seed(self, result: Result) -> tuple[bool, bool, int, str]:
        """Rank cheap cases first, but not so small that a neighbour's pass would prove nothing."""
        case = result.variation()
        return self._may_pass_by_chance(result), element_count(case) < 64, cost(case), case.id

    def _add_seed(self, seed: Variation) -> None:
        """Make the neighbours of this case candidates for running."""
        if seed.id not in {other.id for other in self._seeds}:
            self._seeds.append(seed)
            new = (case for case in neighbours(seed) if case.id not in self._pool)
            self._pool |= {case.id: (case, features_of(case)) for case in new}

    def _confirmed_families(self) -> list[str]:
        """Return the op families for which the rule has predicted both a new failure and a new pass."""
        failed, passed = (set(map(op_family, self._predicted[fails])) for fails in (True, False))
        return [family for family in self._families if family in failed & passed]

    def _features(self, result: Result) -> Features:
        if result.id not in self._feature_cache:
            try:
                self._feature_cache[result.id] = features_of(result.variation())
            except InvalidVariation as error:
                raise UserError(f"the result {result.id}: {error}") from None
        return self._feature_cache[result.id]

    def _is_in_group(self, trial: Trial) -> bool:
        return trial.result.signature_parts == self._group.signature

    def _passes(self, result: Result) -> bool:
        if result.is_hazard:  # the case itself is not wrong, though it may be imprecise
            return self._group.outcome != "imprecise"
        return result.outcome in _PASSING and result.outcome != self._group.outcome

    def _may_pass_by_chance(self, result: Result) -> bool:
        """Return whether the output is so small, or so blank, that a wrong kernel may get it right."""
        features = self._features(result)
        size = features.get(OUTPUT_ELEMENTS) or features.get(ELEMENTS) or _FEW_ELEMENTS
        return size < _FEW_ELEMENTS or (result.gain is None and result.outcome != "accepted")

    def _proves_a_pass(self, result: Result) -> bool:
        """Return whether a pass counts as evidence. A tiny case's does only if most failures are tiny too."""
        return not (self._distrusts_chance_passes and self._may_pass_by_chance(result))

    def _fails_with_other_values(self, case: Variation, trial: Trial) -> bool:
        """Redraw a small case's inputs, since a few elements may be right by chance."""
        if (
            not self._judges_values
            or trial.result.outcome != "pass"
            or element_count(case) > _MAX_REDRAWN_ELEMENTS
        ):
            return False
        redrawn = (self._search.attempt(case, key=f"{case.id}/{draw}") for draw in range(_REDRAWS))
        return any(map(self._is_in_group, redrawn))

    def _untried(self) -> list[tuple[Variation, Features]]:
        """Return the neighbours not yet run, the cheapest first, but the very small ones last."""
        left = [entry for name, entry in self._pool.items() if name not in self._tried]
        return sorted(left, key=lambda entry: (element_count(entry[0]) < 32, cost(entry[0])))

    def _fit_rules(self) -> list[Rule]:
        """Fit rules to the cases so far, the simplest first, and discard the earlier confirmations."""
        failing, passing = ([*map(self._features, side)] for side in (self._failing, self._passing))
        rules = rules_for(failing, passing, _MAX_CANDIDATE_RULES)
        self._rule = rules[0] if rules else None
        self._predicted = {True: [], False: []}
        return rules

    def _look_for_a_pass(self) -> None:
        """While every case fails, try those that are least like any seen so far."""
        for _ in range(_TRIES_FOR_A_PASS):
            if self._passing or not (untried := self._untried()):
                return
            seen = {trait for result in self._failing for trait in _traits(self._features(result))}
            case, features = max(
                untried, key=lambda entry: sum(weight for *_, weight in _traits(entry[1]) - seen)
            )
            if self._search.attempts_left <= _CONFIRMATIONS or _traits(features) <= seen:
                return
            self.attempt(case)

    def _most_informative(self, rules: list[Rule]) -> Variation | None:
        """Return a case that narrows the best rule's threshold, or else one on which its rivals disagree."""
        best = rules[0]
        rivals = [rule for rule in rules[1:] if rule.cost <= best.cost + 1]

        def disagreement(features: Features) -> float:
            return sum(2**-rule.cost for rule in rivals if rule.holds(features) != best.holds(features))

        for condition in best.conditions:
            if case := self._case_inside_gap(best, condition):
                return case
        case, features = max(self._untried(), key=lambda entry: disagreement(entry[1]), default=(None, {}))
        return case if case and disagreement(features) else None

    def _case_inside_gap(self, rule: Rule, condition: Condition) -> Variation | None:
        """Return a case between the values seen on either side of a threshold, at a round number if possible."""
        low, high = condition.gap or (0, 0)
        if not (type(low) is type(high) is int and 0 <= low < high - 1):
            return None
        wanted = max(low + 1, min(roundest(low, high), high - 1))
        others = replace(rule, conditions=tuple(other for other in rule.conditions if other is not condition))

        def distance_to_wanted(features: Features) -> float:
            value = features.get(condition.feature)
            return abs(value - wanted) if type(value) is int else math.inf

        nearest = min(
            self._failing, key=lambda result: (distance_to_wanted(self._features(result)), result.id)
        )
        found = []
        # The smallest may have too few elements for its pass to prove anything.
        for seed in (*self._seeds[:2], nearest.variation()):
            for case in _scaled(seed, wanted, condition):
                features = features_of(case)
                is_inside = (
                    distance_to_wanted(features) < math.inf and low < features[condition.feature] < high
                )
                is_deciding = not others.conditions or others.holds(features) != rule.is_either
                if is_inside and is_deciding and case.id not in self._tried:
                    found.append((distance_to_wanted(features), cost(case), case))
        return min(found, key=lambda entry: entry[:2])[2] if found else None

    def _confirm(self, rule: Rule) -> bool:
        """Run new cases on both sides of the rule, and return False if one contradicts it."""
        sides = {True: self._failing, False: self._passing}
        wanted = max(_CONFIRMATIONS, min(len(self._families), _MAX_OPS))
        for fails in (True, False):
            untried = [
                (case, features) for case, features in self._untried() if rule.holds(features) == fails
            ]
            for case in _in_varied_order(untried, rule):
                if len(self._predicted[fails]) >= wanted:
                    break
                result = self.attempt(case).result
                if result in sides[not fails]:
                    self._predicted = {True: [], False: []}
                    return False
                if result in sides[fails]:
                    self._predicted[fails].append(result.op)
        return True


def _subsample(results: list[Result]) -> list[Result]:
    """Return at most `_MAX_STORED_CASES` of the results, evenly spaced."""
    return results[:: len(results) // _MAX_STORED_CASES + 1]


def _in_varied_order(cases: Iterable[tuple[Variation, Features]], rule: Rule) -> Iterator[Variation]:
    """Yield the cases so that each op, and each way to meet or miss the rule's conditions, comes early."""
    remaining = [
        (case, op_family(case.op), tuple(condition.holds(features) for condition in rule.conditions))
        for case, features in cases
    ]
    used: Counter[object] = Counter()
    while remaining:
        position = min(
            range(len(remaining)), key=lambda index: (used[remaining[index][1]], used[remaining[index][2]])
        )
        case, family, conditions_met = remaining.pop(position)
        used.update([family, conditions_met])
        yield case


def _traits(features: Features) -> set[tuple[object, object, float]]:
    """Return the case's plain features with their weights. A size counts only by how it fills tiles."""
    traits: set[tuple[object, object, float]] = set()
    for feature, value in features.items():
        if feature.obscurity < 0.4:
            kind = (min(value, 2), value % 32 == 0, value > 32) if feature.is_size else value
            traits.add((feature, kind, 2**-feature.obscurity))
    return traits


def _scaled(seed: Variation, wanted: int, condition: Condition) -> Iterator[Variation]:
    """Yield cases in which the condition's feature may be about `wanted`."""
    value = features_of(seed).get(condition.feature) or 1
    sizes = free_sizes(seed) if condition.feature.is_size else []
    cases = [resize(seed, {size: max(round(size.of(seed) * wanted / value), 1)}) for size in sizes]
    for size in sizes[-2:]:  # a count of elements need not have other factors
        cases.append(resize(seed, {other: wanted if other is size else 1 for other in sizes}))
    name = condition.feature.name
    if (own := seed.args.get(name)) is not None:
        cases.append(with_args(seed, **{name: [wanted] * len(own) if isinstance(own, list) else wanted}))
    yield from filter(None, cases)


def _distance(
    first: Variation, first_features: Features, second: Variation, second_features: Features
) -> float:
    """Count the sizes and other features in which two cases differ. A larger ratio counts a little more."""
    ours, theirs = ({slot[:3]: size for slot, size in slots_of(case).items()} for case in (first, second))
    ratios = [abs(math.log2(ours.get(slot, 1) / theirs.get(slot, 1))) for slot in ours.keys() | theirs.keys()]
    others = [feature for feature in first_features.keys() | second_features.keys() if not feature.is_size]
    differing = sum(first_features.get(feature) != second_features.get(feature) for feature in others)
    return sum(1 + ratio / 4 for ratio in ratios if ratio) + differing

"""The simplest rules that tell failing cases from passing ones. Nothing here imports torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from opvary.triage.features import Feature, Features

_MODULI = {32: 0.0, 2: 0.9, 64: 0.9, 16: 1.0, 8: 1.1}  # and how far-fetched each is
_MAX_CHOICES = 8
_MAX_PAIRED = 150
_EXCEPTION_COST, _EXCEPTION_SHARE = 1.5, 0.05


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


# By its words: the test of a value, and how far-fetched it is.
_TESTS: dict[str, tuple[Callable[[Any, Any], bool], float]] = {
    "not a multiple of": (lambda value, given: _is_number(value) and value % given != 0, 1.0),
    "above": (lambda value, given: _is_number(value) and value > given, 1.3),
    "is": (lambda value, given: value == given, 1.4),
    "a multiple of": (lambda value, given: _is_number(value) and value % given == 0, 1.7),
    "below": (lambda value, given: _is_number(value) and value < given, 1.7),
    "is not": (lambda value, given: value != given, 1.8),
}


@dataclass(frozen=True)
class Condition:
    feature: Feature
    test: str
    given: Any
    gap: tuple[Any, Any] | None = None  # around a threshold: the nearest values seen on either side

    def holds(self, features: Features) -> bool:
        return _TESTS[self.test][0](features.get(self.feature), self.given)

    @property
    def cost(self) -> float:
        extra = _MODULI[self.given] if "multiple" in self.test else 0
        if self.feature.is_size and self.test.startswith("is") and self.given != 1:
            extra = 1.0
        return _TESTS[self.test][1] + self.feature.obscurity + extra

    def __str__(self) -> str:
        name, given = self.feature.name, self.given
        if given is None:
            return f"{name} is {'left out' if self.test == 'is' else 'given'}"
        said = f"{name} {self.test} {given:,}" if _is_number(given) else f"{name} {self.test} {given}"
        if self.gap and self.gap[1] - self.gap[0] != 1:
            said += f" (the limit lies between {self.gap[0]:,} and {self.gap[1]:,})"
        return said


@dataclass(frozen=True)
class Rule:
    """Says which cases fail. With no conditions, all do."""

    conditions: tuple[Condition, ...] = ()
    is_either: bool = False
    exceptions: int = 0  # cases that pass although it says that they fail

    def holds(self, features: Features) -> bool:
        return (any if self.is_either else all)(it.holds(features) for it in self.conditions)

    @property
    def cost(self) -> float:
        return sum(it.cost for it in self.conditions) + self.is_either / 2 + self.exceptions * _EXCEPTION_COST

    def __str__(self) -> str:
        return (", or " if self.is_either else ", with ").join(
            map(str, self.conditions)
        ) or "every case fails"


def rules_for(failing: Sequence[Features], passing: Sequence[Features], limit: int = 1) -> list[Rule]:
    """Up to `limit` rules of at most two conditions that hold for all failing cases, simplest first."""
    if not passing:
        return [Rule()]
    necessary: list[tuple[Condition, int]] = []  # with the passing cases that it lets through
    sufficient: list[tuple[Condition, int]] = []  # with the failing cases that it misses
    for condition in sorted(_conditions(failing, passing), key=lambda it: it.cost):
        missed = sum(1 << at for at, case in enumerate(failing) if not condition.holds(case))
        through = sum(1 << at for at, case in enumerate(passing) if condition.holds(case))
        if not missed and through.bit_count() < len(passing):
            necessary.append((condition, through))
        elif not through and missed.bit_count() < len(failing):
            sufficient.append((condition, missed))
    spare = int(len(passing) * _EXCEPTION_SHARE)
    rules = [
        Rule((it,), False, through.bit_count()) for it, through in necessary if through.bit_count() <= spare
    ]
    for conditions, is_either in ((necessary, False), (sufficient, True)):
        for (first, left), (second, right) in combinations(conditions[:_MAX_PAIRED], 2):
            if left and right and not left & right:
                rules.append(Rule((first, second), is_either))
    rules.sort(key=lambda rule: rule.cost)
    return [_centred(rule, failing, passing) for rule in rules[:limit]]


def is_telling(rule: Rule, failing: int, passing: int) -> bool:
    """Whether so simple a rule would be unlikely to fit if the cases had failed at random."""
    ways = math.lgamma(failing + passing + 1) - math.lgamma(failing + 1) - math.lgamma(passing + 1)
    return bool(rule.conditions) and ways > 2 + 3 * rule.cost


def _conditions(failing: Sequence[Features], passing: Sequence[Features]) -> Iterator[Condition]:
    for feature in dict.fromkeys(feature for case in (*failing, *passing) for feature in case):
        bad: list[Any]
        good: list[Any]
        bad, good = ([*dict.fromkeys(case.get(feature) for case in side)] for side in (failing, passing))
        if feature.is_size:
            for test in ("not a multiple of", "a multiple of"):
                yield from (Condition(feature, test, modulus) for modulus in _MODULI)
        bad_numbers, good_numbers = ([it for it in side if _is_number(it)] for side in (bad, good))
        if bad_numbers and good_numbers:
            below = [it for it in good_numbers if it < min(bad_numbers)]
            above = [it for it in good_numbers if it > max(bad_numbers)]
            yield from (Condition(feature, "above", it) for it in {max(good_numbers), *sorted(below)[-1:]})
            yield from (Condition(feature, "below", it) for it in {min(good_numbers), *sorted(above)[:1]})
        for test, values in (("is", bad), ("is not", good)):
            if feature.is_size:
                values = [it for it in values if it == 1 or (len(values) == 1 and it is not None)]
            if len(values) <= _MAX_CHOICES:
                yield from (Condition(feature, test, value) for value in values)


def _centred(rule: Rule, failing: Sequence[Features], passing: Sequence[Features]) -> Rule:
    """With each threshold at the roundest number that the cases allow."""
    conditions = list(rule.conditions)
    for place, condition in enumerate(conditions):
        if condition.test not in ("above", "below"):
            continue
        others = conditions[:place] + conditions[place + 1 :]

        def deciding(cases: Sequence[Features], holds: bool) -> list[Any]:
            return [
                value
                for case in cases
                if _is_number(value := case.get(condition.feature)) and condition.holds(case) == holds  # noqa: B023
                if all(other.holds(case) != rule.is_either for other in others)  # noqa: B023
            ]

        bad, good = deciding(failing, True), deciding(passing, False)
        if not bad or not good:
            continue
        is_above = condition.test == "above"
        low, high = (max(good), min(bad)) if is_above else (max(bad), min(good))
        given = low if is_above else high
        if type(low) is type(high) is int and low >= 0:
            given = roundest(low, high - 1) if is_above else roundest(low + 1, high)
        conditions[place] = replace(condition, given=given, gap=(low, high))
    return replace(rule, conditions=tuple(conditions))


def roundest(low: int, high: int) -> int:
    """The number from `low` to `high` with the fewest significant digits, in base 2 or base 10."""
    found = []
    for base, digit_bits in ((2, 1.0), (10, math.log2(10))):
        unit = 1
        while -(-low // (unit * base)) * unit * base <= high and unit <= high:
            unit *= base
        number = -(-low // unit) * unit
        found.append((math.log2(number // unit or 1) + digit_bits / 2, number))
    return min(found)[1]

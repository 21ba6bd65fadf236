"""The features of a case, and the simplest rules on them that tell failing cases from passing ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

from opvary.data.tensor import FLOAT_DTYPES, Config, TensorSpec
from opvary.data.variation import Variation, tensors_in
from opvary.inputs.build import build_meta
from opvary.inputs.slots import SHAPE_ARGUMENTS


class Feature(NamedTuple):
    """A property of a case by which a boundary may be drawn."""

    name: str
    is_size: bool = False  # so that being a multiple of something may matter
    obscurity: float = 0.0  # of two features that explain the same, the less obscure is named


Features = dict[Feature, Any]
OUTPUT_ELEMENTS = Feature("number of elements of the output", True, 0.5)
ELEMENTS = Feature("number of elements", True, 0.1)
_MAX_TENSORS = 6
_REPEATED_SIZES = ("N", "C", "HxW")  # group norm's, which only repeat its input's shape
_MODULI = {32: 0.0, 2: 0.9, 64: 0.9, 16: 1.0, 8: 1.1}  # and how far-fetched each is
_MAX_CHOICES = 8
_MAX_PAIRED = 150
_EXCEPTION_COST, _EXCEPTION_SHARE = 1.5, 0.05


def features_of(variation: Variation) -> Features:
    """Describe a case. The first tensor's features are not named after it, so that different ops share them."""
    features: Features = {}
    tensors = [
        (name if tensor is value else f"{name}[{place}]", tensor)
        for name, value in variation.args.items()
        for place, tensor in enumerate(tensors_in(value))
    ]
    for place, (name, tensor) in enumerate(tensors[:_MAX_TENSORS]):
        suffix, obscurity = (f" of {name}", 0.2) if place else ("", 0.0)
        features.update(_shape_features(tensor.shape, suffix, obscurity))
        features.update(_storage_features(tensor, suffix, obscurity))
    if (output := _output_shape(variation)) is not None:
        features.update(_shape_features(output, " of the output", 0.4))
    if len(tensors) > 1:
        features[Feature("broadcasting", False, 0.3)] = len({tensor.shape for _, tensor in tensors}) > 1
        features[Feature("mixing of dtypes", False, 0.3)] = len({tensor.dtype for _, tensor in tensors}) > 1
    shape = tensors[0][1].shape if tensors else ()
    for name, value in variation.args.items():
        if name not in _REPEATED_SIZES:
            features.update(_argument_features(name, value, shape))
        if name in ("group", "groups") and type(value) is int and value > 0 and len(shape) > 1:
            features[Feature("channels per group", True, 0.35)] = shape[1] // value
    features.update(
        {Feature(name, False, 0.1): value for name, value in variation.settings.to_json().items()}
    )
    features[Feature("an earlier call")] = bool(variation.prelude)
    return features


def _output_shape(variation: Variation) -> tuple[int, ...] | None:
    try:
        return next(tuple(output.shape) for output in build_meta(variation).outputs() if output is not None)
    except Exception:  # it depends on the values, or the op is not defined here
        return None


def _shape_features(shape: tuple[int, ...], suffix: str, obscurity: float) -> Iterator[tuple[Feature, int]]:
    *outer, height, width = (1, 1, *shape)
    sizes = [
        ("last dimension", width, 0.0),
        ("second-to-last dimension", height, 0.1),
        ("number of elements", math.prod(shape), 0.1),
        ("number of rows", math.prod(outer) * height, 0.5),
        ("number of tiles", math.prod(outer) * -(-height // 32) * -(-width // 32), 0.5),
        ("batch (the product of the outer dimensions)", math.prod(outer), 0.6),
    ]
    sizes += [(f"dimension {dim}", size, 0.3) for dim, size in enumerate(shape[:-2])]
    for name, size, more in sizes:
        name = "channels (dimension 1)" if name == "dimension 1" else name
        yield Feature(name + suffix, True, round(obscurity + more, 2)), size
    yield Feature(f"rank{suffix}", False, obscurity + 0.3), len(shape)


def _storage_features(tensor: TensorSpec, suffix: str, obscurity: float) -> Iterator[tuple[Feature, Any]]:
    values = {
        "dtype": tensor.dtype,
        "kind of dtype": "floating" if tensor.dtype in FLOAT_DTYPES else "integer or bool",
        "layout": tensor.layout or "the kernel's own",
        "memory": _memory_kind(tensor.memory),
        "tile padding": "untouched" if tensor.padding is None else "filled",
        "choice of values": "the default" if tensor.values is None else "the case's own",
    }
    for name, value in values.items():
        yield Feature(name + suffix, False, obscurity + 0.1 * (name != "dtype")), value
    if isinstance(tensor.memory, Config):
        yield from _shard_features(tensor.memory, suffix, obscurity)


def _memory_kind(memory: Any) -> str:
    return str(memory["memory_layout"]).lower() if isinstance(memory, Config) else memory or "dram"


def _shard_features(memory: Config, suffix: str, obscurity: float) -> Iterator[tuple[Feature, Any]]:
    height, width = [1, 1, *memory.get("shard_shape", ())][-2:]
    cores = sum((x1 - x0 + 1) * (y1 - y0 + 1) for x0, y0, x1, y1 in memory.get("grid", ()))
    for name, size in {"shard width": width, "shard height": height, "number of cores": cores}.items():
        if cores:
            yield Feature(name + suffix, True, round(obscurity + 0.15, 2)), size
    yield (
        Feature(f"shard orientation{suffix}", False, obscurity + 0.3),
        memory.get("orientation", "ROW_MAJOR"),
    )


def _argument_features(name: str, value: Any, shape: tuple[int, ...]) -> Iterator[tuple[Feature, Any]]:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, TensorSpec) for item in items):
        if isinstance(value, list):
            yield Feature(f"number of {name}", False, 0.3), len(value)
        else:
            yield Feature(name, False, 0.3), "a tensor"
    elif isinstance(value, Config) and value.type == "MemoryConfig":
        yield Feature(name, False, 0.1), _memory_kind(value)
        yield from _shard_features(value, f" of {name}", 0.2)
    elif isinstance(value, Config):
        yield Feature(name, False, 0.1), value.type
        for field, item in value.items():
            yield from _argument_features(f"{name}.{field}", item, shape)
    elif name in SHAPE_ARGUMENTS and all(type(item) is int for item in items):
        yield from _shape_features(tuple(items), f" of {name}", 0.3)
    elif (
        name == "dim" and items and all(type(dim) is int and -len(shape) <= dim < len(shape) for dim in items)
    ):
        dims = sorted(dim % len(shape) - len(shape) for dim in items)
        yield Feature("dim", False, 0.1), str(dims[0] if len(dims) == 1 else dims)
        yield Feature("size along dim", True, 0.15), math.prod(shape[dim] for dim in dims)
    elif len(set(map(str, items))) == 1 and not isinstance(items[0], list | Config):
        yield Feature(name, False, 0.1), items[0]
    else:
        yield Feature(name, False, 0.1), str(value)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


# Each kind of condition, by its wording: how to test a value, and how far-fetched the condition is.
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
    """A test of one feature, such as "last dimension not a multiple of 32"."""

    feature: Feature
    test: str
    given: Any
    gap: tuple[Any, Any] | None = None  # around a threshold: the nearest values seen on either side

    def holds(self, features: Features) -> bool:
        return _TESTS[self.test][0](features.get(self.feature), self.given)

    @property
    def cost(self) -> float:
        """How far-fetched the condition is. Of two rules that fit, the cheaper is reported."""
        extra = _MODULI[self.given] if "multiple" in self.test else 0
        if self.feature.is_size and self.test.startswith("is") and self.given != 1:
            extra = 1.0
        return _TESTS[self.test][1] + self.feature.obscurity + extra

    def __str__(self) -> str:
        name, given = self.feature.name, self.given
        if given is None:
            return f"{name} is {'left out' if self.test == 'is' else 'given'}"
        text = f"{name} {self.test} {given:,}" if _is_number(given) else f"{name} {self.test} {given}"
        if self.gap and self.gap[1] - self.gap[0] != 1:
            text += f" (the limit lies between {self.gap[0]:,} and {self.gap[1]:,})"
        return text


@dataclass(frozen=True)
class Rule:
    """Says which cases fail. With no conditions, all do."""

    conditions: tuple[Condition, ...] = ()
    is_either: bool = False
    exceptions: int = 0  # cases that pass although it says that they fail

    def holds(self, features: Features) -> bool:
        return (any if self.is_either else all)(condition.holds(features) for condition in self.conditions)

    @property
    def cost(self) -> float:
        return (
            sum(condition.cost for condition in self.conditions)
            + self.is_either / 2
            + self.exceptions * _EXCEPTION_COST
        )

    def __str__(self) -> str:
        separator = ", or " if self.is_either else ", with "
        return separator.join(map(str, self.conditions)) or "every case fails"


def rules_for(failing: Sequence[Features], passing: Sequence[Features], limit: int = 1) -> list[Rule]:
    """Return up to `limit` rules of at most two conditions that hold for all failing cases, simplest first."""
    if not passing:
        return [Rule()]
    necessary: list[tuple[Condition, int]] = []  # with a bit mask of the passing cases that meet it
    sufficient: list[tuple[Condition, int]] = []  # with a bit mask of the failing cases that do not
    for condition in sorted(_candidate_conditions(failing, passing), key=lambda condition: condition.cost):
        missed = sum(1 << index for index, case in enumerate(failing) if not condition.holds(case))
        wrongly_included = sum(1 << index for index, case in enumerate(passing) if condition.holds(case))
        if not missed and wrongly_included.bit_count() < len(passing):
            necessary.append((condition, wrongly_included))
        elif not wrongly_included and missed.bit_count() < len(failing):
            sufficient.append((condition, missed))
    max_exceptions = int(len(passing) * _EXCEPTION_SHARE)
    rules = [
        Rule((condition,), False, wrongly_included.bit_count())
        for condition, wrongly_included in necessary
        if wrongly_included.bit_count() <= max_exceptions
    ]
    for conditions, is_either in ((necessary, False), (sufficient, True)):
        for (first, left), (second, right) in combinations(conditions[:_MAX_PAIRED], 2):
            if left and right and not left & right:
                rules.append(Rule((first, second), is_either))
    rules.sort(key=lambda rule: rule.cost)
    return [_with_round_thresholds(rule, failing, passing) for rule in rules[:limit]]


def _candidate_conditions(failing: Sequence[Features], passing: Sequence[Features]) -> Iterator[Condition]:
    for feature in dict.fromkeys(feature for case in (*failing, *passing) for feature in case):
        failing_values: list[Any]
        passing_values: list[Any]
        failing_values, passing_values = (
            [*dict.fromkeys(case.get(feature) for case in side)] for side in (failing, passing)
        )
        if feature.is_size:
            for test in ("not a multiple of", "a multiple of"):
                yield from (Condition(feature, test, modulus) for modulus in _MODULI)
        failing_numbers, passing_numbers = (
            list(filter(_is_number, side)) for side in (failing_values, passing_values)
        )
        if failing_numbers and passing_numbers:
            below = [value for value in passing_numbers if value < min(failing_numbers)]
            above = [value for value in passing_numbers if value > max(failing_numbers)]
            yield from (
                Condition(feature, "above", limit) for limit in {max(passing_numbers), *sorted(below)[-1:]}
            )
            yield from (
                Condition(feature, "below", limit) for limit in {min(passing_numbers), *sorted(above)[:1]}
            )
        for test, values in (("is", failing_values), ("is not", passing_values)):
            if feature.is_size:
                values = [size for size in values if size == 1 or (len(values) == 1 and size is not None)]
            if len(values) <= _MAX_CHOICES:
                yield from (Condition(feature, test, value) for value in values)


def _with_round_thresholds(rule: Rule, failing: Sequence[Features], passing: Sequence[Features]) -> Rule:
    """Move each threshold to the roundest number that the cases allow."""
    conditions = list(rule.conditions)
    for place, condition in enumerate(conditions):
        if condition.test not in ("above", "below"):
            continue
        others = conditions[:place] + conditions[place + 1 :]

        def deciding_values(cases: Sequence[Features], holds: bool) -> list[Any]:
            return [
                value
                for case in cases
                if _is_number(value := case.get(condition.feature)) and condition.holds(case) == holds  # noqa: B023
                if all(other.holds(case) != rule.is_either for other in others)  # noqa: B023
            ]

        failing_values, passing_values = deciding_values(failing, True), deciding_values(passing, False)
        if not failing_values or not passing_values:
            continue
        is_above = condition.test == "above"
        low, high = (
            (max(passing_values), min(failing_values))
            if is_above
            else (max(failing_values), min(passing_values))
        )
        given = low if is_above else high
        if type(low) is type(high) is int and low >= 0:
            given = roundest(low, high - 1) if is_above else roundest(low + 1, high)
        conditions[place] = replace(condition, given=given, gap=(low, high))
    return replace(rule, conditions=tuple(conditions))


def roundest(low: int, high: int) -> int:
    """Return the number from `low` to `high` with the fewest significant digits, in base 2 or base 10."""
    candidates = []
    for base, digit_bits in ((2, 1.0), (10, math.log2(10))):
        unit = 1
        while -(-low // (unit * base)) * unit * base <= high and unit <= high:
            unit *= base
        number = -(-low // unit) * unit
        candidates.append((math.log2(number // unit or 1) + digit_bits / 2, number))
    return min(candidates)[1]

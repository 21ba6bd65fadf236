"""An entry with a `grid`: one variation for each combination of its axes' values. This loads torch."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Collection, Iterator
from dataclasses import fields, replace
from itertools import product
from typing import Any

from opvary.groups import grouped
from opvary.inputs.acceptance import Acceptance, reference_refusal
from opvary.ops import canonical, record_of, schema_of
from opvary.variation import FLOAT_DTYPES, Invalid, Settings, Variation, from_number
from opvary.variation.point import Label, Point, point_text
from opvary.variation.tensor import MAX_NESTING
from opvary.words import shortened

MAX_COMBINATIONS = 10_000  # in one file
MAX_AXES = 16
SETTINGS = tuple(field.name for field in fields(Settings))
OF_EVERY_TENSOR = ("dtype", "layout", "memory", "padding")
_USUAL_DTYPE = "bfloat16"


def has_grid(entry: Any) -> bool:
    return isinstance(entry, dict) and entry.get("grid") is not None


def combinations(entry: dict[str, Any]) -> int:
    grid = entry["grid"]
    if not isinstance(grid, dict) or not 0 < len(grid) <= MAX_AXES:
        raise Invalid(f'a grid gives the values of 1 to {MAX_AXES} axes, as in {{"M": [32, 64]}}')
    for axis, values in grid.items():
        if not isinstance(values, list) or not values:
            raise Invalid(f"the axis {axis!r:.60} needs a list of values, not {values!r:.60}")
    return math.prod(map(len, grid.values()))


def check_count(total: int) -> None:
    if total > MAX_COMBINATIONS:
        raise Invalid(f"{total:,} combinations are over the limit of {MAX_COMBINATIONS:,}; take fewer values")


def expand(entry: dict[str, Any], where: str = "") -> list[Variation]:
    """Canonical variations, in the grid's order. Raises `Invalid`, also if torch refuses them all."""
    grid, accepts = Grid(entry), Acceptance()
    taken, refused = [], []
    for variation, point in grid.variations():
        refusal = accepts if record_of(variation.op).torch_is_reference else reference_refusal
        if reason := refusal(variation):
            refused.append(f"{point_text(point.at)}: {reason}")
        else:
            taken.append((variation, point))
    if not taken:
        raise Invalid(f"torch refuses every combination, such as {refused[0]}")
    _check_distinct(taken)
    if refused:
        share = f"{len(refused):,} of {len(refused) + len(taken):,} combinations"
        print(f"{where}torch refuses {share}, such as {refused[0]}", file=sys.stderr)
    return [replace(it, point=replace(at, refused=len(refused))) for it, at in taken]


def _check_distinct(taken: list[tuple[Variation, Point]]) -> None:
    """An axis that changes nothing would read as one that does not matter."""
    for axis in taken[0][1].at:
        lines = grouped(taken, lambda it, axis=axis: repr(it[1].at | {axis: None})).values()  # type: ignore[misc]
        if len(lines) < len(taken) and all(len({it.id for it, _ in line}) == 1 for line in lines):
            raise Invalid(f"every value of the axis {axis!r} gives the same call")


class Grid:
    def __init__(self, entry: dict[str, Any]) -> None:
        check_count(combinations(entry))
        self._entry = {key: value for key, value in entry.items() if key != "grid"}
        plain = Variation.from_json(self._entry | {"args": {}, "before": None, "settings": None})
        if plain.point:
            raise Invalid("'point' cannot be given with 'grid', which sets it")
        for key in ("args", "settings"):
            if not isinstance(entry.get(key, {}), dict):
                raise Invalid(f"{key!r} cannot be {entry[key]!r:.60}")
        self.axes = {
            axis: list({json.dumps(it): it for it in values}.values())
            for axis, values in entry["grid"].items()
        }
        args, parameters = entry.get("args", {}), schema_of(plain.op, plain.schema).parameters
        given = [args, entry.get("before"), entry.get("settings"), *self.axes.values()]
        self._names = self.axes.keys() & set(_texts(given))
        self._paths = {axis: _path(axis, parameters) for axis in self.axes if axis not in self._names}
        for size in _sizes(given):
            if isinstance(size, str) and size not in self.axes:
                raise Invalid(
                    f"the size {size!r:.60} has no values: give it an axis, as with --vary {size:.60}=32,64"
                )
        for axis, path in self._paths.items():
            if len(path) > 2 and not self._has_fields(path[1]):
                raise Invalid(f"the axis {axis!r:.60} has no effect: {path[1]!r} is no tensor or config here")
        shown = ", ".join(f"{name}={_label(value)}" for name, value in args.items())
        self.title = shortened(f"{plain.op}({shown})", 300)

    def _has_fields(self, argument: str) -> bool:
        """Return whether the argument is a tensor or a config in some combination."""
        value = self._entry.get("args", {}).get(argument)
        values = [value, *(self.axes.get(name) for name in (argument, *_texts(value)))]
        return any(isinstance(part, dict) for part in _parts(values))

    def variations(self) -> Iterator[tuple[Variation, Point]]:
        for pairs in product(*map(enumerate, self.axes.values())):
            place, values = zip(*pairs, strict=True)
            chosen = dict(zip(self.axes, values, strict=True))
            at = {axis: _label(value) for axis, value in chosen.items()}
            try:
                variation = canonical(Variation.from_json(self._entry_at(chosen)))
            except Invalid as error:
                raise Invalid(f"at {point_text(at):.200}: {error}") from None
            yield variation, Point(self.title, at, list(place))

    def _entry_at(self, chosen: dict[str, Any]) -> dict[str, Any]:
        """Whole arguments come first, then what holds for every tensor, then single fields."""
        entry: dict[str, Any] = {"args": {}} | self._entry
        steps = sorted(self._paths.items(), key=lambda it: 2.5 if len(it[1]) == 1 else len(it[1]))
        for axis, path in steps:
            if len(path) == 1:
                entry["args"] = _with_field(entry["args"], path[0], chosen[axis], overrides=True)
            else:
                entry = _with_value(entry, path, chosen[axis])
        names = {name: chosen[name] for name in self._names}
        for key in entry.keys() & ("args", "before", "settings"):
            entry[key] = _substituted(entry[key], names)
        for key in entry.keys() & ("args", "before"):
            entry[key] = _with_field(entry[key], "dtype", _USUAL_DTYPE, overrides=False)
        settings = entry.get("settings", {})
        return entry | {
            "settings": {name: it for name, it in settings.items() if it not in (None, "default")}
        }


def _path(axis: str, parameters: Collection[str]) -> tuple[str, ...]:
    """What an axis sets. A field of every tensor has a path of one step."""
    head, *rest = axis.split(".")
    if axis in ("dtype", "layout") or (axis in OF_EVERY_TENSOR and axis not in parameters):
        return (axis,)
    if head in parameters:
        return ("args", head, *rest)
    if (setting := axis.removeprefix("settings.")) in SETTINGS:
        return ("settings", setting)
    known = ", ".join(dict.fromkeys((*parameters, *OF_EVERY_TENSOR, *SETTINGS)))
    raise Invalid(f"the axis {axis!r:.60} is no name in the arguments, nor one of {known}")


def _with_value(holder: Any, path: tuple[str, ...], value: Any) -> Any:
    if not path:
        return holder | value if _is_tensor(holder) and _is_tensor(value) else value
    if isinstance(holder, list):
        return [_with_value(item, path, value) for item in holder]
    if not isinstance(holder, dict):
        return holder  # such as the dtype of a bias that this combination leaves out
    inner = holder.get(path[0], {} if path[0] == "settings" else None)
    return holder | {path[0]: _with_value(inner, path[1:], value)}


def _with_field(value: Any, field: str, given: Any, *, overrides: bool) -> Any:
    """In every tensor. Indices and masks keep their dtype."""
    if _is_tensor(value):
        is_free = overrides and (field != "dtype" or str(value.get(field)) in FLOAT_DTYPES)
        return value | {field: given} if is_free or field not in value else value
    if isinstance(value, dict):
        return {key: _with_field(it, field, given, overrides=overrides) for key, it in value.items()}
    if isinstance(value, list):
        return [_with_field(item, field, given, overrides=overrides) for item in value]
    return value


def _substituted(value: Any, names: dict[str, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _substituted(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_substituted(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value


def _is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("shape"), list) and "type" not in value


def _parts(value: Any, depth: int = 0) -> Iterator[Any]:
    if depth > 3 * MAX_NESTING:
        raise Invalid("it is nested too deeply")
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts(item, depth + 1)


def _texts(value: Any) -> Iterator[str]:
    return (part for part in _parts(value) if isinstance(part, str))


def _sizes(value: Any) -> Iterator[Any]:
    return (size for part in _parts(value) if _is_tensor(part) for size in part["shape"])


def _label(value: Any) -> Label:
    """As it would be typed after `--vary`."""
    if _is_tensor(value):
        rest = [str(_label(it)) for key, it in value.items() if key != "shape"]
        return ":".join(["x".join(map(str, value["shape"])) or "[]", *rest])
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_label(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(str(_label(item)) for item in value)}]"
    return "none" if value is None else from_number(value)

"""Grids: one variation for each combination of an entry's axes, and making such an entry from `opvary sweep`."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import product
from typing import Any

import torch

from opvary.data.tensor import (
    DTYPE_BYTES,
    FLOAT_DTYPES,
    LAYOUTS,
    MAX_NESTING,
    MEMORIES,
    InvalidVariation,
    from_number,
)
from opvary.data.variation import (
    FIDELITIES,
    TTNN,
    GridPoint,
    Label,
    Settings,
    Variation,
    namespace_of,
    point_text,
)
from opvary.groups import group_by
from opvary.inputs.validation import TorchValidator, reference_refusal
from opvary.ops import Parameter, canonical, find_op, functional_form, record_of, schema_of
from opvary.words import shortened

MAX_COMBINATIONS = 10_000  # in one file
MAX_AXES = 16
_SETTING_NAMES = tuple(field.name for field in fields(Settings))
_TENSOR_FIELDS = ("dtype", "layout", "memory", "padding")
_DEFAULT_DTYPE = "bfloat16"

_KEYWORDS = {"true": True, "false": False, "none": None, "null": None} | {
    fidelity.lower(): fidelity for fidelity in FIDELITIES
}
_TENSOR_WORDS = {"dtype": DTYPE_BYTES, "layout": LAYOUTS, "memory": MEMORIES}
_AXIS_ALIASES = {"packer_accumulate": "packer_l1_accumulate"}
_RANGE = re.compile(r"(-?\d{1,18})\.\.(-?\d{1,18})(?::(x?)(\d{1,18}))?")
_SIZE = re.compile(r"\d{1,18}|[^\W\d]\w*")
_MAX_DEPTH = 8


def has_grid(entry: Any) -> bool:
    return isinstance(entry, dict) and entry.get("grid") is not None


def combinations(entry: dict[str, Any]) -> int:
    """Return how many combinations the entry's grid has. Raise `InvalidVariation` if it is malformed."""
    grid = entry["grid"]
    if not isinstance(grid, dict) or not 0 < len(grid) <= MAX_AXES:
        raise InvalidVariation(f'a grid gives the values of 1 to {MAX_AXES} axes, as in {{"M": [32, 64]}}')
    for axis, values in grid.items():
        if not isinstance(values, list) or not values:
            raise InvalidVariation(f"the axis {axis!r:.60} needs a list of values, not {values!r:.60}")
    return math.prod(map(len, grid.values()))


def check_count(total: int) -> None:
    """Raise `InvalidVariation` if `total` combinations are too many."""
    if total > MAX_COMBINATIONS:
        raise InvalidVariation(
            f"{total:,} combinations are over the limit of {MAX_COMBINATIONS:,}; take fewer values"
        )


def expand(entry: dict[str, Any], where: str = "") -> list[Variation]:
    """Return the grid's canonical variations in order, leaving out those that torch refuses.

    Raise `InvalidVariation` if the grid is malformed or torch refuses them all. `where` prefixes the warning
    about refused combinations.
    """
    grid, torch_refusal = Grid(entry), TorchValidator()
    accepted, refused = [], []
    for variation, point in grid.variations():
        find_refusal = torch_refusal if record_of(variation.op).torch_is_reference else reference_refusal
        if reason := find_refusal(variation):
            refused.append(f"{point_text(point.at)}: {reason}")
        else:
            accepted.append((variation, point))
    if not accepted:
        raise InvalidVariation(f"torch refuses every combination, such as {refused[0]}")
    _check_distinct(accepted)
    if refused:
        share = f"{len(refused):,} of {len(refused) + len(accepted):,} combinations"
        print(f"{where}torch refuses {share}, such as {refused[0]}", file=sys.stderr)
    return [replace(variation, point=replace(point, refused=len(refused))) for variation, point in accepted]


def _check_distinct(accepted: list[tuple[Variation, GridPoint]]) -> None:
    """Raise `InvalidVariation` if an axis never changes the call.

    A report would otherwise show that axis as one that does not affect the result.
    """
    for axis in accepted[0][1].at:
        # Each line holds the combinations that differ only in this axis.
        lines = group_by(accepted, lambda pair, axis=axis: repr(pair[1].at | {axis: None})).values()  # type: ignore[misc]
        if len(lines) < len(accepted) and all(len({case.id for case, _ in line}) == 1 for line in lines):
            raise InvalidVariation(f"every value of the axis {axis!r} gives the same call")


class Grid:
    """An entry with a `grid`, checked and ready to expand.

    An axis is either a name that the entry uses as a placeholder, such as `M` in a shape, or the path of what
    it sets, such as `self.dtype`.
    """

    def __init__(self, entry: dict[str, Any]) -> None:
        check_count(combinations(entry))
        self._entry = {key: value for key, value in entry.items() if key != "grid"}
        bare = Variation.from_json(
            self._entry | {"args": {}, "before": None, "prelude": None, "settings": None}
        )
        if bare.point:
            raise InvalidVariation("'point' cannot be given with 'grid', which sets it")
        for key in ("args", "settings"):
            if not isinstance(entry.get(key, {}), dict):
                raise InvalidVariation(f"{key!r} cannot be {entry[key]!r:.60}")
        self.axes = {
            axis: list({json.dumps(value): value for value in values}.values())
            for axis, values in entry["grid"].items()
        }
        args, parameters = entry.get("args", {}), schema_of(bare.op, bare.schema).parameters
        given = [
            args,
            entry.get("before"),
            *_prelude_arguments(entry),
            entry.get("settings"),
            *self.axes.values(),
        ]
        self._names = self.axes.keys() & set(_strings_in(given))
        self._paths = {axis: _axis_path(axis, parameters) for axis in self.axes if axis not in self._names}
        for size in _sizes_in(given):
            if isinstance(size, str) and size not in self.axes:
                raise InvalidVariation(
                    f"the size {size!r:.60} has no values: give it an axis, as with --vary {size:.60}=32,64"
                )
        for axis, path in self._paths.items():
            if len(path) > 2 and not self._has_fields(path[1]):
                raise InvalidVariation(
                    f"the axis {axis!r:.60} has no effect: {path[1]!r} is no tensor or config here"
                )
        shown = ", ".join(f"{name}={_label(value)}" for name, value in args.items())
        self.title = shortened(f"{bare.op}({shown})", 300)

    def _has_fields(self, argument: str) -> bool:
        """Return whether the argument is a tensor or a config in some combination."""
        value = self._entry.get("args", {}).get(argument)
        values = [value, *(self.axes.get(name) for name in (argument, *_strings_in(value)))]
        return any(isinstance(part, dict) for part in _nested_values(values))

    def variations(self) -> Iterator[tuple[Variation, GridPoint]]:
        """Yield the variation for each combination, with its point in the grid."""
        for pairs in product(*map(enumerate, self.axes.values())):
            place, values = zip(*pairs, strict=True)
            chosen = dict(zip(self.axes, values, strict=True))
            at = {axis: _label(value) for axis, value in chosen.items()}
            try:
                variation = canonical(Variation.from_json(self._entry_at(chosen)))
            except InvalidVariation as error:
                raise InvalidVariation(f"at {point_text(at):.200}: {error}") from None
            yield variation, GridPoint(self.title, at, list(place))

    def _entry_at(self, chosen: dict[str, Any]) -> dict[str, Any]:
        """Return the entry with one chosen value for each axis.

        Whole arguments are set first, then the fields of every tensor, then single fields.
        """
        entry: dict[str, Any] = {"args": {}} | self._entry
        steps = sorted(self._paths.items(), key=lambda step: 2.5 if len(step[1]) == 1 else len(step[1]))
        for axis, path in steps:
            if len(path) == 1:
                entry["args"] = _with_field(entry["args"], path[0], chosen[axis], overrides=True)
            else:
                entry = _with_value(entry, path, chosen[axis])
        names = {name: chosen[name] for name in self._names}
        for key in entry.keys() & ("args", "before", "settings"):
            entry[key] = _substitute_names(entry[key], names)
        for key in entry.keys() & ("args", "before"):
            entry[key] = _with_field(entry[key], "dtype", _DEFAULT_DTYPE, overrides=False)
        if isinstance(entry.get("prelude"), list):
            entry["prelude"] = [_earlier_call_at(call, names) for call in entry["prelude"]]
        settings = entry.get("settings", {})
        return entry | {
            "settings": {name: value for name, value in settings.items() if value not in (None, "default")}
        }


def _prelude_arguments(entry: dict[str, Any]) -> list[Any]:
    prelude = entry.get("prelude")
    return (
        [call.get("args") for call in prelude if isinstance(call, dict)] if isinstance(prelude, list) else []
    )


def _earlier_call_at(call: Any, names: dict[str, Any]) -> Any:
    """Return a call of a prelude with its placeholders filled in. A malformed one is left for the reader."""
    if not isinstance(call, dict) or "args" not in call:
        return call
    args = _substitute_names(call["args"], names)
    return call | {"args": _with_field(args, "dtype", _DEFAULT_DTYPE, overrides=False)}


def _axis_path(axis: str, parameters: Collection[str]) -> tuple[str, ...]:
    """Return the keys that lead to what an axis sets. A field of every tensor has a path of one key."""
    head, *rest = axis.split(".")
    if axis in ("dtype", "layout") or (axis in _TENSOR_FIELDS and axis not in parameters):
        return (axis,)
    if head in parameters:
        return ("args", head, *rest)
    if (setting := axis.removeprefix("settings.")) in _SETTING_NAMES:
        return ("settings", setting)
    known = ", ".join(dict.fromkeys((*parameters, *_TENSOR_FIELDS, *_SETTING_NAMES)))
    raise InvalidVariation(f"the axis {axis!r:.60} is no name in the arguments, nor one of {known}")


def _with_value(holder: Any, path: tuple[str, ...], value: Any) -> Any:
    """Return a copy of `holder` with `value` at `path`."""
    if not path:
        return holder | value if _is_tensor(holder) and _is_tensor(value) else value
    if isinstance(holder, list):
        return [_with_value(item, path, value) for item in holder]
    if not isinstance(holder, dict):
        return holder  # such as the dtype of a bias that this combination leaves out
    inner = holder.get(path[0], {} if path[0] == "settings" else None)
    return holder | {path[0]: _with_value(inner, path[1:], value)}


def _with_field(value: Any, field: str, given: Any, *, overrides: bool) -> Any:
    """Set a field in every tensor in `value`. Indices and masks keep their dtype."""
    if _is_tensor(value):
        is_free = overrides and (field != "dtype" or str(value.get(field)) in FLOAT_DTYPES)
        return value | {field: given} if is_free or field not in value else value
    if isinstance(value, dict):
        return {key: _with_field(item, field, given, overrides=overrides) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_field(item, field, given, overrides=overrides) for item in value]
    return value


def _substitute_names(value: Any, names: dict[str, Any]) -> Any:
    if isinstance(value, dict):
        return {key: _substitute_names(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_substitute_names(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value


def _is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("shape"), list) and "type" not in value


def _nested_values(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the value and everything nested in it."""
    if depth > 3 * MAX_NESTING:
        raise InvalidVariation("it is nested too deeply")
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _nested_values(item, depth + 1)


def _strings_in(value: Any) -> Iterator[str]:
    return (part for part in _nested_values(value) if isinstance(part, str))


def _sizes_in(value: Any) -> Iterator[Any]:
    return (size for part in _nested_values(value) if _is_tensor(part) for size in part["shape"])


def _label(value: Any) -> Label:
    """Return the value as it would be typed after `--vary`."""
    if _is_tensor(value):
        rest = [str(_label(item)) for key, item in value.items() if key != "shape"]
        return ":".join(["x".join(map(str, value["shape"])) or "[]", *rest])
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_label(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(str(_label(item)) for item in value)}]"
    return "none" if value is None else from_number(value)


def grid_entry(
    op: str, arguments: Sequence[str], axes: Sequence[str], find_kernels: Callable[[], Collection[str]]
) -> dict[str, Any]:
    """Return the grid entry that these `--arg` and `--vary` options describe.

    Of the overloads that take the arguments, the first with a kernel is preferred. Raise `InvalidVariation`
    if none takes them.
    """
    given = _parse_assignments("--arg", arguments)
    varied = {name: _axis_values(name, text) for name, text in _parse_assignments("--vary", axes).items()}
    entries, refusals = [], []
    for overload in _candidate_overloads(op):
        try:
            entry = _build_entry(overload, given, varied)
            next(Grid(entry).variations())  # raises if the overload does not take these arguments
            entries.append(entry)
        except InvalidVariation as error:
            refusals.append(f"{overload}: {error}")
    if not entries:
        raise InvalidVariation(refusals[0])
    with_kernels = find_kernels() if len(entries) > 1 else ()
    for entry in entries:
        if entry["op"] in with_kernels or functional_form(entry["op"]) in with_kernels:
            return entry
    return entries[0]


def _candidate_overloads(op: str) -> list[str]:
    """Return the overloads that an op's name may mean.

    `softmax` also means `_softmax`, and `layer_norm` also means `native_layer_norm`.
    """
    op = op.removeprefix("torch.ops.").replace("::", ".")
    if namespace_of(op) == TTNN or op.count(".") > 1:
        return [op]
    namespace, name = op.split(".") if "." in op else ("aten", op)
    if find_op(f"aten.{op}"):  # such as add.Tensor
        return [f"aten.{op}"]
    overloads = [
        f"{namespace}.{stem}.{schema.overload_name or 'default'}"
        for stem in (name, f"_{name}", f"native_{name}")
        if op.replace(".", "").isidentifier()
        for schema in torch._C._jit_get_schemas_for_operator(f"{namespace}::{stem}")
    ]
    return list(filter(find_op, overloads)) or [f"{namespace}.{name}.default"]


def _parse_assignments(flag: str, words: Sequence[str]) -> dict[str, str]:
    """Return the `NAME=VALUE` words that were given with `flag`, by name."""
    pairs = {}
    for word in words:
        name, _, text = (part.strip() for part in word.partition("="))
        name = name.replace("-", "_")
        name = _AXIS_ALIASES.get(name, name)
        if not name or not text:
            raise InvalidVariation(f"{flag} {word!r:.60} is not NAME=VALUE")
        if name in pairs:
            raise InvalidVariation(f"{flag} gives {name!r:.60} twice")
        pairs[name] = text
    return pairs


def _axis_values(axis: str, text: str) -> list[str]:
    """Split the text of a `--vary` into its values, with ranges written out."""
    words: list[str] = []
    for word in _split_at_commas(text):
        bounds = _RANGE.fullmatch(word)
        numbers = _expand_range(*bounds.groups()) if bounds else [word]
        if not word or not numbers:
            raise InvalidVariation(f"--vary {axis:.60}: {word!r:.60} gives no value")
        if len(words) + len(numbers) > MAX_COMBINATIONS:
            check_count(len(words) + len(numbers))
        words += map(str, numbers)
    return words


def _expand_range(first: str, last: str, times: str | None, step: str | None) -> Sequence[int]:
    """Return the numbers of `FIRST..LAST:STEP`, or of `FIRST..LAST:xFACTOR` if `times` is given."""
    start, end, by = int(first), int(last), int(step or 1)
    if not times:
        return range(start, end + 1, by) if by else []
    if start <= 0 or by <= 1:
        return []
    return [start * by**power for power in range(64) if start * by**power <= end]


def _split_at_commas(text: str) -> Iterator[str]:
    """Yield the parts between the commas that are outside all brackets."""
    depth = start = 0
    for place, letter in enumerate(f"{text},"):
        depth += (letter in "[{(") - (letter in "]})")
        if depth > _MAX_DEPTH:
            break
        if letter == "," and not depth:
            yield text[start:place].strip()
            start = place + 1
    if depth:
        raise InvalidVariation(f"{text!r:.60}: its brackets do not match, or are nested too deeply")


def _build_entry(op: str, given: dict[str, str], varied: dict[str, list[str]]) -> dict[str, Any]:
    """Return the grid entry for one overload. Required flags that are not given become False."""
    parameters = schema_of(op).parameters
    for name in given.keys() - parameters.keys():
        raise InvalidVariation(f"unknown argument {name!r:.60}; it takes {', '.join(parameters)}")
    # An axis that is a whole argument holds that argument's values, unless they are sizes.
    owners = {
        text: name
        for name, text in given.items()
        if text in varied and not all(word.lstrip("-").isdigit() for word in varied[text])
    }

    def value(name: str, text: str) -> Any:
        if name not in parameters or text in owners:
            return _parse_literal(text)
        return _parse_argument(parameters[name], text)

    args = {name: value(name, text) for name, text in given.items()}
    flags = [
        parameter.name
        for parameter in parameters.values()
        if parameter.kind == "bool" and not parameter.is_list
    ]
    args |= {
        name: False
        for name in flags
        if not (parameters[name].has_default or parameters[name].optional or name in {*given, *varied})
    }
    grid = {axis: [value(owners.get(axis, axis), word) for word in words] for axis, words in varied.items()}
    return {"op": op, "args": args, "grid": grid}


def _parse_argument(parameter: Parameter, text: str) -> Any:
    """Parse the text of an argument according to its parameter's type."""
    if parameter.kind == "str" and not parameter.optional:  # gelu's `none` is a word
        return text
    if text.lower() in _KEYWORDS or text.startswith("{"):
        return _parse_literal(text)
    if parameter.takes_tensor and parameter.is_list:
        return [_parse_tensor(word) for word in _split_at_commas(_strip_brackets(text))]
    if parameter.takes_tensor:
        return _parse_tensor(text)
    value = _parse_literal(f"[{text}]" if len(list(_split_at_commas(text))) > 1 else text)
    if parameter.is_list and not isinstance(value, list):
        return _parse_shape(text) if "x" in text else [value] * (parameter.length or 1)
    return value


def _parse_tensor(text: str) -> Any:
    """Parse a tensor such as `Mx64:float32:row_major:l1`, or a number that is given in its place."""
    sizes, *words = text.split(":")
    if text.lower() in _KEYWORDS or text.startswith("{") or (shape := _parse_shape(sizes)) is None:
        return _parse_literal(text)
    tensor = {"shape": shape}
    for word in words:
        field = next((name for name, known in _TENSOR_WORDS.items() if word in known), None)
        if field is None:
            known = ", ".join(choice for choices in _TENSOR_WORDS.values() for choice in choices)
            raise InvalidVariation(
                f"{word!r:.60} in {text!r:.60} is no dtype, layout or memory; choose from {known}"
            )
        tensor[field] = word
    return tensor


def _parse_shape(text: str) -> Any:
    """Parse `2x3` or `[2,3]`. Return None if the text is not a shape."""
    if text.startswith(("[", "(")):
        return _parse_literal(text)
    sizes = re.split("[x×]", text)
    is_shape = all(map(_SIZE.fullmatch, sizes)) and text not in ("inf", "nan")
    return [_parse_literal(size) for size in sizes] if is_shape else None


def _strip_brackets(text: str) -> str:
    return text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text


def _parse_literal(text: str) -> Any:
    """Parse a JSON-like value, in which strings need quotes only inside an object."""
    if (inner := _strip_brackets(text)) != text:
        return [_parse_literal(word) for word in _split_at_commas(inner) if word]
    if re.fullmatch(r"\d+([x×]\d+)+", text):
        return _parse_shape(text)
    if text.startswith(("{", '"')):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InvalidVariation(f"{text!r:.60} is not JSON: {error}") from None
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _KEYWORDS.get(text.lower(), text)

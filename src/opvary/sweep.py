"""From the words of `opvary sweep` to an entry with a grid. This loads torch."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from opvary.formats.grid import MAX_COMBINATIONS, Grid, check_count
from opvary.ops import Parameter, find_op, functional_form, schema_of
from opvary.variation import DTYPE_BYTES, Invalid
from opvary.variation.call import FIDELITIES
from opvary.variation.names import TTNN, namespace_of
from opvary.variation.tensor import LAYOUTS, MEMORIES

_WORDS = {"true": True, "false": False, "none": None, "null": None} | {it.lower(): it for it in FIDELITIES}
_TENSOR_WORDS = {"dtype": DTYPE_BYTES, "layout": LAYOUTS, "memory": MEMORIES}
_AS_OPTIONS = {"packer_accumulate": "packer_l1_accumulate"}
_RANGE = re.compile(r"(-?\d{1,18})\.\.(-?\d{1,18})(?::(x?)(\d{1,18}))?")
_SIZE = re.compile(r"\d{1,18}|[^\W\d]\w*")
_MAX_DEPTH = 8


def grid_entry(
    op: str, arguments: Sequence[str], axes: Sequence[str], find_kernels: Callable[[], Collection[str]]
) -> dict[str, Any]:
    """For the first overload that takes these `--arg` and `--vary` and has a kernel. Raises `Invalid`."""
    given = _pairs("--arg", arguments)
    varied = {name: _listed(name, text) for name, text in _pairs("--vary", axes).items()}
    entries, refusals = [], []
    for overload in _overloads(op):
        try:
            next(Grid(entry := _entry(overload, given, varied)).variations())
            entries.append(entry)
        except Invalid as error:
            refusals.append(f"{overload}: {error}")
    if not entries:
        raise Invalid(refusals[0])
    served = find_kernels() if entries[1:] else ()
    return min(entries, key=lambda it: it["op"] not in served and functional_form(it["op"]) not in served)


def _overloads(op: str) -> list[str]:
    """`softmax` also means `_softmax`, and `layer_norm` also `native_layer_norm`."""
    op = op.removeprefix("torch.ops.").replace("::", ".")
    if namespace_of(op) == TTNN or op.count(".") > 1:
        return [op]
    namespace, name = op.split(".") if "." in op else ("aten", op)
    if find_op(f"aten.{op}"):  # such as add.Tensor
        return [f"aten.{op}"]
    found = [
        f"{namespace}.{stem}.{schema.overload_name or 'default'}"
        for stem in (name, f"_{name}", f"native_{name}")
        if op.replace(".", "").isidentifier()
        for schema in torch._C._jit_get_schemas_for_operator(f"{namespace}::{stem}")
    ]
    return list(filter(find_op, found)) or [f"{namespace}.{name}.default"]


def _pairs(flag: str, words: Sequence[str]) -> dict[str, str]:
    pairs = {}
    for word in words:
        name, _, text = (part.strip() for part in word.partition("="))
        name = _AS_OPTIONS.get(name := name.replace("-", "_"), name)
        if not name or not text:
            raise Invalid(f"{flag} {word!r:.60} is not NAME=VALUE")
        if name in pairs:
            raise Invalid(f"{flag} gives {name!r:.60} twice")
        pairs[name] = text
    return pairs


def _listed(axis: str, text: str) -> list[str]:
    """With ranges written out."""
    words: list[str] = []
    for word in _split(text):
        bounds = _RANGE.fullmatch(word)
        numbers = _range(*bounds.groups()) if bounds else [word]
        if not word or not numbers:
            raise Invalid(f"--vary {axis:.60}: {word!r:.60} gives no value")
        if len(words) + len(numbers) > MAX_COMBINATIONS:
            check_count(len(words) + len(numbers))
        words += map(str, numbers)
    return words


def _range(first: str, last: str, times: str | None, step: str | None) -> Sequence[int]:
    start, end, by = int(first), int(last), int(step or 1)
    if not times:
        return range(start, end + 1, by) if by else []
    return [it for power in range(64) if (it := start * by**power) <= end] if start > 0 and by > 1 else []


def _split(text: str) -> Iterator[str]:
    """At the commas outside brackets."""
    depth = start = 0
    for place, letter in enumerate(f"{text},"):
        depth += (letter in "[{(") - (letter in "]})")
        if depth > _MAX_DEPTH:
            break
        if letter == "," and not depth:
            yield text[start:place].strip()
            start = place + 1
    if depth:
        raise Invalid(f"{text!r:.60}: its brackets do not match, or are nested too deeply")


def _entry(op: str, given: dict[str, str], varied: dict[str, list[str]]) -> dict[str, Any]:
    parameters = schema_of(op).parameters
    for name in given.keys() - parameters.keys():
        raise Invalid(f"unknown argument {name!r:.60}; it takes {', '.join(parameters)}")
    # An axis that is a whole argument holds that argument's values, unless they are sizes.
    owners = {
        text: name
        for name, text in given.items()
        if text in varied and not all(word.lstrip("-").isdigit() for word in varied[text])
    }

    def value(name: str, text: str) -> Any:
        if name not in parameters or text in owners:
            return _plain(text)
        return _argument(parameters[name], text)

    args = {name: value(name, text) for name, text in given.items()}
    flags = [it.name for it in parameters.values() if it.kind == "bool" and not it.is_list]
    args |= {
        name: False
        for name in flags
        if not (parameters[name].has_default or parameters[name].optional or name in {*given, *varied})
    }
    grid = {axis: [value(owners.get(axis, axis), word) for word in words] for axis, words in varied.items()}
    return {"op": op, "args": args, "grid": grid}


def _argument(parameter: Parameter, text: str) -> Any:
    if parameter.kind == "str" and not parameter.optional:  # gelu's `none` is a word
        return text
    if text.lower() in _WORDS or text.startswith("{"):
        return _plain(text)
    if parameter.takes_tensor and parameter.is_list:
        return [_tensor(word) for word in _split(_unwrapped(text))]
    if parameter.takes_tensor:
        return _tensor(text)
    value = _plain(f"[{text}]" if len(list(_split(text))) > 1 else text)
    if parameter.is_list and not isinstance(value, list):
        return _shape(text) if "x" in text else [value] * (parameter.length or 1)
    return value


def _tensor(text: str) -> Any:
    """`Mx64:float32:row_major:l1`; or a number that stands in a tensor's place, such as 2.0."""
    sizes, *words = text.split(":")
    if text.lower() in _WORDS or text.startswith("{") or (shape := _shape(sizes)) is None:
        return _plain(text)
    tensor = {"shape": shape}
    for word in words:
        field = next((name for name, known in _TENSOR_WORDS.items() if word in known), None)
        if field is None:
            known = ", ".join(it for each in _TENSOR_WORDS.values() for it in each)
            raise Invalid(f"{word!r:.60} in {text!r:.60} is no dtype, layout or memory; choose from {known}")
        tensor[field] = word
    return tensor


def _shape(text: str) -> Any:
    if text.startswith(("[", "(")):
        return _plain(text)
    sizes = re.split("[x×]", text)
    is_shape = all(map(_SIZE.fullmatch, sizes)) and text not in ("inf", "nan")
    return [_plain(size) for size in sizes] if is_shape else None


def _unwrapped(text: str) -> str:
    return text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text


def _plain(text: str) -> Any:
    """JSON, in which a word needs no quotes, but for those in an object."""
    if (inner := _unwrapped(text)) != text:
        return [_plain(word) for word in _split(inner) if word]
    if re.fullmatch(r"\d+([x×]\d+)+", text):
        return _shape(text)
    if text.startswith(("{", '"')):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise Invalid(f"{text!r:.60} is not JSON: {error}") from None
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return _WORDS.get(text.lower(), text)

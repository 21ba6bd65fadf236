"""Where a search starts: an op's real variations, made small."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from opvary.errors import UserError
from opvary.files import bundled, read_text
from opvary.formats.variation_file import find_variation_files, load_variations, parse_variation_file
from opvary.native.signatures import is_known, overloads_of
from opvary.ops import functional_form, record_of
from opvary.runner.selection import sample
from opvary.search.mutation import Size, bulk, checked, resized, sizes
from opvary.variation import FLOAT_DTYPES, TensorSpec, Variation, is_native, merge, tensors_in
from opvary.variation.tensor import TILE

_BASES = 6
_SMALL = 2**14  # elements
_LARGEST_WINDOW = 7
_OP_OF_LINE = re.compile(r'\{"op": "([^"]+)"')


def seeds_for(name: str, sources: Sequence[str] = ()) -> list[Variation]:
    """The complete variations of `softplus`, `aten.softplus` or `aten.softplus.default`.

    They come from `sources`, as `--variations` names them, or else from everything that is bundled.
    A ttnn op that takes only tensors needs none.
    """
    if sources:
        variations = load_variations(find_variation_files(sources))
        ops = _ops_named(name, {variation.op for variation in variations}, "these files have")
    else:  # reading every entry takes seconds, and the bundled files have one to a line
        files = {path: read_text(path).splitlines() for path in sorted(bundled("variations").rglob("*.json"))}
        listed = {
            found[1] for lines in files.values() for line in lines if (found := _OP_OF_LINE.match(line))
        }
        if name not in listed and is_known(name):
            return [_plain_call(name)]
        ops = _ops_named(name, listed, "the bundled files have")
        variations = merge(it for path, lines in files.items() for it in _entries(path, lines, ops))
    complete = [variation for variation in variations if variation.op in ops and not variation.incomplete]
    if not complete:
        raise UserError(f"every variation of {name} is incomplete; give a complete one with --variations")
    _check_reference(complete[0].op)
    return complete


def _plain_call(op: str) -> Variation:
    """On square tensors, which suit an elementwise op and a product alike."""
    required = ([it for it in slots.values() if it.is_required] for slots in overloads_of(op))
    for slots in sorted(required, key=lambda slots: -sum(it.takes("Tensor") for it in slots)):
        for dtype in ("bfloat16", "int32"):
            if call := checked(Variation(op, {it.name: TensorSpec((64, 64), dtype) for it in slots})):
                return call
    _check_reference(op)
    raise UserError(f"the bundled files have no variation of {op!r}; give one with --variations")


def _check_reference(op: str) -> None:
    if is_native(op) and record_of(op).reference is None:
        raise UserError(
            f"opvary has no reference for {op}, so a search could judge nothing; add one with opvary.op"
        )


def _entries(path: Path, lines: list[str], ops: set[str]) -> list[Variation]:
    own = [line.rstrip(",") for line in lines if (found := _OP_OF_LINE.match(line)) and found[1] in ops]
    text = f'{{"model": {json.dumps(path.stem)}, "variations": [{",".join(own)}]}}'
    return parse_variation_file(text, path).variations


def _ops_named(name: str, ops: set[str], holder: str) -> set[str]:
    """A name also means its in-place spelling, and `softmax` also means `_softmax`. ATen's come first."""
    wanted = name.removeprefix("torch.ops.").replace("::", ".")

    def spellings(op: str) -> list[str]:
        if is_native(op):
            return [op, op.rpartition(".")[2]]
        namespace, stem, overload = (*op.split("."), "", "")[:3]
        stems = {stem, stem.strip("_"), stem.strip("_").removeprefix("native_")}
        return [text for it in stems for text in (it, f"{it}.{overload}", f"{namespace}.{it}")] + [op]

    if found := {op for op in ops if op == wanted} or {op for op in ops if wanted in spellings(op)}:
        return {op for op in found if not is_native(op)} or found
    if found := {op for op in ops if wanted.count(".") == 2 and functional_form(op) == wanted}:
        return found
    close = difflib.get_close_matches(
        wanted[:100], {it for op in ops for it in spellings(op)}, n=1, cutoff=0.8
    )
    hint = f"did you mean {close[0]}?" if close else "give one with --variations"
    raise UserError(f"{holder} no variation of {name!r:.100}; {hint}")


def varied(seeds: list[Variation]) -> list[Variation]:
    """A few that are unlike each other. Those with the most floating tensors come first."""

    def floats(variation: Variation) -> int:
        return min(sum(tensor.dtype in FLOAT_DTYPES for tensor in tensors_in(variation.args)), 2)

    chosen = sample(seeds, 3) + sample(seeds, _BASES)
    return sorted(
        {it.id: it for it in chosen}.values(), key=lambda it: (-floats(it), it.op != functional_form(it.op))
    )


def made_small(seed: Variation, *, aligned: bool = False) -> Variation | None:
    """At most a few tiles. `aligned` makes them whole tiles, so that no fault of an edge is in the way."""
    variation = checked(replace(seed, before=None))
    if variation is None or (bulk(variation) <= _SMALL and not aligned):
        return variation
    found = sorted(sizes(variation), key=lambda size: -size.of(seed))
    for size in found:
        value, is_inner = size.of(variation), is_in_tile(size)
        if value > TILE or (aligned and is_inner and value > _LARGEST_WINDOW):
            edge = TILE if aligned or not is_inner else TILE + value % TILE
            variation = _smallest(variation, size, edge)
    for size in sorted(found, key=is_in_tile):
        if bulk(variation) > (8 if is_in_tile(size) else 1) * _SMALL:
            variation = _smallest(variation, size, 8 if is_in_tile(size) else 2, shrinking=True)
    return variation


def is_in_tile(size: Size) -> bool:
    return any(slot.rank and slot.dim >= -2 for slot in size.slots)


def _smallest(variation: Variation, size: Size, least: int, *, shrinking: bool = False) -> Variation:
    value = size.of(variation)
    tried = [
        it for it in (least << step for step in range(8)) if it < value or (it == least and not shrinking)
    ]
    return next(filter(None, (resized(variation, {size: it}) for it in tried)), variation)

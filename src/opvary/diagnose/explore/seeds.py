"""The variations from which a search starts, found by the op's name."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from opvary.data.tensor import TensorSpec
from opvary.data.variation import TTNN, Variation, merge, namespace_of, short_name
from opvary.errors import UserError
from opvary.files import bundled_folder, read_text
from opvary.inputs.resizing import validated
from opvary.inputs.variation_file import find_variation_files, load_variations, parse_variation_file
from opvary.ops import functional_form, record_of
from opvary.ttnn_api.signatures import is_known_op, overloads_of

_OP_OF_LINE = re.compile(r'\{"op": "([^"]+)"')


def seeds_for(name: str, sources: Sequence[str] = ()) -> list[Variation]:
    """Return the complete variations of an op, named as `softplus`, `aten.softplus` or in full.

    They come from `sources`, as `--variations` names them, or else from the bundled files.
    A ttnn op that takes only tensors needs none.
    """
    if sources:
        variations = load_variations(find_variation_files(sources))
        ops = _matching_ops(name, {variation.op for variation in variations}, "these files")
    else:
        entries = _bundled_entries()
        if name not in entries and is_known_op(name):
            return [_call_on_square_tensors(name)]
        ops = _matching_ops(name, set(entries), "the bundled files")
        variations = _parse_entries([entry for op in ops for entry in entries[op]])
    complete = [variation for variation in variations if variation.op in ops and not variation.incomplete]
    if not complete:
        raise UserError(f"every variation of {name} is incomplete; give a complete one with --variations")
    _check_reference(complete[0].op)
    return complete


def _bundled_entries() -> dict[str, list[tuple[Path, int, str]]]:
    """Return each op's entries, as file, line number and text. Parsing them all would take seconds."""
    entries: dict[str, list[tuple[Path, int, str]]] = {}
    for path in bundled_folder("variations").rglob("*.json"):
        for number, line in enumerate(read_text(path).splitlines()):
            if match := _OP_OF_LINE.match(line):
                entries.setdefault(match[1], []).append((path, number, line.rstrip(",")))
    return entries


def _parse_entries(entries: list[tuple[Path, int, str]]) -> list[Variation]:
    by_file: dict[Path, list[str]] = {}
    for path, _, line in sorted(entries):
        by_file.setdefault(path, []).append(line)
    variations = []
    for path, lines in by_file.items():
        text = f'{{"model": {json.dumps(path.stem)}, "variations": [{",".join(lines)}]}}'
        variations += parse_variation_file(text, path).variations
    return merge(variations)


def _call_on_square_tensors(op: str) -> Variation:
    """Make up a call of a ttnn op. Square tensors suit an elementwise op and a product alike."""
    overloads = [[slot for slot in overload.values() if slot.is_required] for overload in overloads_of(op)]
    for required in sorted(overloads, key=lambda slots: -sum(slot.takes("Tensor") for slot in slots)):
        for dtype in ("bfloat16", "int32"):
            if call := validated(
                Variation(op, {slot.name: TensorSpec((64, 64), dtype) for slot in required})
            ):
                return call
    _check_reference(op)
    raise UserError(f"the bundled files have no variation of {op!r}; give one with --variations")


def _check_reference(op: str) -> None:
    if not record_of(op).has_reference:
        raise UserError(
            f"opvary has no reference for {op}, so a search could judge nothing; add one with opvary.op"
        )


def _matching_ops(name: str, ops: set[str], source: str) -> set[str]:
    """Return the ops that `name` means. Where torch and ttnn both have the name, torch's op wins."""
    wanted = name.removeprefix("torch.ops.").replace("::", ".")
    if wanted in ops:
        return {wanted}
    if found := {op for op in ops if wanted in _names_of(op)}:
        return {op for op in found if namespace_of(op) != TTNN} or found
    if found := {op for op in ops if wanted.count(".") == 2 and functional_form(op) == wanted}:
        return found
    close = difflib.get_close_matches(wanted[:100], set().union(*map(_names_of, ops)), n=1, cutoff=0.8)
    hint = f"did you mean {close[0]}?" if close else "give one with --variations"
    raise UserError(f"{source} have no variation of {name!r:.100}; {hint}")


def _names_of(op: str) -> set[str]:
    """Return what a user may call the op: `add` also means `add_`, and `softmax` also `_softmax`."""
    if namespace_of(op) == TTNN:
        return {op, short_name(op)}
    namespace, stem, overload = (*op.split("."), "", "")[:3]
    names = {op}
    for short in (stem, stem.strip("_"), stem.strip("_").removeprefix("native_")):
        names |= {short, f"{short}.{overload}", f"{namespace}.{short}"}
    return names

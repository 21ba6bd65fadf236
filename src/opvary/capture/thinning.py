"""Reducing many near-identical variations to a few representatives, which keep the total call counts."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from opvary.data.variation import Variation, merge, tensors_in
from opvary.groups import group_by

_REPRESENTATIVES = 3
# A loop over classes, experts or time steps calls one op many times, with only these changed.
_POSITION_ARGUMENTS = ("index", "start", "end", "storage_offset")


def count_elements(variation: Variation) -> int:
    """Return the total number of elements in the variation's tensors."""
    return sum(tensor.numel for tensor in tensors_in(variation.args))


def without_long_loops(variations: Sequence[Variation], longest: int = _REPRESENTATIVES) -> list[Variation]:
    """Thin each group of more than `longest` variations that differ only in a position."""

    def family(variation: Variation) -> str:
        rest = {
            name: value
            for name, value in variation.args.items()
            if name not in _POSITION_ARGUMENTS or type(value) is not int
        }
        start, end = variation.args.get("start") or 0, variation.args.get("end") or 0
        length = end - start if type(start) is type(end) is int and "end" in variation.args else None
        return f"{replace(variation, args=rest).id}/{length}"

    families = [family(variation) for variation in variations]
    sizes = Counter(families)
    long_families = [family if sizes[family] > longest else None for family in families]
    return keep_representatives(variations, long_families, "they differ only in a position")


def keep_representatives(
    variations: Sequence[Variation], families: Sequence[Hashable], reason: str
) -> list[Variation]:
    """Keep the smallest, median and largest variation of each family, and add the others' calls to them.

    `families` has a key for each variation. Those with the key None are all kept.
    """
    result = list(variations)
    for family, indices in group_by(range(len(families)), families.__getitem__).items():
        if family is None or len(indices) <= _REPRESENTATIVES:
            continue
        indices.sort(key=lambda index: count_elements(variations[index]))
        step = (len(indices) - 1) / (_REPRESENTATIVES - 1)
        note = f"also counts the calls of others like it: {reason}"
        for rank, index in enumerate(indices):
            representative = variations[indices[round(round(rank / step) * step)]]
            original = variations[index]
            counts = {name: getattr(original, name) for name in ("calls", "decode_calls", "modules")}
            result[index] = replace(representative, **counts, notes=(*representative.notes, note))
    return merge(result)

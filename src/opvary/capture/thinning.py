"""Keeping a few of many calls that differ only by accident, with the calls of the rest."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from opvary.data.variation import Variation, merge, tensors_in
from opvary.groups import group_by

KEPT = 3
# A loop over classes, experts or time steps calls one op many times, with only these changed.
_POSITIONS = ("index", "start", "end", "storage_offset")


def elements(variation: Variation) -> int:
    return sum(tensor.numel for tensor in tensors_in(variation.args))


def without_long_loops(variations: Sequence[Variation], longest: int = KEPT) -> list[Variation]:
    def family(variation: Variation) -> str:
        rest = {k: v for k, v in variation.args.items() if k not in _POSITIONS or type(v) is not int}
        start, end = variation.args.get("start") or 0, variation.args.get("end") or 0
        length = end - start if type(start) is type(end) is int and "end" in variation.args else None
        return f"{replace(variation, args=rest).id}/{length}"

    families = [family(variation) for variation in variations]
    sizes = Counter(families)
    long = [family if sizes[family] > longest else None for family in families]
    return keep_representatives(variations, long, "they differ only in a position")


def keep_representatives(
    variations: Sequence[Variation], families: Sequence[Hashable], why: str
) -> list[Variation]:
    """Of each family, the smallest, the median and the largest. A family of None is left whole."""
    result = list(variations)
    for family, places in group_by(range(len(families)), families.__getitem__).items():
        if family is None or len(places) <= KEPT:
            continue
        places.sort(key=lambda place: elements(variations[place]))
        step = (len(places) - 1) / (KEPT - 1)
        note = f"also counts the calls of others like it: {why}"
        for rank, place in enumerate(places):
            kept = variations[places[round(round(rank / step) * step)]]
            own = variations[place]
            counts = {name: getattr(own, name) for name in ("calls", "decode_calls", "modules")}
            result[place] = replace(kept, **counts, notes=(*kept.notes, note))
    return merge(result)

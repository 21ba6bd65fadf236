"""Keeping a few of many calls that differ only by accident, with the calls of the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from opvary.capture.narrowing import elements
from opvary.variation import Variation, merge

KEPT = 3


def thinned(variations: Sequence[Variation], families: Sequence[Hashable], why: str) -> list[Variation]:
    """Of each family, the smallest, the median and the largest. A family of None is left whole."""
    members = defaultdict(list)
    for place, family in enumerate(families):
        if family is not None:
            members[family].append(place)
    result = list(variations)
    for places in members.values():
        if len(places) <= KEPT:
            continue
        places.sort(key=lambda place: elements(variations[place]))
        step = (len(places) - 1) / (KEPT - 1)
        note = f"also counts the calls of others like it: {why}"
        for rank, place in enumerate(places):
            kept = variations[places[round(round(rank / step) * step)]]
            own = variations[place]
            result[place] = replace(kept, calls=own.calls, modules=own.modules, notes=(*kept.notes, note))
    return merge(result)

"""Further sets of values for one variation, each made to show what standard normal values hide.

They follow from the op's record and the call's own arguments. docs/probes.md gives the reason for each range.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from opvary.inputs.probes import attention, indices, pointwise, rows, sizes, sums
from opvary.inputs.probes.sketch import Dice, Filling, Probe, Sketch
from opvary.ops.record import Telling

__all__ = ["Probe", "Sketch", "probes_of"]


def probes_of(sketch: Sketch) -> Iterator[Probe]:
    """Those after the typical one. Floating values that a variation gives stay as written."""
    if sketch.is_written_out or sketch.kind in ("random", "uninitialized"):
        return
    for family in (pointwise, sums, rows, sizes, attention, indices):
        yield from family.probes(sketch)
    for name, telling in sketch.record.telling.items():
        if telling.is_finite or not sketch.has_block_floats:  # one infinity takes its whole block with it
            yield Probe(name, telling.purpose, partial(_told, sketch, telling), is_finite=telling.is_finite)


def _told(sketch: Sketch, telling: Telling, _: Dice) -> Filling:
    made = telling.make(dict(sketch.call.args))
    return {it: made[it.name] for it in sketch.operands if it.name in made and it.spec.values is None}

"""Scores as sharp and as large as trained models make them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from opvary.inputs.probes.sketch import (
    MASKED,
    Dice,
    Filling,
    Operand,
    Probe,
    Sketch,
    edge_places,
    nearest_power_of_two,
)
from opvary.ops.block_floats import BLOCK

_OFFSET, _ACTIVE_CHANNELS, _OUTLIER = 96, 6, 256


def probes(sketch: Sketch) -> Iterator[Probe]:
    names = sketch.record.attends
    query, key, mask = [
        *(sketch.floats[:2] if names is None else map(sketch.named, names)),
        None,
        None,
        None,
    ][:3]
    if not (sketch.kind == "attention" and query and key and query.is_free and key.is_free):
        return
    if query.shape[-1] == key.shape[-1] >= 4:
        fill = partial(_scores, sketch, query, key, mask)
        yield Probe("sharp", "a few keys decide, the first and last among them", partial(fill, 0))
        if not sketch.has_block_floats:
            yield Probe("logits", f"scores near ±{_OFFSET}", partial(fill, _OFFSET))
            purpose = "outlier channels in queries and keys, beside which block floats lose the rest"
            yield Probe("range", purpose, partial(_with_outliers, sketch, query, key, mask))
        if not (sketch.has_block_floats or sketch.record.related):  # a gradient would be all cancellation
            purpose = f"a last key that scores {_OFFSET} above the rest, masked if there is a mask"
            yield Probe("towering", purpose, partial(_towering, sketch, query, key, mask))


def _scores(
    sketch: Sketch, query: Operand, key: Operand, mask: Operand | None, offset: int, dice: Dice
) -> Filling:
    """Every product of a query and a key is a small whole number of steps, so none of them rounds."""
    width = query.shape[-1]
    scale = sketch.scalars.get("scale") or width**-0.5
    step = nearest_power_of_two(1 / scale)
    queries = dice.pick(
        [-1.0, 1.0] * _ACTIVE_CHANNELS + [0.0] * max(2 * width - 2 * _ACTIVE_CHANNELS, 0), query.shape
    )
    keys = dice.signs(key.shape) * step
    sides = 1 - 2 * (torch.arange(query.spec.numel // width) % 2).reshape(query.shape[:-1])
    queries[..., 0], keys[..., 0] = sides * round(offset / (8 * step * abs(scale))), 8 * step if offset else 0
    queries[..., 1], keys[..., 1] = 2, 0
    keys[..., edge_places(key.shape[-2]), 1] = 2 * step
    filling = {query: queries, key: keys}
    if mask and mask.is_float:
        filling[mask] = dice.pick([0, 0, 0, MASKED], mask.shape)
        filling[mask][..., 0] = 0
    return filling


def _towering(sketch: Sketch, query: Operand, key: Operand, mask: Operand | None, dice: Dice) -> Filling:
    """A mask of −30 hides ordinary scores as well as the real one does, and lets this one through."""
    filling = _scores(sketch, query, key, mask, _OFFSET, dice)
    filling[query][..., 0].abs_()
    filling[key][..., :-1, 0] = 0
    if mask and mask.shape[-1:] > (1,):
        filling[mask] = filling.get(mask, mask.typical).clone()
        filling[mask][..., 0], filling[mask][..., -1] = (0, MASKED) if mask.is_float else (True, False)
    return filling


def _with_outliers(sketch: Sketch, query: Operand, key: Operand, mask: Operand | None, dice: Dice) -> Filling:
    """Each block has one, and it meets a zero, so the scores stay small."""
    filling = _scores(sketch, query, key, mask, 0, dice)
    for first, (own, other) in enumerate(((key, query), (query, key)), 2):
        channels = filling[own][..., first::BLOCK]
        channels.copy_(dice.signs(channels.shape) * filling[own][..., 1].max() * _OUTLIER / 2)
        filling[other][..., first::BLOCK] = 0
    return filling

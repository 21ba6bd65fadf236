"""Scores as sharp and as large as trained models make them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from opvary.inputs.probes.base import (
    Probe,
    ProbeInputs,
    ProbeOperand,
    ProbeTensors,
    SeededRandom,
    nearest_power_of_two,
)
from opvary.inputs.values import MASKED, edge_positions
from opvary.ops.block_floats import BLOCK

_OFFSET, _ACTIVE_CHANNELS, _OUTLIER = 96, 6, 256


def probes(inputs: ProbeInputs) -> Iterator[Probe]:
    names = inputs.record.attention_operands
    query, key, mask = [
        *(inputs.floats[:2] if names is None else map(inputs.named, names)),
        None,
        None,
        None,
    ][:3]
    if not (inputs.kind == "attention" and query and key and query.is_free and key.is_free):
        return
    if query.shape[-1] == key.shape[-1] >= 4:
        fill = partial(_scores, inputs, query, key, mask)
        yield Probe("sharp", "a few keys decide, the first and last among them", partial(fill, 0))
        if not inputs.has_block_floats:
            yield Probe("logits", f"scores near ±{_OFFSET}", partial(fill, _OFFSET))
            purpose = "outlier channels in queries and keys, beside which block floats lose the rest"
            yield Probe("range", purpose, partial(_with_outliers, inputs, query, key, mask))
        if not (inputs.has_block_floats or inputs.record.related):  # a gradient would be all cancellation
            purpose = f"a last key that scores {_OFFSET} above the rest, masked if there is a mask"
            yield Probe("towering", purpose, partial(_towering, inputs, query, key, mask))


def _scores(
    inputs: ProbeInputs,
    query: ProbeOperand,
    key: ProbeOperand,
    mask: ProbeOperand | None,
    offset: int,
    random: SeededRandom,
) -> ProbeTensors:
    """Every product of a query and a key is a small whole number of steps, so none of them rounds."""
    width = query.shape[-1]
    scale = inputs.scalars.get("scale") or width**-0.5
    step = nearest_power_of_two(1 / scale)
    queries = random.pick(
        [-1.0, 1.0] * _ACTIVE_CHANNELS + [0.0] * max(2 * width - 2 * _ACTIVE_CHANNELS, 0), query.shape
    )
    keys = random.signs(key.shape) * step
    sides = 1 - 2 * (torch.arange(query.spec.numel // width) % 2).reshape(query.shape[:-1])
    queries[..., 0], keys[..., 0] = sides * round(offset / (8 * step * abs(scale))), 8 * step if offset else 0
    queries[..., 1], keys[..., 1] = 2, 0
    keys[..., edge_positions(key.shape[-2]), 1] = 2 * step
    tensors = {query: queries, key: keys}
    if mask and mask.is_float:
        tensors[mask] = random.pick([0, 0, 0, MASKED], mask.shape)
        tensors[mask][..., 0] = 0
    return tensors


def _towering(
    inputs: ProbeInputs,
    query: ProbeOperand,
    key: ProbeOperand,
    mask: ProbeOperand | None,
    random: SeededRandom,
) -> ProbeTensors:
    """A mask of −30 hides ordinary scores as well as the real one does, and lets this one through."""
    tensors = _scores(inputs, query, key, mask, _OFFSET, random)
    tensors[query][..., 0].abs_()
    tensors[key][..., :-1, 0] = 0
    if mask and mask.shape[-1:] > (1,):
        tensors[mask] = tensors.get(mask, mask.typical).clone()
        tensors[mask][..., 0], tensors[mask][..., -1] = (0, MASKED) if mask.is_float else (True, False)
    return tensors


def _with_outliers(
    inputs: ProbeInputs,
    query: ProbeOperand,
    key: ProbeOperand,
    mask: ProbeOperand | None,
    random: SeededRandom,
) -> ProbeTensors:
    """Each block has one, and it meets a zero, so the scores stay small."""
    tensors = _scores(inputs, query, key, mask, 0, random)
    for first, (own, other) in enumerate(((key, query), (query, key)), 2):
        channels = tensors[own][..., first::BLOCK]
        channels.copy_(random.signs(channels.shape) * tensors[own][..., 1].max() * _OUTLIER / 2)
        tensors[other][..., first::BLOCK] = 0
    return tensors

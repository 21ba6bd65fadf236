"""Probes for attention, with scores as sharp and as large as those of trained models."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from opvary.data.tensor import BLOCK_WIDTH
from opvary.inputs.probes.base import (
    Probe,
    ProbeInputs,
    ProbeOperand,
    ProbeTensors,
    SeededRandom,
    nearest_power_of_two,
)
from opvary.inputs.values import MASKED, edge_positions

_SCORE_OFFSET, _ACTIVE_CHANNELS, _OUTLIER = 96, 6, 256


def probes(inputs: ProbeInputs) -> Iterator[Probe]:
    names = inputs.record.attention_operands
    operands = inputs.floats[:2] if names is None else [inputs.named(name) for name in names]
    query, key, mask = [*operands, None, None, None][:3]
    if not (inputs.kind == "attention" and query and key and query.is_free and key.is_free):
        return
    if query.shape[-1] == key.shape[-1] >= 4:
        fill = partial(_exact_scores, inputs, query, key, mask)
        yield Probe("sharp", "a few keys decide, the first and last among them", partial(fill, 0))
        if not inputs.has_block_floats:
            yield Probe("logits", f"scores near ±{_SCORE_OFFSET}", partial(fill, _SCORE_OFFSET))
            purpose = "outlier channels in queries and keys, beside which block floats lose the rest"
            yield Probe("range", purpose, partial(_outlier_channels, inputs, query, key, mask))
        if not (inputs.has_block_floats or inputs.record.related):  # a gradient would be all cancellation
            purpose = f"a last key that scores {_SCORE_OFFSET} above the rest, masked if there is a mask"
            yield Probe("towering", purpose, partial(_dominant_last_key, inputs, query, key, mask))
    is_causal = inputs.call.args.get("is_causal")  # together, two masks could leave a query no key
    if mask and mask.is_free and mask.shape[-1:] > (1,) and not (inputs.has_block_floats or is_causal):
        purpose = "a mask that hides all but the last keys, as left padding does"
        yield Probe("masked-inf", purpose, partial(_left_padding, mask))


def _left_padding(mask: ProbeOperand, random: SeededRandom) -> ProbeTensors:
    """Hide the first keys with -inf. A running maximum then starts at -inf, and subtracting it gives NaN."""
    length = mask.shape[-1]
    is_hidden = torch.arange(length) < length - 1 - random.below(-(-length // 4), [*mask.shape[:-1], 1])
    return {mask: torch.zeros(mask.shape).masked_fill(is_hidden, -torch.inf) if mask.is_float else ~is_hidden}


def _exact_scores(
    inputs: ProbeInputs,
    query: ProbeOperand,
    key: ProbeOperand,
    mask: ProbeOperand | None,
    offset: int,
    random: SeededRandom,
) -> ProbeTensors:
    """Return queries, keys and a mask that give a few keys high scores, all near ±`offset`.

    Every product of a query and a key is a small multiple of a power of two, so none of them rounds.
    """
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


def _dominant_last_key(
    inputs: ProbeInputs,
    query: ProbeOperand,
    key: ProbeOperand,
    mask: ProbeOperand | None,
    random: SeededRandom,
) -> ProbeTensors:
    """Make the last key score far above the rest, and mask it if there is a mask.

    A kernel that masks with only -30 still hides ordinary scores, but lets this one through.
    """
    tensors = _exact_scores(inputs, query, key, mask, _SCORE_OFFSET, random)
    tensors[query][..., 0].abs_()
    tensors[key][..., :-1, 0] = 0
    if mask and mask.shape[-1:] > (1,):
        tensors[mask] = tensors.get(mask, mask.typical).clone()
        tensors[mask][..., 0], tensors[mask][..., -1] = (0, MASKED) if mask.is_float else (True, False)
    return tensors


def _outlier_channels(
    inputs: ProbeInputs,
    query: ProbeOperand,
    key: ProbeOperand,
    mask: ProbeOperand | None,
    random: SeededRandom,
) -> ProbeTensors:
    """Put an outlier channel in each block of the queries and keys.

    Each outlier is multiplied by a zero, so the scores stay small.
    """
    tensors = _exact_scores(inputs, query, key, mask, 0, random)
    for first, (own, other) in enumerate(((key, query), (query, key)), 2):
        channels = tensors[own][..., first::BLOCK_WIDTH]
        channels.copy_(random.signs(channels.shape) * tensors[own][..., 1].max() * _OUTLIER / 2)
        tensors[other][..., first::BLOCK_WIDTH] = 0
    return tensors

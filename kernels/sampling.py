"""Random ops. A `generator` argument is ignored, because no device can reproduce torch's stream."""

from collections.abc import Sequence
from typing import Any

import ttnn

from opvary import Decline, Meta, kernel

from ._movement import cast, reshaped, rows
from ._promotion import broadcast, full
from ._writing import Output, output_kwargs

_SEED = 1  # so that a case can be repeated: with 0, ttnn picks a seed itself


def _uniform(shape: Sequence[int], dtype: Any, device: Any, low: float = 0, high: float = 1) -> ttnn.Tensor:
    return ttnn.rand(list(shape), device, dtype=dtype, low=float(low), high=float(high), seed=_SEED)


def _exponential(shape: Sequence[int], device: Any) -> ttnn.Tensor:
    return ttnn.neg(ttnn.log(ttnn.rsub(_uniform(shape, ttnn.float32, device), 1.0)))


@kernel("aten.rand.default", "aten.rand.generator", "aten.rand_like.default")
def rand(*options: Any, device: Any, meta: Meta) -> ttnn.Tensor:
    return _uniform(meta.shape, meta.dtype, device)


@kernel("aten.randn.default", "aten.randn.generator", "aten.randn_like.default")
def randn(*options: Any, device: Any, meta: Meta) -> ttnn.Tensor:
    return ttnn.randn(meta.shape, device, dtype=meta.dtype, seed=_SEED)


@kernel("aten.randint.default", "aten.randint.low")
def randint(*options: Any, device: Any, meta: Meta) -> ttnn.Tensor:
    low, high = meta.args.get("low", 0), meta.args["high"]
    if max(abs(low), abs(high)) > 2**24:
        raise Decline("ttnn draws floats, which do not hold every integer of this range")
    return cast(ttnn.floor(_uniform(meta.shape, ttnn.float32, device, low, high)), meta.dtype)


@kernel("aten.uniform.default")
def uniform(
    x: ttnn.Tensor, low: float, high: float, generator: Any, *, output_tensor: Output = None
) -> ttnn.Tensor:
    destination = output_tensor if output_kwargs(output_tensor, x.dtype) else ttnn.empty_like(x)
    return ttnn.uniform(destination, float(low), float(high), _SEED)


@kernel("aten.normal_functional.default")
def normal(
    x: ttnn.Tensor, mean: float, std: float, generator: Any, *, device: Any, meta: Meta
) -> ttnn.Tensor:
    return ttnn.add(ttnn.multiply(randn(device=device, meta=meta), float(std)), float(mean))


@kernel("aten.exponential.default")
def exponential(x: ttnn.Tensor, rate: float, generator: Any, *, device: Any, meta: Meta) -> ttnn.Tensor:
    return cast(ttnn.multiply(_exponential(meta.shape, device), 1 / rate), meta.dtype)


@kernel("aten.bernoulli.default", "aten.bernoulli.p", "aten.bernoulli.Tensor")
def bernoulli(x: ttnn.Tensor, *options: Any, device: Any, meta: Meta) -> ttnn.Tensor:
    p = options[0] if "p" in meta.args else x
    p = broadcast(p, meta.shape) if isinstance(p, ttnn.Tensor) else full(meta.shape, p, ttnn.float32, device)
    return cast(ttnn.bernoulli(p, _SEED), meta.dtype)


@kernel("aten.native_dropout.default")
def dropout(x: ttnn.Tensor, p: float, train: bool | None) -> tuple[ttnn.Tensor, ttnn.Tensor]:
    """Apply dropout and return its mask. ttnn returns no mask, so its dropout is run on ones to get it."""
    ones = ttnn.ones_like(x, dtype=ttnn.bfloat16)
    if train is False:
        return ttnn.clone(x), ones
    mask = ttnn.experimental.dropout(ones, probability=float(p), scale=1.0, seed=_SEED)
    return ttnn.multiply(ttnn.multiply(x, cast(mask, x.dtype)), 0.0 if p == 1 else 1 / (1 - p)), mask


@kernel("aten.randperm.default", "aten.randperm.generator")
def randperm(count: int, *options: Any, device: Any, meta: Meta) -> ttnn.Tensor:
    """Return a random permutation, as the indices that sort random keys."""
    _, order = ttnn.sort(_uniform([1, count], ttnn.float32, device), dim=-1)
    return reshaped(cast(order, meta.dtype), meta.shape)


@kernel("aten.multinomial.default")
def multinomial(
    weights: ttnn.Tensor, count: int, replacement: bool, generator: Any, *, device: Any, meta: Meta
) -> ttnn.Tensor:
    """Sample classes by dividing each weight by exponential noise and taking the largest quotients."""
    *_, classes = weights.shape
    weights = reshaped(cast(weights, ttnn.float32), [weights.logical_volume() // classes, 1, classes])
    noise_shape = [weights.shape[0], count if replacement else 1, classes]
    scores = ttnn.div(weights, _exponential(noise_shape, device))
    if replacement or count == 1:
        samples = ttnn.to_layout(ttnn.argmax(rows(scores), dim=-1), ttnn.TILE_LAYOUT)
    else:
        _, samples = ttnn.topk(cast(scores, ttnn.bfloat16), count, dim=-1)
    return reshaped(cast(samples, meta.dtype), meta.shape)

"""Generating a tensor's values from a seed, or loading them from a file.

Seeded values are the same on every machine. `torch.randn` differs between CPUs, so all randomness here is
PCG64's raw integer stream, which NumPy keeps fixed, and normal values are looked up in a table of quantiles.
"""

import hashlib
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from statistics import NormalDist

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from opvary.data.tensor import InvalidVariation, StoredTensor, Values, file_digest, to_number

# The normal scores at which a capture takes quantiles.
QUANTILE_SCORES = tuple(step / 2 for step in range(-8, 9))
_LEVELS = 2**16  # entries in a table of quantiles
_INDEX_CHUNK = 2**16  # NumPy widens indices to 64 bits; in chunks, that copy stays in the cache


def stored_values(source: StoredTensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Load a tensor from a safetensors file, and fit it to `shape`.

    A search resizes tensors. A smaller one takes the leading corner of the stored one, and a larger one
    repeats it.
    """
    return _fitted(_load(source), shape)


def stored_shard(source: StoredTensor, shape: tuple[int, ...], chip: int) -> torch.Tensor:
    """Load one chip's part of a tensor that is stacked by chip. One without that dimension serves every chip."""
    values = _load(source)
    is_stacked = values.ndim == len(shape) + 1 and len(values) > 0
    return _fitted(values[chip % len(values)] if is_stacked else values, shape)


def _load(source: StoredTensor) -> torch.Tensor:
    try:
        if source.sha256 not in ("", file_digest(Path(source.file))):
            raise InvalidVariation(f"{source.file} is not the file that the variation was saved with")
        with safe_open(source.file, "pt") as file:
            return file.get_tensor(source.name).clone()  # or it would be a map of the file
    except OSError as error:
        raise InvalidVariation(f"{source.file} cannot be read: {error.strerror}") from None
    except SafetensorError as error:
        raise InvalidVariation(f"{source.file}: {error}") from None


def _fitted(values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if values.shape == shape:
        return values
    if not values.numel():
        return values.new_zeros(shape)
    if values.ndim != len(shape):
        return values.flatten()[torch.arange(torch.Size(shape).numel()) % values.numel()].reshape(shape)
    for dim, size in enumerate(shape):
        values = values.index_select(dim, torch.arange(size) % values.shape[dim])
    return values


def generate(values: Values, shape: tuple[int, ...], dtype: torch.dtype, key: str) -> torch.Tensor:
    """Return a contiguous tensor drawn from `values`, which depends only on these arguments."""
    if values.source:
        return stored_values(values.source, shape).to(dtype)
    count = int(np.prod(shape, dtype=np.int64))
    stream = _random_stream(key)
    params = [to_number(param) for param in values.params]
    integral = not (dtype.is_floating_point or dtype.is_complex)
    if values.kind == "fill":
        flat = _tensor_from_numbers(params, dtype).repeat(count)
    elif values.kind == "data":
        flat = _tensor_from_numbers(params, dtype)
    elif values.kind == "choice":
        flat = _tensor_from_numbers(params, dtype)[
            torch.from_numpy(_integers_below(stream, len(params), count))
        ]
    elif values.kind == "sweep":
        flat = torch.arange(count).to(torch.int16).view(torch.bfloat16).to(dtype)
    elif values.kind == "distinct":
        flat = _distinct_integers(stream, int(params[0]), int(params[1]), count).to(dtype)
    elif values.kind == "sorted":
        flat = generate(Values("uniform", values.params), (count,), dtype, key).sort().values
        flat[:1] = params[0]
    elif values.kind == "uniform" and integral and dtype != torch.bool:
        low, high = int(params[0]), max(int(params[1]), int(params[0]) + 1)
        _tensor_from_numbers([low, high - 1], dtype)  # raises if the dtype cannot hold the range
        flat = torch.from_numpy(_integers_below(stream, high - low, count) + low).to(dtype)
    else:
        flat = _draw_from_table(_quantile_table(values.kind, dtype, *params), stream, count)
    return flat.reshape(shape)


def drawn_from(pool: torch.Tensor, shape: tuple[int, ...], key: str) -> torch.Tensor:
    """Return a tensor of elements drawn from `pool`, each about equally likely."""
    count, stream = int(np.prod(shape, dtype=np.int64)), _random_stream(key)
    if count < _LEVELS:
        return pool[torch.from_numpy(_integers_below(stream, len(pool), count))].reshape(shape)
    return _draw_from_table(pool[torch.arange(_LEVELS) % len(pool)], stream, count).reshape(shape)


def _random_stream(key: str) -> np.random.PCG64:
    return np.random.PCG64(int.from_bytes(hashlib.sha256(key.encode()).digest()[:16], "big"))


def _tensor_from_numbers(numbers: list[float], dtype: torch.dtype) -> torch.Tensor:
    """Return the numbers as a tensor. Raise `InvalidVariation` if an integer dtype cannot hold one."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.tensor([float(number) for number in numbers], dtype=torch.float64).to(dtype)
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for number in numbers:
        if not low <= number <= high or number != int(number):
            raise InvalidVariation(f"{number} is not a value of {str(dtype).removeprefix('torch.')}")
    return torch.tensor([int(number) for number in numbers], dtype=dtype)


def _integers_below(stream: np.random.PCG64, bound: int, count: int) -> np.ndarray:
    return (stream.random_raw(count) % np.uint64(min(bound, 2**64 - 1))).astype(np.int64)


def _distinct_integers(stream: np.random.PCG64, low: int, high: int, count: int) -> torch.Tensor:
    """Return a shuffled range, repeated, so that any `high - low` consecutive values are distinct."""
    span = max(high - low, 1)
    if span > 2**24:
        step = max(span // max(count, 1), 1)
        return _distinct_integers(stream, 0, min(count, 2**24), count) * step + low
    order = np.argsort(stream.random_raw(span), kind="stable")
    return torch.from_numpy(np.resize(order, count) + low)


@cache
def _standard_normal_quantiles() -> np.ndarray:
    inverse = NormalDist().inv_cdf
    lower = np.array([inverse((level + 0.5) / _LEVELS) for level in range(_LEVELS // 2)])
    lower = np.round(lower * 2**26) / 2**26  # hides the last bits of the C library's log
    return np.concatenate([lower, -lower[::-1]])


def interpolate_quantiles(quantiles: Sequence[float]) -> np.ndarray:
    """Expand quantiles at evenly spaced normal scores to a full table of equally likely values."""
    scores = np.linspace(QUANTILE_SCORES[0], QUANTILE_SCORES[-1], len(quantiles))
    return np.interp(_standard_normal_quantiles(), scores, np.array(quantiles, dtype=np.float64))


@lru_cache(maxsize=16, typed=True)  # typed, to tell 0 from -0.0
def _quantile_table(kind: str, dtype: torch.dtype, *params: float) -> torch.Tensor:
    """Return equally likely values of a uniform, normal or `quantiles` distribution."""
    first, second = params[:2]
    if kind == "quantiles":
        table = torch.from_numpy(interpolate_quantiles(params))
    elif kind == "normal":
        table = torch.from_numpy(float(first) + float(second) * _standard_normal_quantiles())
    else:
        # The offset is irrational so that float32 values use their whole mantissa.
        share = (np.arange(_LEVELS) + 0.6180339887498949) / _LEVELS
        table = torch.from_numpy(float(first) * (1 - share) + float(second) * share)
    if dtype == torch.bool:
        return table >= 0.5
    if dtype.is_floating_point or dtype.is_complex:
        return table.to(dtype)
    return table.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _draw_from_table(table: torch.Tensor, stream: np.random.PCG64, count: int) -> torch.Tensor:
    """Return `count` random entries of a table that has `_LEVELS` of them."""
    if count == 0:
        return table[:0].clone()
    levels = stream.random_raw(-(-count // 4)).astype("<u8", copy=False).view("<u2")[:count]
    size = table.element_size()
    entries = table.view(torch.uint8).numpy().view(f"u{size}" if size <= 8 else "c16")
    flat = np.empty(count, entries.dtype)
    for start in range(0, count, _INDEX_CHUNK):
        chunk = slice(start, start + _INDEX_CHUNK)
        entries.take(levels[chunk], out=flat[chunk], mode="wrap")
    return torch.from_numpy(flat.view(np.uint8)).view(table.dtype)

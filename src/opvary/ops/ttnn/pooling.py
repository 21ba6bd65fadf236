"""Pooling and resampling of images, which ttnn holds with their channels last."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from opvary.ops.call import Unjudged
from opvary.ops.record import Args
from opvary.ops.ttnn.declare import X, consumes_input_if, taking, ttnn

_MEMORY_ARGUMENTS = """dram_slice_config applied_shard_scheme deallocate_input reallocate_halo_output
    reallocate_output config_tensor_in_dram"""


def channels_first(x: Tensor, batch: int, height: int, width: int, channels: int) -> Tensor:
    """Convert a channels-last image, in any shape and with any padding channels, to torch's NCHW."""
    return x.reshape(batch, height, width, -1)[..., :channels].permute(0, 3, 1, 2)


def as_rows(image: Tensor) -> Tensor:
    """Convert an NCHW image to ttnn's [1, 1, N × H × W, C]."""
    return image.permute(0, 2, 3, 1).reshape(1, 1, -1, image.shape[1])


def four_sides(padding: Sequence[int]) -> list[int]:
    """Convert ttnn's padding to torch's order: left, right, top, bottom."""
    top, bottom, left, right = (
        padding if len(padding) == 4 else (padding[0], padding[0], padding[1], padding[1])
    )
    return [left, right, top, bottom]


def _symmetric_padding(padding: Sequence[int]) -> list[int] | None:
    """Return the padding as [height, width], or None if opposite sides differ."""
    left, right, top, bottom = four_sides(padding)
    return [top, left] if (left, top) == (right, bottom) else None


def _max_pool(
    input_tensor: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Tensor:
    image, symmetric = (
        channels_first(input_tensor, batch_size, input_h, input_w, channels),
        _symmetric_padding(padding),
    )
    if symmetric is None:
        if ceil_mode:
            raise Unjudged("ceil_mode", "torch has no rule for it beside uneven padding")
        image = functional.pad(image, four_sides(padding), value=-math.inf)
    return as_rows(functional.max_pool2d(image, kernel_size, stride, symmetric or 0, dilation, ceil_mode))


def _average_pool(
    input_tensor: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    image, symmetric = (
        channels_first(input_tensor, batch_size, input_h, input_w, channels),
        _symmetric_padding(padding),
    )
    if symmetric is None:
        if ceil_mode or not count_include_pad:
            raise Unjudged("padding", "torch has no rule for the divisor beside uneven padding")
        image = functional.pad(image, four_sides(padding))
    options = (ceil_mode, count_include_pad, divisor_override)
    return as_rows(functional.avg_pool2d(image, kernel_size, stride, symmetric or 0, *options))


def _adaptive(pool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reference(x: Tensor, output_size: list[int], *sizes: int) -> Tensor:
        return as_rows(pool(channels_first(x, *sizes), output_size))

    return taking(reference, X, "output_size", "batch_size", "input_h", "input_w", "channels")


def _global_average(input_tensor: Tensor) -> Tensor:
    image = input_tensor[None, ..., None] if input_tensor.ndim == 2 else input_tensor
    return image.reshape(-1, *image.shape[-3:]).mean((1, 2), keepdim=True)


def _upsample(input_tensor: Tensor, scale_factor: Any, mode: str) -> Tensor:
    if mode not in ("nearest", "bilinear"):
        raise Unjudged("mode", f"{mode} is not known")
    image = functional.interpolate(input_tensor.permute(0, 3, 1, 2), scale_factor=scale_factor, mode=mode)
    return image.permute(0, 2, 3, 1)


def _all_but_channels(args: Args) -> range:
    return range(args[X].ndim - 1)


_POOLS: dict[str, Any] = {"ignores": _MEMORY_ARGUMENTS, "consumes": consumes_input_if("deallocate_input")}
_MAX_POOLS = _POOLS | {"kind": "exact", "compares": True, "along": _all_but_channels}
ttnn("max_pool2d", _max_pool, **_MAX_POOLS)
ttnn(
    "avg_pool2d",
    _average_pool,
    kind="reduction",
    terms=lambda args: math.prod(args["kernel_size"]),
    along=_all_but_channels,
    **_POOLS,
)
ttnn("adaptive_max_pool2d", _adaptive(functional.adaptive_max_pool2d), **_MAX_POOLS)
ttnn(
    "adaptive_avg_pool2d",
    _adaptive(functional.adaptive_avg_pool2d),
    kind="reduction",
    along=_all_but_channels,
    **_POOLS,
)
ttnn("global_avg_pool2d", _global_average, kind="reduction", along=_all_but_channels)
ttnn("upsample", _upsample, kind="exact", rounds_if=lambda args: args.get("mode") == "bilinear")

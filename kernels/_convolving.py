"""ttnn's convolutions of one, two and three dimensions, behind one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ttnn

from opvary import Decline

from ._movement import per_axis, reshaped


@dataclass(frozen=True)
class Geometry:
    """A convolution's parameters, each with one value for each spatial axis."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    output_padding: list[int]
    transposed: bool
    groups: int

    @classmethod
    def from_args(cls, args: dict[str, Any]) -> "Geometry":
        """Read the geometry from the arguments of an ATen convolution."""
        dims = args["weight"].ndim - 2
        sizes = (
            per_axis(args[name] or [0], dims) for name in ("stride", "padding", "dilation", "output_padding")
        )
        stride, padding, dilation, output_padding = sizes
        return cls(stride, padding, dilation, output_padding, args["transposed"], args["groups"])


def channels_last(x: ttnn.Tensor) -> ttnn.Tensor:
    """Permute [N, C, ...] to [N, ..., C]."""
    return ttnn.permute(x, (0, *range(2, len(x.shape)), 1))


def channels_first(y: ttnn.Tensor, shape: Sequence[int]) -> ttnn.Tensor:
    """Convert a ttnn convolution's channels-last output to a row-major tensor of the torch `shape`."""
    batch, channels, *extent = shape
    y = ttnn.to_layout(ttnn.to_memory_config(y, ttnn.DRAM_MEMORY_CONFIG), ttnn.ROW_MAJOR_LAYOUT)
    if list(y.shape) != [batch, *extent, channels]:  # conv3d's padded rows cannot be reshaped
        y = ttnn.reshape(y, (batch, *extent, channels))
    last = len(shape) - 1
    return ttnn.permute(y, (0, last, *range(1, last)))


def convolve(
    x: ttnn.Tensor,
    weight: ttnn.Tensor,
    bias: ttnn.Tensor | None,
    geometry: Geometry,
    shape: Sequence[int],
    config: Any,
) -> ttnn.Tensor:
    """Run the ttnn convolution that fits `geometry`, and return a result of `shape`.

    `x` and the result are row-major and channels-first. The weight and the bias are on the host.
    """
    if len(shape) == 5:
        return channels_first(_conv3d(x, weight, bias, geometry, shape[1], config), shape)
    batch, channels, *extent = x.shape
    common = {
        "input_tensor": channels_last(x),
        "bias_tensor": None if bias is None else ttnn.reshape(bias, (1, 1, 1, shape[1])),
        "device": x.device(),
        "in_channels": channels,
        "out_channels": shape[1],
        "batch_size": batch,
        "groups": geometry.groups,
        "compute_config": config,
    }
    window = list(weight.shape)[2:]
    sizes = {name: getattr(geometry, name) for name in ("stride", "padding", "dilation")} | {
        "kernel_size": window
    }
    if len(extent) == 1 and not geometry.transposed:
        lengths = {name: size[0] for name, size in sizes.items()}
        return channels_first(
            ttnn.conv1d(weight_tensor=weight, input_length=extent[0], **lengths, **common), shape
        )
    if geometry.transposed:
        sizes["output_padding"] = geometry.output_padding
    if len(extent) == 1:  # as an image of one row
        extent = [1, *extent]
        sizes = {name: [0 if "padding" in name else 1, *size] for name, size in sizes.items()}
        weight = reshaped(weight, [*list(weight.shape)[:2], 1, *window])
        common["input_tensor"] = reshaped(common["input_tensor"], [batch, *extent, channels])
    function = ttnn.conv_transpose2d if geometry.transposed else ttnn.conv2d
    y = function(weight_tensor=weight, input_height=extent[0], input_width=extent[1], **sizes, **common)
    return channels_first(y, shape)


def _conv3d(
    x: ttnn.Tensor,
    weight: ttnn.Tensor,
    bias: ttnn.Tensor | None,
    geometry: Geometry,
    out_channels: int,
    config: Any,
) -> ttnn.Tensor:
    """Run ttnn's conv3d, with the input's channels padded to whole tiles."""
    if geometry.transposed:
        raise Decline("ttnn has no transposed 3-D convolution")
    device, volume = x.device(), channels_last(x)
    if missing_channels := -x.shape[1] % ttnn.TILE_SIZE:
        volume = ttnn.pad(volume, [(0, 0)] * 4 + [(0, missing_channels)], 0.0)
    if bias is not None:
        bias = ttnn.to_layout(ttnn.to_device(ttnn.reshape(bias, (1, out_channels)), device), ttnn.TILE_LAYOUT)
    return ttnn.experimental.conv3d(
        input_tensor=volume,
        weight_tensor=weight,
        bias_tensor=bias,
        device=device,
        dtype=x.dtype,
        output_channels=out_channels,
        kernel_size=list(weight.shape)[2:],
        stride=geometry.stride,
        padding=geometry.padding,
        dilation=geometry.dilation,
        groups=geometry.groups,
        compute_kernel_config=config,
    )

"""Convolution as ttnn lays it out on the matrix unit: one row of the product for each output position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from opvary.arithmetic.matrix_unit import BLOCK_ELEMENTS, Weights, diagonal_product, in_threads, product
from opvary.arithmetic.rounding import round_half_away
from opvary.data.tensor import TILE
from opvary.ops.compute import Compute

_MAX_BLOCK_CHANNELS = 256
_CHANNEL_ALIGNMENT = 8


@dataclass(frozen=True)
class Convolution:
    windows: torch.Tensor  # a view: [batch, out height, out width, window height, window width, channels]
    weight: torch.Tensor  # [out channels, channels of one group, window height, window width]
    bias: torch.Tensor | None
    groups: int

    @classmethod
    def of(
        cls,
        image: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
    ) -> Convolution:
        """`image` is channels-last; `padding` is top, bottom, left, right."""
        top, bottom, left, right = padding
        # ttnn folds patches that do not overlap into channels, and so fills none up.
        is_folded = tuple(stride) == weight.shape[2:] and min(stride) > 1
        spare = -weight.shape[1] % _CHANNEL_ALIGNMENT if groups == 1 and not is_folded else 0
        windows = pad(image, (0, spare, left, right, top, bottom)).contiguous()
        for dim, size, step, gap in zip((1, 2), weight.shape[2:], stride, dilation, strict=True):
            windows = windows.unfold(dim, (size - 1) * gap + 1, step)[..., ::gap]
        weight = pad(weight, (0, 0, 0, 0, 0, spare)) if spare else weight
        return cls(windows.permute(0, 1, 2, 4, 5, 3), weight, bias, groups)

    @classmethod
    def transposed(
        cls,
        image: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        output_padding: Sequence[int],
    ) -> Convolution:
        """ttnn spreads the image among zeros, and convolves that with the mirrored weights."""
        batch, height, width, channels = image.shape
        spread = image.new_zeros(batch, (height - 1) * stride[0] + 1, (width - 1) * stride[1] + 1, channels)
        spread[:, :: stride[0], :: stride[1]] = image
        mirrored = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
        sides = [
            dilation[axis] * (weight.shape[2 + axis] - 1)
            - padding[2 * axis + end]
            + end * output_padding[axis]
            for axis in (0, 1)
            for end in (0, 1)
        ]
        return cls.of(spread, mirrored, bias, (1, 1), sides, dilation, groups)

    @property
    def positions(self) -> int:
        return self.windows.shape[:3].numel()

    def at(self, positions: torch.Tensor, channels: torch.Tensor, compute: Compute) -> torch.Tensor:
        """The outputs at these flat positions and output channels, as float32."""
        outputs = torch.empty(len(positions), len(channels))
        if self.groups == 1:
            self._dense(outputs, positions, channels, compute)
        elif self.weight.shape[1] == 1:
            self._depthwise(outputs, positions, channels, compute)
        else:
            self._grouped(outputs, positions, channels, compute)
        if self.bias is not None:
            outputs += self.bias.flatten()[channels].float()
        return outputs if self.windows.dtype == torch.float32 else round_half_away(outputs)

    def _rows(self, positions: torch.Tensor) -> torch.Tensor:
        _, height, width = self.windows.shape[:3]
        return self.windows[positions // (height * width), positions // width % height, positions % width]

    def _groups_of(self, channels: torch.Tensor) -> torch.Tensor:
        return channels // (len(self.weight) // self.groups)

    def _dense(
        self, outputs: torch.Tensor, positions: torch.Tensor, channels: torch.Tensor, compute: Compute
    ) -> None:
        """Each row of the window starts a tile, and is what the packer takes at a time."""
        row = self.windows.shape[-2:].numel()
        tile, tiles = min(row, TILE), -(-row // TILE)

        def weights_of(some: torch.Tensor) -> Weights:
            return Weights(_in_tiles(self.weight[some].permute(0, 2, 3, 1).flatten(2), tile).T)

        def fill(block: tuple[torch.Tensor, Weights, torch.Tensor]) -> None:
            some, weights, into = block
            left = _in_tiles(self._rows(some).flatten(2), tile)
            into[:] = product(left, weights, compute, tile=tile, packed_every=tiles)

        strips = -(-len(channels) // _MAX_BLOCK_CHANNELS) or 1
        bands = -(-len(positions) * max(len(channels) // strips, 128) // BLOCK_ELEMENTS) or 1
        all_weights = in_threads(weights_of, channels.tensor_split(strips))
        blocks = [
            (some, weights, into)
            for weights, strip in zip(all_weights, outputs.tensor_split(strips, 1), strict=True)
            for some, into in zip(positions.tensor_split(bands), strip.tensor_split(bands), strict=True)
        ]
        in_threads(fill, blocks)

    def _depthwise(
        self, outputs: torch.Tensor, positions: torch.Tensor, channels: torch.Tensor, compute: Compute
    ) -> None:
        """ttnn spreads the weights among zeros, so each place of the window is added and rounded by itself."""
        weights, sources = Weights(self.weight[channels].flatten(1).T), self._groups_of(channels)
        rows = max(BLOCK_ELEMENTS // len(channels), 1)
        for some, into in zip(positions.split(rows), outputs.split(rows), strict=True):
            into[:] = diagonal_product(
                self._rows(some).flatten(1, 2).transpose(0, 1)[..., sources], weights, compute
            )

    def _grouped(
        self, outputs: torch.Tensor, positions: torch.Tensor, channels: torch.Tensor, compute: Compute
    ) -> None:
        """Here too, a group has the tiles of each place to itself."""
        inner, group_of = self.weight.shape[1], self._groups_of(channels)
        tile = min(inner, TILE)
        needed, slots = group_of.unique(return_inverse=True)
        by_group = self.weight.unflatten(0, (self.groups, -1))[needed]
        weights = Weights(_in_tiles(by_group.flatten(3).mT, tile).mT)
        rows = max(BLOCK_ELEMENTS // by_group.shape[:2].numel(), 1)
        for some, into in zip(positions.split(rows), outputs.split(rows), strict=True):
            windows = self._rows(some).flatten(1, 2).unflatten(-1, (self.groups, inner))[:, :, needed]
            sums = product(_in_tiles(windows.permute(2, 0, 1, 3), tile), weights, compute, tile=tile)
            into[:] = sums[slots, :, channels % by_group.shape[1]].T


def _in_tiles(runs: torch.Tensor, tile: int) -> torch.Tensor:
    """Join the last two dimensions, with each run of the last filled up to whole tiles."""
    spare = -runs.shape[-1] % tile
    return (pad(runs, (0, spare)) if spare else runs).flatten(-2)

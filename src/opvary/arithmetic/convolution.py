"""Convolution as ttnn lays it out on the matrix unit: one row of the product for each output position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from opvary.arithmetic.matmul import tiles_per_block
from opvary.arithmetic.matrix_unit import BLOCK_ELEMENTS, Weights, diagonal_product, in_threads, product
from opvary.arithmetic.rounding import round_half_away
from opvary.data.tensor import TILE
from opvary.ops.compute import GRIDS, Compute

_MAX_BLOCK_CHANNELS = 256
_ELEMENTS_FOR_TWO_THREADS = 48 * 1024  # with fewer, a step is so short that they would wait for the GIL
_CHANNEL_ALIGNMENT = 8


@dataclass(frozen=True)
class Convolution:
    """A convolution's operands, with the image unfolded into one window for each output position."""

    windows: torch.Tensor  # a view: [batch, out height, out width, window height, window width, channels]
    weight: torch.Tensor  # [out channels, channels of one group, window height, window width]
    bias: torch.Tensor | None
    groups: int
    is_matmul: bool  # ttnn runs it as a matrix product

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
        """Unfold a channels-last image. `padding` is top, bottom, left, right."""
        top, bottom, left, right = padding
        # ttnn folds patches that do not overlap into channels, and then does not pad the channels.
        is_folded = tuple(stride) == weight.shape[2:] and min(stride) > 1
        extra = -weight.shape[1] % _CHANNEL_ALIGNMENT if groups == 1 and not is_folded else 0
        sides = (0, extra, left, right, top, bottom)
        windows = image.contiguous()
        windows = pad(windows, sides) if any(sides) else windows
        for dim, size, step, gap in zip((1, 2), weight.shape[2:], stride, dilation, strict=True):
            windows = windows.unfold(dim, (size - 1) * gap + 1, step)[..., ::gap]
        weight = pad(weight, (0, 0, 0, 0, 0, extra)) if extra else weight
        is_matmul = weight.shape[2:] == tuple(stride) == (1, 1) and not any(padding)
        return cls(windows.permute(0, 1, 2, 4, 5, 3), weight, bias, groups, is_matmul)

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
        """Express a transposed convolution as ttnn does: insert zeros in the image, and mirror the weights."""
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
        """Compute the outputs at these flat positions and output channels, as float32."""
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
        """Return the windows at these flat positions."""
        _, height, width = self.windows.shape[:3]
        return self.windows[positions // (height * width), positions // width % height, positions % width]

    def _groups_of(self, channels: torch.Tensor) -> torch.Tensor:
        return channels // (len(self.weight) // self.groups)

    def _shard_channels(self, compute: Compute) -> int:
        """Return how many input channels ttnn gives each column of cores, or all if it does not split them.

        ttnn picks the sharding that needs the least memory. That is by blocks for nearly every convolution,
        but it passes over blocks that would fill less than one row of the grid.
        """
        (columns, rows), channels = GRIDS[compute.chip], self.windows.shape[-1]
        shard = -(-channels // (_CHANNEL_ALIGNMENT * columns)) * _CHANNEL_ALIGNMENT
        used_columns = max(-(-channels // shard), _cores_for(len(self.weight), columns))
        return shard if used_columns * _cores_for(self.positions, rows) >= columns else channels

    def _dense(
        self, outputs: torch.Tensor, positions: torch.Tensor, channels: torch.Tensor, compute: Compute
    ) -> None:
        """Fill `outputs` for one group. Each row of the window starts a tile.

        With packer accumulation, each shard of the channels in such a row is one block.
        """
        width, inner = self.windows.shape[-2:]
        uses_packer = compute.packer_l1_accumulate and not compute.fp32_accumulate
        shard = min(self._shard_channels(compute), inner) if uses_packer and not self.is_matmul else inner
        tile, block = min(width * shard, TILE), -(-width * shard // TILE)
        if self.is_matmul:
            block = tiles_per_block(self.positions, inner, len(self.weight), compute.chip)
        reloads = self.bias is None and not self.is_matmul  # a bias is added to the sum in L1 instead

        def in_order(windows: torch.Tensor) -> torch.Tensor:
            """Flatten [count, window height, window width, channels] to the terms of each sum."""
            if shard < inner:
                shards = pad(windows, (0, -inner % shard)).unflatten(-1, (-1, shard))
                windows = shards.movedim(-2, 1).flatten(1, 2)
            return _pad_to_tiles(windows.flatten(2), tile)

        def weights_of(strip_channels: torch.Tensor) -> Weights:
            weight = self.weight.index_select(0, strip_channels).contiguous(memory_format=torch.channels_last)
            return Weights(in_order(weight.permute(0, 2, 3, 1)).T)

        def fill(part: tuple[torch.Tensor, Weights, torch.Tensor]) -> None:
            band, weights, target = part
            left = in_order(self._rows(band))
            target[:] = product(left, weights, compute, tile=tile, packed_every=block, reloads=reloads)

        strips = -(-len(channels) // _MAX_BLOCK_CHANNELS) or 1
        bands = -(-len(positions) * max(len(channels) // strips, 128) // BLOCK_ELEMENTS) or 1
        if strips == bands == 1 and outputs.numel() >= _ELEMENTS_FOR_TWO_THREADS:
            strips, bands = (2, 1) if len(channels) > len(positions) else (1, 2)
        all_weights = in_threads(weights_of, channels.tensor_split(strips))
        blocks = [
            (band, weights, target)
            for weights, strip in zip(all_weights, outputs.tensor_split(strips, 1), strict=True)
            for band, target in zip(positions.tensor_split(bands), strip.tensor_split(bands), strict=True)
        ]
        in_threads(fill, blocks)

    def _depthwise(
        self, outputs: torch.Tensor, positions: torch.Tensor, channels: torch.Tensor, compute: Compute
    ) -> None:
        """Fill `outputs` for a depthwise convolution.

        ttnn expands the weights with zeros, so each element of the window is added and rounded separately.
        """
        weights, sources = Weights(self.weight[channels].flatten(1).T), self._groups_of(channels)
        rows = max(BLOCK_ELEMENTS // len(channels), 1)
        for band, target in zip(positions.split(rows), outputs.split(rows), strict=True):
            target[:] = diagonal_product(
                self._rows(band).flatten(1, 2).transpose(0, 1)[..., sources], weights, compute
            )

    def _grouped(
        self, outputs: torch.Tensor, positions: torch.Tensor, channels: torch.Tensor, compute: Compute
    ) -> None:
        """Fill `outputs` for several groups. Each element of a group's window starts a new tile."""
        inner, group_of = self.weight.shape[1], self._groups_of(channels)
        tile = min(inner, TILE)
        block = self.weight.shape[3] * -(-min(inner, self._shard_channels(compute)) // TILE)
        needed, slots = group_of.unique(return_inverse=True)
        by_group = self.weight.unflatten(0, (self.groups, -1))[needed]
        weights = Weights(_pad_to_tiles(by_group.flatten(3).mT, tile).mT)
        rows = max(BLOCK_ELEMENTS // by_group.shape[:2].numel(), 1)
        for band, target in zip(positions.split(rows), outputs.split(rows), strict=True):
            windows = self._rows(band).flatten(1, 2).unflatten(-1, (self.groups, inner))[:, :, needed]
            left = _pad_to_tiles(windows.permute(2, 0, 1, 3), tile)
            sums = product(left, weights, compute, tile=tile, packed_every=block)
            target[:] = sums[slots, :, channels % by_group.shape[1]].T


def _cores_for(size: int, available: int) -> int:
    """Return how many cores get a share, when the tiles of `size` are dealt out in equal shares."""
    tiles = max(-(-size // TILE), 1)
    return -(-tiles // -(-tiles // available))


def _pad_to_tiles(runs: torch.Tensor, tile: int) -> torch.Tensor:
    """Pad the last dimension to whole tiles, and merge it with the one before."""
    extra = -runs.shape[-1] % tile
    return (pad(runs, (0, extra)) if extra else runs).flatten(-2)

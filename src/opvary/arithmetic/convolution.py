"""Convolution as ttnn lays it out on the matrix unit: one row of the product for each output position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from opvary.arithmetic.compute import Compute
from opvary.arithmetic.matrix_unit import BLOCK_ELEMENTS, Weights, product
from opvary.arithmetic.rounding import round_half_away

_MAX_BLOCK_CHANNELS = 256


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
        windows = pad(image, (0, 0, left, right, top, bottom)).contiguous()
        for dim, size, step, gap in zip((1, 2), weight.shape[2:], stride, dilation, strict=True):
            windows = windows.unfold(dim, (size - 1) * gap + 1, step)[..., ::gap]
        return cls(windows.permute(0, 1, 2, 4, 5, 3), weight, bias, groups)

    @property
    def positions(self) -> int:
        return self.windows.shape[:3].numel()

    def at(self, positions: torch.Tensor, channels: torch.Tensor, compute: Compute) -> torch.Tensor:
        """The outputs at these flat positions and output channels, as float32."""
        outputs = torch.empty(len(positions), len(channels))
        group_of = channels // (len(self.weight) // self.groups)
        if self.groups > 1:
            self._grouped(outputs, positions, channels, group_of, compute)
        else:
            for start in range(0, len(channels), _MAX_BLOCK_CHANNELS):
                block = slice(start, start + _MAX_BLOCK_CHANNELS)
                weights = Weights(self.weight[channels[block]].permute(2, 3, 1, 0).flatten(0, 2))
                rows = BLOCK_ELEMENTS // max(weights.whole.shape[1], 64)
                for some, into in zip(positions.split(rows), outputs.split(rows), strict=True):
                    into[:, block] = product(self._rows(some).flatten(1), weights, compute)
        if self.bias is not None:
            outputs += self.bias.flatten()[channels].float()
        return outputs if self.windows.dtype == torch.float32 else round_half_away(outputs)

    def _rows(self, positions: torch.Tensor) -> torch.Tensor:
        _, height, width = self.windows.shape[:3]
        return self.windows[positions // (height * width), positions // width % height, positions % width]

    def _grouped(
        self,
        outputs: torch.Tensor,
        positions: torch.Tensor,
        channels: torch.Tensor,
        group_of: torch.Tensor,
        compute: Compute,
    ) -> None:
        """ttnn spreads a group's weights among zeros, so each window place is added and rounded by itself."""
        inner = self.weight.shape[1]
        spare = -inner % 16 if inner > 1 else 0
        weights = Weights(pad(self.weight[channels].permute(0, 2, 3, 1), (0, spare)).flatten(1).unsqueeze(-1))
        rows = max(2**22 // (len(channels) * weights.whole.shape[1]), 1)
        for some, into in zip(positions.split(rows), outputs.split(rows), strict=True):
            windows = self._rows(some).unflatten(-1, (self.groups, inner))[..., group_of, :]
            left = pad(windows, (0, spare)).permute(3, 0, 1, 2, 4).flatten(2)
            into[:] = product(left, weights, compute).squeeze(-1).T

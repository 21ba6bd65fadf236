from typing import Any

import ttnn

from opvary import Decline, kernel


# conv2d reorders its weights itself, and does so on the host.
@kernel("aten.convolution.default", layout={"input": "row_major", "weight": "host", "bias": "host"})
def convolution(
    x: ttnn.Tensor,
    weight: ttnn.Tensor,
    bias: ttnn.Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *,
    device: Any,
    compute_config: Any,
) -> ttnn.Tensor:
    if transposed or len(x.shape) != 4:
        raise Decline("only plain 2-D convolution")
    batch, channels, height, width = x.shape
    out_channels, _, *window = weight.shape
    y, (out_height, out_width) = ttnn.conv2d(
        input_tensor=ttnn.permute(x, (0, 2, 3, 1)),
        weight_tensor=weight,
        bias_tensor=None if bias is None else ttnn.reshape(bias, (1, 1, 1, out_channels)),
        device=device,
        in_channels=channels,
        out_channels=out_channels,
        batch_size=batch,
        input_height=height,
        input_width=width,
        kernel_size=window,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        compute_config=compute_config,
        return_output_dim=True,
    )
    y = ttnn.to_layout(ttnn.to_memory_config(y, ttnn.DRAM_MEMORY_CONFIG), ttnn.ROW_MAJOR_LAYOUT)
    return ttnn.permute(ttnn.reshape(y, (batch, out_height, out_width, out_channels)), (0, 3, 1, 2))

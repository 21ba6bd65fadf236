"""Max and average pooling."""

import ttnn

from opvary import Meta, kernel

from ._movement import cast, channels_first, channels_last, per_axis, reshaped


@kernel("aten.max_pool2d_with_indices.default", layout="row_major")
def max_pool2d_with_indices(
    x: ttnn.Tensor,
    window: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    *,
    meta: Meta,
) -> tuple[ttnn.Tensor, ttnn.Tensor]:
    image = channels_last(x)
    batch, height, width, channels = image.shape
    values, indices = ttnn.max_pool2d(
        reshaped(image, (1, 1, batch * height * width, channels)),
        batch_size=batch,
        input_h=height,
        input_w=width,
        channels=channels,
        kernel_size=per_axis(window, 2),
        stride=per_axis(stride or window, 2),
        padding=per_axis(padding, 2),
        dilation=per_axis(dilation, 2),
        ceil_mode=ceil_mode,
        return_indices=True,
    )
    return channels_first(values, meta.shape), cast(channels_first(indices, meta.shape), ttnn.int32)

"""Short ways to write the cases that bringup and selftest run."""

from __future__ import annotations

from typing import Any

from opvary.ops import canonical
from opvary.variation import TensorSpec, Variation


def tensor(*shape: int, dtype: str = "bfloat16", **more: Any) -> TensorSpec:
    return TensorSpec(shape, dtype, **more)


def case(op: str, /, **args: Any) -> Variation:
    """`op` is as in `relu` or `add.Tensor`."""
    return canonical(Variation(f"aten.{op}" if "." in op else f"aten.{op}.default", args))


def convolution(image: TensorSpec, channels: int, window: int) -> Variation:
    """With a bias, and padded to keep the image's size."""
    return case(
        "convolution",
        input=image,
        weight=tensor(channels, image.shape[1], window, window),
        bias=tensor(channels),
        stride=[1, 1],
        padding=[window // 2] * 2,
        dilation=[1, 1],
        transposed=False,
        output_padding=[0, 0],
        groups=1,
    )


def softmax(scores: TensorSpec) -> Variation:
    return case("_softmax", self=scores, dim=-1, half_to_float=False)


def layer_norm(rows: TensorSpec) -> Variation:
    width = rows.shape[-1]
    affine = {"weight": tensor(width), "bias": tensor(width)}
    return case("native_layer_norm", input=rows, normalized_shape=[width], **affine, eps=1e-12)

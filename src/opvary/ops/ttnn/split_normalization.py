"""Layer and RMS norm in two steps, for rows that are split over several chips.

The first step sums each chip's part of a row. Each sum is in the first column of a tile of its own: the sum of
squares, and then for layer norm the plain sum. The second step takes those tiles of all chips, side by side.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opvary.data.tensor import TILE
from opvary.ops.call import Unjudged
from opvary.ops.compute import approximate_defaults
from opvary.ops.record import Args
from opvary.ops.ttnn.declare import X, is_sharded, taking, ttnn
from opvary.ops.ttnn.heads import pair_swap, rotary_llama
from opvary.ops.ttnn.normalization import apply_affine, unfold_vector

# The powers of the input that each norm sums, in the order of their tiles.
_RMS, _LAYER = (2,), (2, 1)


def _check_plain_sums(specs: Args) -> None:
    """Raise `Unjudged` for the variants whose statistics are not the documented sums."""
    if (specs.get("program_config") or {}).get("use_welford"):
        raise Unjudged("program_config", "the form of Welford's statistics is not documented")
    if is_sharded(specs[X]):
        raise Unjudged(X, "the form of a sharded input's statistics is not documented")


def _tiles_of_sums(x: Tensor, powers: tuple[int, ...]) -> Tensor:
    sums = torch.stack([x.pow(power).sum(-1) for power in powers], -1)
    return functional.pad(sums[..., None], (0, TILE - 1)).flatten(-2)


def _first_step(powers: tuple[int, ...], x: Tensor, specs: Args, residual: Tensor | None = None) -> Tensor:
    _check_plain_sums(specs)
    return _tiles_of_sums(x if residual is None else x + residual, powers)


def _other_columns(powers: tuple[int, ...], _: Args) -> Tensor:
    return torch.arange(len(powers) * TILE) % TILE != 0


def _second_step(
    powers: tuple[int, ...], x: Tensor, stats: Tensor, epsilon: float, weight: Any, bias: Any, specs: Args
) -> Tensor:
    _check_plain_sums(specs)
    tiles = stats.unflatten(-1, (-1, len(powers), TILE))
    if not stats.is_meta and tiles[..., 1:].any():
        raise Unjudged("stats", "it holds values outside the first column of a tile")
    moments = tiles[..., 0].mean(-2) / x.shape[-1]
    mean = moments[..., 1:] if powers == _LAYER else 0
    standardized = (x - mean) * (moments[..., :1] - mean**2 + epsilon).rsqrt()
    return apply_affine(
        standardized.to(x.dtype), weight, bias, lambda vector: unfold_vector(vector, x.shape[-1])
    )


def _gathered_sums(powers: tuple[int, ...], args: Args) -> dict[str, Tensor]:
    """Return the statistics of all chips. Each other chip has a multiple of this one's values."""
    chips = args["stats"].shape[-1] // (len(powers) * TILE)
    parts = (args[X].double() * (1 + chip % 3 / 2) for chip in range(chips))
    return {"stats": torch.cat([_tiles_of_sums(part, powers) for part in parts], -1)}


def _fused_second_step(
    input_tensor: Tensor,
    stats: Tensor,
    epsilon: float,
    num_heads_per_device: int,
    weight: Tensor | None,
    transformation_mat: Tensor | None,
    rope_cos: Tensor,
    rope_sin: Tensor,
    specs: Args,
) -> Tensor:
    """Finish an RMS norm, split its rows into heads, and apply a rotary embedding if there is one."""
    rows = _second_step(_RMS, input_tensor, stats, epsilon, weight, None, specs)
    heads = rows[0].unflatten(-1, (num_heads_per_device, -1)).transpose(1, 2)
    if transformation_mat is None:
        return heads
    return rotary_llama(heads, rope_cos, rope_sin, transformation_mat, False)


def _fused_operands(args: Args) -> dict[str, Tensor]:
    matrix = args["transformation_mat"]
    return _gathered_sums(_RMS, args) | ({} if matrix is None else {"transformation_mat": pair_swap(matrix)})


def _declare_first_step(name: str, powers: tuple[int, ...], *residual: str) -> None:
    ttnn(
        name,
        taking(partial(_first_step, powers), X, "specs", *residual),
        ignores=_IGNORED,
        kind="reduction",
        along=lambda _: (-1,),
        terms=lambda args: args[X].shape[-1],
        unspecified_elements=partial(_other_columns, powers),
        defaults=approximate_defaults,
    )


_IGNORED = "program_config use_2d_core_grid"
_SECOND_STEP = {
    "ignores": _IGNORED,
    "kind": "normalization",
    "linear": ("weight", "bias"),
    "defaults": approximate_defaults,
}
for _name, _powers in {"rms_norm": _RMS, "layer_norm": _LAYER}.items():
    _declare_first_step(f"{_name}_pre_all_gather", _powers, "residual_input_tensor")
    ttnn(
        f"{_name}_post_all_gather",
        taking(partial(_second_step, _powers), X, "stats", "epsilon", "weight", "bias", "specs"),
        related=partial(_gathered_sums, _powers),
        **_SECOND_STEP,
    )
_declare_first_step("experimental.wan_fused_rmsnorm_pre_allgather", _RMS)
ttnn(
    "experimental.wan_fused_rmsnorm_post_allgather",
    _fused_second_step,
    related=_fused_operands,
    **_SECOND_STEP,
)

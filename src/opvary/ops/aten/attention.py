"""Attention and its gradients."""

from opvary.data.variation import tensors_in
from opvary.ops.aten import saved
from opvary.ops.compute import Compute, product_defaults
from opvary.ops.record import Args
from opvary.ops.table import aten


def _fits(args: Args) -> bool:
    """Return whether the shapes of the query, key, value and mask agree."""
    query, key, value = (args[name].shape for name in ("query", "key", "value"))
    if key != value or (query[0], query[-1]) != (key[0], key[-1]) or query[-3] % key[-3]:
        return False
    scores = (*query[:-1], key[-2])
    masks = tensors_in([args.get("attn_mask"), args.get("attn_bias")])
    return all(
        size in (1, scores[dim - len(mask.shape)]) for mask in masks for dim, size in enumerate(mask.shape)
    )


def _work(args: Args) -> int:
    return int(2 * args["query"].numel * args["key"].shape[-2])


def _defaults(dtype: str) -> Compute:
    return Compute("HiFi4" if dtype == "float32" else "HiFi2", dtype == "float32", approximate=True)


aten(
    """scaled_dot_product_attention _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention_for_cpu""",
    "attention",
    fits=_fits,
    work=_work,
    defaults=_defaults,
    attention_operands=("query", "key", "attn_mask"),
    linear=("value",),
)
aten("_scaled_dot_product_flash_attention", unspecified=range(2, 9))
aten("_scaled_dot_product_efficient_attention", unspecified={2, 3})
aten("_native_multi_head_attention", "attention", work=_work, defaults=_defaults, attention_operands=())
aten(
    """_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward""",
    "attention",
    fits=_fits,
    work=_work,
    defaults=product_defaults,
    attention_operands=("query", "key", "attn_mask"),
    related=saved.attention,
    float32_arguments=("logsumexp",),  # torch insists on it
)

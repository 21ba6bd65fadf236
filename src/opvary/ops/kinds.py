"""The kind of arithmetic that each op does, which decides how its results are judged."""

from functools import cache
from typing import Any, Literal

import torch

from opvary.ops.schemas import find_op
from opvary.ops.spellings import functional_form

Kind = Literal[
    "exact",  # moves, selects or compares values
    "fill",  # the same, but it may have to round a scalar or a wider dtype
    "basic",  # one correctly rounded operation
    "function",  # an approximated function of each element
    "activation",  # such a function with tails that vanish
    "compound",  # a few rounded steps in a row
    "reduction",
    "product",
    "normalization",
    "softmax",
    "attention",
    "random",
    "uninitialized",
]

# By op name, or by name and overload where the overloads differ.
_OPS: dict[Kind, str] = {
    "exact": """
        _unsafe_view _reshape_alias clone contiguous lift lift_fresh cat stack repeat tile flip roll tril triu
        repeat_interleave unsafe_split unsafe_split_with_sizes index _unsafe_index index_select gather take
        embedding masked_select nonzero scatter.src index_copy slice_scatter select_scatter diagonal_scatter
        as_strided_scatter masked_scatter slice_backward select_backward diagonal_backward diag_embed im2col
        pixel_shuffle pixel_unshuffle channel_shuffle reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d
        upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _local_scalar_dense
        eq ne lt le gt ge isnan isinf isfinite isposinf isneginf isin signbit sign sgn any all equal
        logical_and logical_or logical_xor logical_not floor ceil trunc round.default
        max min amax amin aminmax argmax argmin sort argsort topk kthvalue median cummax cummin
        max_pool2d max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
        zeros zeros_like new_zeros zero ones ones_like new_ones eye searchsorted bucketize _unique2
        index_put _unsafe_index_put _index_put_impl max_unpool2d take_along_dim _upsample_nearest_exact3d
        tril_indices triu_indices
    """,
    "fill": """
        _to_copy copy convert_element_type full full_like new_full fill scalar_tensor masked_fill where
        index_fill scatter.value constant_pad_nd nan_to_num
    """,
    "basic": """
        add sub rsub mul div true_divide floor_divide remainder fmod reciprocal square neg abs relu relu6
        clamp clamp_min clamp_max hardtanh threshold maximum minimum fmax fmin leaky_relu _prelu_kernel
        threshold_backward hardtanh_backward leaky_relu_backward copysign frac hardshrink arange
    """,
    "function": """
        exp exp2 expm1 log log2 log10 log1p sqrt rsqrt pow sin cos tan asin acos atan atan2 sinh cosh tanh
        asinh acosh atanh erf erfinv hypot
    """,
    "activation": """
        sigmoid silu gelu mish softplus elu celu selu erfc hardsigmoid hardswish log_sigmoid_forward
        lgamma digamma softshrink
    """,
    # The logarithm of a rounded sum or quotient: where that is near 1, its rounding is all of the result.
    "compound": "logit logaddexp logaddexp2",
    "reduction": """
        sum nansum mean prod cumsum cumprod var std var_mean std_mean norm linalg_vector_norm logsumexp trace
        avg_pool1d avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool1d
        mse_loss l1_loss smooth_l1_loss huber_loss nll_loss_forward nll_loss2d_forward
        binary_cross_entropy binary_cross_entropy_with_logits _embedding_bag embedding_dense_backward
    """,
    "product": "convolution _convolution convolution_backward mm bmm addmm baddbmm mv addmv dot linear matmul",
    "normalization": """
        native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit
        _native_batch_norm_legit_no_training _native_batch_norm_legit_functional rms_norm _fused_rms_norm
        _weight_norm_interface native_layer_norm_backward native_group_norm_backward
        native_batch_norm_backward cudnn_batch_norm_backward
    """,
    "softmax": "_softmax _safe_softmax _log_softmax softmax log_softmax",
    "attention": """
        scaled_dot_product_attention _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
        _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
        _native_multi_head_attention
    """,
    "random": """
        rand rand_like randn randn_like randint randint_like randperm bernoulli uniform normal
        normal_functional exponential multinomial native_dropout
    """,
    "uninitialized": "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
}
_KINDS = {name: kind for kind, names in _OPS.items() for name in names.split()}

# Outputs, by position, whose contents torch leaves to the back end.
_UNSPECIFIED_OUTPUTS = {
    "log_sigmoid_forward": {1},
    "_embedding_bag": {1, 2, 3},
    "_embedding_bag_forward_only": {1, 2, 3},
    "_scaled_dot_product_flash_attention": {2, 3, 4, 5, 6, 7, 8},
    "_scaled_dot_product_efficient_attention": {2, 3},
    "cudnn_batch_norm": {3},
}


def stem_of(op: str) -> str:
    """`add` for `aten.add_.Tensor`."""
    return functional_form(op).split(".")[1].removesuffix("_functional")


def kind_of(op: str, args: dict[str, Any]) -> Kind:
    """An op that is not listed, such as a custom one, is `compound` unless torch's tags say more."""
    return "compound" if args.get("accumulate") else _listed_kind(op)


@cache
def _listed_kind(op: str) -> Kind:
    op = functional_form(op)
    namespace, name, overload = op.split(".")
    if namespace in ("aten", "prims"):
        for key in (f"{name}.{overload}", name, name.rstrip("_"), stem_of(op)):
            if key in _KINDS:
                return _KINDS[key]
    found = find_op(op)
    if found is not None and (found.is_view or torch.Tag.inplace_view in found.tags):
        return "exact"
    return "compound"


def unspecified_outputs(op: str, args: dict[str, Any]) -> set[int]:
    stem = stem_of(op)
    positions = set(_UNSPECIFIED_OUTPUTS.get(stem, ()))
    if "batch_norm" in stem and not stem.endswith("backward") and not args.get("training"):
        positions |= {1, 2}  # the batch's statistics, which inference does not compute
    return positions

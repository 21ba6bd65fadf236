"""Scaled dot-product attention, and its gradients."""

from dataclasses import dataclass
from typing import Any

import ttnn

from opvary import Decline, Meta, helper, kernel

from ._movement import cast, expanded, permuted, reshaped, rows, sliced, tiles, widen_block_float
from ._reducing import log_sum_exp, reduce, scaled


@dataclass(frozen=True)
class _Attention:
    """The operands and options of one attention call. Tensors are [batch, heads, length, width]."""

    query: ttnn.Tensor
    key: ttnn.Tensor
    value: ttnn.Tensor
    mask: ttnn.Tensor | None  # added to the scores
    is_causal: bool
    scale: float
    config: Any

    @classmethod
    def from_args(cls, args: dict[str, Any], config: Any) -> "_Attention":
        """Read the operands from an ATen op's arguments, or decline a call that ttnn cannot make."""
        if args["dropout_p"]:
            raise Decline("ttnn's attention has no dropout")
        query, mask = args["query"], args.get("attn_mask", args.get("attn_bias"))
        if len(query.shape) != 4:
            raise Decline("ttnn's attention takes only four dimensions")
        mask = mask if mask is None else cast(reshaped(mask, [1, 1, 1, *mask.shape][-4:]), query.dtype)
        scale = query.shape[-1] ** -0.5 if args["scale"] is None else args["scale"]
        return cls(query, args["key"], args["value"], mask, args["is_causal"], scale, config)

    def matmul(self, left: ttnn.Tensor, right: ttnn.Tensor, **transposed: bool) -> ttnn.Tensor:
        return ttnn.matmul(left, right, compute_kernel_config=self.config, **transposed)

    def repeat_heads(self, shared: ttnn.Tensor) -> ttnn.Tensor:
        """Repeat the heads of a key or value to match the query's, for grouped-query attention."""
        repeats = self.query.shape[1] // shared.shape[1]
        return shared if repeats == 1 else ttnn.repeat_interleave(shared, repeats, 1)

    def combined_mask(self) -> ttnn.Tensor | None:
        """Return the additive mask combined with the causal one, or None if there is neither."""
        if not self.is_causal:
            return self.mask
        shape, like = [1, 1, self.query.shape[2], self.key.shape[2]], self.query
        visible = ttnn.tril(ttnn.ones(shape, dtype=like.dtype, layout=ttnn.TILE_LAYOUT, device=like.device()))
        causal = ttnn.where(visible, 0.0, float("-inf"))
        return causal if self.mask is None else ttnn.add(self.mask, causal)

    def scores(self) -> ttnn.Tensor:
        """Return the scaled and masked scores, before the softmax."""
        query, key = widen_block_float(self.query), self.repeat_heads(self.key)
        scores = scaled(self.matmul(query, key, transpose_b=True), self.scale)
        mask = self.combined_mask()
        return scores if mask is None else ttnn.add(scores, mask)

    def output(self) -> ttnn.Tensor:
        """Return the attention's output, from ttnn's fused op if that supports the operands."""
        (*_, queries, width), keys = self.query.shape, self.key.shape[2]
        if self.query.dtype == ttnn.float32 or self.value.shape[-1] != width:  # not supported by the fused op
            weights = ttnn.softmax(self.scores(), -1, compute_kernel_config=self.config)
            return self.matmul(weights, self.repeat_heads(self.value))
        is_plain_causal = self.is_causal and self.mask is None and queries == keys
        mask = None if is_plain_causal else self.combined_mask()
        padding = -width % ttnn.TILE_SIZE  # the fused op wants whole tiles, and zeros change no score
        operands = [self.query, self.key, self.value]
        if padding:
            operands = [ttnn.pad(operand, [(0, 0)] * 3 + [(0, padding)], 0.0) for operand in operands]
        if mask is not None:
            mask = tiles(expanded(mask, [mask.shape[0], mask.shape[1], queries, keys]))
        y = ttnn.transformer.scaled_dot_product_attention(
            *operands,
            attn_mask=mask,
            is_causal=is_plain_causal,
            scale=self.scale,
            compute_kernel_config=self.config,
        )
        return sliced(y, -1, 0, width) if padding else y


@kernel(
    "aten._scaled_dot_product_flash_attention_for_cpu.default",
    "aten._scaled_dot_product_flash_attention.default",
)
def flash_attention(*values: Any, meta: Meta, compute_config: Any) -> tuple[ttnn.Tensor, ttnn.Tensor]:
    attention = _Attention.from_args(dict(zip(meta.args, values, strict=True)), compute_config)
    if "cpu" not in meta.op and attention.is_causal and attention.query.shape[2] != attention.key.shape[2]:
        raise Decline("its causal mask would start from the last key, and ttnn's starts from the first")
    # The fused op does not return the log-sum-exp, so the scores are computed again.
    with helper():
        normalisers = log_sum_exp(attention.scores(), -1, compute_config)
    return attention.output(), cast(reshaped(normalisers, meta.outputs[1].shape), ttnn.float32)


@kernel("aten._scaled_dot_product_flash_attention_for_cpu_backward.default")
def attention_backward(*values: Any, meta: Meta, compute_config: Any) -> list[ttnn.Tensor]:
    args = dict(zip(meta.args, values, strict=True))
    attention, gradient = _Attention.from_args(args, compute_config), args["grad_out"]
    key, value = (attention.repeat_heads(operand) for operand in (attention.key, attention.value))
    normalisers = cast(reshaped(args["logsumexp"], [*args["logsumexp"].shape, 1]), gradient.dtype)
    weights = ttnn.exp(ttnn.subtract(attention.scores(), normalisers))
    row_sums = reduce(ttnn.sum, ttnn.multiply(gradient, args["out"]), -1, True, compute_config)
    grad_weights = attention.matmul(gradient, value, transpose_b=True)
    grad_scores = scaled(ttnn.multiply(weights, ttnn.subtract(grad_weights, row_sums)), attention.scale)

    def sum_shared_heads(per_head: ttnn.Tensor) -> ttnn.Tensor:
        (batch, heads, *rest), key_heads = per_head.shape, attention.key.shape[1]
        if heads == key_heads:
            return per_head
        return reduce(
            ttnn.sum,
            reshaped(per_head, [batch, key_heads, heads // key_heads, *rest]),
            2,
            False,
            compute_config,
        )

    return [
        attention.matmul(grad_scores, key),
        sum_shared_heads(attention.matmul(grad_scores, attention.query, transpose_a=True)),
        sum_shared_heads(attention.matmul(weights, gradient, transpose_a=True)),
    ]


@kernel("aten._native_multi_head_attention.default")
def multi_head_attention(*values: Any, meta: Meta, compute_config: Any) -> list[ttnn.Tensor | None]:
    args = dict(zip(meta.args, values, strict=True))
    width, heads, (batch, length, _) = args["embed_dim"], args["num_head"], args["query"].shape

    def linear(x: ttnn.Tensor, weight: ttnn.Tensor, bias: ttnn.Tensor) -> ttnn.Tensor:
        bias = reshaped(bias, [1, width])
        return ttnn.linear(x, weight, bias=bias, transpose_b=True, compute_kernel_config=compute_config)

    def project(part: int, name: str) -> ttnn.Tensor:
        weight, bias = (
            sliced(args[packed], 0, part * width, (part + 1) * width) for packed in ("qkv_weight", "qkv_bias")
        )
        y = rows(linear(args[name], weight, bias))
        return tiles(permuted(reshaped(y, [batch, length, heads, width // heads]), (0, 2, 1, 3)))

    mask = args["mask"]
    if mask is not None:
        shape = [batch, 1, 1, length] if args["mask_type"] == 1 else [1, 1, *mask.shape][-4:]
        mask = ttnn.where(cast(reshaped(mask, shape), args["query"].dtype), float("-inf"), 0.0)
    query, key, value = (project(part, name) for part, name in enumerate(("query", "key", "value")))
    attention = _Attention(query, key, value, mask, False, (width // heads) ** -0.5, compute_config)
    merged = reshaped(permuted(rows(attention.output()), (0, 2, 1, 3)), [batch, length, width])
    y = linear(tiles(merged), args["proj_weight"], args["proj_bias"])
    if not args["need_weights"]:
        return [y, None]
    weights = ttnn.softmax(attention.scores(), -1, compute_kernel_config=compute_config)
    return [
        y,
        reduce(ttnn.mean, weights, 1, False, compute_config) if args["average_attn_weights"] else weights,
    ]

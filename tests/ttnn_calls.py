"""Small calls of each ttnn op that has a reference.

`python tests/ttnn_calls.py FILE` writes them as a variation file. Most calls of one op differ only in
shape, so that they share compiled kernels.
"""

import json
import sys
from pathlib import Path

CALLS = []
SHAPES = ([32, 32], [1, 1, 32, 64], [2, 17, 40])


def call(op, **args):
    CALLS.append({"op": f"ttnn.{op}", "args": args})


def t(*shape, dtype="bfloat16", **more):
    return {"shape": list(shape), "dtype": dtype, **more}


def rows(*shape, **more):
    return t(*shape, layout="row_major", **more)


def ints(*shape, dtype="int32", **more):
    return rows(*shape, dtype=dtype, **more)


def host(*shape, **more):
    return rows(*shape, memory="host", **more)


def sharded(scheme, cores, *shard, down=1):
    grid = [[0, 0, cores - 1, down - 1]]
    layout = f"{scheme}_SHARDED"
    return config("MemoryConfig", memory_layout=layout, buffer_type="L1", grid=grid, shard_shape=list(shard))


def config(name, **fields):
    return {"type": name, **fields}


def unary(name, *params):
    return config("UnaryWithParam", op_type=name, params=list(params))


def each(names, *tensors, shapes=SHAPES, dtype="bfloat16", values=None, **args):
    for name in names.split():
        for shape in shapes:
            more = {"values": values} if values else {}
            call(name, **{argument: t(*shape, dtype=dtype, **more) for argument in tensors}, **args)


PRECISE = config(
    "WormholeComputeKernelConfig", math_fidelity="HiFi4", math_approx_mode=False, fp32_dest_acc_en=True
)
A, B, X = "input_tensor_a", "input_tensor_b", "input_tensor"

# Products
ONE_D = config(
    "MatmulMultiCoreReuseMultiCast1DProgramConfig",
    compute_with_storage_grid_size=[2, 1], in0_block_w=1, out_subblock_h=1, out_subblock_w=1, per_core_M=1,
    per_core_N=1, fuse_batch=True, fused_activation=unary("GELU", 0), mcast_in0=True,
)  # fmt: skip
call("matmul", **{A: t(32, 64), B: t(64, 32)})
call("matmul", **{A: t(2, 32, 32), B: t(2, 32, 32)}, transpose_a=True, transpose_b=True)
call("matmul", **{A: t(64, 96), B: t(96, 64)}, core_grid=config("CoreGrid", x=2, y=2))
call("matmul", **{A: t(32, 64), B: t(64, 32, dtype="bfloat4_b")}, activation="relu", dtype="bfloat8_b")
call("linear", **{A: t(32, 64), B: t(64, 32)}, bias=t(1, 32))
call(
    "linear",
    **{A: t(32, 32), B: t(32, 32)},
    bias=t(32),
    transpose_b=True,
    activation="silu",
    memory_config="l1",
)
call(
    "linear",
    **{A: t(1, 1, 32, 64, memory=sharded("WIDTH", 2, 32, 32)), B: t(64, 64, dtype="bfloat8_b")},
    program_config=ONE_D,
    memory_config=sharded("WIDTH", 2, 32, 32),
    compute_kernel_config=PRECISE,
)
for height in (32, 17, 1):
    call(
        "addmm",
        input_tensor=t(height, 32),
        mat1_tensor=t(height, 64),
        mat2_tensor=t(64, 32),
        alpha=0.5,
        beta=2.0,
    )


# Convolution
def conv(channels, made, size, window, weight=None, op="conv2d", image=None, **more):
    call(
        op,
        input_tensor=image or rows(1, size, size, channels),
        weight_tensor=weight or host(made, channels, window, window),
        in_channels=channels,
        out_channels=made,
        batch_size=1,
        input_height=size,
        input_width=size,
        kernel_size=[window, window],
        **more,
    )


def conv_config(scheme=None, **fields):
    return config("Conv2dConfig", **({"shard_layout": f"{scheme}_SHARDED"} if scheme else {}), **fields)


conv(32, 32, 4, 3, padding=[1, 1], bias_tensor=host(1, 1, 1, 32), conv_config=conv_config("HEIGHT"))
conv(
    32,
    32,
    4,
    3,
    t(1, 1, 288, 32),
    padding=[1, 1],
    bias_tensor=t(1, 1, 1, 32),
    conv_config=conv_config("HEIGHT"),
)
conv(
    3,
    16,
    8,
    3,
    stride=[2, 2],
    padding=[0, 1, 0, 1],
    dtype="bfloat8_b",
    return_output_dim=True,
    return_weights_and_bias=True,
    conv_config=conv_config("HEIGHT", activation=unary("RELU"), weights_dtype="bfloat8_b"),
)
conv(
    3,
    16,
    8,
    3,
    t(1, 1, 96, 16, dtype="bfloat8_b"),
    stride=[2, 2],
    padding=[0, 1, 0, 1],
    dtype="bfloat8_b",
    conv_config=conv_config("HEIGHT", activation=unary("RELU"), weights_dtype="bfloat8_b"),
)
conv(64, 64, 4, 3, t(1, 1, 768, 64), padding=[1, 1], conv_config=conv_config("BLOCK"))
conv(
    3,
    16,
    8,
    3,
    t(1, 1, 27, 16, dtype="bfloat8_b", padded_shape=[1, 1, 96, 32]),
    stride=[2, 2],
    padding=[0, 1, 0, 1],
    dtype="bfloat8_b",
    conv_config=conv_config("HEIGHT", activation=unary("RELU"), weights_dtype="bfloat8_b"),
)
conv(32, 32, 6, 3, t(1, 1, 288, 32), groups=32, dilation=[2, 2])
conv(32, 32, 4, 2, t(1, 1, 128, 32), op="conv_transpose2d", stride=[2, 2], bias_tensor=t(1, 1, 1, 32))
conv(32, 32, 6, 3, host(32, 1, 3, 3), groups=32, dilation=[2, 2])
conv(64, 32, 4, 1, t(1, 1, 64, 32))
for made in (32, 24, 8):
    conv(
        32,
        made,
        4,
        2,
        host(32, made, 2, 2),
        op="conv_transpose2d",
        stride=[2, 2],
        bias_tensor=host(1, 1, 1, made),
    )
    call(
        "conv1d",
        input_tensor=rows(1, 16, 32),
        weight_tensor=host(made, 32, 3),
        in_channels=32,
        out_channels=made,
        batch_size=1,
        input_length=16,
        kernel_size=3,
        padding=1,
    )

# Attention
Q, K, V = "input_tensor_q", "input_tensor_k", "input_tensor_v"
CHUNKS = config("SDPAProgramConfig", compute_with_storage_grid_size=[2, 1], q_chunk_size=32, k_chunk_size=32)
PREFILL = {Q: t(1, 2, 64, 32), K: t(1, 1, 64, 32), V: t(1, 1, 64, 32)}
SDPA = "transformer.scaled_dot_product_attention"
call(SDPA, **PREFILL)
call(SDPA, **PREFILL, is_causal=False, attn_mask=t(1, 1, 64, 64), scale=0.25, program_config=CHUNKS)
call(SDPA, **PREFILL, sliding_window_size=16, attention_sink=t(1, 2, 1, 1), compute_kernel_config=PRECISE)
call(SDPA, **PREFILL, sliding_window_size=16, is_causal=False)
DECODE = {Q: t(1, 2, 4, 32), K: t(2, 2, 64, 32), V: t(2, 2, 64, 32), "program_config": CHUNKS}
call(f"{SDPA}_decode", **DECODE, cur_pos=[40, 7])
call(f"{SDPA}_decode", **DECODE, cur_pos_tensor=ints(2), scale=0.25, sliding_window_size=16)
call(f"{SDPA}_decode", **DECODE, is_causal=False, attn_mask=t(2, 1, 4, 64))
PAGED = {K: t(6, 2, 32, 32), V: t(6, 2, 32, 32), "program_config": CHUNKS}
for positions in (None, [63, 0], [33, -1]):
    call(
        "transformer.paged_scaled_dot_product_attention_decode",
        **{Q: t(1, 2, 4, 32)},
        **PAGED,
        page_table_tensor=ints(2, 2),
        cur_pos_tensor=ints(2, **({"values": {"data": positions}} if positions else {})),
    )
for start in (0, 32, 64):
    call(
        "transformer.chunked_scaled_dot_product_attention",
        **{Q: t(1, 2, 32, 32)},
        **PAGED,
        page_table_tensor=ints(1, 3),
        chunk_start_idx=start,
    )

# Caches
for place in (0, 9, 63):
    call(
        "update_cache", cache=t(2, 2, 64, 32), input=t(1, 2, 32, 32), update_idx=place, batch_offset=place % 2
    )
    call("kv_cache.update_cache_for_token_", cache=t(2, 2, 64, 32), input=t(1, 2, 32, 32), update_index=place)
for user, place in ((0, 0), (1, 0), (1, 32)):
    call(
        "fill_cache",
        cache_tensor=t(2, 2, 64, 32),
        input_tensor=t(1, 2, 32, 32),
        batch_idx=user,
        update_idx=place,
    )
    call(
        "kv_cache.fill_cache_for_user_",
        cache=t(2, 2, 64, 32),
        input=t(1, 2, 32, 32),
        batch_index=user,
        update_idx=place,
    )
TOKEN = t(1, 2, 2, 32, memory=sharded("HEIGHT", 2, 32, 32))
UPDATE, FILL = "experimental.paged_update_cache", "experimental.paged_fill_cache"
call(UPDATE, cache_tensor=t(2, 2, 64, 32), input_tensor=TOKEN, update_idxs=[5, 40])
call(
    UPDATE,
    cache_tensor=t(6, 2, 32, 32),
    input_tensor=TOKEN,
    update_idxs_tensor=ints(2),
    page_table=ints(2, 3),
)
call(
    UPDATE,
    cache_tensor=t(6, 2, 32, 32, dtype="bfloat8_b"),
    input_tensor=TOKEN,
    update_idxs_tensor=ints(2, values={"data": [-1, 70]}),
    page_table=ints(2, 3),
)
FILLED = {"cache_tensor": t(6, 2, 32, 32), "page_table": ints(2, 3)}
call(FILL, **FILLED, input_tensor=t(1, 2, 64, 32))
call(FILL, **FILLED, input_tensor=t(1, 2, 64, 32), batch_idx=1)
call(FILL, **FILLED, input_tensor=t(1, 2, 32, 32), batch_idx_tensor=ints(1))

# Heads and rotary embeddings
call("experimental.nlp_create_qkv_heads", input=t(1, 1, 32, 96), num_heads=1)
call(
    "experimental.nlp_create_qkv_heads",
    input=t(1, 1, 32, 128),
    num_heads=2,
    num_kv_heads=1,
    transpose_k_heads=False,
)
call(
    "experimental.nlp_create_qkv_heads",
    input=t(2, 1, 32, 64),
    input_kv=t(2, 1, 32, 128),
    num_heads=2,
    transpose_k_heads=False,
)
SPLIT = "transformer.split_query_key_value_and_split_heads"
call(SPLIT, input_tensor=t(1, 32, 96), num_heads=1)
call(SPLIT, input_tensor=t(1, 32, 128), num_heads=2, num_kv_heads=1, transpose_key=False)
call(SPLIT, input_tensor=t(2, 32, 64), kv_input_tensor=t(2, 32, 128), num_heads=2, transpose_key=False)
each(
    "experimental.nlp_concat_heads transformer.concatenate_heads",
    X,
    shapes=([1, 2, 32, 32], [2, 2, 32, 32], [1, 2, 64, 32]),
)
for users in (1, 2, 4):
    call(
        "experimental.nlp_create_qkv_heads_decode",
        input_tensor=t(1, 1, users, 128, memory="l1"),
        num_heads=2,
        num_kv_heads=1,
        memory_config=config("MemoryConfig", memory_layout="HEIGHT_SHARDED", buffer_type="L1"),
    )
    call(
        "experimental.nlp_concat_heads_decode",
        input_tensor=t(1, users, 2, 32, memory=sharded("HEIGHT", users, 32, 32)),
        num_heads=2,
    )
ANGLES = {"cos_cache": t(1, 1, 64, 64), "sin_cache": t(1, 1, 64, 64)}
LLAMA = "experimental.rotary_embedding_llama"
call(LLAMA, input_tensor=t(1, 2, 64, 64), **ANGLES, trans_mat=t(1, 1, 32, 32))
call(LLAMA, input_tensor=t(1, 1, 32, 64), **ANGLES, trans_mat=t(1, 1, 32, 32))
BY_USER = sharded("HEIGHT", 2, 32, 64)
call(
    LLAMA,
    input_tensor=t(1, 2, 4, 64, memory=BY_USER),
    cos_cache=t(1, 2, 1, 64, memory=BY_USER),
    sin_cache=t(1, 2, 1, 64, memory=BY_USER),
    trans_mat=t(1, 1, 64, 32, memory=sharded("HEIGHT", 2, 32, 32)),
    is_decode_mode=True,
)
call("experimental.rotary_embedding", input_tensor=t(1, 2, 32, 64), **ANGLES)
for place in (3, 40):
    call("experimental.rotary_embedding", input_tensor=t(1, 1, 32, 64), **ANGLES, token_index=place)
each("experimental.rotate_half", "input", shapes=([1, 1, 32, 64], [1, 2, 32, 64], [1, 1, 64, 64]))

# Normalization
for name in ("layer_norm", "rms_norm"):
    call(name, input_tensor=t(17, 64))
    call(
        name,
        input_tensor=t(1, 32, 64),
        epsilon=0.1,
        weight=t(1, 64),
        bias=t(1, 64),
        residual_input_tensor=t(1, 32, 64),
    )
    call(
        name,
        input_tensor=t(1, 1, 32, 64, memory=sharded("WIDTH", 2, 32, 32)),
        weight=rows(1, 1, 2, 32),
        memory_config=sharded("WIDTH", 2, 32, 32),
        program_config=config(
            "LayerNormShardedMultiCoreProgramConfig",
            compute_with_storage_grid_size=[2, 1],
            subblock_w=1,
            block_h=1,
            block_w=1,
            inplace=False,
        ),
    )
CHANNELS = {name: t(1, 2, 1, 1) for name in ("running_mean", "running_var", "weight", "bias")}
call("batch_norm", input=t(1, 2, 32, 32), **CHANNELS, eps=0.1)
call("batch_norm", input=t(2, 2, 5, 7), **CHANNELS)
call("batch_norm", input=t(2, 2, 32, 32), weight=t(1, 2, 1, 1), bias=t(1, 2, 1, 1), training=True)
ONE_CORE = config("CoreGrid", x=1, y=1)
GROUPED = {
    "num_groups": 2,
    "core_grid": ONE_CORE,
    "input_mask": t(1, 2, 32, 32),
    "weight": rows(1, 1, 2, 32),
    "bias": rows(1, 1, 2, 32),
}
call("group_norm", input_tensor=t(1, 1, 32, 64), **GROUPED, inplace=False)
call("group_norm", input_tensor=t(1, 1, 32, 64), **GROUPED, inplace=False, epsilon=0.1)
call(
    "group_norm",
    input_tensor=rows(1, 1, 32, 64, memory=sharded("HEIGHT", 1, 32, 64)),
    **GROUPED | {"num_groups": 4, "input_mask": t(1, 4, 32, 32)},
)
WIDE = ([1, 1, 32, 64], [1, 2, 32, 64], [2, 1, 32, 64])
each("softmax softmax_in_place", X, shapes=WIDE)
call("softmax", input_tensor=t(2, 3, 17, 40), dim=0)
for shape in WIDE:
    for name in ("scale_mask_softmax", "scale_mask_softmax_in_place"):
        call(name, input_tensor=t(*shape), scale=0.5, mask=t(shape[0], 1, 1, 64), numeric_stable=True)

# Pooling
for channels in (32, 16, 8):
    image = {X: rows(1, 1, 36, channels), "batch_size": 1, "input_h": 6, "input_w": 6, "channels": channels}
    window = {"kernel_size": [3, 3], "stride": [2, 2], "padding": [1, 1]}
    call("max_pool2d", **image, **window, dilation=[1, 1], ceil_mode=channels == 8)
    call(
        "avg_pool2d",
        **image,
        **window,
        count_include_pad=channels != 8,
        **({"divisor_override": 4} if channels == 16 else {}),
    )
    call("global_avg_pool2d", input_tensor=t(1, 4, 8, channels))
call("upsample", input_tensor=rows(1, 4, 4, 32), scale_factor=2)
call("upsample", input_tensor=rows(2, 3, 4, 32), scale_factor=[2, 3])
call(
    "upsample",
    input_tensor=rows(1, 4, 4, 32, memory=sharded("HEIGHT", 1, 16, 32)),
    scale_factor=2,
    mode="bilinear",
)

# Movement
TALL = ([1, 1, 64, 32], [1, 2, 32, 32], [2, 1, 32, 32])
HALVES = sharded("HEIGHT", 2, 32, 32)
for shape in TALL:
    call("interleaved_to_sharded", input_tensor=t(*shape), sharded_memory_config=HALVES)
    call("sharded_to_interleaved", input_tensor=t(*shape, memory=HALVES), memory_config="l1")
    call("reshard", input_tensor=t(*shape, memory=HALVES), output_memory_config=sharded("HEIGHT", 1, 64, 32))
    call("to_memory_config", tensor=t(*shape), memory_config=HALVES)
    call("tilize", input_tensor=rows(*shape))
    call("untilize", input_tensor=t(*shape))
    call("reshape", input_tensor=t(*shape), shape=[-1, 64])
    call("view", input_tensor=t(*shape), shape=[64, 32])
    call("repeat", input_tensor=t(*shape), repeat_dims=[1, 2, 1, 1])
    call("squeeze", input_tensor=t(*shape), dim=shape.index(1))
    call("split", input_tensor=t(*shape[:3], 64), split_size=32, dim=3)
    call("chunk", input_tensor=t(*shape[:3], 64), chunks=2, dim=3)
    call("stack", input_tensors=[t(*shape), t(*shape)], dim=0)
    call("repeat_interleave", input_tensor=t(*shape), repeats=2, dim=1)
    call("copy", input_a=t(*shape), input_b=t(*shape))
    call("clone", input=t(*shape), memory_config="l1")
    call("reallocate", tensor=t(*shape))
    call("tril", input_tensor=t(*shape), diagonal=1)
    call("triu", input_tensor=t(*shape), diagonal=-1)
for height in (17, 5, 31):
    call("tilize_with_zero_padding", input_tensor=rows(1, 1, height, 32))
    call(
        "tilize_with_val_padding",
        input_tensor=rows(1, 1, height, 32),
        output_tensor_shape=[1, 1, 32, 32],
        pad_value=2.0,
    )
    call("untilize_with_unpadding", input_tensor=t(1, 1, 32, 32), output_tensor_end=[0, 0, height, 15])
    call("to_layout", tensor=rows(1, 1, height, 32), layout="tile")
    call("unsqueeze", input_tensor=t(height, 32), dim=0)
    call("unsqueeze_to_4D", tensor=t(height, 32))
    call("transpose", input_tensor=t(1, 2, height, 32), dim1=-1, dim2=-2)
    call("permute", input_tensor=t(1, 2, height, 32), dims=[0, 1, 3, 2])
    call("concat", tensors=[t(1, height, 32), t(1, height, 64)], dim=-1)
    call("Tensor.__getitem__", input_tensor=t(2, height, 64), slices=[1, "...", config("slice", start=32)])
    call("embedding", input_tensor=ints(1, height, dtype="uint32"), weight=rows(50, 32))
    call("plus_one", input_tensor=ints(height), skip_negative_entries=True)
    call("gather", input=t(height, 64), dim=-1, index=t(height, 32, dtype="uint32"))
    call("scatter", input=rows(height, 64), dim=-1, index=ints(height, 32), src=rows(height, 32))
    call("zeros_like", tensor=t(height, 32))
    call("ones_like", tensor=t(height, 32))
    call("full_like", tensor=t(height, 32), fill_value=2.5)
call("to_layout", tensor=t(17, 40), layout="row_major")
call("permute", input_tensor=rows(2, 3, 4, 8), dims=[0, 2, 3, 1])
call("embedding", input_tensor=ints(1, 1, 1, 32, dtype="uint32"), weight=rows(1, 1, 50, 32), layout="tile")
call("pad", input_tensor=rows(1, 1, 5, 16), padding=[[0, 0], [0, 0], [1, 2], [0, 16]], value=2.0)
call("pad", input_tensor=t(1, 1, 17, 32), padding=[[0, 3], [0, 32]], value=0.0)
call(
    "pad",
    input_tensor=rows(1, 1, 5, 16),
    output_padded_shape=[1, 1, 8, 32],
    input_tensor_start=[0, 0, 0, 0],
    value=1.0,
)
call("slice", input_tensor=t(2, 32, 64), slice_start=[1, 0, 32], slice_end=[2, 32, 64])
call("slice", input_tensor=t(2, 32, 64), slice_start=[0, 0, 0], slice_end=[1, 17, 40])
call("slice", input_tensor=rows(8, 32), slice_start=[1, 0], slice_end=[-1, 32], slice_step=[2, 1])
for source, target in (
    ("bfloat16", "bfloat8_b"),
    ("bfloat16", "bfloat4_b"),
    ("float32", "bfloat16"),
    ("bfloat16", "int32"),
    ("bfloat16", "uint16"),
):
    call("typecast", input_tensor=t(32, 32, dtype=source), dtype=target)

# Reductions
each("sum mean max min std var", X, shapes=WIDE, dim=-1)
call("sum", input_tensor=t(2, 17, 40), dim=[0, 1], keepdim=True, scalar=0.5)
call("max", input_tensor=t(1, 1, 32, 64), dim=-1, scalar=-2.0)
call("var", input_tensor=t(1, 1, 32, 64), dim=-1, scalar=2.0, correction=False)
each("prod cumprod", X, shapes=([2, 1, 32, 32], [3, 1, 32, 32], [4, 1, 32, 32]), dim=0)
each("cumsum", "input", shapes=([2, 1, 32, 32], [3, 1, 32, 32], [4, 1, 32, 32]), dim=0, reverse_order=True)
each("topk", X, shapes=WIDE, k=4)
call(
    "topk", input_tensor=t(1, 1, 32, 64), k=32, largest=False, indices_tensor=t(1, 1, 32, 64, dtype="uint16")
)
each("sort", X, shapes=WIDE, descending=True)
for height in (1, 2, 5):
    call("argmax", input_tensor=rows(1, 1, height, 64), dim=-1)

# Elementwise
each("add subtract multiply div", A, B)
call("add", **{A: t(2, 32, 32), B: t(1, 32)}, activations=[unary("RELU")], dtype="bfloat8_b")
call("add", **{A: t(32, 32), B: 0.3}, output_tensor=t(32, 32))
call(
    "multiply", **{A: t(32, 32), B: t(32, 32)}, input_tensor_a_activations=[unary("SILU")], memory_config="l1"
)
call(
    "subtract",
    **{A: t(32, 32), B: t(32, 32)},
    input_tensor_b_activations=[unary("SQUARE")],
    activations=[unary("EXP", 0)],
)
call("div", **{A: t(32, 32), "value": 0.25}, rounding_mode="floor")
each("add_ subtract_", A, B)
each("multiply_ divide_", "input_a", "input_b")
FEW = {"choice": [-1, 0, 0.5, 2]}
each("eq ne lt le gt ge logical_and logical_or logical_xor", A, B, values=FEW)
call("gt", **{A: t(64, 64), B: 0.3})
each("eq_ ne_ lt_ le_ gt_ ge_ logical_and_ logical_or_ logical_xor_", "input_a", "input_b", values=FEW)
each("where", "predicate", "true_value", "false_value")
each("addcmul addcdiv", "input_a", "input_b", "input_c", value=0.5)
each("lerp", "input", "end", "weight")
each("mac", A, B, "input_tensor_c")
each("clamp clip", X, min=-0.5, max=1.0)
each(
    "exp neg sigmoid sigmoid_accurate silu swish gelu relu relu6 tanh sqrt rsqrt reciprocal log abs square", X
)
call("exp", input_tensor=t(32, 32), fast_and_approximate_mode=True)
call("gelu", input_tensor=t(32, 32), fast_and_approximate_mode=True)
call("gelu", input_tensor=t(32, 32, dtype="float32"), variant="Tanh")
each(
    "rsub maximum minimum squared_difference logaddexp logaddexp2 ldexp bias_gelu xlogy remainder fmod atan2 hypot",
    A,
    B,
)
each("rsub_ squared_difference_ logaddexp_ logaddexp2_ ldexp_ bias_gelu_", "input_a", "input_b")
each("addalpha subalpha", A, B, alpha=0.5)
each("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", A, B, dtype="int32")
each("bitwise_not", X, dtype="int32")
each("pow", X, exponent=3)
each("leaky_relu", X, negative_slope=0.1)
each("elu celu", X, alpha=0.5)
each("hardshrink softshrink", X, lambd=0.25)
each("hardtanh", X, min_val=-0.5, max_val=2.0)
each("softplus", X, beta=2.0, threshold=4.0)
each("threshold", X, threshold=0.5, value=-2.0)
each("relu_max", X, upper_limit=1.5)
each("relu_min", X, lower_limit=0.5)
each("heaviside", X, values=FEW, value=0.25)
each("rdiv", X, value=2.0)
each("logit", X, eps=0.125)
each("fill", X, fill_value=2.5)
each("glu reglu geglu swiglu", X, shapes=WIDE)
for shape in SHAPES:
    call(
        "unary_chain",
        input_tensor=t(*shape),
        ops_chain=[unary("NEG"), unary("RELU"), unary("MUL_UNARY_SFPU", 3)],
    )
each("eqz nez gtz gez ltz lez logical_not sign signbit", X, values=FEW)
each(
    "isnan isinf isfinite isposinf isneginf", X, dtype="float32", values={"choice": ["nan", "inf", "-inf", 1]}
)
each("floor ceil trunc round frac identity sin cos tan asin acos atan sinh cosh asinh acosh atanh", X)
each("exp2 expm1 log2 log10 log1p erf erfc erfinv lgamma digamma cbrt i0 deg2rad rad2deg", X)
each("hardsigmoid hardswish hardmish mish selu softsign log_sigmoid tanhshrink", X)

for shape in WIDE:
    call("move", input_tensor=t(*shape, memory="l1"))
    call(
        "transformer.attention_softmax_", tensor=t(*shape), head_size=64, attention_mask=t(shape[0], 1, 1, 64)
    )
for size in (2, 3, 4):
    call("expand", input_tensor=t(1, 32, 32), output_shape=[size, 32, 32])
    call("roll", input_tensor=rows(size, 32), shifts=1, dim=0)
    call("prelu", input_tensor_a=t(1, size, 32, 32), weight=0.25)

for size in (2, 3, 4):
    call("zeros", shape=[size, 32], layout="tile")
    call("ones", shape=[size, 32], dtype="float32")
    call("empty", shape=[size, 32], memory_config="l1")
    call("full", shape=[size, 32], fill_value=0.3, layout="tile")
    call("arange", start=size, end=300, step=3)
    call("fill_implicit_tile_padding", input_tensor=t(size, 32), fill_value=2.0)
    call("bcast", input_a=t(1, size, 32, 32), input_b=t(1, 1, 1, 32), math_op="ADD", dim="H")
    call("experimental.fast_reduce_nc", input=t(2, 1, 32, 32 * size), dims=[0])
    call(
        "experimental.minimal_matmul",
        input_tensor=t(8 * size, 64),
        weight_tensor=t(64, 32),
        bias_tensor=t(1, 32),
    )
for channels in (32, 16, 8):
    for name in ("adaptive_avg_pool2d", "adaptive_max_pool2d"):
        call(
            name,
            input_tensor=rows(1, 1, 36, channels),
            batch_size=1,
            input_h=6,
            input_w=6,
            channels=channels,
            output_size=[2, 3],
        )

# The other overloads
call("pow", input_tensor=t(32, 32), exponent=t(32, 32))
call(
    "transformer.attention_softmax_",
    tensor=t(1, 1, 32, 64),
    head_size=64,
    attention_mask=t(1, 1, 32, 64),
    causal_mask=True,
)
for name in ("maximum", "minimum", "rsub"):
    call(name, **{A: t(32, 32)}, input_b=0.5)
for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"):
    call(name, **{A: t(32, 32, dtype="int32")}, input_b=3)
call("fmod", **{A: t(32, 32)}, scalar=0.75)
call("mac", **{A: t(32, 32)}, value1=0.5, value2=2.0)
call("where", predicate=t(32, 32), true_value=1.5, false_value=t(32, 32))
call("typecast", input_tensor=t(32, 32, dtype="float32"), input_dtype="float32", output_dtype="bfloat16")
call("reshape", input_tensor=t(1, 1, 32, 64), logical_shape=[1, 1, 5, 64], padded_shape=[1, 1, 32, 64])
call("reshape", input_tensor=t(1, 2, 32, 32), logical_shape=[2, 1, 5, 32], padded_shape=[2, 1, 32, 32])
call("slice", input_tensor=t(1, 2, 32, 64), starts=[0, 1, 0, 0], ends=[1, 2, 32, 32], steps=[1, 1, 1, 1])
call("concat", tensors=[t(1, 32, 32), t(1, 32, 32)], dim=1)
call("scale_mask_softmax", input_tensor=t(1, 1, 32, 64), scale=0.5, mask=t(1, 1, 32, 64), is_causal_mask=True)
call(
    "scale_mask_softmax_in_place",
    input_tensor=t(1, 1, 32, 64),
    scale=0.5,
    mask=t(1, 1, 32, 64),
    is_causal_mask=True,
    numeric_stable=True,
)
call(
    "transformer.chunked_scaled_dot_product_attention",
    **{Q: t(1, 2, 32, 32)},
    **PAGED,
    page_table_tensor=ints(1, 8),
    chunk_start_idx_tensor=ints(1, values={"fill": 32}),
)

# Gradients
G, C = "grad_tensor", "input_tensor_c"
ODD = (1, 2, 17, 40)


def once(names, *tensors, **args):
    each(names, *tensors, shapes=[ODD], **args)


def backward(names, *tensors, **args):
    once(" ".join(f"{name}_bw" for name in names.split()), G, *tensors, **args)


backward(
    "ceil floor round trunc sign frac fill fill_zero assign abs neg relu relu6 square deg2rad rad2deg", X
)
backward("leaky_relu hardshrink softshrink hardtanh elu celu softplus gelu silu selu softsign tanhshrink", X)
backward("exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal erf erfc erfinv i0 lgamma digamma", X)
backward("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh multigammaln", X)
backward("sigmoid log_sigmoid logit hardsigmoid hardswish", X)
backward("clamp clip threshold", X, min=-0.5, max=0.75)
backward("div_no_nan rdiv", X, scalar=1.5)
backward("logiteps", X, eps=0.125)
backward("pow rpow", X, exponent=3.0)
backward("polygamma", X, n=1)
once("experimental.gelu_bw", "grad_output_tensor", X)
backward("add sub mul div", X, "other_tensor")
backward("add sub mul div fmod remainder", A, scalar=0.75)
backward("rsub max min atan2 hypot ldexp logaddexp logaddexp2 squared_difference xlogy", A, B)
backward("fmod remainder bias_gelu", A, B)
backward("bias_gelu", X, bias=0.5)
backward("addalpha subalpha", A, B, alpha=0.75)
backward("addcmul addcdiv", A, B, C, alpha=0.75)
backward("lerp", A, B, C)
backward("lerp", A, B, scalar=0.25)
backward("where", B, C, **{A: t(*ODD, values={"choice": [0, 1]})})
backward("mul", X, "other_tensor", "other_grad", are_required_outputs=[False, True])
backward("mul", X, "other_tensor", "other_grad")
call("concat_bw", **{G: t(1, 3, 17, 40), A: t(*ODD), B: t(1, 1, 17, 40)}, dim=1)
call("repeat_bw", **{G: t(3, 1, 32, 32), X: t(1, 1, 32, 32)}, shape=[3, 1, 1, 1])
call("repeat_bw", **{G: t(1, 3, 32, 32), X: t(1, 1, 32, 32)}, shape=[1, 3, 1, 1])
call("prod_bw", **{G: t(1, 1, 32, 32), X: t(1, 2, 32, 32)}, dim=1)
call("prod_bw", **{G: t(1, 1, 17, 40), X: t(*ODD)}, dim=1)
for vocabulary in (64, 40):
    call(
        "embedding_bw",
        input_tensor=ints(1, 1, 1, 32, dtype="uint32"),
        weight_tensor=t(vocabulary, 32),
        output_gradient_tensor=t(1, 1, 32, 32),
    )

# The moreh family
ROW = t(1, 1, 1, 40)
call("moreh_matmul", input=t(17, 40), other=t(40, 9))
call("moreh_matmul", input=t(40, 40), other=t(40, 40), transpose_other=True, bias=t(1, 40))
call("moreh_bmm", input=t(2, 17, 40), mat2=t(2, 40, 9))
call("moreh_linear", input=t(17, 40), weight=t(9, 40), bias=t(1, 9))
call("moreh_dot", **{A: ROW, B: ROW})
call("moreh_dot_backward", output_grad=t(1, 1, 1, 1), input=ROW, other=ROW, input_grad=ROW, other_grad=ROW)
for name, left, right in (("matmul", "input_a", "input_b"), ("bmm", "input", "mat2")):
    operands = {left: t(2, 17, 40), right: t(2, 40, 9)}
    outputs = {f"{operand}_grad": tensor for operand, tensor in operands.items()}
    call(f"moreh_{name}_backward", output_grad=t(2, 17, 9), **operands, **outputs)
operands = {"input": t(17, 40), "weight": t(9, 40), "bias": t(1, 9)}
outputs = {f"{operand}_grad": tensor for operand, tensor in operands.items()}
call("moreh_linear_backward", output_grad=t(17, 9), **operands, **outputs)

SUMS = t(1, 2, 17, 1)
once("moreh_sum moreh_mean", "input", dim=3, keepdim=True)
once("moreh_sum moreh_mean", "input", dim=1)
once("moreh_norm", "input", p=2.0, dim=3, keepdim=True)
once("moreh_sum_backward", "input", output_grad=SUMS, dim=[3], keepdim=True)
once("moreh_mean_backward", "input_grad", output_grad=SUMS, dim=[3], keepdim=True)
call("moreh_mean_backward", output_grad=SUMS, dim=[3], keepdim=True, input_grad_shape=list(ODD))
once("moreh_norm_backward", "input", output=SUMS, output_grad=SUMS, p=2.0, dim=3, keepdim=True)
once("moreh_abs_pow", "input", p=2.5)
once("moreh_cumsum", "input", dim=1)
once("moreh_cumsum_backward", "output_grad", dim=1)
once("moreh_softmax moreh_softmin moreh_logsoftmax", X, dim=3)
for name in ("softmax", "softmin", "logsoftmax"):
    once(f"moreh_{name}_backward", "output_tensor", "output_grad_tensor", dim=3)

VECTOR = t(1, 40)
once("moreh_layer_norm", "input", normalized_dims=1, gamma=VECTOR, beta=VECTOR)
once(
    "moreh_layer_norm",
    "input",
    normalized_dims=1,
    gamma=VECTOR,
    beta=VECTOR,
    mean=t(1, 2, 17),
    rstd=t(1, 2, 17),
)
for planes in (2, 1):
    call(
        "moreh_layer_norm_backward",
        **dict.fromkeys(("output_grad", "input", "input_grad"), t(1, planes, 17, 40)),
        **dict.fromkeys(("mean", "rstd"), t(1, planes, 17)),
        **dict.fromkeys(("gamma", "gamma_grad", "beta_grad"), VECTOR),
        normalized_dims=1,
    )
GROUPS = {
    "input": t(2, 4, 17, 40),
    "num_groups": 2,
    "gamma": t(1, 1, 1, 4),
    "are_required_outputs": [True] * 3,
}
call("moreh_group_norm", **GROUPS, beta=t(1, 1, 1, 4))
call(
    "moreh_group_norm_backward", **GROUPS, output_grad=t(2, 4, 17, 40), mean=t(1, 1, 2, 2), rstd=t(1, 1, 2, 2)
)

TARGETS = {"target_tensor": t(17, dtype="int32"), "weight_tensor": t(1, 40), "ignore_index": 1}
call(
    "moreh_nll_loss",
    input_tensor=t(17, 40),
    reduction="mean",
    divisor_tensor=t(1),
    output_tensor=t(1),
    **TARGETS,
)
call("moreh_nll_loss", input_tensor=t(17, 40), reduction="none", **TARGETS)
call("moreh_nll_loss", input_tensor=t(17, 40), reduction="sum", **TARGETS)
LOSS_GRADIENT = {**TARGETS, "input_grad_tensor": t(17, 40)}
call(
    "moreh_nll_loss_backward",
    output_grad_tensor=t(1),
    reduction_mean=True,
    divisor_tensor=t(1),
    **LOSS_GRADIENT,
)
call("moreh_nll_loss_unreduced_backward", output_grad_tensor=t(17), **LOSS_GRADIENT)

ADAM = ("param_in", "grad", "exp_avg_in", "exp_avg_sq_in")
once("moreh_adam moreh_adamw", *ADAM, lr=0.01, step=3)
once(
    "moreh_adam moreh_adamw", *ADAM, "max_exp_avg_sq_in", lr=0.25, beta1=0.5, beta2=0.75, step=2, amsgrad=True
)
once("moreh_sgd", "param_in", "grad", "momentum_buffer_in", lr=0.25, momentum=0.5, momentum_initialized=True)
each(
    "moreh_sgd",
    "param_in",
    "grad",
    "momentum_buffer_in",
    shapes=[[32, 32]],
    lr=0.25,
    momentum=0.5,
    momentum_initialized=True,
)
for total in ({}, {"total_norm": t(1, 1)}):
    call("moreh_clip_grad_norm", inputs=[t(*ODD), t(1, 1, 9, 40)], max_norm=2.0, **total)

call("moreh_arange", start=3, end=120, step=3)
call("moreh_full", shape=[17, 40], fill_value=0.3)
once("moreh_full_like", "input", fill_value=0.3)
call("moreh_getitem", input=rows(5, 5, 40), index_tensors=[ints(4)], index_dims=[0])
call("moreh_fold", input=rows(1, 8, 16), output_size=[5, 5], kernel_size=[2, 2])

# Norms in two steps, here for two chips. A row must fill its tiles.
PART, FOLDED = t(1, 1, 17, 64), rows(1, 1, 2, 32)
call("rms_norm_pre_all_gather", input_tensor=PART)
call("rms_norm_post_all_gather", input_tensor=PART, stats=t(1, 1, 17, 64), weight=FOLDED)
call("layer_norm_pre_all_gather", input_tensor=PART)
call("layer_norm_post_all_gather", input_tensor=PART, stats=t(1, 1, 17, 128), weight=FOLDED, bias=FOLDED)
call("experimental.wan_fused_rmsnorm_pre_allgather", input_tensor=PART)
call("experimental.wan_fused_rmsnorm_post_allgather", input_tensor=PART, stats=PART, weight=t(1, 64))
call(
    "experimental.wan_fused_rmsnorm_post_allgather",
    input_tensor=t(1, 1, 32, 64),
    stats=t(1, 1, 32, 64),
    num_heads_per_device=2,
    weight=t(1, 64),
    **dict.fromkeys(("transformation_mat", "rope_cos", "rope_sin"), t(1, 1, 32, 32)),
)

# What only ttnn 0.81.1 and later take. On 0.76.0 these are `not_run`.
for name in ("add", "subtract", "multiply", "div"):
    call(name, input_tensor_a=1.5, input_tensor_b=t(17, 40))
call("add", **{A: t(17, 40), B: t(17, 40)}, fast_and_approximate_mode=False)
call("mac", **{A: t(17, 40), B: t(17, 40)}, value=0.5)
call("mac", **{A: t(17, 40)}, value=0.5, input_tensor_c=t(17, 40))
call("mac", **{A: t(17, 40), B: t(17, 40)}, input_tensor_c=t(17, 40), output_tensor=t(17, 40))
call("gelu_bw", grad_tensor=t(17, 40), input_tensor=t(17, 40), variant="Tanh")
call("bias_gelu_bw", grad_tensor=t(17, 40), input_tensor=t(17, 40), bias=0.5, variant="Tanh")
call("geglu", input_tensor=t(1, 1, 32, 64), variant="Tanh")
call("softcap", input_tensor=t(17, 40), beta=2.0)
call("situ_glu", gate=t(17, 40), up=t(17, 40), beta1=2.0, beta2=1.5)
call("clamped_silu_glu", gate=t(17, 40), up=t(17, 40), limit=1.5)
call("sum", input_tensor=t(17, 40), dim=-1, output_layout="row_major")
call("repeat", input_tensor=t(32, 32), repeat_dims=[2, 1], optional_output_tensor=t(64, 32))
call("typecast", input_tensor=t(17, 40, dtype="int8"), dtype="int32")
call("reshape", input_tensor=ints(4, 64, dtype="int8"), shape=[8, 32])
call(
    "transformer.scaled_dot_product_attention",
    **dict.fromkeys((Q, "input_tensor_k", "input_tensor_v"), t(1, 2, 32, 32)),
    output_concat_heads=True,
)
call(
    "transformer.chunked_scaled_dot_product_attention",
    **{Q: t(1, 2, 32, 32)},
    **PAGED,
    page_table_tensor=ints(1, 3),
    chunk_start_idx=32,
    sliding_window_size=40,
    attention_sink=t(1, 2, 1, 1),
)


if __name__ == "__main__":
    lines = ",\n".join(map(json.dumps, CALLS))
    Path(sys.argv[1]).write_text(f'{{"format": 1, "model": "references", "variations": [\n{lines}\n]}}\n')

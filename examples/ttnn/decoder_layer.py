"""One layer of a Llama-like decoder, written in ttnn by hand, with a paged KV cache.

opvary capture ttnn:examples/ttnn/decoder_layer.py:decode -o decode.json
"""

import torch
import ttnn

WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN = 128, 4, 2, 32, 256
USERS, PAGE, PAGES_PER_USER = 4, 32, 4
TILE = 32


def upload(values, device, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, **more):
    return ttnn.from_torch(values, dtype=dtype, layout=layout, device=device, **more)


def sharded(shard, cores, strategy):
    return ttnn.create_sharded_memory_config(
        shard, ttnn.CoreGrid(y=1, x=cores), strategy, use_height_and_width_as_shard_shape=True
    )


class Layer:
    def __init__(self, device):
        def weight(rows, columns, dtype=ttnn.bfloat8_b):
            return upload(torch.randn(rows, columns) / rows**0.5, device, dtype)

        self.device = device
        self.norm = upload(torch.ones(1, 1, WIDTH // TILE, TILE), device, layout=ttnn.ROW_MAJOR_LAYOUT)
        self.qkv, self.out = weight(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD), weight(WIDTH, WIDTH)
        self.gate, self.up = weight(WIDTH, HIDDEN, ttnn.bfloat4_b), weight(WIDTH, HIDDEN, ttnn.bfloat4_b)
        self.down = weight(HIDDEN, WIDTH)
        empty = torch.zeros(USERS * PAGES_PER_USER, KV_HEADS, PAGE, HEAD)
        self.keys, self.values = upload(empty, device), upload(empty, device)
        pages = (torch.arange(USERS * PAGES_PER_USER) * 7 % (USERS * PAGES_PER_USER)).reshape(USERS, -1)
        self.page_table = upload(pages, device, ttnn.int32, ttnn.ROW_MAJOR_LAYOUT)
        self.rotation = torch.zeros(1, 1, TILE, TILE)  # swaps the two numbers of each pair, and negates one
        self.rotation[..., torch.arange(0, TILE, 2), torch.arange(1, TILE, 2)] = 1
        self.rotation[..., torch.arange(1, TILE, 2), torch.arange(0, TILE, 2)] = -1
        self.accurate = ttnn.WormholeComputeKernelConfig(
            math_fidelity=ttnn.MathFidelity.HiFi2, math_approx_mode=False, fp32_dest_acc_en=True
        )
        self.fast = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.LoFi, packer_l1_acc=True)

    def mlp(self, x):
        normed = ttnn.rms_norm(x, epsilon=1e-5, weight=self.norm)
        gate = ttnn.linear(normed, self.gate, compute_kernel_config=self.fast)
        up = ttnn.linear(normed, self.up, compute_kernel_config=self.fast)
        hidden = ttnn.mul(gate, up, input_tensor_a_activations=[ttnn.UnaryOpType.SILU], dtype=ttnn.bfloat8_b)
        return x + ttnn.linear(hidden, self.down, compute_kernel_config=self.accurate, dtype=ttnn.bfloat16)


def angles(positions):
    rates = 10000 ** -(torch.arange(0, HEAD, 2) / HEAD)
    return torch.outer(positions.float(), rates).repeat_interleave(2, -1)


def prefill(device, length=64):
    layer = Layer(device)
    x = upload(torch.randn(1, 1, length, WIDTH), device)
    theta = angles(torch.arange(length))[None, None]
    rope = [upload(table, device) for table in (theta.cos(), theta.sin(), layer.rotation)]

    normed = ttnn.rms_norm(x, epsilon=1e-5, weight=layer.norm)
    qkv = ttnn.linear(normed, layer.qkv, compute_kernel_config=layer.accurate)
    q, k, v = ttnn.experimental.nlp_create_qkv_heads(
        qkv, num_heads=HEADS, num_kv_heads=KV_HEADS, transpose_k_heads=False
    )
    q, k = (ttnn.experimental.rotary_embedding_llama(qk, *rope, is_decode_mode=False) for qk in (q, k))
    for cache, new in ((layer.keys, k), (layer.values, v)):
        ttnn.experimental.paged_fill_cache(cache, new, layer.page_table, batch_idx=1)
    chunks = ttnn.SDPAProgramConfig(compute_with_storage_grid_size=(4, 1), q_chunk_size=32, k_chunk_size=32)
    heads = ttnn.transformer.scaled_dot_product_attention(q, k, v, is_causal=True, program_config=chunks)
    attended = ttnn.linear(
        ttnn.experimental.nlp_concat_heads(heads), layer.out, compute_kernel_config=layer.accurate
    )
    return ttnn.to_torch(layer.mlp(x + attended))


def decode(device):
    layer, places = Layer(device), torch.tensor([5, 31, 64, 100])
    positions = upload(places, device, ttnn.int32, ttnn.ROW_MAJOR_LAYOUT)
    by_width = sharded((TILE, WIDTH // 4), 4, ttnn.ShardStrategy.WIDTH)
    by_user = sharded((TILE, HEAD), USERS, ttnn.ShardStrategy.HEIGHT)
    x = upload(torch.randn(1, 1, USERS, WIDTH), device)
    theta = angles(places)[None, :, None]
    tables = (theta.cos(), theta.sin(), layer.rotation.repeat(1, 1, USERS, 1))
    rope = [upload(table, device, memory_config=by_user) for table in tables]

    blocks = ttnn.LayerNormShardedMultiCoreProgramConfig(
        compute_with_storage_grid_size=(4, 1), subblock_w=1, block_h=1, block_w=1, inplace=False
    )
    normed = ttnn.rms_norm(
        ttnn.to_memory_config(x, by_width), epsilon=1e-5, weight=layer.norm, program_config=blocks
    )
    across = ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
        compute_with_storage_grid_size=(4, 1),
        in0_block_w=1,
        out_subblock_h=1,
        out_subblock_w=2,
        per_core_M=1,
        per_core_N=2,
        fuse_batch=True,
        mcast_in0=True,
    )
    qkv = ttnn.linear(
        normed,
        layer.qkv,
        program_config=across,
        memory_config=ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG,
        compute_kernel_config=layer.accurate,
    )
    q, k, v = ttnn.experimental.nlp_create_qkv_heads_decode(
        ttnn.sharded_to_interleaved(qkv, ttnn.L1_MEMORY_CONFIG),
        num_heads=HEADS,
        num_kv_heads=KV_HEADS,
        memory_config=by_user,
    )
    q, k = (ttnn.experimental.rotary_embedding_llama(qk, *rope, is_decode_mode=True) for qk in (q, k))
    for cache, new in ((layer.keys, k), (layer.values, v)):
        ttnn.experimental.paged_update_cache(
            cache, new, update_idxs_tensor=positions, page_table=layer.page_table
        )
    heads = ttnn.transformer.paged_scaled_dot_product_attention_decode(
        q,
        layer.keys,
        layer.values,
        cur_pos_tensor=positions,
        page_table_tensor=layer.page_table,
        program_config=ttnn.SDPAProgramConfig(
            compute_with_storage_grid_size=(4, 2), q_chunk_size=32, k_chunk_size=32
        ),
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    joined = ttnn.experimental.nlp_concat_heads_decode(ttnn.to_memory_config(heads, by_user), num_heads=HEADS)
    joined = ttnn.sharded_to_interleaved(joined, ttnn.L1_MEMORY_CONFIG)[:, :, :USERS]
    attended = ttnn.linear(joined, layer.out, compute_kernel_config=layer.accurate)
    return ttnn.to_torch(layer.mlp(x + attended))

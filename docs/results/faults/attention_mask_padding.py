# A fault that opvary found.
#
# aten._scaled_dot_product_flash_attention_for_cpu.default(query=bfloat16[1, 12, 9, 64] stride=[6912, 64, 768,
#   1], key=bfloat16[1, 12, 9, 64] stride=[6912, 64, 768, 1], value=bfloat16[1, 12, 9, 64] stride=[6912, 64,
#   768, 1], attn_mask=bfloat16[1, 1, 9, 9], scale=0.125)
# wrong: output 0: gain 0.5014 (budget 1 ± 0.01); relative L2 error 0.519 (budget 0.0312); worst element off
#   by 47.6% of its scale (budget 12.5%): at [0, 6, 8, 59] got -0.46484375, expected -1.6548198
# Seen on the Blackhole simulator, with ttnn 0.76.0 and ttsim 1.10.0.
#
# Needs only torch and ttnn, and exits non-zero while the fault is there. On a card, run it as it is.
# On the simulator, put ttnn's tt_metal/soc_descriptors/blackhole_140_arch.yaml beside the library as
# soc_descriptor.yaml, and set:
#
#     TT_METAL_SIMULATOR=<folder>/libttsim_bh.so
#     TT_METAL_SLOW_DISPATCH_MODE=1
#     TT_METAL_DISABLE_SFPLOADMACRO=1
#
# If ttnn does not find its compiler, SFPI, set TT_METAL_RUNTIME_ROOT to a ttnn root that has runtime/sfpi.

from statistics import NormalDist

import torch
import ttnn


def draw(count, state, step):
    """PCG64. torch's own random numbers differ between machines."""
    for _ in range(count):
        state = (state * 0x2360ED051FC65DA44385DF649FCCF645 + step) % 2**128
        word, turn = (state >> 64 ^ state) % 2**64, state >> 122
        yield (word >> turn | word << 64 - turn) % 2**64


def levels(count, *seed):
    words = draw(-(-count // 4), *seed)
    return torch.tensor([word >> shift & 65535 for word in words for shift in (0, 16, 32, 48)][:count])


def normal(mean, std, count, *seed):
    half = [round(NormalDist().inv_cdf((level + 0.5) / 65536) * 2**26) / 2**26 for level in range(32768)]
    table = torch.tensor(half + [-value for value in reversed(half)], dtype=torch.float64)
    return mean + std * table[levels(count, *seed)]


in_query = normal(0, 1, 6912, 0x6aaf19c8fa553f2bc35ec2fbc0943176, 0xae60b0ddc18b192784be6c6fe07349fd).to(torch.bfloat16).reshape([1, 12, 9, 64])
in_key = normal(0, 1, 6912, 0x1cbdc1354df5e32aa0ba66b778daca8, 0x688bce570f7d05d46fcb1b8e0c642ec7).to(torch.bfloat16).reshape([1, 12, 9, 64])
in_value = normal(0, 1, 6912, 0x1680b41b80ad03ccfbb45d0e44f922b6, 0xd165f8e1ac36c6ea55a0149cf8e9ea4f).to(torch.bfloat16).reshape([1, 12, 9, 64])
in_attn_mask = normal(0, 1, 81, 0xb829f60b4d1ce7ae3417225770bbe657, 0xa1b43e4bcdf0b0b9d159af9fb24591c1).to(torch.bfloat16).reshape([1, 1, 9, 9])

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_query = ttnn.from_torch(
        in_query, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    tt_key = ttnn.from_torch(
        in_key, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    tt_value = ttnn.from_torch(
        in_value, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    tt_attn_mask = ttnn.from_torch(
        in_attn_mask, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    y = ttnn.to_layout(tt_attn_mask, ttnn.TILE_LAYOUT)
    y = ttnn.transformer.scaled_dot_product_attention(
        tt_query, tt_key, tt_value, attn_mask=y, is_causal=False, scale=0.125, compute_kernel_config=None
    )
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

expected = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(in_query.double(), in_key.double(), in_value.double(), attn_mask=in_attn_mask.double(), scale=0.125)[0].to(torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.125, atol=0.106, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.9g}, expected {expected[at]:.9g}")
print("The fault did not show.")

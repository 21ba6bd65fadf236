# A fault that opvary found.
#
# ttnn.lerp(input=bfloat8_b[32, 32] layout=tile, end=bfloat8_b[1, 32] layout=tile, weight=bfloat8_b[32, 1]
#   layout=tile, output_tensor=bfloat8_b[32, 32] layout=tile)
# wrong: NaN or inf in the wrong place, in 32 of 1024 elements: at [0, 0] got -inf, expected 0.5859375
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
# `opvary exec --target sim --arch blackhole -- python FILE` sets all this.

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


def block_rounded(values):
    """To bfloat8_b, where 16 neighbours share an exponent."""
    width = values.shape[-1]
    blocks = torch.nn.functional.pad(values.float(), (0, -width % 16)).unflatten(-1, (-1, 16))
    step = (blocks.abs().amax(-1, keepdim=True).log2().floor() - 6).exp2()
    return ((blocks / step).round().clamp(-127, 127) * step).flatten(-2)[..., :width].bfloat16()


in_input = block_rounded(normal(0, 1, 1024, 0xb279574953afed41510042eab542e078, 0x42078faf8767ad943b90337a419e27bd).to(torch.bfloat16).reshape([32, 32]))
in_end = block_rounded(normal(0, 1, 32, 0x504a5e4a00baebd2c4c5490adc195ed2, 0xa812e6fc9d8eda339e7d0296e7cfcb0b).to(torch.bfloat16).reshape([1, 32]))
in_weight = block_rounded(normal(0, 1, 32, 0x1a2c94e2e4920cfcf39aeb8e84eba66d, 0x99ca9c987c8707097a4d0c1343e14c89).to(torch.bfloat16).reshape([32, 1]))
in_output_tensor = block_rounded(normal(0, 1, 1024, 0xdfc186ed0e71d06e786f2c60810626fc, 0xdfcbdfdc587f52a34cbcb6b8e5a0a2cf).to(torch.bfloat16).reshape([32, 32]))

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_input = ttnn.from_torch(
        in_input, dtype=ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_end = ttnn.from_torch(
        in_end, dtype=ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_weight = ttnn.from_torch(
        in_weight, dtype=ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_output_tensor = ttnn.from_torch(
        in_output_tensor, dtype=ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    y = ttnn.lerp(tt_input, tt_end, tt_weight, output_tensor=tt_output_tensor)
    got = ttnn.to_torch(tt_output_tensor)
finally:
    ttnn.close_device(device)

expected = torch.lerp(in_input.double(), in_end.double(), in_weight.double()).to(torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.125, atol=0.149, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.10g}, expected {expected[at]:.10g}")
print("The fault did not show.")

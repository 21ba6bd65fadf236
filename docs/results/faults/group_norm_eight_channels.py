# A fault that opvary found.
#
# aten.native_group_norm.default(input=bfloat16[1, 256, 1], N=1, C=256, HxW=1, group=32, eps=1e-05)
# wrong: output 0: gain 0.4045 (budget 1 ± 0.01); relative L2 error 0.604 (budget 0.0156); worst element off
#   by 51.4% of its scale (budget 6.25%): at [0, 190, 0] got -0.31445312, expected -1.7033647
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


in_input = normal(0, 1, 256, 0xba609f3d30e0b587b467218a09683352, 0x81e23be937202f6b13683a6134f8145).to(torch.bfloat16).reshape([1, 256, 1])

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_input = ttnn.from_torch(
        in_input, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    y = ttnn.reshape(tt_input, [1, 256, 1, 1])
    [y, y2, y3] = ttnn.moreh_group_norm(
        y, 32, 1e-05, None, None, are_required_outputs=[True, True, True], compute_kernel_config=None
    )
    y = ttnn.reshape(y, [1, 256, 1])
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

expected = torch.ops.aten.native_group_norm.default(in_input.double(), None, None, 1, 256, 1, 32, 1e-05)[0].to(torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.0625, atol=0.0625, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.9g}, expected {expected[at]:.9g}")
print("The fault did not show.")

# A fault that opvary found.
#
# aten._adaptive_avg_pool2d.default(self=bfloat16[1, 32, 32, 33], output_size=[6, 6])
# wrong: gain 0.7715 (budget 1 ± 0.01); relative L2 error 0.695 (budget 0.00869); worst element off by 210% of its scale
#   (budget 5.21%): at [0, 14, 2, 2] got 0.38476562, expected 0.0094129774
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


in_self = normal(0, 1, 33792, 0xc0d52a3f6d431162303ddbf8a2d6f5b7, 0x9377e26f492bb7c66372784f430624e3).to(torch.bfloat16).reshape([1, 32, 32, 33])

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_self = ttnn.from_torch(
        in_self, dtype=ttnn.bfloat16, layout=ttnn.ROW_MAJOR_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    y = ttnn.to_layout(tt_self, ttnn.ROW_MAJOR_LAYOUT)
    y = ttnn.permute(y, [0, 2, 3, 1])
    y = ttnn.reshape(y, [1, 1, 1056, 32])
    y = ttnn.adaptive_avg_pool2d(
        y, batch_size=1, input_h=32, input_w=33, channels=32, output_size=[6, 6], compute_kernel_config=None
    )
    y = ttnn.to_memory_config(y, ttnn.DRAM_MEMORY_CONFIG)
    y = ttnn.to_layout(y, ttnn.ROW_MAJOR_LAYOUT)
    y = ttnn.reshape(y, [1, 6, 6, 32])
    y = ttnn.permute(y, [0, 3, 1, 2])
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

expected = torch.ops.aten._adaptive_avg_pool2d.default(in_self.double(), [6, 6]).to(torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.0521, atol=0.00885, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.9g}, expected {expected[at]:.9g}")
print("The fault did not show.")

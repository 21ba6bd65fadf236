# A fault that opvary found.
#
# aten.convolution.default(input=bfloat16[1, 1, 64], weight=bfloat16[1, 1, 3], stride=[1], padding=[1],
#   dilation=[1], transposed=False, output_padding=[0], groups=1)
# wrong: gain 0.0284 (budget 1 ± 0.01); relative L2 error 1.03 (budget 0.00809); worst element off by 106% of its scale
#   (budget 4.86%): at [0, 0, 40] got -2.015625, expected 0.16614532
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


in_input = normal(0, 1, 64, 0xf2dd07f1a4abf0e963986b3cc4a192a7, 0xf8b7a799982013f611991902fd6dd43b).to(torch.bfloat16).reshape([1, 1, 64])
in_weight = torch.tensor([[[0.2890625, -1.625, -0.341796875]]], dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_input = ttnn.from_torch(
        in_input, dtype=ttnn.bfloat16, layout=ttnn.ROW_MAJOR_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    tt_weight = ttnn.from_torch(in_weight, dtype=ttnn.bfloat16, layout=ttnn.ROW_MAJOR_LAYOUT)
    y = ttnn.permute(tt_input, (0, 2, 1))
    y = ttnn.conv1d(
        weight_tensor=tt_weight, input_length=64, stride=1, padding=1, dilation=1, kernel_size=3,
        input_tensor=y, bias_tensor=None, device=device, in_channels=1, out_channels=1, batch_size=1,
        groups=1, compute_config=None
    )
    y = ttnn.to_memory_config(y, ttnn.DRAM_MEMORY_CONFIG)
    y = ttnn.to_layout(y, ttnn.ROW_MAJOR_LAYOUT)
    y = ttnn.reshape(y, (1, 64, 1))
    y = ttnn.permute(y, (0, 2, 1))
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

expected = torch.ops.aten.convolution.default(in_input.double(), in_weight.double(), None, [1], [1], [1], False, [0], 1).to(torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.0486, atol=0.0817, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.9g}, expected {expected[at]:.9g}")
print("The fault did not show.")

# A fault that opvary found.
#
# aten.native_group_norm_backward.default(grad_out=bfloat16[1, 32, 32], input=bfloat16[1, 32, 32],
#   mean=bfloat16[1, 32] values={'data': [-0.91015625, -0.19921875, 0.51953125, 0.49609375, , rstd=bfloat16[1,
#   32] values={'data': [1.1015625, 1.3046875, 1.671875, 1.4140625, 1.72656, N=1, C=32, HxW=32, group=32,
#   output_mask=[True, True, True])
# wrong: output 1: gain 0.1228 (budget 1 ± 0.01); relative L2 error 1.15 (budget 0.0156); worst element off by
#   93.7% of its scale (budget 6.25%): at [14] got 19.375, expected -20.007482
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


in_grad_out = normal(0, 1, 1024, 0x91b8f1e68a43824481ed3b0581f5cd4a, 0xd25c301aee39978f73466a5eee64cb99).to(torch.bfloat16).reshape([1, 32, 32])
in_input = normal(0, 1, 1024, 0x51c1659b40a3e04e5ec29f65ad7ed04d, 0xc7e844e21550099978be2dcc80a768cd).to(torch.bfloat16).reshape([1, 32, 32])
in_mean = torch.tensor([[-0.91015625, -0.19921875, 0.51953125, 0.49609375, -0.1650390625, 0.65234375, 0.859375, -0.7109375, -0.33203125, -1.453125, -1.6015625, 1.8046875, 1.703125, 2.640625, 0.76953125, -0.06689453125, 1.828125, 0.408203125, -0.1884765625, -0.2060546875, -0.83984375, -0.203125, -0.36328125, -0.56640625, -0.150390625, 0.97265625, 1.734375, -1.640625, 0.419921875, -0.0869140625, -2.265625, 1.6953125]], dtype=torch.bfloat16)
in_rstd = torch.tensor([[1.1015625, 1.3046875, 1.671875, 1.4140625, 1.7265625, 1.3828125, 0.7734375, 1.984375, 1.3984375, 1.5390625, 0.80859375, 1.3515625, 1.59375, 0.8671875, 1.0546875, 1.78125, 1.03125, 1.3359375, 0.80859375, 0.9296875, 0.91796875, 1.3125, 1.0546875, 1.90625, 1.421875, 0.87890625, 0.875, 1.1953125, 1.1875, 1.328125, 1.9140625, 0.55859375]], dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_grad_out = ttnn.from_torch(
        in_grad_out, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    tt_input = ttnn.from_torch(
        in_input, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    tt_mean = ttnn.from_torch(
        in_mean, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    tt_rstd = ttnn.from_torch(
        in_rstd, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    y = ttnn.reshape(tt_grad_out, [1, 32, 1, 32])
    y2 = ttnn.reshape(tt_input, [1, 32, 1, 32])
    y3 = ttnn.reshape(tt_mean, [1, 1, 1, 32])
    y4 = ttnn.reshape(tt_rstd, [1, 1, 1, 32])
    [y, y2, y3] = ttnn.moreh_group_norm_backward(
        y, y2, y3, y4, 32, are_required_outputs=[True, True, True], gamma=None, compute_kernel_config=None
    )
    y2 = ttnn.reshape(y2, [32])
    got = ttnn.to_torch(y2)
finally:
    ttnn.close_device(device)

expected = torch.ops.aten.native_group_norm_backward.default(in_grad_out.double(), in_input.double(), in_mean.double(), in_rstd.double(), None, 1, 32, 32, 32, [True, True, True])[1].to(torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.0625, atol=1.38, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.9g}, expected {expected[at]:.9g}")
print("The fault did not show.")

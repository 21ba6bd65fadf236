# A fault that opvary found.
#
# aten.aminmax.default(self=int64[32, 4] values={'choice': [0, -2147483648, 1, -1, 2, -2, 3, -3, 7, -7, 100,)
# wrong: output 0: 1 of 1 elements differ, but the result must be exact: at [] got -2147483647, expected -2147483648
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

import torch
import ttnn


def draw(count, state, step):
    """PCG64. torch's own random numbers differ between machines."""
    for _ in range(count):
        state = (state * 0x2360ED051FC65DA44385DF649FCCF645 + step) % 2**128
        word, turn = (state >> 64 ^ state) % 2**64, state >> 122
        yield (word >> turn | word << 64 - turn) % 2**64


def integers(low, high, count, *seed):
    return torch.tensor([low + word % (high - low) for word in draw(count, *seed)])


in_self = torch.tensor([0, -2147483648, 1, -1, 2, -2, 3, -3, 7, -7, 100, -100, 255, -255, 256, -256, 257, -257, 32768, -32768, 65537, -65537, 16777217, -16777217, 1073741824, -1073741824, 2147483647, -2147483647], dtype=torch.float64).to(torch.int64)[integers(0, 28, 128, 0x8b281529cfd1939ceb3298a4d44f888e, 0x7cb933b5f7f45fda2c89c0176bb6339f)].to(torch.int64).reshape([32, 4])

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_self = ttnn.from_torch(
        in_self.to(torch.int32), dtype=ttnn.int32, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    y = ttnn.min(tt_self, [0, 1], False, compute_kernel_config=None)
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

expected = torch.ops.aten.aminmax.default(in_self)[0].double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0, atol=0, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.10g}, expected {expected[at]:.10g}")
print("The fault did not show.")

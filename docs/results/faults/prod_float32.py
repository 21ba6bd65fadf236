# A fault that opvary found.
#
# aten.prod.dim_int(self=float32[4, 32], dim=-1, keepdim=True)
# wrong: gain 0.9666 (budget 1 ± 0.0025); relative L2 error 0.0335 (budget 0.00218)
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


def levels(count, *seed):
    words = draw(-(-count // 4), *seed)
    return torch.tensor([word >> shift & 65535 for word in words for shift in (0, 16, 32, 48)][:count])


def uniform(low, high, count, *seed):
    share = (levels(count, *seed).double() + 0.6180339887498949) / 65536
    return low * (1 - share) + high * share


in_self = uniform(0.9, 1.1, 128, 0x38fdacd9520d6fc5589e2a7a2e43f91d, 0x3709482f7c63283571916c5bf06bc377).to(torch.float32).reshape([4, 32])

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_self = ttnn.from_torch(
        in_self, dtype=ttnn.float32, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    y = ttnn.prod(tt_self, -1)
    y = ttnn.reshape(y, [4, 1])
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

expected = torch.ops.aten.prod.dim_int(in_self.double(), -1, True).to(torch.float32).double()
got = got.double()
error = (got * expected).sum() / (expected * expected).sum() - 1
if not abs(error) <= 0.0025:
    raise SystemExit(f"FAULT: the error of the gain is {error:.6g}; 0.0025 is allowed")
print("The fault did not show.")

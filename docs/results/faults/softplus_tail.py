# A fault that opvary found.
#
# aten.softplus.default(self=bfloat16[1, 32] values={'fill': -6})
# wrong: gain 0.0000 (budget 1 ± 0.01); relative L2 error 1 (budget 0.0156); worst element off by 24.1% of its scale
#   (budget 3.12%): at [0, 0] got 0, expected 0.0024756851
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

in_self = torch.full([1, 32], -6.0, dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_self = ttnn.from_torch(
        in_self, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    y = ttnn.softplus(tt_self, beta=1.0, threshold=20.0)
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

expected = torch.ops.aten.softplus.default(in_self.double()).to(torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.0312, atol=0.000244, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.9g}, expected {expected[at]:.9g}")
print("The fault did not show.")

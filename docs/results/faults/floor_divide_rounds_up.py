# A fault that opvary found.
#
# aten.floor_divide.default(self=bfloat16[1, 32] values={'fill': 2.05}, other=bfloat16[1, 32] values={'fill':
#   0.684})
# wrong: gain 1.5000 (budget 1 ± 0.01); relative L2 error 0.5 (budget 0.0117); worst element off by 50% of its scale
#   (budget 1.95%): at [0, 0] got 3, expected 2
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

in_self = torch.full([1, 32], 2.046875, dtype=torch.bfloat16)
in_other = torch.full([1, 32], 0.68359375, dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_self = ttnn.from_torch(
        in_self, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    tt_other = ttnn.from_torch(
        in_other, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    y = ttnn.div(tt_self, tt_other, rounding_mode='floor')
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

expected = torch.ops.aten.floor_divide.default(in_self.double(), in_other.double()).to(torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.0195, atol=0, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.9g}, expected {expected[at]:.9g}")
print("The fault did not show.")

# A fault that opvary found.
#
# aten.sgn.default(self=int32[1, 1] values={'data': [-96]})
# wrong: 1 of 1 elements differ, but the result must be exact: at [0, 0] got -1082130432, expected -1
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

in_self = torch.full([1, 1], -96, dtype=torch.int32)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_self = ttnn.from_torch(
        in_self, dtype=ttnn.int32, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    y = ttnn.sign(tt_self)
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

expected = torch.ops.aten.sgn.default(in_self).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0, atol=0, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.9g}, expected {expected[at]:.9g}")
print("The fault did not show.")

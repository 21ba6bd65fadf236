# A fault that opvary found.
#
# aten.hardswish_backward.default(grad_output=bfloat16[1, 32] values={'fill': 0.1}, self=bfloat16[1, 32]
#   values={'fill': 3})
# wrong: gain 1.5024 (budget 1 ± 0.01); relative L2 error 0.502 (budget 0.0156); worst element off by 25.1% of its scale
#   (budget 4.69%): at [0, 0] got 0.15039062, expected 0.10009766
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

in_grad_output = torch.full([1, 32], 0.10009765625, dtype=torch.bfloat16)
in_self = torch.full([1, 32], 3.0, dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_grad_output = ttnn.from_torch(
        in_grad_output, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    tt_self = ttnn.from_torch(
        in_self, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    [y] = ttnn.hardswish_bw(tt_grad_output, tt_self)
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

expected = torch.ops.aten.hardswish_backward.default(in_grad_output.double(), in_self.double()).to(torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.0469, atol=0.00469, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.9g}, expected {expected[at]:.9g}")
print("The fault did not show.")

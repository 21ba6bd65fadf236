# A fault that opvary found.
#
# ttnn.rsqrt(input_tensor=bfloat8_b[32, 1] values={'fill': 4} layout=tile)
# wrong: gain 0.0000 (budget 1 ± 0.016); relative L2 error 1 (budget 0.0312); worst element off by 50% of its
#   scale (budget 6.25%): at [0, 0] got 0, expected 0.5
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
# `opvary exec --target sim --arch blackhole -- python FILE` sets all this.

import torch
import ttnn

in_input_tensor = torch.full([32, 1], 4.0, dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_input_tensor = ttnn.from_torch(
        in_input_tensor, dtype=ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    y = ttnn.rsqrt(tt_input_tensor)
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

expected = torch.rsqrt(in_input_tensor.double()).to(torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.0625, atol=0.0312, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.10g}, expected {expected[at]:.10g}")
print("The fault did not show.")

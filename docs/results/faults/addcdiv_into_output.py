# A fault that opvary found.
#
# ttnn.addcdiv(input_a=bfloat8_b[32, 32] values={'fill': 1} layout=tile, input_b=bfloat8_b[32, 32]
#   values={'fill': 4} layout=tile, input_c=bfloat8_b[32, 32] values={'fill': 2} layout=tile, value=0.5,
#   output_tensor=bfloat8_b[32, 32] values={'fill': 0} layout=tile)
# wrong: gain 0.0000 (budget 1 ± 0.012); relative L2 error 1 (budget 0.0332); worst element off by 50% of its
#   scale (budget 9.38%): at [0, 0] got 0, expected 2; output_tensor still holds what it held before the call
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

in_input_a = torch.full([32, 32], 1.0, dtype=torch.bfloat16)
in_input_b = torch.full([32, 32], 4.0, dtype=torch.bfloat16)
in_input_c = torch.full([32, 32], 2.0, dtype=torch.bfloat16)
in_output_tensor = torch.full([32, 32], 0.0, dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_input_a = ttnn.from_torch(
        in_input_a, dtype=ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_input_b = ttnn.from_torch(
        in_input_b, dtype=ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_input_c = ttnn.from_torch(
        in_input_c, dtype=ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_output_tensor = ttnn.from_torch(
        in_output_tensor, dtype=ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    y = ttnn.addcdiv(tt_input_a, tt_input_b, tt_input_c, value=0.5, output_tensor=tt_output_tensor)
    got = ttnn.to_torch(tt_output_tensor)
finally:
    ttnn.close_device(device)

expected = torch.addcdiv(in_input_a.double(), in_input_b.double(), in_input_c.double(), value=0.5).to(torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.0938, atol=0.188, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.10g}, expected {expected[at]:.10g}")
print("The fault did not show.")

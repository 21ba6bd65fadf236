# A fault that opvary found.
#
# ttnn.clamp(input_tensor=bfloat16[32, 32] values={'fill': 3} layout=tile, min=bfloat16[32, 32]
#   values={'fill': -1} layout=tile, max=bfloat16[32, 32] values={'fill': 1} layout=tile,
#   output_tensor=bfloat16[32, 32] values={'fill': 0} layout=tile)
# wrong: gain 0.0000 (budget 1 ± 0.01); relative L2 error 1 (budget 0.0117); worst element off by 80% of its
#   scale (budget 1.95%): at [0, 0] got 0, expected 1; output_tensor still holds what it held before the call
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

in_input_tensor = torch.full([32, 32], 3.0, dtype=torch.bfloat16)
in_min = torch.full([32, 32], -1.0, dtype=torch.bfloat16)
in_max = torch.full([32, 32], 1.0, dtype=torch.bfloat16)
in_output_tensor = torch.full([32, 32], 0.0, dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_input_tensor = ttnn.from_torch(
        in_input_tensor, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_min = ttnn.from_torch(
        in_min, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_max = ttnn.from_torch(
        in_max, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_output_tensor = ttnn.from_torch(
        in_output_tensor, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    y = ttnn.clamp(tt_input_tensor, min=tt_min, max=tt_max, output_tensor=tt_output_tensor)
    got = ttnn.to_torch(tt_output_tensor)
finally:
    ttnn.close_device(device)

expected = torch.clamp(in_input_tensor.double(), min=in_min.double(), max=in_max.double()).to(torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.0195, atol=0.00488, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.10g}, expected {expected[at]:.10g}")
print("The fault did not show.")

# A fault that opvary found.
#
# ttnn.to_layout(tensor=bfloat16[32, 32] values={'fill': 1} layout=tile, layout=tile, dtype=bfloat8_b)
# wrong: the output's dtype is bfloat16, but the call asked for bfloat8_b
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

in_tensor = torch.full([32, 32], 1.0, dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_tensor = ttnn.from_torch(
        in_tensor, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    y = ttnn.to_layout(tt_tensor, ttnn.TILE_LAYOUT, dtype=ttnn.bfloat8_b)
    is_faulty = y.dtype == ttnn.bfloat16
finally:
    ttnn.close_device(device)

if is_faulty:
    raise SystemExit("FAULT: the output's dtype is bfloat16, but the call asked for bfloat8_b")
print("The fault did not show.")

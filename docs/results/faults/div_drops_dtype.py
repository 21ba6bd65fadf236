# A fault that opvary found.
#
# ttnn.div(input_tensor_a=bfloat16[32, 32] values={'fill': 3} layout=tile, input_tensor_b=bfloat16[32, 32]
#   values={'fill': 2} layout=tile, rounding_mode=floor, dtype=float32)
# wrong: the output's dtype is bfloat16, but the call asked for float32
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

in_input_tensor_a = torch.full([32, 32], 3.0, dtype=torch.bfloat16)
in_input_tensor_b = torch.full([32, 32], 2.0, dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_input_tensor_a = ttnn.from_torch(
        in_input_tensor_a, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_input_tensor_b = ttnn.from_torch(
        in_input_tensor_b, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    y = ttnn.div(tt_input_tensor_a, tt_input_tensor_b, rounding_mode='floor', dtype=ttnn.float32)
    is_faulty = y.dtype == ttnn.bfloat16
finally:
    ttnn.close_device(device)

if is_faulty:
    raise SystemExit("FAULT: the output's dtype is bfloat16, but the call asked for float32")
print("The fault did not show.")

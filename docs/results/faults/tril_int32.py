# A fault that opvary found.
#
# aten.tril.default(self=int32[1, 1] values={'data': [58]})
# wrong: the output has dtype bfloat16, not int32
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

in_self = torch.full([1, 1], 58, dtype=torch.int32)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_self = ttnn.from_torch(
        in_self, dtype=ttnn.int32, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG
    )
    y = ttnn.tril(tt_self, diagonal=0)
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

if got.dtype != torch.int32:
    raise SystemExit(f"FAULT: the dtype is {got.dtype}, not torch.int32")
print("The fault did not show.")

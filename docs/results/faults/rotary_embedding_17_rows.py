# A fault that opvary found.
#
# ttnn.experimental.rotary_embedding(input_tensor=bfloat16[1, 2, 17, 64] values={'fill': 1} layout=tile,
#   cos_cache=bfloat16[1, 1, 64, 64] values={'fill': 1} layout=tile, sin_cache=bfloat16[1, 1, 64, 64]
#   values={'fill': 0} layout=tile)
# wrong: the output has shape [1, 2, 32, 64], not [1, 2, 17, 64]
# Seen on the Blackhole simulator, with ttnn 0.76.0 and ttsim 1.10.0.
#
# Needs only torch and ttnn, and exits non-zero while the fault is there. This command shows it:
#
#     opvary exec --target sim --arch blackhole -- python rotary_embedding_17_rows.py
#
# On a card, run the script as it is. To use the simulator without opvary, put ttnn's
# tt_metal/soc_descriptors/blackhole_140_arch.yaml beside the library as soc_descriptor.yaml, and set:
#
#     TT_METAL_SIMULATOR=<folder>/libttsim_bh.so
#     TT_METAL_SLOW_DISPATCH_MODE=1
#     TT_METAL_DISABLE_SFPLOADMACRO=1
#
# If ttnn does not find its compiler, SFPI, set TT_METAL_RUNTIME_ROOT to a ttnn root that has runtime/sfpi.
# `opvary exec --target sim` sets all this.

import torch
import ttnn

in_input_tensor = torch.full([1, 2, 17, 64], 1.0, dtype=torch.bfloat16)
in_cos_cache = torch.full([1, 1, 64, 64], 1.0, dtype=torch.bfloat16)
in_sin_cache = torch.full([1, 1, 64, 64], 0.0, dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_input_tensor = ttnn.from_torch(
        in_input_tensor, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_cos_cache = ttnn.from_torch(
        in_cos_cache, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_sin_cache = ttnn.from_torch(
        in_sin_cache, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    y = ttnn.experimental.rotary_embedding(tt_input_tensor, tt_cos_cache, tt_sin_cache)
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

if list(got.shape) != [1, 2, 17, 64]:
    raise SystemExit(f"FAULT: the shape is {list(got.shape)}, not [1, 2, 17, 64]")
print("The fault did not show.")

# A fault that opvary found.
#
# ttnn.fill_cache(cache_tensor=bfloat16[1, 2, 96, 32] values={'fill': 1} layout=tile, input_tensor=bfloat16[1,
#   2, 45, 32] values={'fill': 2} layout=tile, batch_idx=0)
# wrong: 1216 of 6144 elements differ, but the result must be exact: at [0, 0, 45, 0] got 0, expected 1
# Seen on the Blackhole simulator, with ttnn 0.76.0 and ttsim 1.10.0.
#
# Needs only torch and ttnn, and exits non-zero while the fault is there. This command shows it:
#
#     opvary exec --target sim --arch blackhole -- python fill_cache_45_tokens.py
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

import base64
import zlib

import torch
import ttnn


def unpack(shape, dtype, text):
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype).reshape(shape)


in_cache_tensor = torch.full([1, 2, 96, 32], 1.0, dtype=torch.bfloat16)
in_input_tensor = torch.full([1, 2, 45, 32], 2.0, dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_cache_tensor = ttnn.from_torch(
        in_cache_tensor, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_input_tensor = ttnn.from_torch(
        in_input_tensor, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    y = ttnn.fill_cache(tt_cache_tensor, tt_input_tensor, 0)
    got = ttnn.to_torch(tt_cache_tensor)
finally:
    ttnn.close_device(device)

expected = unpack([1, 2, 96, 32], torch.bfloat16, """
eNrt2EERAAAEAEHNiCa6Cr7Mzqa4iwoAAGCpEwAA4AYFBwAA/j8AAPDPAIihU/U=""").double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0, atol=0, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.10g}, expected {expected[at]:.10g}")
print("The fault did not show.")

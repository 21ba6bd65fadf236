# A fault that opvary found.
#
# ttnn.experimental.paged_fill_cache(cache_tensor=bfloat16[2, 1, 32, 32] values={'fill': 1} layout=tile,
#   input_tensor=bfloat16[1, 1, 45, 32] values={'fill': 2} layout=tile, page_table=int32[1, 2]
#   layout=row_major)
# wrong: 608 of 2048 elements differ, but the result must be exact: at [0, 0, 13, 0] got 0, expected 1
# Seen on the Blackhole simulator, with ttnn 0.76.0 and ttsim 1.10.0.
#
# Needs only torch and ttnn, and exits non-zero while the fault is there. This command shows it:
#
#     opvary exec --target sim --arch blackhole -- python paged_fill_cache_45_tokens.py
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


in_cache_tensor = torch.full([2, 1, 32, 32], 1.0, dtype=torch.bfloat16)
in_input_tensor = torch.full([1, 1, 45, 32], 2.0, dtype=torch.bfloat16)
in_page_table = torch.tensor([[1, 0]], dtype=torch.int32)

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
    tt_page_table = ttnn.from_torch(
        in_page_table, dtype=ttnn.int32, layout=ttnn.ROW_MAJOR_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    y = ttnn.experimental.paged_fill_cache(tt_cache_tensor, tt_input_tensor, tt_page_table)
    got = ttnn.to_torch(tt_cache_tensor)
finally:
    ttnn.close_device(device)

expected = unpack([2, 1, 32, 32], torch.bfloat16, """
eNrt1EERAAAEADDNiCa6Dn7Obh0WFcBSJ8BNBgeAfwZDhC3O""").double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0, atol=0, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.10g}, expected {expected[at]:.10g}")
print("The fault did not show.")

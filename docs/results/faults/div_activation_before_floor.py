# A fault that opvary found.
#
# ttnn.div(input_tensor_a=bfloat16[32, 32] values={'fill': 3} layout=tile, input_tensor_b=bfloat16[32, 32]
#   values={'fill': 2} layout=tile, rounding_mode=floor, activations=[UnaryWithParam(op_type=NEG)])
# wrong: gain 2.0000 (budget 1 ± 0.011); relative L2 error 1 (budget 0.0166); worst element off by 50% of its
#   scale (budget 4.69%): at [0, 0] got -2, expected -1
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
    y = ttnn.div(
        tt_input_tensor_a, tt_input_tensor_b, rounding_mode='floor',
        activations=[ttnn.UnaryWithParam(ttnn.UnaryOpType.NEG)],
    )
    got = ttnn.to_torch(y)
finally:
    ttnn.close_device(device)

expected = torch.full([32, 32], -1.0, dtype=torch.bfloat16).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0.0469, atol=0.0469, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.10g}, expected {expected[at]:.10g}")
print("The fault did not show.")

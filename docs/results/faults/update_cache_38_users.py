# A fault that opvary found.
#
# ttnn.update_cache(cache=bfloat16[38, 1, 32, 32] values={'fill': 1} layout=tile, input=bfloat16[1, 1, 38, 32]
#   values={'fill': 2} layout=tile, update_idx=9)
# wrong: 832 of 38912 elements differ, but the result must be exact: at [1, 0, 9, 0] got 0, expected 2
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

import base64
import zlib

import torch
import ttnn


def unpack(shape, dtype, text):
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype).reshape(shape)


in_cache = torch.full([38, 1, 32, 32], 1.0, dtype=torch.bfloat16)
in_input = torch.full([1, 1, 38, 32], 2.0, dtype=torch.bfloat16)

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_cache = ttnn.from_torch(
        in_cache, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_input = ttnn.from_torch(
        in_input, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    y = ttnn.update_cache(tt_cache, tt_input, 9)
    got = ttnn.to_torch(tt_cache)
finally:
    ttnn.close_device(device)

expected = in_cache.put(unpack([1216], torch.int64, """
eNotzykTQIGggFGC8IIgCMKbue6+7/s6L7wgCIIgCIIgCIIgCIIgCIL/a8acr5z8BT/8wX/7OUNGjJkwZcacBUtWrNmwZceeA0dO
nLlw5cadB09evPnw5cfgR/4ZMmLMhCkz5ixYsmLNhi079hw4cuLMhSs37jx48uLNhy8/Bv/jnyEjxkyYMmPOgiUr1mzYsmPPgSMn
zly4cuPOgycv3nz48mPwY/8MGTFmwpQZcxYsWbFmw5Ydew4cOXHmwpUbdx48efHmw5cfg5/4Z8iIMROmzJizYMmKNRu27Nhz4MiJ
Mxeu3Ljz4MmLNx++/Bj81D9DRoyZMGXGnAVLVqzZsGXHngNHTpy5cOXGnQdPXrz58OXH4Gf+GTJizIQpM+YsWLJizYYtO/YcOHLi
zIUrN+48ePLizYcvPwb/658hI8ZMmDJjzoIlK9Zs2LJjz4EjJ85cuHLjzoMnL958+PJj8HP/DBkxZsKUGXMWLFmxZsOWHXsOHDlx
5sKVG3cePHnx5sOXH4PEP0NGjJkwZcacBUtWrNmwZceeA0dOnLlw5cadB09evPnw5ceg8M+QEWMmTJkxZ8GSFWs2bNmx58CRE2cu
XLlx58GTF28+fPkxaPwzZMSYCVNmzFmwZMWaDVt27Dlw5MSZC1du3Hnw5MWbD19+DAb/DBkxZsKUGXMWLFmxZsOWHXsOHDlx5sKV
G3cePHnx5sOXH4PFP0NGjJkwZcacBUtWrNmwZceeA0dOnLlw5cadB09evPnw5cfg8M+QEWMmTJkxZ8GSFWs2bNmx58CRE2cuXLlx
58GTF28+fPkxePwzZMSYCVNmzFmwZMWaDVt27Dlw5MSZC1du3Hnw5MWbD19+DP7PP0NGjJkwZcacBUtWrNmwZceeA0dOnLlw5cad
B09evPnw5cfg//0zZMSYCVNmzFmwZMWaDVt27Dlw5MSZC1du3Hnw5MWbD19+DH7hnyEjxkyYMmPOgiUr1mzYsmPPgSMnzly4cuPO
gycv3nz48mPwS/8MGTFmwpQZcxYsWbFmw5Ydew4cOXHmwpUbdx48efHmw5cfg1/5Z8iIMROmzJizYMmKNRu27Nhz4MiJMxeu3Ljz
4MmLNx++/Bj82j9DRoyZMGXGnAVLVqzZsGXHngNHTpy5cOXGnQdPXrz58OXH4Df+GTJizIQpM+YsWLJizYYtO/YcOHLizIUrN+48
ePLizYcvPwa/9c+QEWMmTJkxZ8GSFWs2bNmx58CRE2cuXLlx58GTF28+fPkx+J1/howYM2HKjDkLlqxYs2HLjj0Hjpw4c+HKjTsP
nrx48+HLj8Hv/TNkxJgJU2bMWbBkxZoNW3bsOXDkxJkLV27cefDkxZsPX34M/uCfISPGTJgyY86CJSvWbNiyY8+BIyfOXLhy486D
Jy/efPjyY/BH/wwZMWbClBlzFixZsWbDlh17Dhw5cebClRt3Hjx58ebDlx+DP/lnyIgxE6bMmLNgyYo1G7bs2HPgyIkzF67cuPPg
yYs3H778GPzZP0NGjJkwZcacBUtWrNmwZceeA0dOnLlw5cadB09evPnw5cfgL/4ZMmLMhCkz5ixYsmLNhi079hw4cuLMhSs37jx4
8uLNhy8/Bn/1z5ARYyZMmTFnwZIVazZs2bHnwJETZy5cuXHnwZMXbz58+TH4m3+GjBgzYcqMOQuWrFizYcuOPQeOnDhz4cqNOw+e
vHjz4cuPwd/9M2TEmAlTZsxZsGTFmg1bduw5cOTEmQtXbtx58OTFmw9ffgz+4Z8hI8ZMmDJjzoIlK9Zs2LJjz4EjJ85cuHLjzoMn
L958+PJj8E//DBkxZsKUGXMWLFmxZsOWHXsOHDlx5sKVG3cePHnx5sOXH4N/+WfIiDETpsyYs2DJijUbtuzYc+DIiTMXrty48+DJ
izcfvvwY/Ns/Q0aMmTBlxpwFS1as2bBlx54DR06cuXDlxp0HT168+fDlx/8AE4BF/w=="""), torch.full([1216], 2.0, dtype=torch.bfloat16)).double()
got = got.double()
wrong = ~torch.isclose(got, expected, rtol=0, atol=0, equal_nan=True)
if wrong.any():
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
    raise SystemExit(f"FAULT: {count}; at {list(at)} got {got[at]:.10g}, expected {expected[at]:.10g}")
print("The fault did not show.")

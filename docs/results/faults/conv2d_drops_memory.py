# A fault that opvary found.
#
# ttnn.conv2d(input_tensor=bfloat16[1, 4, 4, 32] layout=row_major, weight_tensor=bfloat16[32, 32, 3, 3]
#   layout=row_major memory=host, in_channels=32, out_channels=32, batch_size=1, input_height=4,
#   input_width=4, kernel_size=[3, 3], padding=[1, 1], bias_tensor=bfloat16[1, 1, 1, 32] layout=row_major
#   memory=host, conv_config=Conv2dConfig(shard_layout=HEIGHT_SHARDED), memory_config=l1)
# wrong: the output's memory is dram, but the call asked for l1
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

from statistics import NormalDist

import torch
import ttnn


def draw(count, state, step):
    """PCG64. torch's own random numbers differ between machines."""
    for _ in range(count):
        state = (state * 0x2360ED051FC65DA44385DF649FCCF645 + step) % 2**128
        word, turn = (state >> 64 ^ state) % 2**64, state >> 122
        yield (word >> turn | word << 64 - turn) % 2**64


def levels(count, *seed):
    words = draw(-(-count // 4), *seed)
    return torch.tensor([word >> shift & 65535 for word in words for shift in (0, 16, 32, 48)][:count])


def normal(mean, std, count, *seed):
    half = [round(NormalDist().inv_cdf((level + 0.5) / 65536) * 2**26) / 2**26 for level in range(32768)]
    table = torch.tensor(half + [-value for value in reversed(half)], dtype=torch.float64)
    return mean + std * table[levels(count, *seed)]


in_input_tensor = normal(0, 1, 512, 0xd988b47a0d5d2344911dab7a0ceb1d5e, 0x2ee7b9833c3cf60b26b34aebb0ab2921).to(torch.bfloat16).reshape([1, 4, 4, 32])
in_weight_tensor = normal(0, 1, 9216, 0xab95615b0d32ba1297aae4196b2edcbe, 0x1d5a2615775d01d454bb045d290c8a2b).to(torch.bfloat16).reshape([32, 32, 3, 3])
in_bias_tensor = normal(0, 1, 32, 0x763626cddbd763fd9f3481d942ee7c89, 0x4583b0cc438bf122d0368e3e346c3b47).to(torch.bfloat16).reshape([1, 1, 1, 32])

device = ttnn.open_device(device_id=0, l1_small_size=32768)
try:
    tt_input_tensor = ttnn.from_torch(
        in_input_tensor, dtype=ttnn.bfloat16, layout=ttnn.ROW_MAJOR_LAYOUT, device=device,
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
    )
    tt_weight_tensor = ttnn.from_torch(in_weight_tensor, dtype=ttnn.bfloat16, layout=ttnn.ROW_MAJOR_LAYOUT)
    tt_bias_tensor = ttnn.from_torch(in_bias_tensor, dtype=ttnn.bfloat16, layout=ttnn.ROW_MAJOR_LAYOUT)
    y = ttnn.conv2d(
        input_tensor=tt_input_tensor, weight_tensor=tt_weight_tensor, device=device, in_channels=32,
        out_channels=32, batch_size=1, input_height=4, input_width=4, kernel_size=[3, 3], padding=[1, 1],
        bias_tensor=tt_bias_tensor,
        conv_config=ttnn.Conv2dConfig(shard_layout=ttnn.TensorMemoryLayout.HEIGHT_SHARDED),
        memory_config=ttnn.L1_MEMORY_CONFIG,
    )
    is_faulty = y.memory_config() == ttnn.DRAM_MEMORY_CONFIG
finally:
    ttnn.close_device(device)

if is_faulty:
    raise SystemExit("FAULT: the output's memory is dram, but the call asked for l1")
print("The fault did not show.")

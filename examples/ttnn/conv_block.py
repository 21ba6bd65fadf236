"""A residual block of two height-sharded convolutions, then pooling, written in ttnn by hand.

opvary capture ttnn:examples/ttnn/conv_block.py:run -o conv_block.json
"""

import torch
import ttnn

SIZE, CHANNELS = 16, 32


class Convolution:
    """A 3x3 convolution. After its first call, it reuses the weights that ttnn prepared on the device."""

    def __init__(self, device, activation=None):
        self.device = device
        self.weight = ttnn.from_torch(torch.randn(CHANNELS, CHANNELS, 3, 3) / 17, dtype=ttnn.bfloat16)
        self.bias = ttnn.from_torch(torch.randn(1, 1, 1, CHANNELS), dtype=ttnn.bfloat16)
        self.config = ttnn.Conv2dConfig(
            weights_dtype=ttnn.bfloat16,
            activation=activation,
            shard_layout=ttnn.TensorMemoryLayout.HEIGHT_SHARDED,
        )

    def __call__(self, x):
        y, (self.weight, self.bias) = ttnn.conv2d(
            input_tensor=x,
            weight_tensor=self.weight,
            bias_tensor=self.bias,
            device=self.device,
            in_channels=CHANNELS,
            out_channels=CHANNELS,
            batch_size=1,
            input_height=SIZE,
            input_width=SIZE,
            kernel_size=(3, 3),
            padding=(1, 1),
            conv_config=self.config,
            compute_config=ttnn.init_device_compute_kernel_config(
                self.device.arch(), math_fidelity=ttnn.MathFidelity.HiFi4, fp32_dest_acc_en=True
            ),
            return_weights_and_bias=True,
        )
        return y


def run(device, images=2):
    relu = ttnn.UnaryWithParam(ttnn.UnaryOpType.RELU)
    first, second = Convolution(device, relu), Convolution(device)
    for _ in range(images):
        image = torch.randn(1, 1, SIZE * SIZE, CHANNELS)
        x = ttnn.from_torch(image, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        y = second(first(x))
        y = ttnn.add_(y, ttnn.to_memory_config(x, y.memory_config()), activations=[relu])
        pooled = ttnn.max_pool2d(
            y,
            batch_size=1,
            input_h=SIZE,
            input_w=SIZE,
            channels=CHANNELS,
            kernel_size=[2, 2],
            stride=[2, 2],
            padding=[0, 0],
            dilation=[1, 1],
        )
    return ttnn.to_torch(ttnn.sharded_to_interleaved(pooled))

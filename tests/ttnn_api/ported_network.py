"""A small image-and-text classifier, ported to ttnn as people do it: aliases, operators, methods and all."""

import torch
import ttnn
from ttnn import layer_norm as imported_early

WIDTH, HEADS, TOKENS, CLASSES = 64, 2, 32, 40


class Network:
    def __init__(self, device):
        self.device = device
        self.stem = ttnn.from_torch(torch.randn(WIDTH, 8, 4, 4) / 11, dtype=ttnn.bfloat16)
        self.words = self.put(torch.randn(100, WIDTH), layout=ttnn.ROW_MAJOR_LAYOUT)
        self.scale, self.shift = self.put(torch.ones(1, WIDTH)), self.put(torch.zeros(1, WIDTH))
        self.qkv, self.qkv_bias = (
            self.put(torch.randn(WIDTH, 3 * WIDTH) / 8),
            self.put(torch.randn(1, 3 * WIDTH)),
        )
        self.wide = self.put(torch.randn(WIDTH, 128) / 8, dtype=ttnn.bfloat8_b)
        self.narrow = self.put(torch.randn(128, WIDTH) / 11, dtype=ttnn.bfloat8_b)
        self.head = self.put(torch.randn(CLASSES, WIDTH) / 8)

    def put(self, values, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT):
        return ttnn.to_device(ttnn.from_torch(values, dtype=dtype, layout=layout), self.device)

    def patches(self, image):
        x = ttnn.permute(self.put(image, layout=ttnn.ROW_MAJOR_LAYOUT), (0, 2, 3, 1))
        x = ttnn.pad(x, [(0, 0), (0, 0), (0, 0), (0, 5)], 0)
        x, (height, width) = ttnn.conv2d(
            input_tensor=x,
            weight_tensor=self.stem,
            device=self.device,
            in_channels=8,
            out_channels=WIDTH,
            batch_size=1,
            input_height=16,
            input_width=32,
            kernel_size=(4, 4),
            stride=(4, 4),
            conv_config=ttnn.Conv2dConfig(deallocate_activation=True),
            return_output_dim=True,
        )
        return ttnn.reshape(ttnn.to_memory_config(x, ttnn.L1_MEMORY_CONFIG), (1, height * width, -1))

    def block(self, x):
        normed = imported_early(x, weight=self.scale, bias=self.shift, epsilon=1e-6)
        qkv = ttnn.linear(normed, self.qkv, bias=self.qkv_bias, memory_config=ttnn.L1_MEMORY_CONFIG)
        q, k, v = ttnn.transformer.split_query_key_value_and_split_heads(qkv, num_heads=HEADS)
        ttnn.deallocate(qkv)
        scores = ttnn.softmax_in_place((q @ k) * (WIDTH // HEADS) ** -0.5)
        x = x + ttnn.transformer.concatenate_heads(scores @ v)
        hidden = ttnn.linear(x, self.wide, activation="gelu", dtype=ttnn.bfloat8_b)
        ttnn.add(x, ttnn.matmul(hidden, self.narrow, dtype=ttnn.bfloat16), output_tensor=x)
        return x

    def __call__(self, image, tokens):
        ids = ttnn.from_torch(tokens, dtype=ttnn.uint32).to(self.device)
        text = ttnn.embedding(ids, self.words, layout=ttnn.TILE_LAYOUT)
        x = ttnn.concat([self.patches(image), text], dim=1)
        for _ in range(2):
            x = self.block(x)
        pooled = ttnn.mean(x, dim=1, keepdim=True) - x[:, :1, ...]
        logits = ttnn.linear(ttnn.mul(pooled, pooled), self.head, transpose_b=True).reshape(
            (1, 1, 1, CLASSES)
        )
        best = ttnn.argmax(ttnn.untilize(logits), dim=-1)
        return ttnn.to_torch(ttnn.embedding(best, self.words))


def run(device):
    return Network(device)(torch.randn(1, 3, 16, 32), torch.arange(TOKENS)[None] * 3)


if __name__ == "__main__":
    opened = ttnn.open_device(device_id=0, l1_small_size=8192)
    run(opened)
    ttnn.close_device(opened)

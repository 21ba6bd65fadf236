"""Small models, as a user would write them for `opvary impact`."""

import torch
from torch import nn


def _seeded(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return y.relu_()


class Convnet(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.stem = nn.Conv2d(32, width, 3, padding=1)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, 64)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x).relu()).mean((2, 3)))


def convnet():
    return Convnet(), _seeded(4, 32, 8, 8)


def images():
    return [_seeded(4, 32, 8, 8, seed=seed) for seed in range(3)]


def transformer():
    layer = nn.TransformerEncoderLayer(64, 2, 128, activation="gelu", batch_first=True, norm_first=True)
    body = nn.TransformerEncoder(layer, 2, nn.LayerNorm(64), enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(96, 64), body, nn.Linear(64, 96)), torch.arange(32)[None] * 37 % 96


def perceptron():
    layers = [nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 32), nn.Tanh(), nn.Linear(32, 32)]
    return nn.Sequential(*layers), _seeded(8, 64)


def vectors():
    return [_seeded(8, 64, seed=seed) for seed in range(3)]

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


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def rectifier():
    layers = [nn.Linear(512, 512, bias=False), nn.ReLU(), nn.Linear(512, 32, bias=False)]
    return nn.Sequential(*layers), _seeded(8, 512)


def loud_middle():
    """Return a model in which only the second tanh meets a value beyond 20."""
    layers = [
        nn.Linear(64, 32),
        nn.Tanh(),
        Lambda(lambda x: x * 100),
        nn.Tanh(),
        nn.Linear(32, 32),
        nn.Tanh(),
    ]
    return nn.Sequential(*layers), _seeded(8, 64)


class Aliasing(nn.Module):
    """Its values are small integers, so any error is one of meaning."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(6, 8))

    def forward(self, x):
        whole = x.clone()
        left, right = whole.split(4, 1)
        left.add_(right)
        whole.t()[::2].mul_(2)
        x.sub_(1)
        self.cache[1:5] += whole
        if whole.amax().item() > 3:
            torch.add(x, whole, out=whole)
        return whole, right, self.cache, x[:1].expand(3, 8), whole.as_strided((2, 2), (9, 1), 3)


def aliasing():
    return Aliasing(), torch.arange(32.0).view(4, 8) % 7


def inverting():
    return nn.Sequential(nn.Linear(8, 8), Lambda(torch.linalg.matrix_exp)), _seeded(8, 8)


def only_on_host():
    return Lambda(torch.linalg.matrix_exp), _seeded(8, 8)


def noisy_features():
    return Lambda(lambda x: {"features": x + torch.rand_like(x)}), _seeded(8, 8)


def silent():
    return Lambda(lambda x: None), _seeded(1)


def near_tie():
    """Return a model whose two largest scores are equal in bfloat16."""
    return nn.ReLU(), torch.tensor([[0.5, 1.0, 1.003, 0.25]])


def near_tie_label():
    return Lambda(lambda x: x.relu().argmax(-1)), near_tie()[1]


def token_ids():
    embedding = nn.Embedding(41000, 2)
    model = Lambda(lambda ids: (embedding(ids.view(2, 2)), ids * 1.0))
    return model, torch.tensor([40961, 40962, 40963, 40964])


def preallocating():
    return Lambda(lambda x: torch.empty(8, 8).copy_(x)), _seeded(8, 8)

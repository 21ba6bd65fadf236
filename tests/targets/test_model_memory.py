"""Tile padding and buffer addresses on the `model` target. The expected values were read from ttnn on `sim`."""

import math
import random

import pytest
import torch

from opvary.targets import model
from opvary.targets.model.allocator import Allocator

ttnn = model.build()
DEVICE = ttnn.open_device()


def upload(shape=(40, 40), padding=7.0):
    tensor = ttnn.from_torch(torch.ones(shape), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=DEVICE)
    return ttnn.fill_implicit_tile_padding(tensor, padding)


def in_tiles(tensor):
    return tensor.cpu().to_torch_with_padded_shape().unique().tolist()


@pytest.mark.parametrize(
    ("function", "logical", "padded"),
    [
        (lambda x: ttnn.reshape(x, x.padded_shape), [1, 7], [1, 7]),
        (lambda x: x.reshape(x.padded_shape), [1, 7], [1, 7]),
        (lambda x: ttnn.slice(x, [0, 0], [64, 64]), [1, 7], [1, 7]),
        (lambda x: ttnn.untilize_with_unpadding(x, [47, 47]), [1, 7], [1, 7]),
        (lambda x: ttnn.slice(x, [0, 0], [20, 20]), [1], [1]),
        (lambda x: ttnn.pad(x, [(0, 0), (0, 8)], 3.0), [1, 3], [1, 3]),
        (lambda x: ttnn.transpose(x, 0, 1), [1], [1, 7]),
        (lambda x: ttnn.full_like(x, 3.0), [3], [3]),
        (lambda x: ttnn.add(x, x), [2], [2, 14]),
        (ttnn.untilize, [1], [1]),
    ],
)
def test_padding_shows_where_it_does_in_ttnn(function, logical, padded):
    result = function(upload())
    assert (ttnn.to_torch(result).unique().tolist(), in_tiles(result)) == (logical, padded)


def test_an_elementwise_op_dirties_clean_padding_and_a_sum_ignores_it():
    result = ttnn.reciprocal(upload(padding=0.0))
    assert in_tiles(result) == [1, math.inf]
    assert ttnn.to_torch(ttnn.sum(result, -1)).unique().tolist() == [40]


def test_a_freed_address_is_used_again():
    first, second, third = upload(), upload(), upload()
    addresses = [tensor.buffer_address() for tensor in (first, second, third)]
    assert len(set(addresses)) == 3
    del second
    second = upload()
    ttnn.deallocate(third)
    assert [tensor.buffer_address() for tensor in (first, second, upload())] == addresses


def test_a_copy_from_the_host_writes_in_place():
    tensor = upload()
    view, address = ttnn.unsqueeze(tensor, 0), tensor.buffer_address()
    host = ttnn.from_torch(torch.full((40, 40), 2.0), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT)
    ttnn.copy_host_to_device_tensor(host, tensor)
    assert (in_tiles(view), tensor.buffer_address()) == ([0, 2], address)


def test_live_blocks_never_overlap_and_freed_ones_merge():
    allocator, generator, live = Allocator(), random.Random(0), []
    live.append(lowest := allocator.allocate(1))
    for _ in range(500):
        if live and generator.random() < 0.45:
            allocator.release(live.pop(generator.randrange(len(live))))
        else:
            block = allocator.allocate(generator.randrange(1000))
            assert all(block.stop <= other.start or other.stop <= block.start for other in live)
            live.append(block)
    for block in live:
        allocator.release(block)
    assert allocator.allocate(10**9).start == lowest.start

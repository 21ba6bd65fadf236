"""The CPU kernels of GPU-only ops, against torch's other implementations of the same functions."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import opvary.ops.aten.cpu_kernels  # noqa: F401

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("bias", [True, False])
def test_the_fused_cell_is_an_lstm_cell(bias):
    cell, x, (h, c) = torch.nn.LSTMCell(5, 7, bias), torch.randn(3, 5), torch.randn(2, 3, 7)
    biases = (cell.bias_ih, cell.bias_hh) if bias else ()
    with torch.no_grad():
        *state, gates = aten._thnn_fused_lstm_cell(x @ cell.weight_ih.T, h @ cell.weight_hh.T, c, *biases)
        assert_close(tuple(state), cell(x, (h, c)))
    assert_close(gates[:, 21:] * state[1].tanh(), state[0])


def test_cudnns_batch_norm_and_its_gradients():
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 4, 5), (3,), (3,)))
    expected, gradient = functional.batch_norm(x, None, None, weight, bias, True), torch.randn(x.shape)
    with torch.no_grad():
        y, mean, rstd, reserve = aten.cudnn_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
        gradients = aten.cudnn_batch_norm_backward(x, gradient, weight, None, None, mean, rstd, 1e-5, reserve)
    assert_close(y, expected)
    assert_close(gradients, torch.autograd.grad(expected, (x, weight, bias), gradient))


def test_in_flash_attention_the_last_query_sees_every_key():
    query, key, value = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)
    seen = torch.ones(3, 5, dtype=torch.bool).tril(2)
    got = aten._scaled_dot_product_flash_attention(query, key, value, 0.0, True)[0]
    assert_close(got, functional.scaled_dot_product_attention(query, key, value, seen))

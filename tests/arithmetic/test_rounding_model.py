"""The arithmetic model, against a slow implementation of the same method and against torch."""

import math

import pytest
import torch

from opvary.arithmetic import matrix_unit
from opvary.arithmetic.convolution import Convolution
from opvary.arithmetic.matmul import matmul, tiles_per_block
from opvary.arithmetic.matrix_unit import rounded_sum
from opvary.arithmetic.prediction import predict
from opvary.ops.compute import Compute
from opvary.ops.table import default_compute

EXACT = Compute(fp32_accumulate=True)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def gain(got, expected):
    return float((got.double() * expected).sum() / expected.square().sum())


def cut(value, bits, rounding):
    """Round `value` to `bits` of mantissa."""
    step = 2.0 ** (math.frexp(value)[1] - 1 - bits)
    return math.copysign(rounding(abs(value) / step) * step, value)


def half_away(value):
    return math.floor(value + 0.5)


def slow_dot(activations, weights, phases, block):
    high_a, high_w = (
        [cut(value, bits, math.floor) for value in row] for row, bits in ((activations, 6), (weights, 4))
    )
    low_w = [whole - high for whole, high in zip(weights, high_w, strict=True)]
    in_l1 = accumulator = 0.0
    for tile in range(len(weights) // 32):
        for part in (high_w, low_w)[:phases]:
            for lane in (32 * tile, 32 * tile + 16):
                accumulator += sum(high_a[at] * part[at] for at in range(lane, lane + 16))
                accumulator = cut(cut(accumulator, 10, half_away), 7, half_away)
        if block and (tile + 1) % block == 0:
            in_l1, accumulator = cut(in_l1 + accumulator, 7, round), 0.0
    return in_l1 + accumulator


@pytest.mark.parametrize("block", [0, 1, 2])
@pytest.mark.parametrize(("fidelity", "phases"), [("LoFi", 1), ("HiFi2", 2)])
def test_a_product_follows_the_method_bit_for_bit(fidelity, phases, block):
    left, right = normal(6, 256), normal(256, 5, seed=1)
    got = matmul(left, right, Compute(fidelity, packer_l1_accumulate=bool(block)), block)
    assert got.tolist() == [[slow_dot(a, w, phases, block) for w in right.T.tolist()] for a in left.tolist()]


def test_each_setting_moves_the_gain_of_a_long_product_its_own_way():
    left, right = normal(32, 4096), normal(4096, 32, seed=1)
    exact = left.double() @ right.double()
    assert gain(matmul(left, right, Compute()), exact) > 1.03
    assert gain(matmul(left, right, Compute(packer_l1_accumulate=True)), exact) == pytest.approx(1, abs=0.004)
    assert gain(matmul(left, right, EXACT), exact) == pytest.approx(1, abs=1e-5)
    assert gain(matmul(left, right, Compute("LoFi", fp32_accumulate=True)), exact) < 0.985


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 5, 40), (3, 40, 7)),
        ((2, 3, 5, 40), (40, 7)),
        ((5, 40), (2, 40, 7)),
        ((700, 8), (8, 600)),
        ((4, 0), (0, 3)),
    ],
)
def test_products_broadcast_as_torchs_do(left, right):
    left, right = normal(*left), normal(*right, seed=1)
    torch.testing.assert_close(matmul(left, right, EXACT), left.float() @ right.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "tiles"), [((32, 4096, 512), 2), ((32, 96, 512), 1), ((64, 4096, 64), 1), ((64, 22528, 64), 64)]
)
def test_how_many_tiles_go_to_the_packer_at_once(shape, tiles):
    assert tiles_per_block(*shape) == tiles


def test_a_sum_in_bfloat16_drifts_and_one_in_float32_does_not():
    values = normal(3, 8192, 2).abs()
    exact = values.double().sum(1, keepdim=True)
    assert gain(rounded_sum(values, [1], EXACT), exact) == pytest.approx(1, abs=1e-5)
    assert abs(gain(rounded_sum(values, [1], Compute()), exact) - 1) > 0.02


@pytest.mark.parametrize(
    ("op", "dtype", "compute"),
    [
        ("convolution", "bfloat16", Compute("HiFi4", approximate=True)),
        ("addmm", "bfloat16", Compute("HiFi2", packer_l1_accumulate=True)),
        ("mm", "bfloat8_b", Compute("LoFi", packer_l1_accumulate=True)),
        ("bmm", "float32", EXACT),
        ("sum", "bfloat16", EXACT),
        ("native_layer_norm", "bfloat16", EXACT),
        ("_softmax", "bfloat16", Compute("HiFi4", approximate=True)),
        ("_scaled_dot_product_flash_attention_for_cpu", "bfloat16", Compute("HiFi2", approximate=True)),
    ],
)
def test_defaults(op, dtype, compute):
    assert default_compute(op, dtype) == compute


def convolution(image, weight, groups=1, transposed=False, stride=1, padding=1, dilation=1, output_padding=0):
    dims, channels = len(image) - 2, weight[1] * groups if transposed else weight[0]
    return {
        "input": normal(*image),
        "weight": normal(*weight, seed=1),
        "bias": normal(channels, seed=2),
        "stride": [stride] * dims,
        "padding": [padding] * dims,
        "dilation": [dilation] * dims,
        "transposed": transposed,
        "output_padding": [output_padding] * dims,
        "groups": groups,
    }


CALLS = {
    "few channels": ("convolution", convolution((2, 3, 30, 31), (40, 3, 5, 3), stride=2)),
    "one pixel": ("convolution", convolution((1, 20, 9, 9), (6, 20, 1, 1), padding=0)),
    "depthwise": ("convolution", convolution((2, 24, 20, 20), (48, 1, 3, 3), groups=24, dilation=2)),
    "grouped": ("convolution", convolution((1, 120, 20, 20), (66, 40, 3, 3), groups=3)),
    "small groups": ("convolution", convolution((1, 24, 9, 9), (12, 4, 3, 3), groups=6)),
    "1-D": ("convolution", convolution((2, 10, 50), (7, 10, 4), stride=3, dilation=2)),
    "transposed": ("convolution", convolution((2, 12, 7, 8), (12, 5, 3, 4), 2, True, 2, output_padding=1)),
    "1-D transposed": ("convolution", convolution((1, 6, 9), (6, 4, 2), 1, True, 3, padding=2)),
    "mm": ("mm", {"self": normal(300, 40), "mat2": normal(40, 70, seed=1)}),
    "bmm": ("bmm", {"self": normal(20, 33, 40), "mat2": normal(20, 40, 50, seed=1)}),
    "addmm": (
        "addmm",
        {"self": normal(70), "mat1": normal(9, 40), "mat2": normal(40, 70), "beta": 2, "alpha": 0.5},
    ),
}


@pytest.mark.parametrize("compute", [EXACT, Compute()], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", CALLS)
def test_a_prediction_is_a_sample_of_the_right_outputs(name, compute):
    op, args = CALLS[name]
    wide = {key: value.double() if isinstance(value, torch.Tensor) else value for key, value in args.items()}
    expected = getattr(torch.ops.aten, op).default(**wide).flatten()
    prediction = predict(op, args, compute)
    assert len(prediction.places.unique()) == len(prediction.values) >= min(len(expected), 4096)
    error = (prediction.values - expected[prediction.places]).norm() / expected[prediction.places].norm()
    assert error < (0.003 if compute.fp32_accumulate else 0.025)


@pytest.mark.parametrize(
    ("channels", "outputs", "size", "window", "has_bias", "on_sim"),
    [
        (512, 512, 7, 3, False, (1.0042, 0.0118)),
        (256, 64, 4, 3, True, (1.0035, 0.0095)),
        (128, 128, 16, 3, True, (1.0014, 0.0077)),
        (1024, 256, 14, 1, False, (1.0017, 0.0086)),
    ],
)
def test_packer_accumulation_helps_a_convolution_as_on_the_simulator(
    channels, outputs, size, window, has_bias, on_sim
):
    args = convolution((1, channels, size, size), (outputs, channels, window, window), padding=window // 2)
    args["bias"] = args["bias"] if has_bias else None
    prediction = predict("convolution", args, Compute(packer_l1_accumulate=True), anywhere=True)
    wide = {name: value.float() if torch.is_tensor(value) else value for name, value in args.items()}
    expected = torch.convolution(**wide).flatten()[prediction.places]
    assert gain(prediction.values, expected) == pytest.approx(on_sim[0], abs=0.002)
    assert (prediction.values - expected).norm() / expected.norm() == pytest.approx(on_sim[1], rel=0.15)


def test_packer_accumulation_is_not_predicted_to_fix_a_sum_whose_offset_fails_on_the_simulator():
    args = convolution((1, 1024, 19, 19), (24, 1024, 3, 3))
    assert predict("convolution", args, Compute(packer_l1_accumulate=True), anywhere=True) is None
    assert predict("convolution", args, Compute(fp32_accumulate=True), anywhere=True) is not None


def test_nothing_is_predicted_where_the_model_is_not_known_to_hold():
    assert predict("convolution", convolution((1, 4, 4, 4, 4), (4, 4, 3, 3, 3)), Compute()) is None
    assert predict(*CALLS["grouped"], Compute(packer_l1_accumulate=True)) is None
    assert predict("convolution", convolution((1, 8, 20), (8, 1, 5), groups=8), Compute()) is None
    assert predict("convolution", convolution((1, 256, 8, 8), (32, 256, 7, 7)), Compute()) is None
    assert predict("convolution", convolution((1, 3, 64, 64), (32, 3, 11, 11)), Compute()) is None
    on_a_grid = {"self": normal(64, 8192), "mat2": normal(8192, 64)}
    assert predict("mm", on_a_grid, default_compute("mm", "bfloat16")) is None
    assert predict("mm", {"self": normal(4, 4), "mat2": normal(4, 4).float()}, Compute()) is None
    assert predict("sum", {"self": normal(4, 4)}, Compute()) is None


def test_the_bits_do_not_depend_on_the_number_of_threads(monkeypatch):
    image, weight = normal(1, 40, 40, 32), normal(300, 32, 3, 3, seed=1)
    convolution = Convolution.of(image, weight, None, (1, 1), (1, 1, 1, 1), (1, 1), 1)
    outputs = []
    for count in (1, 3):
        monkeypatch.setattr(matrix_unit, "_count", count)
        convolved = convolution.at(torch.arange(1600), torch.arange(300), Compute())
        outputs.append((convolved, matmul(normal(2000, 64), normal(64, 300), Compute())))
    assert all(map(torch.equal, *outputs))
    expected = torch.conv2d(image.permute(0, 3, 1, 2).double(), weight.double(), padding=1)
    assert gain(outputs[1][0], expected[0].flatten(1).T) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("compute", [Compute(), Compute(fidelity="HiFi2"), EXACT])
def test_an_infinite_term_gives_an_infinite_sum_as_on_the_simulator(compute):
    left, right = torch.ones(4, 64), torch.ones(64, 32)
    left[:3, 0] = torch.tensor([math.inf, -math.inf, math.nan])
    expected = left @ right
    dense = matrix_unit.product(left, matrix_unit.Weights(right), compute)
    diagonal = matrix_unit.diagonal_product(
        left.T[..., None].expand(-1, -1, 32), matrix_unit.Weights(right), compute
    )
    for got in (dense, diagonal):
        torch.testing.assert_close(got, expected, equal_nan=True)

"""Comparing ports on the `model` target with their torch references."""

import inspect
import pickle

import pytest
import torch
from torch.nn import functional

from opvary.programs.live import replay
from opvary.programs.live.fingerprints import ValueIndex
from opvary.programs.live.listener import LiveListener, new_reference_recorder
from opvary.programs.live.matching import NO_REFERENCE, compare
from opvary.targets import model

ROWS, WIDTH, HEADS = 12, 32, 2
HEAD = WIDTH // HEADS


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH, eps=1e-3)
        self.q, self.k, self.v, self.out = (torch.nn.Linear(WIDTH, WIDTH) for _ in range(4))
        for parameter in self.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)

    def forward(self, x):
        normed = self.norm(x)
        heads = (part(normed).view(1, ROWS, HEADS, HEAD).transpose(1, 2) for part in (self.q, self.k, self.v))
        joined = functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape)
        output = functional.gelu(self.out(joined))
        output += x
        return output


def port(ttnn, block, x, change):
    """Run the block with one change. A comment names the changes for which its line is to blame."""
    device = ttnn.open_device(device_id=0)

    def upload(values, dtype=ttnn.bfloat16):
        return ttnn.from_torch(values, dtype=dtype, layout=ttnn.TILE_LAYOUT, device=device)

    def heads(x, linear, factor=1):
        bias = None if change == "no_bias" else upload(linear.bias[None] * factor)
        y = ttnn.linear(x, upload(linear.weight.T * factor), bias=bias)  # no_bias
        if change == "reshaped":
            return ttnn.reshape(y, (1, HEADS, ROWS, HEAD))  # reshaped
        return ttnn.permute(ttnn.reshape(y, (1, ROWS, HEADS, HEAD)), (0, 2, 1, 3))

    x = upload(x)
    affine = {"weight": upload(block.norm.weight[None]), "bias": upload(block.norm.bias[None])}
    normed = ttnn.layer_norm(x, epsilon=1e-5 if change == "epsilon" else 1e-3, **affine)  # epsilon
    q = heads(normed, block.q, HEAD**-0.5 if change == "folded_scale" else 1)
    scores = ttnn.matmul(q, ttnn.permute(heads(normed, block.k), (0, 1, 3, 2)))
    if change != "folded_scale":
        scores = ttnn.multiply(scores, (WIDTH if change == "scale" else HEAD) ** -0.5)  # scale
    attended = ttnn.matmul(ttnn.softmax(scores, dim=-1), heads(normed, block.v))
    joined = ttnn.reshape(ttnn.permute(attended, (0, 2, 1, 3)), (1, ROWS, WIDTH))
    weights = {"transposed": block.out.weight, "other_weight": block.v.weight.T}
    weight = weights.get(change, block.out.weight.T)
    weight = upload(weight, ttnn.bfloat8_b if change == "bfloat8" else ttnn.bfloat16)
    y = ttnn.linear(joined, weight, bias=upload(block.out.bias[None]))  # transposed other_weight
    if change == "on_host":
        y = upload(functional.gelu(ttnn.to_torch(y)))
    else:
        y = ttnn.silu(y) if change == "activation" else ttnn.gelu(y)  # activation
    return ttnn.to_torch(ttnn.add(x, y))


def line_of(change):
    lines, first = inspect.getsourcelines(port)
    return next(
        first + offset for offset, line in enumerate(lines) if change in line.partition("# ")[2].split()
    )


@pytest.fixture(scope="module")
def ttnn():
    return model.build()


@pytest.fixture
def compared(ttnn, tmp_path):
    def run(program):
        torch.manual_seed(0)
        store, recorder = new_reference_recorder(tmp_path)
        with recorder, LiveListener(ttnn, tmp_path, reference=(store, recorder)) as listener, torch.no_grad():
            program(Block().eval(), 0.1 * torch.randn(1, ROWS, WIDTH))
        return compare(listener.trace(), pickle.loads(pickle.dumps(recorder.finish())))

    return run


@pytest.mark.parametrize(
    ("change", "module", "cause"),
    [
        ("transposed", "out", "is transposed"),
        ("other_weight", "out", "off the operand of aten.addmm in out"),
        ("epsilon", "norm", "`epsilon` is 1e-05, and it matches with 0.001"),
        ("activation", "Block", "activation is gelu"),
        ("scale", "Block", "it matches with 0.25"),
        ("no_bias", "q", "the bias is missing"),
        ("reshaped", "q", "in another order"),
    ],
)
def test_a_mistake_is_blamed_on_its_line_with_its_cause(ttnn, compared, change, module, cause):
    culprit = compared(lambda block, x: (port(ttnn, block, x, change), block(x))).culprit
    assert (culprit.kind, culprit.call.line) == ("diverges", line_of(change))
    assert culprit.details["module"] == module
    assert cause in culprit.details["cause"]
    assert culprit.details["error_after"] > culprit.details["error_before"]


@pytest.mark.parametrize("change", [None, "folded_scale", "on_host", "bfloat8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_port_has_no_culprit(ttnn, compared, change, dtype):
    comparison = compared(
        lambda block, x: (block.to(dtype)(x.to(dtype)), port(ttnn, block, x.to(dtype), change))
    )
    assert (comparison.culprit, comparison.has_reference) == (None, True)
    assert comparison.lines[0] == "The port computes what its torch reference does."


def test_the_shares_of_the_rounding_error_add_up(ttnn, compared):
    ranked = compared(lambda block, x: (port(ttnn, block, x, None), block(x))).fields["accuracy"]
    assert 0.8 < sum(line["share"] for line in ranked) < 1.2


def test_a_warm_up_on_other_values_is_not_a_divergence(ttnn, compared):
    def program(block, x):
        port(ttnn, block, torch.randn_like(x), None)
        port(ttnn, block, x, None)
        block(block(x))

    comparison = compared(program)
    assert comparison.culprit is None
    assert "nothing to compare the others with" in comparison.lines[0]


def test_preparing_weights_is_not_a_reference(ttnn, compared):
    comparison = compared(lambda block, x: port(ttnn, block, x, "folded_scale"))
    assert (comparison.culprit, comparison.has_reference) == (None, False)
    assert comparison.lines[0] == NO_REFERENCE


def test_comparing_the_results_does_not_hide_a_mistake(ttnn, compared):
    def program(block, x):
        got, expected = port(ttnn, block, x, "activation"), block(x)
        torch.corrcoef(torch.stack([got.flatten().float(), expected.flatten()]))

    assert compared(program).culprit.call.line == line_of("activation")


def test_values_that_do_not_fit_in_memory_go_to_disk(ttnn, compared, monkeypatch):
    monkeypatch.setattr(replay, "MEMORY_LIMIT", 0)
    culprit = compared(lambda block, x: (port(ttnn, block, x, "transposed"), block(x))).culprit
    assert culprit.call.line == line_of("transposed")


def test_a_cast_that_loses_the_answer_is_the_culprit(ttnn, compared):
    def program(block, x):
        device = ttnn.open_device(device_id=0)
        x[..., ::16] *= 100
        block.out.weight[:, ::16] /= 100
        operands = (x, block.out.weight.T)
        a, b = (
            ttnn.from_torch(t, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device) for t in operands
        )
        ttnn.to_torch(ttnn.matmul(ttnn.typecast(a, ttnn.bfloat8_b), b))
        torch.matmul(*operands)

    culprit = compared(program).culprit
    assert culprit.call.op == "ttnn.typecast"
    assert "with bfloat16" in culprit.details["cause"]


@pytest.mark.parametrize(
    "layout",
    [
        lambda image: image.permute(0, 2, 3, 1).reshape(1, 1, -1, 24),
        lambda image: functional.pad(image.permute(0, 2, 3, 1), (0, 8)),
        lambda image: image[1, :, 2, 3][None],
    ],
    ids=["flattened", "padded", "one pixel"],
)
def test_the_index_finds_a_tensor_in_another_layout(layout):
    images = torch.randn(20, 2, 24, 5, 5, generator=torch.Generator().manual_seed(0))
    values = [replay.Value(image) for image in images]
    index = ValueIndex(values)
    assert index.find(layout(images[7]), 2**-8).values == [values[7]]
    assert index.find(layout(images[7] + 0.05 * images[8]), 2**-8) is None

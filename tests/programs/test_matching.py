"""Comparing ports on the `model` target with their torch references."""

import contextlib
import inspect
import pickle
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

import opvary
from opvary.programs.live import replay
from opvary.programs.live.fingerprints import ValueIndex, is_chance_match
from opvary.programs.live.graph import Value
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
    k = heads(normed, block.k)
    if change == "swapped":
        q, k = k, q
    scores = ttnn.matmul(q, ttnn.permute(k, (0, 1, 3, 2)))  # swapped
    if change != "folded_scale":
        scores = ttnn.multiply(scores, (WIDTH if change == "scale" else HEAD) ** -0.5)  # scale
    weights = ttnn.softmax(scores, dim=-2 if change == "dim" else -1)  # dim
    attended = ttnn.matmul(weights, heads(normed, block.v))
    joined = ttnn.reshape(ttnn.permute(attended, (0, 2, 1, 3)), (1, ROWS, WIDTH))
    weights = {"transposed": block.out.weight, "other_weight": block.v.weight.T}
    weight = weights.get(change, block.out.weight.T)
    weight = upload(weight, ttnn.bfloat8_b if change == "bfloat8" else ttnn.bfloat16)
    y = ttnn.linear(joined, weight, bias=upload(block.out.bias[None]))  # transposed other_weight
    if change == "on_host":
        y = upload(functional.gelu(ttnn.to_torch(y)))
    else:
        activation = {"activation": ttnn.silu, "relu": ttnn.relu}.get(change, ttnn.gelu)
        y = activation(y)  # activation relu no_residual
    if change != "no_residual":
        y = ttnn.add(normed if change == "other_residual" else x, y)  # other_residual
    if change in ("one_step_more", "softmax"):
        y = ttnn.softmax(y, dim=-1) if change == "softmax" else ttnn.multiply(y, 2.0)  # one_step_more
    return ttnn.to_torch(y)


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
        ("relu", "Block", "activation is gelu"),
        ("no_residual", "Block", "the reference goes on with aten.add_"),
        ("other_residual", "Block", "`input_tensor_a` is not the tensor that aten.add_"),
        ("one_step_more", "Block", "the reference ends before this call"),
        ("scale", "Block", "it matches with 0.25"),
        ("no_bias", "q", "the bias is missing"),
        ("reshaped", "q", "in another order"),
        ("swapped", "Block", "as when the two operands are swapped"),
        ("dim", "Block", "`dim` is -2, and it matches with -1"),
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


def test_a_cast_of_the_input_that_both_sides_take_is_no_error(ttnn, compared):
    def program(block, _):
        x = torch.randn(32, 32).bfloat16()
        on_device = ttnn.from_torch(x, layout=ttnn.TILE_LAYOUT, device=ttnn.open_device(device_id=0))
        ttnn.to_torch(ttnn.neg(on_device)), -x

    comparison = compared(program)
    assert (comparison.has_reference, comparison.fields["accuracy"]) == (True, [])


def test_a_warm_up_on_other_values_is_not_a_divergence(ttnn, compared):
    def program(block, x):
        port(ttnn, block, torch.randn_like(x), None)
        port(ttnn, block, x, None)
        block(block(x))

    comparison = compared(program)
    assert (comparison.culprit, comparison.gap) == (None, None)
    assert "nothing to compare the others with" in comparison.lines[0]


def test_a_mistake_is_found_after_more_warm_ups_than_are_followed(ttnn, compared):
    def program(block, x):
        device = ttnn.open_device(device_id=0)
        for values in [*(torch.randn_like(x) for _ in range(20)), x]:
            a, b = (
                ttnn.from_torch(t, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
                for t in (values, block.out.weight)
            )
            ttnn.to_torch(ttnn.matmul(a, b))
        x @ block.out.weight.T

    assert "is transposed" in compared(program).culprit.details["cause"]


def test_a_float64_reference_gives_the_same_cause(ttnn, compared):
    def program(block, x):
        port(ttnn, block, x, "other_weight")
        block.double()(x.double())

    assert "off the operand of aten.addmm in out" in compared(program).culprit.details["cause"]


@pytest.mark.parametrize(
    ("change", "tail"),
    [
        ("softmax", lambda block, expected: expected.argmax(-1)),
        (None, lambda block, expected: (expected.softmax(-1), expected.abs())),
        (None, lambda block, expected: block(expected)),
    ],
    ids=["probabilities in the port", "display of the reference", "more layers in the reference"],
)
def test_either_side_may_have_a_tail_of_its_own(ttnn, compared, change, tail):
    comparison = compared(lambda block, x: (port(ttnn, block, x, change), tail(block, block(x))))
    assert (comparison.culprit, comparison.gap, comparison.has_reference) == (None, None, True)
    assert "agrees_up_to" in comparison.fields


def test_a_port_that_matches_nothing_in_its_reference_is_not_cleared(ttnn, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ttnn", ttnn)
    torch.manual_seed(0)
    block = Block().eval()
    with pytest.raises(AssertionError, match="nothing matches"), opvary.check() as report, torch.no_grad():
        port(ttnn, block, torch.randn(1, ROWS, WIDTH), None)
        block(torch.randn(1, ROWS, WIDTH))
    assert report.answer["unmatched_from"]["line"] == line_of("epsilon")
    assert "nothing matches its torch reference" in report.answer["partial"]
    assert "Nothing blocks" not in str(report)


def stack_port(ttnn, stack, x, layers, tail):
    device = ttnn.open_device(device_id=0)

    def upload(values):
        return ttnn.from_torch(values, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)

    x = upload(x)
    for linear in stack[: 2 * layers : 2]:
        x = ttnn.tanh(ttnn.linear(x, upload(linear.weight.T), bias=upload(linear.bias[None])))
    if tail == "softmax":
        x = ttnn.softmax(x, dim=-1)
    elif tail == "head":
        x = ttnn.matmul(x, upload(torch.randn(WIDTH, WIDTH)))
    return ttnn.to_torch(x)


def numpy_pcc(got, expected):
    """Compare as tt-metal's helper does."""
    got, expected = got.float().clone(), expected.clone()
    for tensor in (got, expected):
        tensor[tensor.isnan()] = 0
    np.corrcoef(got.squeeze().detach().numpy().flatten(), np.asarray(expected).flatten())


def centred_pcc(*pair):
    got, expected = (tensor.flatten().float() - tensor.float().mean() for tensor in pair)
    float(got @ expected / (got.norm() * expected.norm()))


def allclose(got, expected):
    torch.allclose(got.float(), expected)


def return_both(got, expected):
    return got, expected


@pytest.fixture
def checked_stack(ttnn, monkeypatch, tmp_path):
    """Check a port of some of two layers. `use` gets its result, and the output of the first `compared` layers."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ttnn", ttnn)

    def program(layers, tail, use, compared):
        torch.manual_seed(0)
        x, hidden = torch.randn(ROWS, WIDTH), []
        parts = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()) for _ in range(2)]
        stack = torch.nn.Sequential(*parts[0], *parts[1])
        stack[2 * compared - 1].register_forward_hook(lambda *args: hidden.append(args[2]))
        stack(x)
        return use(stack_port(ttnn, stack, x, layers, tail), hidden.pop())

    def run(layers, tail, use, compared=2):
        with contextlib.suppress(AssertionError), opvary.check() as report, torch.no_grad():
            report.returned = program(layers, tail, use, compared)
        return report.answer

    return run


@pytest.mark.parametrize("use", [numpy_pcc, centred_pcc, allclose, return_both])
@pytest.mark.parametrize(
    ("layers", "tail", "op"),
    [(1, None, "ttnn.tanh"), (2, "softmax", "ttnn.softmax"), (2, "head", "ttnn.matmul")],
)
def test_ending_early_or_late_is_blamed_if_the_results_are_meant_to_be_equal(
    checked_stack, layers, tail, op, use
):
    assert checked_stack(layers, tail, use)["culprit"]["op"] == op


def test_a_result_that_the_module_never_returns_is_not_the_one_that_was_meant(checked_stack):
    culprit = checked_stack(1, None, lambda got, expected: None)["culprit"]
    assert culprit["cause"] == "the port stops here, and the reference goes on with aten.addmm in 2"


@pytest.mark.parametrize("use", [numpy_pcc, centred_pcc, allclose])
@pytest.mark.parametrize("layers", [1, 2])
def test_a_port_is_cleared_if_it_equals_what_it_is_compared_with(checked_stack, layers, use):
    assert checked_stack(layers, None, use, compared=layers)["verdict"].startswith("Nothing blocks")


@pytest.mark.parametrize(
    ("layers", "tail", "use", "rest"),
    [
        (1, None, return_both, "the reference goes on with aten.addmm in 2"),
        (
            2,
            "softmax",
            lambda got, expected: (got, expected, got.sum(-1)),
            "the port goes on with ttnn.softmax",
        ),
        (2, "head", lambda got, expected: got, "the port goes on with ttnn.matmul"),
    ],
)
def test_a_port_that_may_be_of_a_part_is_neither_blamed_nor_cleared(checked_stack, layers, tail, use, rest):
    answer = checked_stack(layers, tail, use, compared=layers)
    assert (answer["culprit"], answer["partial"]) == (None, None)
    assert "agrees with its torch reference up to ttnn.tanh at" in answer["verdict"]
    assert rest in answer["verdict"]


def test_a_missing_last_bias_is_blamed(ttnn, compared):
    def program(block, x):
        device = ttnn.open_device(device_id=0)
        a, b = (
            ttnn.from_torch(values, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
            for values in (x, block.out.weight.T)
        )
        ttnn.to_torch(ttnn.linear(a, b)) - block.out(x)

    assert compared(program).culprit.details["cause"] == "the bias is missing"


def gated_port(ttnn, gain, norm, gate, up, down, bias, x):
    device = ttnn.open_device(device_id=0)

    def upload(values):
        return ttnn.from_torch(values, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)

    x = upload(x)
    normed = ttnn.rms_norm(x, weight=upload(gain[None]), epsilon=norm)
    gated = ttnn.multiply(ttnn.silu(ttnn.linear(normed, upload(gate))), ttnn.linear(normed, upload(up)))
    return ttnn.to_torch(
        ttnn.add(x, ttnn.linear(gated, upload(down), bias=None if bias is None else upload(bias)))
    )


@pytest.mark.parametrize(
    ("mistake", "op", "cause"),
    [
        (lambda given: {"up": given["up"].T}, "ttnn.linear", "is transposed"),
        (lambda given: {"up": given["gate"], "gate": given["up"]}, "ttnn.silu", "is swapped with"),
        (lambda given: {"bias": None}, "ttnn.linear", "`bias` is missing"),
        (lambda given: {"norm": 1e-3}, "ttnn.rms_norm", "it matches with 1e-06"),
    ],
    ids=["transposed", "swapped", "no bias", "epsilon"],
)
def test_a_reference_may_be_chunked_and_a_scale_folded(ttnn, compared, mistake, op, cause):
    def program(block, x):
        fused = torch.nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        gain = 1 + 0.2 * torch.randn(WIDTH)
        gate, up = fused(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain).chunk(2, -1)
        torch.add(x, block.out(functional.silu(gate) * up), alpha=0.5)
        given = dict(zip(("gate", "up"), fused.weight.T.chunk(2, -1), strict=True))
        given |= {"norm": 1e-6, "down": 0.5 * block.out.weight.T, "bias": 0.5 * block.out.bias[None]}
        gated_port(ttnn, gain, x=x, **given | mistake(given))

    culprit = compared(program).culprit
    assert culprit.call.op == op
    assert cause in culprit.details["cause"]


@pytest.mark.parametrize(
    ("mistake", "op", "cause"),
    [
        ("halves", "ttnn.neg", "as when RoPE negates the wrong half"),
        ("mask", "ttnn.softmax", "lacks the causal mask"),
        ("late", "ttnn.add", "is not the causal mask"),
        ("residual", "ttnn.add", "is not the tensor that aten.add takes"),
    ],
)
def test_a_folded_scale_and_a_joined_branch_do_not_hide_a_mistake(ttnn, compared, mistake, op, cause):
    def program(block, x):
        device, half = ttnn.open_device(device_id=0), WIDTH // 2

        def upload(values):
            return ttnn.from_torch(values, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)

        x, angles = torch.randn(1, 1, ROWS, WIDTH), torch.randn(ROWS, half).repeat(1, 2)
        wq, wk, wv, out = (linear.weight for linear in (block.q, block.k, block.v, block.out))
        q, branch = x @ wq, (x @ wv).tanh()
        q = q * angles.cos() + torch.cat([-q[..., half:], q[..., :half]], -1) * angles.sin()
        attended = functional.scaled_dot_product_attention(q, x @ wk, x, is_causal=True)
        x + attended @ out + branch @ wq

        x = upload(x)
        q, k = ttnn.matmul(x, upload(wq * WIDTH**-0.5)), ttnn.matmul(x, upload(wk))
        a, b = (ttnn.slice(q, [0, 0, 0, start], [1, 1, ROWS, start + half]) for start in (0, half))
        turned = ttnn.concat([b, ttnn.neg(a)] if mistake == "halves" else [ttnn.neg(b), a], dim=-1)
        q = ttnn.add(ttnn.multiply(turned, upload(angles.sin())), ttnn.multiply(q, upload(angles.cos())))
        scores = ttnn.matmul(q, ttnn.permute(k, (0, 1, 3, 2)))
        if mistake != "mask":
            scores = ttnn.add(
                scores, upload(torch.full((ROWS, ROWS), -1e4).triu(2 if mistake == "late" else 1))
            )
        branches = [ttnn.matmul(ttnn.softmax(scores, dim=-1), x), ttnn.tanh(ttnn.matmul(x, upload(wv)))]
        y = ttnn.matmul(ttnn.concat(branches, dim=-1), upload(torch.cat([out, wq])))
        ttnn.to_torch(ttnn.add(k if mistake == "residual" else x, y))

    culprit = compared(program).culprit
    assert (culprit.call.op, cause in culprit.message) == (op, True), culprit.message


def test_rows_of_padding_that_equal_the_bias_do_not_clear_a_layer(ttnn, compared):
    def program(block, x):
        device = ttnn.open_device(device_id=0)
        a, b, bias = (
            ttnn.from_torch(values, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
            for values in (functional.pad(x, (0, 0, 0, 32 - ROWS)), block.out.weight, block.out.bias[None])
        )
        ttnn.to_torch(ttnn.linear(a, b, bias=bias))
        block.out(x)

    assert "is transposed" in compared(program).culprit.details["cause"]


def test_preparing_weights_is_not_a_reference(ttnn, compared):
    def program(block, x):
        torch.cat([block.q.weight, block.k.weight]), x.abs(), x.std()
        port(ttnn, block, 2 * x, "folded_scale")

    comparison = compared(program)
    assert (comparison.culprit, comparison.gap, comparison.has_reference) == (None, None, False)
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


def test_the_error_before_a_call_leaves_out_the_upload_that_is_to_blame(ttnn, compared):
    def program(block, x):
        device = ttnn.open_device(device_id=0)
        x[..., ::16] *= 100
        block.out.weight[:, ::16] /= 100
        a = ttnn.from_torch(x, dtype=ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device)
        b = ttnn.from_torch(block.out.weight.T, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        ttnn.to_torch(ttnn.matmul(a, b))
        x @ block.out.weight.T

    assert compared(program).culprit.details["error_before"] < 2**-8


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
    values = [Value(image) for image in images]
    index = ValueIndex(values)
    assert index.find(layout(images[7]), 2**-8).values == [values[7]]
    assert index.find(layout(images[7] + 0.05 * images[8]), 2**-8) is None


def test_the_index_tells_attention_weights_of_one_norm_apart():
    rows = torch.tensor([[1.0, 0, 0], [0.5, 0.5, 0], [2 / 3, 1 / 6, 1 / 6]])
    assert ValueIndex([Value(rows[[0, 1]])]).twins(rows[[0, 2]]) == []


def test_a_row_of_probabilities_matches_only_if_its_small_values_do():
    ours, theirs = (torch.tensor([[0.9, 0.1 - 7 * tail, *[tail] * 7]]) for tail in (1e-5, 2e-5))
    match = ValueIndex([Value(theirs)]).find(ours, 2**-8)
    assert is_chance_match(ours, match, 2**-8)
    assert not is_chance_match(theirs.flip(-1), match, 2**-8)

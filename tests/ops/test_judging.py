"""A ttnn call's verdict, on replies that are built here and on the `model` target."""

import pytest
import torch
from harness import call as aten_call
from torch.nn import functional
from ttnn_calls import CALLS, ONE_D, A, B, X, config, conv_config, host, ints, rows, sharded, t, unary

import opvary
from opvary.arithmetic.matmul import matmul
from opvary.data.tensor import TensorSpec
from opvary.data.variation import Variation
from opvary.inputs.build import build
from opvary.ops import canonical, record_of, table
from opvary.ops.block_floats import to_block_float
from opvary.ops.compute import Compute
from opvary.runner.options import RunOptions
from opvary.runner.preparation import prepare, with_each_probe
from opvary.runner.protocol import KernelInfo, Reply
from opvary.runner.runner import Runner
from opvary.runner.trial import PendingTrial
from opvary.verdict.observation import Effects

OPTIONS = RunOptions(target="sim")
PAIR = {A: t(32, 64), B: t(32, 64)}
FACTORS = {A: t(32, 64), B: t(64, 32)}
GRID = config("CoreGrid", x=2, y=2)


def ttnn(op, **args):
    return canonical(Variation.from_json({"op": f"ttnn.{op}", "args": args}))


def judged(variation, compute, placement=None, effects=None):
    """Return the result of a call whose output, on every run, is `compute` applied to its tensors."""
    prepared = prepare(variation, OPTIONS)
    output = compute(
        *(tensor.float() if tensor.is_floating_point() else tensor for tensor in prepared.call.tensors())
    )
    placements = [TensorSpec.from_json(t(*output.shape, layout="tile") | (placement or {}))]
    reply = Reply(outputs=[output.bfloat16()], placements=placements, effects=effects or Effects())
    pending = PendingTrial.of(prepared, KernelInfo.of_ttnn_op(variation.op), OPTIONS)
    return pending.finish(reply, lambda _: reply).result


def image(x):
    return x.permute(0, 3, 1, 2)


def as_rows(x):
    return x.permute(0, 2, 3, 1).reshape(1, 1, -1, x.shape[1])


CONV = {
    X: rows(1, 6, 6, 16),
    "weight_tensor": host(32, 16, 3, 3),
    **{"in_channels": 16, "out_channels": 32, "batch_size": 1, "input_height": 6, "input_width": 6},
    "kernel_size": [3, 3],
}
# Each call, its equivalent in torch, and the same without the call's last argument.
MEANINGS = [
    (ttnn("add", **PAIR, activations=[unary("RELU")]), lambda a, b: (a + b).relu(), torch.add),
    (
        ttnn("multiply", **PAIR, input_tensor_a_activations=[unary("SILU")]),
        lambda a, b: functional.silu(a) * b,
        torch.mul,
    ),
    (ttnn("matmul", **FACTORS, activation="relu"), lambda a, b: (a @ b).relu(), torch.matmul),
    (ttnn("matmul", **FACTORS, program_config=ONE_D), lambda a, b: functional.gelu(a @ b), torch.matmul),
    (ttnn("matmul", **{A: t(32, 32), B: t(32, 32)}, transpose_b=True), lambda a, b: a @ b.T, torch.matmul),
    (
        ttnn("rms_norm", input_tensor=t(32, 64), residual_input_tensor=t(32, 64)),
        lambda x, residual: functional.rms_norm(x + residual, [64]),
        lambda x, _: functional.rms_norm(x, [64]),
    ),
    (
        ttnn("layer_norm", input_tensor=t(32, 64), weight=rows(1, 1, 2, 32)),
        lambda x, weight: functional.layer_norm(x, [64], weight.flatten()),
        lambda x, _: functional.layer_norm(x, [64]),
    ),
    (ttnn("softmax", input_tensor=t(32, 32), dim=0), lambda x: x.softmax(0), lambda x: x.softmax(-1)),
    (ttnn("sum", input_tensor=t(32, 32), dim=0, scalar=0.5), lambda x: x.sum(0) / 2, lambda x: x.sum(0)),
    (
        ttnn("conv2d", **CONV, conv_config=conv_config(activation=unary("RELU"))),
        lambda x, weight: as_rows(functional.conv2d(image(x), weight).relu()),
        lambda x, weight: as_rows(functional.conv2d(image(x), weight)),
    ),
    (
        ttnn(
            "transformer.scaled_dot_product_attention",
            input_tensor_q=t(1, 4, 32, 32),
            input_tensor_k=t(1, 2, 32, 32),
            input_tensor_v=t(1, 2, 32, 32),
            scale=0.25,
        ),
        lambda *tensors: functional.scaled_dot_product_attention(
            *tensors, is_causal=True, scale=0.25, enable_gqa=True
        ),
        lambda *tensors: functional.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True),
    ),
]


@pytest.mark.parametrize(("variation", "right", "careless"), MEANINGS, ids=[case[0].id for case in MEANINGS])
def test_an_argument_that_is_dropped_shows(variation, right, careless):
    assert judged(variation, right).outcome == "pass"
    assert judged(variation, careless).outcome == "wrong"


@pytest.mark.parametrize(
    ("asked", "right", "other"),
    [
        ({"memory_config": "l1"}, {"memory": "l1"}, {}),
        ({"dtype": "float32"}, {"dtype": "float32"}, {}),
        ({"layout": "row_major"}, {"layout": "row_major"}, {}),
        (
            {"memory_config": sharded("WIDTH", 2, 32, 32)},
            {"memory": sharded("WIDTH", 2, 32, 32)},
            {"memory": "l1"},
        ),
    ],
)
def test_the_output_must_come_as_it_was_asked_for(asked, right, other):
    variation = ttnn("zeros_like", tensor=t(32, 64), **asked)
    assert judged(variation, torch.zeros_like, right).outcome == "pass"
    result = judged(variation, torch.zeros_like, other)
    assert (result.outcome, result.has("placement")) == ("wrong", True)


def test_a_move_must_give_the_very_shards():
    halves, whole = sharded("HEIGHT", 2, 32, 32), sharded("HEIGHT", 1, 64, 32)
    variation = ttnn("to_memory_config", tensor=t(64, 32), memory_config=halves)
    assert judged(variation, torch.clone, {"memory": halves}).outcome == "pass"
    assert judged(variation, torch.clone, {"memory": whole}).has("placement")


@pytest.mark.parametrize("is_allowed", [True, False])
def test_only_a_call_that_says_so_may_free_its_input(is_allowed):
    variation = ttnn("conv2d", **CONV, conv_config=conv_config(deallocate_activation=is_allowed))
    result = judged(variation, MEANINGS[-2][2], effects=Effects(freed=[X]))
    assert (result.outcome, result.has("argument_freed")) == (("wrong", True), ("pass", False))[is_allowed]


@pytest.mark.parametrize("dtype", ["bfloat8_b", "bfloat4_b"])
def test_a_block_float_output_is_allowed_its_rounding_and_no_more(dtype):
    variation, placement = ttnn("add", **PAIR, dtype=dtype), {"dtype": dtype}
    assert judged(variation, lambda a, b: to_block_float(a + b, dtype), placement).outcome == "pass"
    for wrong in (lambda a, b: (a + b) * 1.25, lambda a, b: a + b / 2, lambda a, _: a * 0):
        assert (
            judged(variation, lambda a, b, f=wrong: to_block_float(f(a, b), dtype), placement).outcome
            == "wrong"
        )


def test_block_float_inputs_excuse_no_error_in_a_wider_output():
    variation = ttnn("add", **{A: t(32, 64), B: t(32, 64, dtype="bfloat4_b")})
    assert judged(variation, torch.add).outcome == "pass"
    assert judged(variation, lambda a, b: to_block_float(a + b, "bfloat8_b")).outcome == "wrong"


def test_a_cache_is_judged_whole():
    variation = ttnn("update_cache", cache=t(2, 1, 64, 32), input=t(1, 1, 32, 32), update_idx=9)

    def updated(cache, token, spoilt=False):
        cache[:, 0, 9] = token[0, 0, :2]
        cache[1, 0, 40, 3] += spoilt
        return cache

    assert judged(variation, updated).outcome == "pass"
    assert judged(variation, lambda *tensors: updated(*tensors, spoilt=True)).outcome == "wrong"


@pytest.mark.parametrize(
    "variation",
    [
        ttnn("fill_cache", cache_tensor=t(1, 2, 96, 32), input_tensor=t(1, 2, 45, 32), batch_idx=0),
        ttnn("kv_cache.fill_cache_for_user_", cache=t(1, 2, 96, 32), input=t(1, 2, 45, 32), batch_index=0),
        ttnn(
            "experimental.paged_fill_cache",
            cache_tensor=t(1, 2, 96, 32),
            input_tensor=t(1, 2, 45, 32),
            page_table=ints(1, 1),
        ),
    ],
    ids=lambda variation: variation.op,
)
@pytest.mark.parametrize(("end", "outcome"), [(45, "pass"), (64, "wrong")])
def test_filling_a_cache_must_keep_what_follows_the_last_token(variation, end, outcome):
    def filled(cache, tokens, *_):
        cache[:, :, :end] = functional.pad(tokens, (0, 0, 0, end - 45))
        return cache

    assert judged(variation, filled).outcome == outcome


@pytest.mark.parametrize(("extra_rows", "outcome"), [(0, "pass"), (15, "wrong")])
def test_a_rotary_embedding_keeps_its_inputs_shape(extra_rows, outcome):
    def rotated(x, cos, sin):
        turned = torch.cat([-x[..., 32:], x[..., :32]], -1)
        return functional.pad(x * cos + turned * sin, (0, 0, 0, extra_rows))

    tensors = dict.fromkeys((X, "cos_cache", "sin_cache"), t(1, 1, 17, 64))
    assert judged(ttnn("experimental.rotary_embedding", **tensors), rotated).outcome == outcome


def convolved(cores):
    """Return a convolution that reads its prepared weight's 64 channels as split over this many cores."""

    def compute(x, matrix):
        weight = matrix.reshape(cores, 3, 3, 64 // cores, 32).permute(4, 0, 3, 1, 2).flatten(1, 2)
        return as_rows(functional.conv2d(image(x), weight))

    return compute


@pytest.mark.parametrize(
    ("scheme", "memory", "outcomes"),
    [
        ("WIDTH", None, ["pass", "wrong", "wrong"]),
        (None, sharded("BLOCK", 2, 64, 32), ["wrong", "pass", "wrong"]),
        (None, None, ["unjudged", "unjudged", "wrong"]),
    ],
)
def test_a_prepared_weight_passes_only_in_the_one_packing_that_the_call_implies(scheme, memory, outcomes):
    operands = {X: rows(1, 6, 6, 64, memory=memory), "weight_tensor": t(1, 1, 576, 32), "in_channels": 64}
    variation = ttnn("conv2d", **CONV | operands, conv_config=conv_config(scheme))
    assert [judged(variation, convolved(cores)).outcome for cores in (1, 2, 4)] == outcomes


@pytest.mark.parametrize(
    ("variation", "outcome"),
    [
        (ttnn("fill_implicit_tile_padding", input_tensor=t(17, 32), fill_value=2.0), "unjudged"),
        (ttnn("fill_implicit_tile_padding", input_tensor=t(32, 32), fill_value=2.0), "pass"),
        (
            ttnn(
                "tilize_with_val_padding",
                input_tensor=rows(32, 32),
                output_tensor_shape=[64, 32],
                pad_value=2.0,
            ),
            "unjudged",
        ),
        (ttnn("to_layout", tensor=rows(17, 32), layout="tile", pad_value=2.0), "unjudged"),
        (ttnn("to_layout", tensor=rows(17, 32), layout="tile"), "pass"),
    ],
)
def test_padding_that_nobody_read_earns_no_pass(variation, outcome):
    assert judged(variation, torch.clone).outcome == outcome
    assert judged(variation, torch.neg).outcome == "wrong"


def test_shards_that_are_asked_for_in_separate_arguments_are_checked():
    shards = {"shard_shape": [32, 32], "shard_scheme": "HEIGHT_SHARDED", "shard_orientation": "ROW_MAJOR"}
    variation = ttnn("interleaved_to_sharded", input_tensor=t(64, 32), grid=[2, 1], **shards)
    halves = sharded("HEIGHT", 2, 32, 32)
    assert judged(variation, torch.clone, {"memory": halves}).outcome == "pass"
    for other in ("l1", sharded("HEIGHT", 1, 64, 32), halves | {"orientation": "COL_MAJOR"}):
        assert judged(variation, torch.clone, {"memory": other}).has("placement")


def test_the_tile_that_is_asked_for_is_checked():
    variation = ttnn("tilize", input_tensor=rows(32, 32), tile=config("Tile", tile_shape=[16, 32]))
    assert judged(variation, torch.clone, {"tile": [16, 32]}).outcome == "pass"
    assert judged(variation, torch.clone).has("placement")


@pytest.mark.parametrize(
    ("variation", "named"),
    [
        (ttnn("i1", input_tensor=t(32, 32)), "ttnn.i1"),
        (ttnn("round", input_tensor=t(32, 32), decimals=2), "decimals"),
        (ttnn("add", **PAIR, activations=[unary("FLOOR")]), "FLOOR"),
        (ttnn("layer_norm", input_tensor=t(32, 32), recip_tensor=t(1, 32)), "recip_tensor"),
    ],
)
def test_what_is_not_understood_is_unjudged(variation, named):
    result = judged(variation, lambda x, *_: x)
    assert (result.outcome, named in result.message) == ("unjudged", True)


def test_a_user_adds_a_reference(monkeypatch):
    monkeypatch.setitem(table._FACTS, "ttnn.i1", {})
    opvary.op("ttnn.i1", kind="function", reference=lambda input_tensor: torch.special.i1(input_tensor))
    try:
        variation = ttnn("i1", input_tensor=t(32, 32))
        assert judged(variation, torch.special.i1).outcome == "pass"
        assert judged(variation, torch.i0).outcome == "wrong"
        assert (
            judged(ttnn("i1", input_tensor=t(32, 32), sub_core_grids=[[0, 0, 1, 1]]), torch.i0).outcome
            == "unjudged"
        )
    finally:
        record_of.cache_clear()


@pytest.mark.parametrize(
    ("more", "compute"),
    [
        ({}, Compute("HiFi2", packer_l1_accumulate=True)),
        ({"core_grid": GRID}, Compute("LoFi", packer_l1_accumulate=True)),
        ({"dtype": "float32"}, Compute("HiFi2", fp32_accumulate=True)),
        (
            {
                "core_grid": GRID,
                "compute_kernel_config": config("WormholeComputeKernelConfig", math_fidelity="HiFi3"),
            },
            Compute("HiFi3", approximate=True),
        ),
    ],
)
def test_settings_are_the_calls_own_or_ttnns_defaults_for_it(more, compute):
    assert prepare(ttnn("matmul", **FACTORS, **more), OPTIONS).defaults == compute


def test_a_gain_is_imprecise_only_under_the_settings_that_explain_it():
    def at_lofi(a, b):
        return matmul(a.bfloat16(), b.bfloat16(), Compute("LoFi", packer_l1_accumulate=True))

    result = judged(ttnn("matmul", **FACTORS, core_grid=GRID), at_lofi)
    assert (result.outcome, round(result.predicted_gain, 2)) == ("imprecise", 0.98)
    assert judged(ttnn("matmul", **FACTORS), at_lofi).outcome == "wrong"


def test_approximations_are_found_wherever_a_call_asks_for_them():
    fast = ttnn("add", **PAIR, activations=[unary("RELU"), unary("GELU", 1)])
    exact = ttnn("add", **PAIR, activations=[unary("RELU"), unary("GELU", 0)])
    exact_arguments = record_of("ttnn.add").exact_arguments
    assert exact_arguments(fast.args) == {"activations": exact.args["activations"]}
    assert exact_arguments(exact.args) == {}
    assert exact_arguments({"fast_and_approximate_mode": True, "dim": 1}) == {
        "fast_and_approximate_mode": False
    }


@pytest.mark.parametrize(
    ("ttnn_call", "aten"),
    [
        (
            ttnn("softmax", input_tensor=t(32, 64)),
            aten_call("_softmax", self=t(32, 64), dim=-1, half_to_float=False),
        ),
        (ttnn("gelu", input_tensor=t(32, 64)), aten_call("gelu", self=t(32, 64))),
        (ttnn("max", input_tensor=t(32, 64), dim=-1), aten_call("amax", self=t(32, 64), dim=[-1])),
        (
            ttnn("rms_norm", input_tensor=t(32, 64)),
            aten_call("rms_norm", input=t(32, 64), normalized_shape=[64], eps=1e-12),
        ),
        (
            ttnn("embedding", input_tensor=ints(1, 8), weight=rows(50, 32)),
            aten_call("embedding", weight=t(50, 32), indices=t(1, 8, dtype="int32")),
        ),
    ],
    ids=lambda variation: variation.op,
)
def test_a_call_has_the_probes_of_its_aten_twin(ttnn_call, aten):
    ours, theirs = (
        [prepared.probe.name for prepared in with_each_probe(prepare(each, OPTIONS)) if prepared.probe]
        for each in (ttnn_call, aten)
    )
    assert ours == theirs != []


def test_every_probe_of_every_reference_can_be_built_and_computed():
    for raw in {entry["op"]: entry for entry in CALLS}.values():
        for form in with_each_probe(prepare(canonical(Variation.from_json(raw)), OPTIONS)):
            shapes = [output if output is None else output.shape for output in form.call.outputs()]
            assert shapes == [
                output if output is None else output.shape for output in form.job.operands.declared
            ], raw["op"]


@pytest.mark.parametrize(
    ("variation", "has_it"),
    [
        (ttnn("div", **PAIR), True),
        (ttnn("rdiv", input_tensor=t(32, 32), value=2.0), True),
        (ttnn("div", **{A: t(32, 32)}, value=2.0), False),
        (ttnn("div", **PAIR, input_tensor_b_activations=[unary("GELU")]), False),
    ],
)
def test_a_plain_division_is_probed_with_a_tiny_divisor(variation, has_it):
    divisors = [list(form.call.tensors())[-1] for form in with_each_probe(prepare(variation, OPTIONS))]
    assert any(divisor.abs().max() < 1e-7 for divisor in divisors) == has_it


def test_no_two_users_share_a_page():
    table = build(
        ttnn(
            "transformer.paged_scaled_dot_product_attention_decode",
            input_tensor_q=t(1, 4, 2, 32),
            input_tensor_k=t(16, 1, 32, 32),
            input_tensor_v=t(16, 1, 32, 32),
            page_table_tensor=ints(4, 4),
            cur_pos_tensor=ints(4),
        )
    ).args["page_table_tensor"]
    assert sorted(table.flatten().tolist()) == list(range(16))


def test_calls_are_judged_on_the_model_target():
    with Runner(RunOptions(target="model", no_retry=True)) as runner:
        results = [
            runner.run(variation).result for variation in (ttnn("add", **PAIR), ttnn("matmul", **FACTORS))
        ]
    assert [(result.outcome, bool(result.probes)) for result in results] == [("pass", True)] * 2


@pytest.mark.parametrize("dtype", ["bfloat8_b", "bfloat4_b"])
def test_weights_that_the_reference_rounds_excuse_no_error(dtype):
    variation = ttnn(
        "conv2d", **CONV, stride=[1, 1], padding=[0, 0], conv_config=conv_config(weights_dtype=dtype)
    )
    halved = judged(variation, lambda x, weight: as_rows(functional.conv2d(image(x), weight)) / 2)
    assert halved.outcome == "wrong"
    assert halved.has("gain")

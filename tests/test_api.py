"""docs/python.md, as a user follows it."""

import subprocess
import sys
from textwrap import dedent

import pytest
import torch
from harness import call, needs, save_kernels, save_variations, tensor

import opvary
from opvary.cli import main
from opvary.targets import model

RELU = {"op": "aten.relu.default", "args": {"self": tensor(3, 40)}}
LOUD = "@kernel('aten.relu.default')\ndef relu(x):\n    return ttnn.multiply(ttnn.relu(x), 1.03)\n"


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


A, B = normal(32, 64), normal(64, 48)
PRODUCT = (A.double() @ B.double()).bfloat16()


def test_a_gain_that_pcc_cannot_see_is_wrong():
    assert opvary.assert_right("aten.mm.default", PRODUCT, A, B).outcome == "pass"
    verdict = opvary.judge(torch.ops.aten.mm.default, PRODUCT * 1.1, A, mat2=B)
    assert (verdict.outcome, verdict.reasons[0].kind) == ("wrong", "gain")
    assert verdict.pcc > 0.9999
    assert (verdict.gain, verdict.rel_l2) == pytest.approx((1.1, 0.1), abs=0.005)
    with pytest.raises(AssertionError, match=r"(?s)aten.mm.default is wrong.*PCC 0.99.*gain 1.(1|099)"):
        opvary.assert_right("aten.mm.default", PRODUCT * 1.1, A, B)


@pytest.mark.parametrize(
    ("op", "got", "args", "named"),
    [
        ("add.Tensor", A + 2 * A, (A, A), {"alpha": 2}),
        ("add_.Tensor", A + 1, (A, 1), {}),
        ("cat.default", torch.cat([A, A], 1), ((A, A), 1), {}),
        ("topk.default", A.topk(3), (A, 3), {}),
        ("gelu.default", torch.nn.functional.gelu(A, approximate="tanh"), (A,), {"approximate": "tanh"}),
        ("_to_copy.default", A.float(), (A,), {"dtype": torch.float32, "device": torch.device("cpu")}),
        (
            "avg_pool2d.default",
            torch.nn.functional.avg_pool2d(A[None].float(), 2).bfloat16(),
            (A[None], 2),
            {},
        ),
        ("full.default", torch.full((2, 3), -torch.inf), ([2, 3], -torch.inf), {}),
        ("t.default", A.T, (A.clone().requires_grad_(),), {}),
    ],
)
def test_arguments_are_taken_as_torch_takes_them(op, got, args, named):
    kept = A.clone()
    assert opvary.judge(f"aten.{op}", got, *args, **named).outcome == "pass"
    if isinstance(got, tuple):
        spoilt = [output.nan_to_num().flip(-1) + 1 for output in got]
    else:
        spoilt = got.nan_to_num(0, 0, 0) + 1
    assert opvary.judge(f"aten.{op}", spoilt, *args, **named).outcome == "wrong"
    assert torch.equal(A, kept)


def test_low_settings_explain_an_error_only_when_they_are_named(monkeypatch):
    ttnn = model.build()
    monkeypatch.setitem(sys.modules, "ttnn", ttnn)
    device = ttnn.open_device(device_id=0)
    a, b = (ttnn.from_torch(value, layout=ttnn.TILE_LAYOUT, device=device) for value in (A, B))
    config = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.LoFi)
    got = ttnn.matmul(a, b, compute_kernel_config=config)
    assert opvary.judge("aten.mm.default", got, a, b).outcome == "wrong"
    assert opvary.assert_right("aten.mm.default", got, a, b, compute_config=config).outcome == "imprecise"
    with pytest.raises(AssertionError, match="is imprecise"):
        opvary.assert_right("aten.mm.default", got, A, B, fidelity="LoFi", strict=True)


def test_packer_accumulation_is_a_setting_that_can_be_named(monkeypatch):
    ttnn = model.build()
    monkeypatch.setitem(sys.modules, "ttnn", ttnn)
    device, left, right = ttnn.open_device(device_id=0), normal(32, 4096), normal(4096, 32)
    a, b = (ttnn.from_torch(value, layout=ttnn.TILE_LAYOUT, device=device) for value in (left, right))
    config = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.HiFi2, packer_l1_acc=False)
    got = ttnn.matmul(a, b, compute_kernel_config=config)
    assert opvary.judge("aten.mm.default", got, a, b).outcome == "wrong"
    assert opvary.judge("aten.mm.default", got, a, b, packer_accumulate=False).outcome == "imprecise"


def test_only_a_result_in_bfloat4_b_gets_its_budget(monkeypatch):
    ttnn = model.build()
    monkeypatch.setitem(sys.modules, "ttnn", ttnn)
    place = {"layout": ttnn.TILE_LAYOUT, "device": ttnn.open_device(device_id=0)}
    a, b = (ttnn.from_torch(value, dtype=ttnn.bfloat4_b, **place) for value in (A, A.flip(0)))
    total = ttnn.add(a, b)
    assert opvary.judge("aten.add.Tensor", total, a, b).outcome == "pass"
    assert opvary.judge("aten.add.Tensor", ttnn.subtract(a, b), a, b).outcome == "wrong"
    assert opvary.judge("aten.add.Tensor", ttnn.to_torch(total).bfloat16(), a, b).outcome == "wrong"


@pytest.fixture
def ttnn(monkeypatch):
    monkeypatch.setitem(sys.modules, "ttnn", model.build())
    return sys.modules["ttnn"]


def upload(ttnn, *values):
    device = ttnn.open_device(device_id=0)
    return [ttnn.from_torch(value, layout=ttnn.TILE_LAYOUT, device=device) for value in values]


def test_a_ttnn_op_is_judged_with_its_own_arguments(ttnn):
    x, weight, bias = upload(ttnn, A, B, B[:1])
    got = ttnn.linear(x, weight, bias=bias)
    assert opvary.assert_right("ttnn.linear", got, x, weight, bias=bias).outcome == "pass"
    assert opvary.judge("ttnn.linear", ttnn.to_torch(got), A, B, bias=B[:1]).outcome == "pass"
    with pytest.raises(AssertionError, match="linear is wrong"):
        opvary.assert_right("ttnn.linear", got, x, weight)


def test_a_rerun_gives_tested_advice_and_excuses_no_other_result(ttnn):
    a, b = upload(ttnn, A, B)
    config = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.LoFi)
    got = ttnn.matmul(a, b, compute_kernel_config=config)
    verdict = opvary.judge("ttnn.matmul", got, a, b, compute_kernel_config=config)
    assert (verdict.outcome, verdict.reasons[-1].kind) == ("imprecise", "passes_with")
    loud = ttnn.multiply(ttnn.softmax(a, -1), 1.1)
    assert opvary.judge("ttnn.softmax", loud, a, -1).outcome == "wrong"
    assert opvary.judge("aten._softmax.default", loud, a, -1, False).outcome == "wrong"


def test_an_error_that_higher_settings_remove_is_imprecise_as_in_a_run(ttnn, monkeypatch):
    exact = ttnn.softmax

    def softmax(input_tensor, dim=-1, compute_kernel_config=None):
        is_approximate = compute_kernel_config is None or compute_kernel_config.approximate
        return ttnn.multiply(exact(input_tensor, dim), 0.97 if is_approximate else 1.0)

    monkeypatch.setattr(ttnn, "softmax", softmax)
    (x,) = upload(ttnn, A)
    got = ttnn.softmax(x, -1)
    assert opvary.judge("ttnn.softmax", got, x, -1).outcome == "imprecise"
    assert opvary.judge("aten._softmax.default", got, x, -1, False).outcome == "imprecise"
    assert opvary.judge("ttnn.softmax", got, A, -1).outcome == "wrong"
    assert opvary.judge("ttnn.softmax", ttnn.multiply(got, 0.98), x, -1).outcome == "wrong"


def test_a_ttnn_call_that_cannot_be_judged_never_passes(ttnn):
    a, b = upload(ttnn, A, A)
    for words, named, message in [
        (("ttnn.add_", a, a, b), {}, "has overwritten"),
        (("ttnn.add", a, a, b), {"output_tensor": a}, "has overwritten"),
        (("ttnn.add", a, a, b), {"pcc": 0.99}, "pcc"),
        (("ttnn.add", "nothing", a, b), {}, "not str"),
        (("ttnn.matmull", a, a, b), {}, "ttnn.matmul"),
        (("ttnn.alt_complex_rotate90", a, b), {}, "cannot be judged"),
    ]:
        with pytest.raises(opvary.UserError, match=message):
            opvary.judge(*words, **named)


def test_arguments_wider_than_the_result_are_pointed_out():
    verdict = opvary.judge("aten.add.Tensor", A + 0.3, A.float(), 0.3)
    assert (verdict.outcome, verdict.reasons[-1].kind) == ("wrong", "wider_arguments")


@pytest.mark.parametrize(
    ("words", "named", "message"),
    [
        (("aten.mm", PRODUCT, A, B), {}, "did you mean aten.mm"),
        (("aten.mm.default", PRODUCT, A), {}, "'mat2' is missing"),
        (("aten.mm.default", PRODUCT, A, B, 0.99), {}, "by position it takes self, mat2"),
        (("aten.mm.default", PRODUCT, A, B), {"mat2": B}, "given twice"),
        (("aten.mm.default", PRODUCT, A, B), {"pcc": 0.99}, "unknown argument 'pcc'"),
        (("aten.mm.default", PRODUCT, A, A), {}, "torch refuses"),
        (("aten.mm.default", "nothing", A, B), {}, "not str"),
        (("aten.mm.default", PRODUCT, A.half(), B.half()), {}, "no float16"),
        (("aten.mm.default", PRODUCT, A, B), {"fidelity": "HiFi5"}, "HiFi5"),
        (("aten.mm.default", PRODUCT, A, B), {"compute_config": "LoFi"}, "not ttnn's compute kernel config"),
        ((PRODUCT, PRODUCT), {}, "first argument names the op"),
    ],
)
def test_misuse_of_judge_is_explained(words, named, message):
    with pytest.raises(opvary.UserError, match=message):
        opvary.judge(*words, **named)


def test_a_run_of_files_and_objects_is_stored_and_read_without_torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = save_variations(tmp_path / "v.json", [call("neg", self=tensor(2, 2))])
    given = [
        file,
        opvary.Variation("aten.relu.default", {"self": {"shape": (3, 40), "dtype": "bfloat16"}}),
        RELU,
    ]
    threads, kernels = torch.get_num_threads(), save_kernels(tmp_path / "k", LOUD)
    run = opvary.run(given, target="model", kernels=kernels, seed=2, device_param={"l1_small_size": 1024})
    assert [(result.outcome, result.fails()) for result in run.results] == [("pass", False), ("wrong", True)]
    assert run.results[1].id == call("relu", self=tensor(3, 40)).id
    assert (run.info.finished, run.info.options["seed"], torch.get_num_threads()) == (True, 2, threads)
    assert (run.path / "index.html").is_file()
    first, second = rows = opvary.load_run("reports/latest").rows()
    assert first.keys() == second.keys()
    assert all(isinstance(value, str | float | int | None) for row in rows for value in row.values())
    assert (second["shape"], second["reason"], first["models"]) == ("3x40", "gain", "tiny")
    script = "import opvary, sys; opvary.load_run('reports/latest').rows(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(opvary.UserError, match="its variations are in no file"):
        opvary.run(resume=run.path)


@pytest.mark.parametrize(
    ("variations", "options", "message"),
    [
        (RELU, {"fidelty": "LoFi"}, "no run option 'fidelty'"),
        (RELU, {"target": "gpu"}, "invalid choice"),
        (RELU, {"seed": "x"}, "--seed"),
        ([], {}, "is empty"),
        (3, {}, "Expected `object`, got `int`"),
        ({"op": "aten.relu.default", "args": {}}, {}, "'self' is missing"),
        ("nowhere.json", {}, "no such variation file"),
    ],
)
def test_misuse_of_run_is_explained(variations, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(opvary.UserError, match=message):
        opvary.run(variations, **{"target": "model", **options})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("target", ["model", pytest.param("sim", marks=needs("sim"))])
def test_a_users_own_tests_get_the_target_and_the_fixtures(target, tmp_path):
    own = f"""
    import opvary, pytest, torch, ttnn

    def test_softmax_agrees_with_a_run(device):
        torch.manual_seed(0)
        x = ttnn.from_torch(torch.randn(32, 64).bfloat16(), layout=ttnn.TILE_LAYOUT, device=device)
        got = ttnn.softmax(x, dim=-1)
        verdict = opvary.assert_right("ttnn.softmax", got, x, dim=-1)
        assert opvary.judge("aten._softmax.default", got, x, -1, False).outcome == verdict.outcome

    @pytest.mark.parametrize("device_params", [{{"l1_small_size": 8192}}], indirect=True)
    def test_right(device):
        if "{target}" == "sim":
            assert ttnn.get_memory_view(device, ttnn.BufferType.L1_SMALL).total_bytes_per_bank == 8192
        x = ttnn.from_torch(torch.randn(3, 40).bfloat16(), layout=ttnn.TILE_LAYOUT, device=device)
        opvary.assert_right("aten.relu.default", ttnn.relu(x), x)
        assert opvary.judge("aten.relu.default", x, x).outcome == "wrong"

    def test_wrong(run_variation):
        case = run_variation({RELU})
        assert case.result.target == "{target}"
        case.check()
    """
    (tmp_path / "test_own.py").write_text(dedent(own))
    words = ["-p", "opvary.plugin", "--target", target, "--kernels", save_kernels(tmp_path / "k", LOUD)]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *words], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 failed, 2 passed" in done.stdout, done.stdout + done.stderr
    assert f"wrong on {target}" in done.stdout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_judging_a_training_batch_norm_changes_no_argument(dtype):
    x, mean, variance = normal(4, 3, 5).to(dtype), torch.zeros(3, dtype=dtype), torch.ones(3, dtype=dtype)
    got = torch.ops.aten.native_batch_norm(x, None, None, mean.clone(), variance.clone(), True, 0.1, 1e-5)
    verdict = opvary.judge(
        "aten.native_batch_norm.default", got, x, None, None, mean, variance, True, 0.1, 1e-5
    )
    assert verdict.outcome == "pass"
    assert (mean.tolist(), variance.tolist()) == ([0, 0, 0], [1, 1, 1])


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda x: x.to("meta"), "meta device"),
        (torch.Tensor.to_sparse, "sparse"),
        (torch.Tensor.cfloat, "no complex64"),
        (lambda x: x.to(torch.float8_e4m3fn), "float8_e4m3fn"),
    ],
)
def test_a_tensor_that_cannot_be_judged_is_a_user_error(convert, cause):
    x = A.float()
    for got, argument in ((convert(-x), x), (-x, convert(x))):
        with pytest.raises(opvary.UserError, match=cause):
            opvary.judge("aten.neg.default", got, argument)


def test_impact_sends_a_ttnn_program_to_check(capsys):
    assert main(["impact", "ttnn:port.py:run", "--target", "model"]) == 2
    assert "opvary check ttnn:port.py:run" in capsys.readouterr().err

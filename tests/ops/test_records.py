"""One record for each op, bundled or a user's own."""

import ast

import pytest
import torch
from harness import ROOT, call, save_kernels, tensor

from opvary.inputs.build import build
from opvary.ops import op, record_of
from opvary.ops.table import _FACTS
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

# The places that may name ops.
MAY_NAME_OPS = (
    "ops/",
    "targets/model/",
    "arithmetic/",
    "capture/",
    "interop/",
    "diagnose/selftest/faulty-kernels/",  # kernels, which are registered by op name
    "runner/worker/tracing.py",  # it lists torch functions, to detect work on the host
    "diagnose/bringup.py",  # its steps are named after what they test
    "ttnn_api/signatures.py",  # it says which integers a capture stores
)
DEFINITIONS = """
import torch
import opvary

def define(name, schema, function):
    torch.library.define(f"mine::{name}", schema)
    torch.library.impl(f"mine::{name}", "CompositeExplicitAutograd", function)

define("swap", "(Tensor x) -> Tensor", lambda x: x.mT.clone())
define("loose_swap", "(Tensor x) -> Tensor", lambda x: x.mT.clone())
define("topk", "(Tensor x) -> Tensor", lambda x: x * 2)
define("best", "(Tensor x) -> (Tensor, Tensor, Tensor)", lambda x: (*x.max(-1), x.sum(-1)))
define("rope", "(Tensor x, Tensor cos, Tensor sin) -> Tensor", lambda x, cos, sin: x * cos - x * sin)

opvary.op("mine.swap.default", kind="exact")
opvary.op(
    "mine.best.default",
    kind="exact",
    values={"x": {"choice": [0, 1]}},
    indices={"output": 1, "source": "x", "dim": -1},
    unspecified=[2],
)
opvary.op(
    "mine.rope.default",
    values={"x": {"uniform": [3, 4]}},
    related=lambda args: {"cos": args["cos"].cos(), "sin": args["cos"].sin()},
    tied=[[("x", -1), ("cos", -1), ("sin", -1)]],
)
"""
KERNELS = """
@kernel("mine.swap.default", "mine.loose_swap.default")
def swap(x):
    return ttnn.transpose(ttnn.typecast(ttnn.typecast(x, ttnn.bfloat8_b), ttnn.bfloat16), -2, -1)

@kernel("mine.topk.default")
def double(x):
    return ttnn.multiply(x, 2)

@kernel("mine.best.default")
def best(x):
    import torch
    values = ttnn.max(x, dim=-1, keepdim=False)
    places = ttnn.from_torch(torch.arange(40.0).bfloat16(), layout=ttnn.TILE_LAYOUT, device=x.device())
    last = ttnn.max(ttnn.multiply(x, places), dim=-1, keepdim=False)
    return values, ttnn.typecast(last, ttnn.int32), values
"""


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    folder = save_kernels(tmp_path_factory.mktemp("mine"), KERNELS)
    (folder / "torch_ops.py").write_text(DEFINITIONS)
    with Runner(RunOptions(target="model", kernels=[str(folder)], no_retry=True)) as running:
        yield running


def test_every_bundled_kernel_has_a_kind(runner):
    bundled = [name for name in runner.device.kernels if not name.startswith("mine.")]
    assert len(bundled) > 390
    assert [name for name in bundled if not record_of(name).is_declared] == []


def test_a_copy_that_loses_bits_is_wrong_once_the_op_is_declared_exact(runner):
    declared, undeclared = (
        runner.run(call(f"mine.{name}.default", x=tensor(32, 64))).result for name in ("swap", "loose_swap")
    )
    assert (declared.outcome, declared.reason.kind) == ("wrong", "inexact")
    assert not undeclared.has("inexact")


def test_an_op_is_not_taken_for_an_aten_op_of_the_same_name(runner):
    assert runner.run(call("mine.topk.default", x=tensor(32, 32))).result.outcome == "pass"


def test_declared_indices_may_break_ties_and_unspecified_outputs_hold_anything(runner):
    trial = runner.run(call("mine.best.default", x=tensor(8, 40)))
    assert trial.result.outcome == "pass", trial.result.message
    assert not torch.equal(trial.reply.outputs[1].long(), trial.reference.values[1])


def test_declared_values_and_related_tensors_are_drawn(runner):
    variation = call("mine.rope.default", **dict.fromkeys(("x", "cos", "sin"), tensor(4, 8, dtype="float32")))
    args = build(variation).args
    assert args["x"].min() >= 3
    torch.testing.assert_close(args["cos"] ** 2 + args["sin"] ** 2, torch.ones(4, 8))


@pytest.mark.parametrize(
    ("name", "facts", "cause"),
    [
        ("swap", {"kind": "exact"}, "namespace"),
        ("mine.swap.default", {"kind": "exakt"}, "exakt"),
        ("mine.swap.default", {"valeus": {}}, "valeus"),
        ("mine.swap.default", {"values": {"y": {"fill": 1}}}, "'y'"),
    ],
)
def test_a_mistake_in_a_declaration_is_reported(runner, name, facts, cause):
    with pytest.raises(ValueError, match=cause):
        op(name, **facts)


@pytest.mark.parametrize("name", ["rot90.default", "flip.default", "view_copy.default", "tril_.default"])
def test_moving_values_is_exact(name):
    assert record_of(f"aten.{name}").kind == "exact"


def test_only_the_places_that_must_know_ops_name_them():
    """Short names such as `sum` are also plain words, so this looks for full names and unmistakable ones."""
    known = {name.split(".")[1] for name in _FACTS if name.startswith("aten.")}
    unmistakable = {name for name in known if "_" in name.strip("_") and not hasattr(torch.Tensor, name)}
    unmistakable |= {
        "convolution",
        "addmm",
        "bmm",
        "baddbmm",
        "topk",
        "relu",
        "argmax",
        "cumsum",
        "embedding",
    }
    source, found = ROOT / "src" / "opvary", []
    for path in source.rglob("*.py"):
        place = path.relative_to(source).as_posix()
        if place.startswith(MAY_NAME_OPS):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
            parts = text.split(".")
            if text in unmistakable or (parts[0] == "aten" and known.intersection(parts[1:2])):
                found.append(f"{place}:{node.lineno}: {text}")
    assert found == []

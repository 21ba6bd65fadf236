"""Which failures count as the same, and that every command agrees."""

import json
import re
from itertools import chain
from typing import get_args

import msgspec
import pytest
import yaml
from harness import call, save_kernels, save_variations, tensor
from stored_runs import case, stored

from opvary.cli import main
from opvary.data.failures import group_failures
from opvary.data.messages import MESSAGES
from opvary.data.reason import ReasonKind, make_reason
from opvary.data.result import Result
from opvary.data.signature import op_family
from opvary.data.store import load_run
from opvary.reports import score

GAIN = make_reason("gain", gain=1.03, budget=0.01)
FATAL = "TT_FATAL @ /build/{}/ttnn/conv2d_op.cpp:{}: width % 32 == 0\ninfo:\nshape {} is not aligned"


def wrong(*reasons, op="aten.relu.default"):
    return case(1, "wrong", reasons=reasons, op=op)


def rejected(text, *more, op="aten.relu.default"):
    return case(1, "rejected", reasons=[make_reason("said", text=text), *more], op=op)


def on_board(board, op):
    return wrong(GAIN, make_reason("retry_board", outcome="pass", other="9", board=board), op=op)


@pytest.mark.parametrize(
    ("result", "signature"),
    [
        (case(1), None),
        (case(1, "accepted"), None),
        (case(1, "hang"), "aten.relu: hang"),
        (wrong(GAIN), "aten.relu: wrong: values"),
        (wrong(make_reason("warm_call"), GAIN), "aten.relu: wrong: values [warm_call]"),
        (wrong(make_reason("argument_freed", name="self")), "aten.relu: wrong: argument_freed: self"),
        (rejected("needs 64 banks"), "aten.relu: rejected: needs # banks"),
        (
            rejected(FATAL.format("a", 10, [1, 33])),
            "rejected: TT_FATAL @ conv2d_op.cpp:#: width % # == #: shape [#] is not aligned",
        ),
        (
            case(1, "crash", reasons=[make_reason("worker_died", signal="SIGSEGV", text=" at k.py:3")]),
            "aten.relu: crash: worker_died: SIGSEGV: at k.py:#",
        ),
    ],
)
def test_the_text_that_known_failure_files_quote(result, signature):
    assert json.loads(msgspec.json.encode(result)).get("signature") == signature


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (wrong(GAIN), wrong(make_reason("tile", excess=3.0))),
        (wrong(GAIN), wrong(make_reason("rel_l2", error=float("inf"), budget=0.1))),
        (wrong(GAIN), wrong(GAIN, make_reason("probe", name="edges", purpose="large values"))),
        (wrong(GAIN), wrong(GAIN, make_reason("argument_misupdated", name="self"), op="aten.relu_.default")),
        (rejected(FATAL.format("a", 10, [1, 33])), rejected("log\n" + FATAL.format("b-1.2", 99, [4, 5, 6]))),
        (rejected(FATAL.format("a", 1, 1)), rejected(FATAL.format("a", 1, 1), op="aten.mm.default")),
        (rejected("no"), rejected("no", make_reason("retry_alone", outcome="pass"))),
        (on_board("1", "aten.mm.default"), on_board("1", "aten.exp.default")),
    ],
)
def test_one_fault_has_one_signature(one, other):
    assert len(group_failures([one, other])) == 1


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (wrong(GAIN, op="ttnn.group_norm"), wrong(GAIN, op="ttnn.transformer.scaled_dot_product_attention")),
        (wrong(GAIN), wrong(make_reason("non_finite", count=1, total=2))),
        (wrong(GAIN), wrong(make_reason("warm_call"), GAIN)),
        (
            wrong(make_reason("argument_freed", name="self")),
            wrong(make_reason("argument_freed", name="other")),
        ),
        (rejected("no bfloat16"), rejected("no bfloat8_b")),
        (rejected("L1 is full"), rejected("DRAM is full")),
        (
            rejected("TT_THROW @ /tt_metal/impl/program.cpp:9: beyond L1"),
            rejected("TT_THROW @ /tt_metal/impl/program.cpp:9: beyond L1", op="aten.mm.default"),
        ),
        (on_board("1", "aten.mm.default"), on_board("2", "aten.mm.default")),
    ],
)
def test_two_faults_have_different_signatures(one, other):
    assert len(group_failures([one, other])) == 2


@pytest.mark.parametrize(
    ("op", "family"),
    [
        ("aten.add_.Tensor", "aten.add"),
        ("aten.add.out", "aten.add"),
        ("aten.__iand__.Tensor", "aten.__and__"),
        ("ttnn.add_", "ttnn.add"),
        ("ttnn.experimental.dropout", "ttnn.experimental.dropout"),
    ],
)
def test_op_family(op, family):
    assert op_family(op) == family


def test_the_signature_follows_every_change():
    result = wrong(GAIN)
    assert result.changed(reasons=[make_reason("index_twice")]).signature == "aten.relu: wrong: indices"
    assert result.changed(outcome="imprecise").signature == "aten.relu: imprecise: values"
    assert result.changed(outcome="pass", message="").signature is None
    stale = json.loads(msgspec.json.encode(result)) | {"signature": "something else"}
    assert msgspec.convert(stale, Result) == result


def test_every_kind_of_reason_has_a_message():
    assert set(get_args(ReasonKind)) <= set(MESSAGES)


def test_a_partly_known_group_stays_one_group():
    results = [case(1, "wrong", reasons=[GAIN], known="a bug"), case(2, "wrong", reasons=[GAIN])]
    assert [concern.label for concern in score.failures(results)] == ["wrong, 1 known"]


KERNELS = """
@kernel("aten.sigmoid.default")
def sigmoid(x):
    return ttnn.multiply(ttnn.sigmoid(x), 1.05 if x.shape[-1] < 40 else 1.5)

@kernel("aten.tanh.default")
def tanh(x):
    return ttnn.multiply(ttnn.tanh(x), 1.05)

@kernel("aten.exp.default")
def exp(x):
    return ttnn.transpose(ttnn.exp(x), -2, -1)
"""


def test_five_commands_show_the_same_groups(tmp_path, monkeypatch, capsys):
    faults = [
        [
            call("sigmoid", self=tensor(32, 32)),
            call("sigmoid", self=tensor(3, 70)),
            call("sigmoid_", self=tensor(8, 8)),
        ],
        [call("exp", self=tensor(32, 64)), call("exp", self=tensor(2, 3, 96))],
        [call("tanh", self=tensor(32, 32))],
    ]
    expected = sorted(sorted(variation.id for variation in fault) for fault in faults)
    monkeypatch.chdir(tmp_path)
    save_variations(tmp_path / "calls.json", [call("relu", self=tensor(8, 8)), *chain(*faults)])
    save_kernels(tmp_path / "kernels", KERNELS)

    def output_of(*words):
        capsys.readouterr()
        main(list(words))
        return capsys.readouterr().out

    options = ("--target", "model", "--all", "--quick", "--kernels", "kernels", "--report-dir", "run")
    blockers = json.loads(output_of("check", "calls.json", *options, "--json"))["blockers"]
    results = load_run("run").results
    sound = stored(
        tmp_path / "sound", [result.changed(outcome="pass", message="") for result in results], "model"
    )
    triaged = json.loads(output_of("triage", "run", "--no-device", "--json"))["groups"]
    main(["known", "run", "-o", "known.yaml"])
    # Each group of a diff is a line that names its op, followed by its cases.
    diff_groups = re.split(r"\n  aten\.", output_of("diff", sound, "run", "--all"))[1:]

    shown = {
        "score": [[result.id for result in concern.cases] for concern in score.failures(results)],
        "check": [blocker["ids"] for blocker in blockers],
        "triage": [group["ids"] for group in triaged],
        "diff": [re.findall(r"\w+-\d{12}", text) for text in diff_groups],
        "known": [
            entry["pattern"] for entry in yaml.safe_load((tmp_path / "known.yaml").read_text())["failures"]
        ],
    }
    assert {name: sorted(map(sorted, groups)) for name, groups in shown.items()} == dict.fromkeys(
        shown, expected
    )

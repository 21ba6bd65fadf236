import re
from pathlib import Path

import pytest

from opvary.cli import main
from opvary.data.tensor import TensorSpec
from opvary.data.variation import Variation
from opvary.inputs.validation import TorchValidator
from opvary.inputs.variation_file import read_variation_file
from opvary.interop.importing import import_file
from opvary.interop.rows import BFLOAT16_MAX, resolve

FIXTURES = Path(__file__).parent / "fixtures"


def imported(name, **bindings):
    return import_file(FIXTURES / name, bindings, TorchValidator())


def from_text(tmp_path, text, name="table.txt"):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return import_file(tmp_path / name, check=TorchValidator())


def test_every_row_of_a_page_is_accounted_for():
    page = imported("page.md")
    assert (page.rows, page.complete, page.merged, page.incomplete, page.warnings) == (10, 4, 1, 5, [])
    add, unknown, both_unknown, refused, conv, index, folded, fill, view = page.file.variations
    assert add.args == {"self": TensorSpec((2, 5), "bfloat16", assumed=True), "other": 0.5}
    assert add.baseline == {"status": "Done", "isolated": "Done", "pcc": 0.9991, "host": 2}
    assert both_unknown.baseline == {"status": "None", "isolated": "Fallback", "pcc": 1.0, "host": None}
    assert unknown.incomplete == "the page does not give self"
    assert refused.incomplete.startswith("torch refuses it: ")
    assert "bias" not in conv.args and not conv.incomplete
    assert index.args["indices"] == [None, TensorSpec((11,), "int64", assumed=True)]
    assert folded.args["indices"] == [None, "_folded_arange"]
    assert (fill.args["mask"].dtype, fill.args["value"]) == ("bool", -BFLOAT16_MAX)
    assert "clamped" in fill.notes[0]
    assert "--bind s0=N" in view.incomplete


def test_bind_resolves_symbolic_sizes():
    view = imported("page.md", s0=31).file.variations[-1]
    assert (view.incomplete, view.args["self"].shape, view.args["size"]) == (None, (2, 32), [64])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("(s0//2) + 1", 4),
        ("Max(1, s0 - 9)", 1),
        ("s0 >= 21", False),
        ("s0/2", None),
        ("s1", None),
        ("9**9**9**9", None),
        ("exit(1)", None),
    ],
)
def test_symbolic_expressions(text, value):
    assert resolve(text, {"s0": 7}) is value


def test_a_cut_page_keeps_its_broken_row_and_warns(tmp_path):
    text = (FIXTURES / "page.md").read_text(encoding="utf-8")
    page = from_text(tmp_path, text[: text.index("List[int] stride")])
    assert "cut short" in page.file.variations[-1].incomplete
    assert "4 rows that the tables lack" in page.warnings[0]


@pytest.mark.parametrize("name", ["page.md", "stages.md"])
def test_rows_that_lost_their_numbers_are_still_read(tmp_path, name):
    text = re.sub(r"(?m)^\| *\d+ *(?=\| ?(Tensor|Scalar))", "", (FIXTURES / name).read_text(encoding="utf-8"))
    assert from_text(tmp_path, text, name).file == imported(name).file


def test_a_garbled_row_is_kept(tmp_path):
    page = from_text(
        tmp_path, "### aten.t.default\n| | ATen Input Variations | Status |\n| 0 | what? | Done |"
    )
    assert (page.rows, page.incomplete) == (1, 1)


def test_an_operator_log_keeps_counts_strides_and_dtypes():
    log = imported("log.txt")
    assert (log.rows, log.complete, log.merged, log.incomplete) == (8, 6, 1, 1)
    mm, total, cast, pad, upsample, norm, gone = log.file.variations
    assert (mm.calls, mm.args["mat2"]) == (7, TensorSpec((7, 2), "float16", (1, 7)))
    assert (total.op, total.notes) == ("aten.sum.dim_IntList", ("recorded as aten.sum.SymInt",))
    assert cast.args == {"self": TensorSpec((9,), "uint8"), "dtype": "bool"}
    assert pad.args["value"] == "-inf"
    assert upsample.op == "aten.upsample_nearest2d_backward.default"
    assert (upsample.args["output_size"], upsample.args["scales_w"]) == ([6, 6], 2.0)
    assert norm.args["rstd"] == TensorSpec((3, 1), "float16", assumed=True) and norm.notes
    assert (gone.calls, gone.incomplete) == (5, "this torch has no op aten.long_gone.default")


@pytest.mark.parametrize(
    ("old", "call", "new"),
    [
        ("view.SymInt", "T([6], f16), [2, 3]", "view.default"),
        ("expand.SymInt", "T([1], f16), [4]", "expand.default"),
        (
            "im2col_backward.default",
            "T([1, 4, 4], f16), [4, 4], [2, 2], [1, 1], [0, 0], [2, 2]",
            "col2im.default",
        ),
        ("col2im_backward.default", "T([1, 1, 4, 4], f16), [2, 2], [1, 1], [0, 0], [2, 2]", "im2col.default"),
    ],
)
def test_renamed_overloads(tmp_path, old, call, new):
    (row,) = from_text(tmp_path, f"Operator: aten.{old}\ncnt: 1, (({call}), {{}})").file.variations
    assert (row.op, row.incomplete) == (f"aten.{new}", None)


def test_a_log_is_never_executed(tmp_path):
    marker = tmp_path / "marker"
    log = from_text(
        tmp_path,
        f"Operator: aten.relu.default\ncnt: 1, ((open('{marker}', 'w'),), {{}})\n"
        f"Operator: aten.from_file.default\ncnt: 1, (('{marker}', True, 4), {{}})\n",
    )
    assert log.incomplete == 2 and not marker.exists()


def test_a_stage_table_gives_aten_calls_and_no_guesses():
    permute, cat, conv, uneven, broadcast = imported("stages.md").file.variations
    assert str(permute) == "aten.permute.default(self=bfloat16[2, 3, 5], dims=[2, 0, 1])"
    assert permute.baseline == {"stage": 6, "torch_name": "aten::permute", "ttnn_op": "ttnn.permute"}
    assert str(cat) == "aten.cat.default(tensors=[bfloat16[2, 3], bfloat16[2, 4]], dim=1)"
    assert [conv.args[name] for name in ("stride", "padding", "dilation", "groups")] == [
        [2, 1],
        [1, 0],
        [1, 2],
        2,
    ]
    assert not any(variation.incomplete for variation in (permute, cat, conv))
    assert "uneven" in uneven.incomplete
    assert "shape to broadcast to" in broadcast.incomplete and broadcast.baseline["stage"] == 4


@pytest.mark.parametrize(
    ("op", "cell", "ttnn_op", "expected"),
    [
        ("subtract", "T[2,3] T[2,3]", "ttnn.subtract", "sub.Tensor(self=bfloat16[2, 3], other=bfloat16[2, 3])"),
        ("remainder", "T[2] T[2]", "", "fmod.Tensor(self=bfloat16[2], other=bfloat16[2])"),
        ("compare", "T[2] T[2]", "ttnn.le", "le.Tensor(self=bfloat16[2], other=bfloat16[2])"),
        ("compare", "T[2] T[2]", "ttnn.?", None),
        ("select", "T[2] T[2]", "", "where.self(condition=bool[2], self=bfloat16[2], other=bfloat16[2])"),
        ("reshape", "T[2,3] T[6]", "", "view.default(self=bfloat16[2, 3], size=[6])"),
        ("reshape", "T[2,3] T[7]", "", None),
        ("slice", "T[4,6] indices: [0:4, 1:6:2]", "", "slice.Tensor(self=bfloat16[4, 6], dim=1, start=1, end=6, step=2)"),
        ("slice", "T[4,6] indices: [1:4, 1:6]", "", None),
        ("dot_general", "T[2,3] T[3,4] contracting_dims: [1] x [0]", "", "mm.default(self=bfloat16[2, 3], mat2=bfloat16[3, 4])"),
        ("dot_general", "T[3,3] T[3,3] contracting_dims: [1] x [1]", "", None),
        ("reduce_stablehlo.add", "T[2,3] Scalar, dim: [1]", "", "sum.dim_IntList(self=bfloat16[2, 3], dim=[1])"),
        ("reduce_stablehlo.add", "T[2,3] Scalar, dim: [0,", "", None),
        ("constant", "T[2]", "", None),
    ],
)  # fmt: skip
def test_stablehlo_rows(tmp_path, op, cell, ttnn_op, expected):
    cell = re.sub(r"T(\[[\d,]*\])", r"Tensor<\1>,<br>", cell)
    (row,) = from_text(
        tmp_path, f"### stablehlo.{op}\n|0|{cell}<br>|{ttnn_op}|aten::gelu|4|\n"
    ).file.variations
    assert (None if row.incomplete else str(row)) == (expected and f"aten.{expected}")
    assert row.baseline["stage"] == 4


def test_a_table_without_a_heading_is_named_only_by_evidence(tmp_path):
    rows = "| 0 | Tensor<[3]>,\n| | aten::gelu | 4 |\n| 1 | Scalar,\n| | {} | 5 |"
    casts = from_text(tmp_path, rows.format("prims::convert_element_type"))
    assert [(v.op, v.incomplete) for v in casts.file.variations] == [("aten._to_copy.default", None)] * 2
    assert "stablehlo.convert" in casts.warnings[0]
    assert from_text(tmp_path, rows.format("aten::relu")).incomplete == 2
    assert from_text(tmp_path, rows.format("aten::relu"), "stablehlo.convert.md").complete == 2


@pytest.mark.parametrize("size", [4, 4096])
def test_what_only_the_cpu_refuses_is_found_at_any_size(size):
    square = TensorSpec((size, size), "bfloat16")
    args = {"self": square, "mask": TensorSpec((size, size), "bool")}
    accepts = TorchValidator()
    assert accepts(Variation("aten.masked_fill.Scalar", args | {"value": -1.0})) is None
    assert "overflow" in accepts(
        Variation("aten.masked_fill.Scalar", args | {"value": -3.4028234663852886e38})
    )


def test_absurd_calls_are_refused_without_being_tried():
    assert "too large" in TorchValidator()(
        Variation("aten.unbind.int", {"self": TensorSpec((10**9,), "float32")})
    )


def test_the_command_writes_one_file_for_each_input_and_prints_the_counts(tmp_path, capsys):
    twin = tmp_path / "page.txt"
    twin.write_bytes((FIXTURES / "log.txt").read_bytes())
    files = [FIXTURES / "page.md", FIXTURES / "census.txt", twin]
    assert main(["import", *map(str, files), "-o", str(tmp_path / "out"), "--bind", "s0=3"]) == 2
    out, err = capsys.readouterr()
    assert "10 rows: 5 complete variations, 1 merged with a duplicate, 4 incomplete" in out
    assert "2 of 3 files, 18 rows" in out and "opvary coverage --needs" in err
    assert (
        read_variation_file(tmp_path / "out/page.json").variations
        == imported("page.md", s0=3).file.variations
    )
    assert len(import_file(tmp_path / "out/page-2.json").file.variations) == 7


def test_a_bad_binding_is_refused(tmp_path, capsys):
    assert main(["import", str(FIXTURES / "page.md"), "-o", str(tmp_path), "--bind", "s0"]) == 2
    assert "s0=32" in capsys.readouterr().err

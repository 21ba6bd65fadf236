import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from torchgen.selective_build.selector import SelectiveBuilder

from opvary.cli import main
from opvary.data.result import Result
from opvary.data.store import RunInfo, RunWriter
from opvary.data.tensor import TensorSpec, Values
from opvary.data.variation import Settings, Variation, merge
from opvary.inputs.variation_file import VariationFile
from opvary.interop.importing import import_file, read_ops
from opvary.interop.op_names import is_tensor_op, kernel_key, out_form
from opvary.ops import canonical
from opvary.reports import coverage
from opvary.reports.export import WRITERS, Source

FIXTURES = Path(__file__).parent / "fixtures"
SSD = Path(__file__).resolve().parents[2] / "variations/ssd300_vgg16.json"
KERNELS = {"aten.add.Tensor": False, "aten.relu.default": False, "aten.view.default": True}


def tensor(*shape, dtype="bfloat16", **rest):
    return TensorSpec(shape, dtype, **rest)


def call(op, **args):
    return canonical(Variation(f"aten.{op}", args, models={"tiny": 1}))


def add(dtype, *shape):
    return call("add.Tensor", self=tensor(*shape, dtype=dtype), other=tensor(*shape, dtype=dtype))


def relu(size):
    return call("relu.default", self=tensor(size))


def stored_run(folder, cases, target="sim", **options):
    writer = RunWriter(folder, RunInfo(target=target, options=options, finished=True))
    for variation, outcome, *fields in cases:
        writer.append(Result.of(variation, target, outcome, **(fields[0] if fields else {})))
    writer.close()
    return folder


def covered(capsys, *options):
    assert main(["coverage", *map(str, options), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def coverage_numbers(found):
    return [found[key] for key in ("needed", "covered", "coverage", "weighted_coverage")]


def test_a_report_is_recomputed_from_its_lists(capsys):
    report = FIXTURES / "coverage.yaml"
    assert coverage_numbers(covered(capsys, "--needs", report, "--have", report)) == [3, 2, 66.67, 90.0]


def test_have_matches_exact_names_only(tmp_path, capsys):
    (tmp_path / "have").write_text("aten::relu\naten::add.Tensor\n")
    found = covered(capsys, "--needs", FIXTURES / "census.txt", "--have", tmp_path / "have")
    assert found["covered_ops"] == ["aten.relu.default"]


def test_kernels_match_across_variants_and_the_missing_are_ranked():
    found = coverage.by_kernels(read_ops(FIXTURES / "census.txt"), KERNELS).to_json()
    assert coverage_numbers(found) == [4, 2, 50.0, 40.0]
    assert [entry["op"] for entry in found["missing"]] == ["aten.mm.default", "torchvision.nms.default"]
    assert found["not_tensor_ops"] == ["prim.device.default"]


@pytest.mark.parametrize(
    "text",
    [
        "aten::add.out\naten::view_copy.out\naten::mm",
        "- torch.ops.aten.add\n- aten.view\n- aten.mm.default  # the slow one",
        '["aten::add_.Tensor", "aten::view", "aten::mm"]',
        "root_operators:\n  aten::add.Tensor: 2\n  aten::view: 2\n  aten::mm: 2\ntraced_operators:\n  aten::t: 9",
        "root_operators: {'aten::add.Tensor': 1, 'aten::view': 1, 'aten::mm': 1}",
        "op,calls\naten.add.Tensor,7\naten.view.default,7\naten.mm.default,7",
    ],
)
def test_ways_to_list_ops(tmp_path, text):
    (tmp_path / "needs").write_text(text)
    found = coverage.by_kernels(read_ops(tmp_path / "needs"), KERNELS).to_json()
    assert (coverage_numbers(found), len(found["decomposed"])) == ([3, 2, 66.67, 66.67], 1)


def test_a_ttnn_call_needs_no_kernel():
    needed = coverage.as_list([Variation("ttnn.relu", {}), Variation("aten.mm.default", {})])
    assert coverage.by_kernels(needed, KERNELS).to_json()["covered_ops"] == ["ttnn.relu"]


def test_builtins_are_not_tensor_ops():
    builtins = [
        "prim.min.int",
        "aten.add.int",
        "aten.len.t",
        "aten.format.default",
        "aten.__getitem__.Dict_str",
    ]
    assert not any(map(is_tensor_op, builtins))
    assert all(
        map(is_tensor_op, ["aten.add.out", "aten.item.default", "quantized.add.default", "custom.add_3.out"])
    )


def test_a_run_covers_an_op_only_if_no_case_of_it_failed(tmp_path, capsys):
    mm = call("mm.default", self=tensor(2, 2), mat2=tensor(2, 2))
    cases = [(relu(1), "pass"), (relu(2), "wrong"), (add("float32", 2), "imprecise"), (mm, "accepted")]
    found = covered(capsys, "--needs", FIXTURES / "census.txt", "--run", stored_run(tmp_path, cases))
    assert found["covered_ops"] == ["aten.add_.Tensor"] and not found["predicted"]
    reasons = [entry["reason"] for entry in found["missing"]]
    assert reasons == ["1 accepted, of 1", "1 wrong, of 2", "not in the run"]


@pytest.mark.parametrize(
    ("case", "options", "expected"),
    [
        (add("float32", 2, 3), {}, 2),
        (add("bfloat16", 2, 3), {}, 1),
        (add("float32", 2, 3, 4), {}, 1),
        (add("bfloat16", 2, 3), {"dtype": "float32"}, 2),
        (add("float32", 2, 3), {"dtype": "bfloat16"}, 1),
    ],
)
def test_a_run_must_have_tried_a_manifests_dtypes_and_dim_orders(tmp_path, capsys, case, options, expected):
    run = stored_run(tmp_path, [(case, "pass"), (relu(3), "pass")], **options)
    assert covered(capsys, "--needs", FIXTURES / "manifest.yaml", "--run", run)["covered"] == expected


def test_the_text_says_predicted_and_min_sets_the_exit_status(tmp_path, capsys):
    run = stored_run(tmp_path, [(relu(1), "pass")], "model")
    options = ["coverage", "--needs", str(FIXTURES / "census.txt"), "--run", str(run), "--min"]
    assert (main([*options, "25"]), main([*options, "26"])) == (0, 1)
    out = capsys.readouterr().out
    assert "predicted" in out and "1 of 4 ops were right in the run: 25.00 %" in out


@pytest.mark.parametrize("quick", [False, True])
def test_a_quick_run_is_marked(tmp_path, capsys, quick):
    run = stored_run(tmp_path, [(relu(1), "pass")], quick=quick)
    assert covered(capsys, "--needs", FIXTURES / "census.txt", "--run", run)["quick"] is quick
    main(["coverage", "--needs", str(FIXTURES / "census.txt"), "--run", str(run)])
    assert ("--quick" in capsys.readouterr().out) is quick


def test_more_kernels_raise_coverage(tmp_path, capsys):
    (tmp_path / "needs").write_text("aten::special_bessel_j0.out\n")
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/bessel.py").write_text(
        'from opvary import kernel\n\n\n@kernel("aten.special_bessel_j0.default")\ndef j0(x):\n    return x\n'
    )
    assert covered(capsys, "--needs", tmp_path / "needs")["covered"] == 0
    assert covered(capsys, "--needs", tmp_path / "needs", "--kernels", tmp_path / "kernels")["covered"] == 1


def exported(tmp_path, format, source):
    assert main(["export", format, str(source), "-o", str(tmp_path / "exported.txt")]) == 0
    return tmp_path / "exported.txt"


def test_a_page_reads_back_with_its_baseline_and_needs_no_comments(tmp_path):
    page = exported(tmp_path, "input-variations", SSD)
    assert "<!--" not in page.read_text(encoding="utf-8")
    for before, after in zip(
        import_file(SSD).file.variations, import_file(page).file.variations, strict=True
    ):
        assert (after.id, after.incomplete) == (before.id, before.incomplete)
        assert after.baseline == pytest.approx(before.baseline, abs=1e-6)


def test_a_runs_page_has_the_upstream_look(tmp_path):
    cases = [
        (relu(1), "pass", {"pcc": 0.99999999, "device_ops": ["Unary"], "host_trips": 1}),
        (relu(2), "wrong", {"pcc": 0.5, "device_ops": ["Unary"]}),
        (relu(3), "pass", {"pcc": 1.0}),
        (relu(4), "fallback"),
    ]
    page = exported(tmp_path, "input-variations", stored_run(tmp_path / "run", cases))
    assert page.read_text(encoding="utf-8").splitlines() == [
        "# High Level Operations Status",
        "|    | Operations        |   Input Variations |   Converted |   Removed |   Fallback | Completed   |   Score |",
        "|---:|:------------------|-------------------:|------------:|----------:|-----------:|:------------|--------:|",
        "|  0 | aten.relu.default |                  4 |           2 |         1 |          1 | 🚧           |    0.75 |",
        "***",
        "### aten.relu.default",
        "|    | ATen Input Variations   | Status   | Isolated   | PCC      | Host   |",
        "|---:|:------------------------|:---------|:-----------|:---------|:-------|",
        "|  0 | Tensor<[1]> self = ?    | Done     | Done       | 0.999999 | 1      |",
        "|  1 | Tensor<[2]> self = ?    | Done     | Failed     | 0.5      | 0      |",
        "|  2 | Tensor<[3]> self = ?    | Removed  | Done       | 1        | 0      |",
        "|  3 | Tensor<[4]> self = ?    | Fallback | Fallback   | N/A      | N/A    |",
    ]


def test_a_stage_table_says_how_far_each_case_got(tmp_path):
    outcomes = [
        ("no_kernel",),
        ("rejected",),
        ("accepted",),
        ("accepted", {"compiled": True}),
        ("wrong",),
        ("pass",),
    ]
    run = stored_run(tmp_path / "run", [(relu(size), *rest) for size, rest in enumerate(outcomes)])
    table = exported(tmp_path, "stage-table", run)
    assert "|5|Tensor<[5]>,<br>||aten::relu|7|\n" in table.read_text()
    read = import_file(table).file.variations
    assert [(v.id, v.baseline["stage"]) for v in read] == [
        (relu(n).id, s) for n, s in enumerate((0, 3, 4, 5, 6, 7))
    ]


def test_a_census_and_a_coverage_report_read_back(tmp_path):
    source = Source(
        [
            replace(relu(1), calls=9),
            relu(2),
            call("add_.Tensor", self=tensor(1), other=1),
            call("t.default", self=tensor(1)),
        ],
        None,
        lambda: KERNELS,
    )
    assert (
        WRITERS["census"](source)
        == "      1 aten.add_.Tensor\n      1 aten.t.default\n     10 aten.relu.default\n"
    )
    (tmp_path / "report").write_text(WRITERS["coverage"](source))
    report = yaml.safe_load((tmp_path / "report").read_text())
    assert (report["_coverage"], report["uncovered_ops"]) == (66.67, {"aten::t": 1})
    read = read_ops(tmp_path / "report")
    assert coverage.by_name(read, read).to_json()["coverage"] == 66.67 and not read.warnings


def test_executorch_loads_the_manifest(tmp_path):
    manifest = exported(tmp_path, "selected-operators", SSD)
    selector = SelectiveBuilder.from_yaml_path(str(manifest))
    assert selector.is_operator_selected("aten::view_copy.out")
    assert not selector.is_operator_selected("aten::mm.out")
    key = "v1/15;0,1,2,3|15;0,1,2,3|15;0|15;0,1,2,3|15;0,1,2,3"
    assert selector.et_get_selected_kernels("aten::convolution.out", [key]) == [key]
    assert len(read_ops(manifest).weights) == len(selector.operators) == 29


@pytest.mark.parametrize(
    ("variation", "key"),
    [
        (call("mul.Tensor", self=tensor(2, dtype="float32"), other=2), "6;0|6;|6;0|6;0"),
        (call("cat.default", tensors=[tensor(1, dtype="int64")] * 3), "4;0|4;0|4;0"),
        (call("max.dim", self=tensor(2, 2), dim=0), "15;0,1|15;0|4;0|15;0"),
        (call("nonzero.default", self=tensor(3, dtype="bool")), "11;0|4;0,1|4;0,1"),
        (call("relu.default", self=tensor(2, 3, 4, 5, stride=(60, 1, 15, 3))), "|".join(["15;0,2,3,1"] * 3)),
    ],
)
def test_kernel_keys(variation, key):
    assert str(kernel_key(variation)) == f"v1/{key}"


def test_out_forms():
    ops = ["add_.Tensor", "max.dim", "slice.Tensor", "sum.dim_IntList"]
    expected = ["add.out", "max.dim_max", "slice_copy.Tensor_out", "sum.IntList_out"]
    assert [out_form(f"aten.{op}") for op in ops] == [f"aten.{op}" for op in expected]


def test_an_export_never_replaces_its_source(tmp_path):
    VariationFile("tiny", [relu(1)]).save(tmp_path / "tiny.json")
    assert main(["export", "census", str(tmp_path / "tiny.json"), "-o", str(tmp_path / "tiny.json")]) == 2
    assert import_file(tmp_path / "tiny.json").file.variations == [relu(1)]


shapes = st.lists(st.integers(0, 3), max_size=3).map(tuple)
tensors = st.builds(
    TensorSpec,
    shapes,
    st.sampled_from(["bfloat16", "float32", "bool"]),
    values=st.sampled_from([None, Values("fill", (2,))]),
)
numbers = st.integers(-(2**63), 2**63 - 1) | st.floats() | st.booleans()
words = st.text(max_size=6) | st.sampled_from(
    ["tanh", "a | b", "--> <b>", "None", "Done", "x\n### aten.t.default"]
)
variations = st.one_of(
    st.builds(call, st.just("add.Tensor"), self=tensors, other=tensors | numbers, alpha=numbers),
    st.builds(call, st.just("cat.default"), tensors=st.lists(tensors, max_size=3), dim=st.integers(-2, 2)),
    st.builds(call, st.just("index.Tensor"), self=tensors, indices=st.lists(st.none() | tensors, max_size=2)),
    st.builds(call, st.just("gelu.default"), self=tensors, approximate=words),
    st.builds(call, st.just("zeros.default"), size=shapes.map(list), dtype=st.sampled_from([None, "int32"])),
    st.builds(replace, st.builds(relu, st.integers(0, 2)), settings=st.just(Settings("HiFi4"))),
    st.builds(
        Variation,
        words | st.just("aten.t.default"),
        st.dictionaries(words, words | tensors, max_size=2),
        incomplete=st.just("why"),
    ),
)


@pytest.mark.parametrize("format", ["input-variations", "stage-table"])
@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.lists(variations, min_size=1, max_size=5).map(merge))
def test_any_variations_read_back_from_a_table(tmp_path_factory, format, written):
    path = tmp_path_factory.getbasetemp() / "table.md"
    text = WRITERS[format](Source(written, None, lambda: KERNELS))
    path.write_text(text, encoding="utf-8")
    assert "<b>" not in text
    assert {v.id: bool(v.incomplete) for v in import_file(path).file.variations} == {
        v.id: bool(v.incomplete) for v in written
    }

"""From a command line or a file to the cases of a grid."""

import json

import pytest
from harness import call, tensor

from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Settings
from opvary.errors import UserError
from opvary.inputs.grid import expand, grid_entry
from opvary.inputs.variation_file import VariationFile, read_variation_file

MM = {"op": "aten.mm.default", "args": {"self": {"shape": [32, "K"]}, "mat2": {"shape": ["K", 32]}}}


def from_command_line(op, arguments, axes):
    return expand(grid_entry(op, arguments.split(), axes.split(), lambda: ["aten._softmax.default"]))


def from_entries(tmp_path, *entries):
    (path := tmp_path / "grid.json").write_text(json.dumps({"variations": entries}))
    return read_variation_file(path).variations


def test_a_case_has_the_id_of_the_same_call_written_out(tmp_path):
    typed = from_command_line("mm", "self=32xK mat2=Kx32", "K=32,64 fidelity=default,lofi")
    from_file = from_entries(tmp_path, MM | {"grid": {"K": [32, 64], "fidelity": [None, "LoFi"]}})
    written = [
        call("mm", self=tensor(32, size), mat2=tensor(size, 32), extra={"settings": settings})
        for size in (32, 64)
        for settings in ({}, {"fidelity": "LoFi"})
    ]
    assert [case.id for case in typed] == [case.id for case in from_file] == [case.id for case in written]
    VariationFile("m", typed).save(tmp_path / "saved.json")
    again = read_variation_file(tmp_path / "saved.json").variations
    assert again[-1].point.at == {"K": 64, "fidelity": "LoFi"}


X, HALF = tensor(4, 8), {"half_to_float": False}


@pytest.mark.parametrize(
    ("words", "last"),
    [
        (("softmax", "self=4x8", "dim=0,-1"), call("_softmax", self=X, dim=-1, **HALF)),
        (("add", "self=4x8", "other=8,-2.5"), call("add.Tensor", self=X, other=-2.5)),
        (("add.Tensor", "self=4x8 other=B", "B=2.0,4x8"), call("add.Tensor", self=X, other=X)),
        (("add", "self=4x8 other=N", "N=1,8"), call("add.Tensor", self=X, other=tensor(8))),
        (("cat", "tensors=Mx8,4x8", "M=2..4"), call("cat", tensors=[X, X])),
        (("view", "self=4x8 size=[M,-1]", "M=1..8:x2"), call("view", self=X, size=[8, -1])),
        (("sum", "self=4x8", "dim=0,[0,1]"), call("sum.dim_IntList", self=X, dim=[0, 1])),
        (("gelu", "self=4x8", "approximate=none,tanh"), call("gelu", self=X, approximate="tanh")),
        (("relu", "self=4x8:float32", "self=2x2,4x8"), call("relu", self=tensor(4, 8, dtype="float32"))),
        (
            ("embedding", "weight=4x8 indices=3:int64", "dtype=bfloat16,float32"),
            call("embedding", weight=tensor(4, 8, dtype="float32"), indices=tensor(3, dtype="int64")),
        ),
        (
            ("mul", "self=4x8 other=4x8", "other.layout=row_major,tile layout=tile,row_major memory=l1"),
            call(
                "mul.Tensor",
                self=X | {"layout": "row_major", "memory": "l1"},
                other=X | {"layout": "tile", "memory": "l1"},
            ),
        ),
    ],
)
def test_the_ways_to_name_an_axis(words, last):
    assert from_command_line(*words)[-1].id == last.id


def test_a_ttnn_call_takes_configs_and_settings():
    grid = 'core_grid={"type":"CoreGrid","x":"X","y":1}'
    cases = from_command_line(
        "ttnn.matmul",
        f"input_tensor_a=64x64 input_tensor_b=64x64 {grid}",
        "X=1,2 core_grid.y=2 fp32-accumulate=true",
    )
    assert [dict(case.args["core_grid"]) for case in cases] == [{"x": 1, "y": 2}, {"x": 2, "y": 2}]
    assert cases[0].settings == Settings(fp32_accumulate=True)


@pytest.mark.parametrize(
    "words", [("mm", "self=4xK mat2=Jx4"), ("ttnn.matmul", "input_tensor_a=4xK input_tensor_b=Jx4")]
)
def test_what_torch_refuses_is_counted_and_left_out(words, capsys):
    cases = from_command_line(*words, "K=2,3 J=2..4")
    assert [(case.point.at, case.point.refused) for case in cases] == [
        ({"K": 2, "J": 2}, 4),
        ({"K": 3, "J": 3}, 4),
    ]
    assert "torch refuses 4 of 6 combinations, such as K=2, J=3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("relu", "self=MxK", "M=1,2"), "the size 'K' has no values"),
        (("relu", "self=Mx3", "M=1,2 Q=1,2"), "the axis 'Q' is no name"),
        (("relu", "x=Mx3", "M=1,2"), "unknown argument 'x'; it takes self"),
        (("relu", "self=Mx3", "M=1,-2"), "at M=-2: .* >= 0"),
        (("relu", "self=Mx3", "M=1 M=2"), "'M' twice"),
        (("relu", "self=Mx3", "M=4..1"), "gives no value"),
        (("relu", "self=Mx3", "M=[1,2"), "brackets"),
        (("relu", "self=3:bf16", "layout=tile"), "'bf16' .* is no dtype"),
        (("relu", "self=3:int32", "dtype=bfloat16,float32"), "'dtype' gives the same call"),
        (("relu", "self=M", "M=1..999999999999"), "over the limit of 10,000"),
        (("relu", "self=MxKxN", "M=1..999 K=1..999 N=1..999"), "997,002,999 combinations"),
        (("mm", "self=Mx3 mat2=4x3", "M=1,2"), "refuses every combination"),
        (("mmm", "self=M", "M=1"), "did you mean aten.mm.default"),
    ],
)
def test_bad_words_are_refused(words, message):
    with pytest.raises(InvalidVariation, match=message):
        from_command_line(*words)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": []}, "1 to 16 axes"),
        ({"grid": {"K": 32}}, "'K' needs a list"),
        ({"grid": {"K": [1.5]}}, "at K=1.5: .* Expected `int`, got `float`"),
        ({"grid": {"K": [1]}, "args": 3}, "'args' cannot be 3"),
        ({"grid": {"K": [1], "fidelity": ["HiFi9"]}}, "unknown fidelity"),
        ({"grid": {"K": list(range(1, 10_000))}}, "10,001 combinations"),
    ],
)
def test_a_bad_grid_names_its_file_and_entry(change, message, tmp_path):
    with pytest.raises(UserError, match=rf"grid.json: entry 2 \(aten.mm.default\): .*{message}"):
        from_entries(tmp_path, MM | {"grid": {"K": [1, 2]}}, MM | change)

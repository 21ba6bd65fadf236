"""ttnn calls as plain data, and on the `model` target. None of this needs ttnn."""

import json
import subprocess
import sys

import pytest
import torch
from harness import ROOT, call, tensor

from opvary.data.tensor import Config, InvalidVariation, TensorSpec
from opvary.data.variation import Variation
from opvary.errors import UserError
from opvary.inputs.build import build
from opvary.inputs.variation_file import find_variation_files, load_variations, parse_variation_file
from opvary.reports import score
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner
from opvary.runner.selection import sample
from opvary.ttnn_api.arguments import canonical_arguments
from opvary.ttnn_api.convert import call_source
from opvary.ttnn_api.signatures import fields_of, overloads_of, signature_table

X = tensor(32, 64)
SHARDS = {
    "type": "MemoryConfig",
    "memory_layout": "WIDTH_SHARDED",
    "buffer_type": "L1",
    "grid": [[0, 0, 1, 0]],
    "shard_shape": [32, 32],
}
REFERENCES = """
import opvary
from opvary.ops import Unjudged

def halved_or_not(input_tensor):
    if input_tensor.shape[0] == 3:
        raise Unjudged("input_tensor", "three rows")
    if input_tensor.shape[0] == 5:
        raise IndexError("a slip")
    return input_tensor.abs() / (2 if input_tensor.shape[0] == 7 else 1)

opvary.op("ttnn.abs", "exact", reference=halved_or_not, ignores=())
opvary.op("ttnn.neg", reference=None)
"""


def read(op, extra=None, **args):
    text = json.dumps({"variations": [{"op": op, "args": args, **(extra or {})}]})
    return parse_variation_file(text, ROOT / "calls.json").variations[0]


def test_an_id_is_pinned():
    sharded = tensor(1, 1, 64, 96, layout="row_major")
    sharded["memory"] = SHARDS | {
        "memory_layout": "BLOCK_SHARDED",
        "grid": [[0, 0, 1, 1]],
        "shard_shape": [32, 48],
    }
    assert read("ttnn.add", input_tensor_a=sharded, input_tensor_b=sharded).id == "add-860159446856"


def test_variants_of_one_call_have_one_id():
    plain = read("ttnn.multiply", input_tensor_a=X, input_tensor_b=X, memory_config="l1")
    variant = read(
        "ttnn.mul",
        {"device": {"chip": "wormhole", "params": {"l1_small_size": 0}, "mesh": [1, 1]}},
        memory_config={"type": "MemoryConfig", "memory_layout": "INTERLEAVED", "buffer_type": "L1"},
        input_tensor_b=X | {"layout": "tile", "memory": "dram"},
        input_tensor_a=X,
        dtype=None,
        activations=[],
    )
    assert variant.id == plain.id
    assert Variation.from_json(variant.to_json()).device == variant.device


def test_all_that_changes_a_call_changes_its_id():
    relu = {"type": "UnaryWithParam", "op_type": "RELU"}
    others = [
        {},
        {"activations": [relu]},
        {"activations": [relu | {"op_type": "LEAKY_RELU", "params": [0.5]}]},
        {"memory_config": SHARDS},
        {"memory_config": SHARDS | {"orientation": "COL_MAJOR"}},
        {"output_tensor": X},
        {"output_tensor": X | {"same_as": "input_tensor_a"}},
        {"extra": {"device": {"mesh": [1, 2]}}},
    ]
    assert len({read("ttnn.add", input_tensor_a=X, input_tensor_b=X, **args).id for args in others}) == len(
        others
    )


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        ("ttnn.os.system", {}, "'ttnn.os.system' is not one of ttnn's operations"),
        ("ttnn.close_device", {}, "'ttnn.close_device' is not one of ttnn's operations"),
        ("ttnn.dump_tensor", {"file_name": "x"}, "ttnn.dump_tensor is a transfer"),
        ("ttnn.linaer", {}, "did you mean ttnn.linear"),
        ("ttnn.relu", {}, "argument 'input_tensor' is missing"),
        ("ttnn.relu", {"input_tensor": X, "memory": "l1"}, "unknown argument 'memory'; ttnn.relu takes"),
        ("ttnn.relu", {"input_tensor": X | {"dtype": "int64"}}, "ttnn has no dtype int64"),
        ("ttnn.relu", {"input_tensor": X | {"tile": [3, 5]}}, "no tile has the shape"),
        ("ttnn.relu", {"input_tensor": X | {"same_as": "other"}}, "same_as names 'other'"),
        ("ttnn.typecast", {"input_tensor": X, "dtype": "float8"}, "choose from bfloat16, float32"),
        *(
            ("ttnn.clamp", {"input_tensor": X, "min": 0.5, "memory_config": damaged}, message)
            for damaged, message in [
                ({"type": "Popen", "args": "ls"}, "'Popen' is not one of ttnn's config classes"),
                ({"type": "CoreGrid", "x": 1, "y": 1}, "expected MemoryConfig or None, not CoreGrid"),
                (SHARDS | {"shard_shape": [0, 32]}, "MemoryConfig: the shard_shape cannot be"),
                (SHARDS | {"grid": [[3, 0, 1, 0]]}, "field 'grid': the range of cores .* ends before"),
                (SHARDS | {"grid": [[0, 0, 1, 0], [1, 0, 2, 0]]}, "overlap"),
                (SHARDS | {"grid": None}, "both a grid and a shard_shape"),
                (SHARDS | {"buffer_type": "__class__"}, "field 'buffer_type': expected BufferType"),
                (SHARDS | {"cores": 2}, "unknown field 'cores'"),
            ]
        ),
    ],
)
def test_a_bad_call_is_refused_by_name(op, args, message):
    with pytest.raises(UserError, match=f"calls.json: entry 1 .*{message}"):
        read(op, **args)


@pytest.mark.parametrize("schema", ["(x: Tensor = exit())", "(): pass\nimport os\ndef f()", "x", "(" * 500])
def test_a_schema_is_never_run(schema):
    with pytest.raises(UserError, match="is not a list of parameters"):
        read("ttnn.newer", {"schema": schema})


@pytest.mark.parametrize("size", ["exit()", "16384", True, 1.5, None])
def test_a_devices_size_is_a_number(size):
    with pytest.raises(UserError, match="the device's param 'l1_small_size' cannot be"):
        read("ttnn.relu", {"device": {"params": {"l1_small_size": size}}}, input_tensor=X)


def test_the_manuals_example_is_read():
    example = (ROOT / "docs" / "ttnn.md").read_text().partition("```json")[2].partition("```")[0]
    (variation,) = parse_variation_file(example, ROOT / "calls.json").variations
    assert variation.args["activations"] == [Config("UnaryWithParam", op_type="LEAKY_RELU", params=[0.1])]


def test_every_bundled_signature_is_understood():
    assert len(signature_table()["ops"]) > 600 and all(map(overloads_of, signature_table()["ops"]))
    assert all(isinstance(fields_of(name), dict) for name in signature_table()["classes"])


def test_positional_arguments_get_the_names_of_the_overload_that_takes_them():
    x = TensorSpec((32, 64), "bfloat16", layout="tile")
    assert list(canonical_arguments("ttnn.typecast", [x, "float32"], {})) == ["input_tensor", "dtype"]
    assert list(canonical_arguments("ttnn.slice", [x, [0, 0], [8, 8]], {"queue_id": 0}))[1] == "slice_start"
    assert canonical_arguments("ttnn.zeros", [[2], None, "tile", "a device"], {}) == {
        "shape": [2],
        "layout": "tile",
    }
    assert repr(canonical_arguments("ttnn.full", [[2], 1], {})["fill_value"]) == "1"
    assert repr(canonical_arguments("ttnn.leaky_relu", [x, 1], {})["negative_slope"]) == "1.0"


def test_a_call_as_source():
    made = read("ttnn.gt", input_tensor_a=X, input_tensor_b="-inf", dtype="uint16", memory_config="l1")
    assert call_source(made.op, made.args, lambda name, _: name[-1]) == (
        'ttnn.gt(a, float("-inf"), dtype=ttnn.uint16, memory_config=ttnn.L1_MEMORY_CONFIG)'
    )


def test_a_reference_gets_stored_values_and_whole_configs():
    built = build(
        read(
            "ttnn.add",
            input_tensor_a=tensor(32, 64, dtype="bfloat4_b"),
            input_tensor_b=tensor(32, 64, dtype="bfloat4_b", same_as="input_tensor_a"),
            memory_config=SHARDS,
        )
    )
    blocks = built.args["input_tensor_a"].float().reshape(-1, 16)
    steps = blocks / 2 ** (blocks.abs().amax(1, keepdim=True).log2().floor() - 2)
    assert torch.equal(steps, steps.round()) and steps.abs().max() == 7
    assert built.args["input_tensor_b"] is built.args["input_tensor_a"]
    assert built.args["memory_config"]["orientation"] == "ROW_MAJOR"


def test_a_value_outside_an_unsigned_dtype_is_refused():
    with pytest.raises(InvalidVariation, match="65536 is not a value of uint16"):
        build(call("clone", self=tensor(2, dtype="uint16", values={"data": [1, 65536]})))


def test_a_sample_prefers_another_kind_of_memory_to_another_size():
    sizes = [read("ttnn.relu", input_tensor=tensor(32, 32 * count)) for count in range(1, 5)]
    sharded = read("ttnn.relu", input_tensor=X | {"memory": SHARDS})
    assert sharded in sample([*sizes, sharded], 2)


def test_the_bundled_set_is_canonical_and_sharded():
    files = find_variation_files(["ttnn"])
    written = [entry for file in files for entry in json.loads(file.read_text())["variations"]]
    variations = load_variations(files)
    assert {Variation.from_json(entry).id for entry in written} == {variation.id for variation in variations}
    assert any(isinstance(variation.args.get("program_config"), Config) for variation in variations)


def test_recording_needs_no_torch():
    code = "import sys, opvary.cli.commands.exec, opvary.capture.ttnn_calls.recorder; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_outcomes_on_the_model_target(tmp_path, monkeypatch):
    from opvary.ops import record_of
    from opvary.ops import table as records

    monkeypatch.setattr(records, "_FACTS", {name: dict(facts) for name, facts in records._FACTS.items()})
    (tmp_path / "references.py").write_text(REFERENCES)
    ones = tensor(7, 32, values={"fill": 1})
    into_itself = ones | {"same_as": "input_tensor"}

    def in_dram(banks, chip):
        memory = SHARDS | {"buffer_type": "DRAM", "grid": [[0, 0, banks - 1, 0]]}
        return read("ttnn.abs", {"device": {"chip": chip}}, input_tensor=X | {"memory": memory})

    uncovered = {
        "captured for wormhole: it needs 12 DRAM banks, and blackhole has 8": in_dram(12, "wormhole"),
        "the model lays out no shards": in_dram(2, "wormhole"),
        "the model's ttnn.layer_norm does not take this call: the tensor must be in the tile layout": read(
            "ttnn.layer_norm", input_tensor=X | {"layout": "row_major"}
        ),
    }
    cases = {
        ("pass", None): read("ttnn.abs", input_tensor=X),
        ("wrong", "inexact"): read("ttnn.abs", input_tensor=tensor(7, 32)),
        ("unjudged", "no_reference"): read("ttnn.neg", input_tensor=X),
        ("unjudged", "not_understood"): read("ttnn.abs", input_tensor=tensor(3, 32)),
        ("unjudged", "reference_raised"): read("ttnn.abs", input_tensor=tensor(5, 32)),
        ("sim_limit", "said"): read("ttnn.experimental.nlp_concat_heads", input_tensor=tensor(1, 2, 32, 32)),
        ("not_run", "mesh"): read("ttnn.abs", {"device": {"mesh": [1, 2]}}, input_tensor=X),
    }
    options = RunOptions(target="model", no_retry=True, load=(str(tmp_path / "references.py"),))
    try:
        with Runner(options) as runner:
            results = [runner.run(variation).result for variation in cases.values()]
            unlisted = runner.run(read("ttnn.abs", input_tensor=X, memory_config="l1")).result
            idle = runner.run(read("ttnn.abs", input_tensor=ones, output_tensor=into_itself)).result
            messages = [runner.run(variation).result.message for variation in uncovered.values()]
    finally:
        record_of.cache_clear()
    assert [(result.outcome, result.reason and result.reason.kind) for result in results] == list(cases)
    assert unlisted.message == "it ran, but the reference does not understand memory_config"
    assert messages == list(uncovered)
    assert idle.message.endswith("output_tensor was not written: it has the same values as before the call")
    assert not results[1].has("unwritten")
    total = score.total_score(results)
    assert (total.converted, total.right, total.failing) == (5, 1, 1)

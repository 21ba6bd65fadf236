"""Calls that move between releases of ttnn. The next release is a changed copy of the newest bundled survey."""

import copy
import json
import sys

import pytest
from harness import tensor

from opvary.data.tensor import Config, InvalidVariation, TensorSpec
from opvary.data.variation import Variation
from opvary.inputs.build import build
from opvary.interop.ttnn_trace import parse_call
from opvary.ops import Unjudged, canonical
from opvary.ttnn_api import surveys
from opvary.ttnn_api.releases import NotInRelease, captured_call, for_installed
from opvary.ttnn_api.signatures import installed_survey, use_survey

OLD, NEW = surveys.bundled_surveys()
NEXT = copy.deepcopy(NEW) | {"ttnn": "0.99.0"}
NEXT["ops"]["ttnn.elu"] = ["(input_tensor: Tensor, cap: int = 0, alpha: float = 0.2)"]
NEXT["ops"]["ttnn.novel"] = ["(input_tensor: Tensor)"]
NEXT["enums"]["GeluVariant"]["members"] += " Quick"
NEXT["classes"]["SDPAProgramConfig"]["takes"] = (
    NEW["classes"]["SDPAProgramConfig"]["takes"][:-1] + ", bend: int = 0)"
)

SDPA = "ttnn.transformer.scaled_dot_product_attention"
X = TensorSpec((1, 1, 32, 32), "bfloat16", layout="tile")
CHUNKS = {"compute_with_storage_grid_size": [2, 2], "q_chunk_size": 32, "k_chunk_size": 32}


@pytest.fixture(autouse=True)
def _restore_survey():
    before = installed_survey()
    yield
    use_survey(before)


def capture(release, op, *positional, **keywords):
    use_survey(release)
    _, args, schema = captured_call(op, positional, keywords)
    return Variation(op, args, schema=schema)


def reopen(release, variation):
    use_survey(release)
    return canonical(Variation.from_json(json.loads(json.dumps(variation.to_json()))))


def attention(release, **fields):
    return capture(release, SDPA, X, X, X, program_config=Config("SDPAProgramConfig", **CHUNKS, **fields))


def test_the_same_call_has_one_id_on_every_release():
    assert attention(OLD).id == attention(NEW, max_k_splits=1).id == attention(NEXT, bend=0).id
    assert (
        capture(OLD, "ttnn.add", X, 2).id == capture(NEW, "ttnn.add", X, 2, fast_and_approximate_mode=True).id
    )
    assert capture(OLD, "ttnn.elu", X, alpha=0.2).id == capture(NEXT, "ttnn.elu", X).id
    assert capture(OLD, "ttnn.elu", X, alpha=0.5).id == capture(NEXT, "ttnn.elu", X, 0, 0.5).id


def test_a_default_that_has_changed_is_spelled_out():
    stored = capture(OLD, "ttnn.elu", X)
    use_survey(NEXT)
    assert for_installed(stored.op, stored.args, None)[0] == {"input_tensor": X, "alpha": 1.0}


@pytest.mark.parametrize(
    ("make", "other", "lacks"),
    [
        (lambda: attention(NEW, max_k_splits=2), OLD, "field 'max_k_splits' in SDPAProgramConfig"),
        (lambda: capture(NEW, "ttnn.gelu_bw", X, X, variant="Tanh"), OLD, "argument 'variant'"),
        (lambda: capture(OLD, "ttnn.gelu_bw", X, X, approximate="tanh"), NEW, "argument 'approximate'"),
        (lambda: capture(NEW, "ttnn.multiply", 2.0, X), OLD, "argument 'input_tensor_a': expected Tensor"),
        (lambda: capture(NEW, "ttnn.typecast", X, "int8"), OLD, "int8"),
        (lambda: capture(NEXT, "ttnn.elu", X, 3), NEW, "argument 'cap'"),
    ],
)
def test_a_call_opens_everywhere_and_says_what_another_release_lacks(make, other, lacks):
    captured = make()
    for_installed(captured.op, captured.args, captured.schema)
    assert reopen(None, captured) == reopen(other, captured) == captured
    with pytest.raises(NotInRelease, match=f"ttnn {other['ttnn']} has no .*{lacks}"):
        for_installed(captured.op, captured.args, captured.schema)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: attention(NEXT, bend=2), "field 'bend' in SDPAProgramConfig"),
        (lambda: capture(NEXT, "ttnn.gelu", X, variant="Quick"), "GeluVariant.Quick"),
    ],
)
def test_what_only_the_next_release_has_is_unjudged_there_and_incomplete_elsewhere(make, name):
    captured = make()
    with pytest.raises(Unjudged, match=name):
        build(reopen(NEXT, captured)).outputs()
    for release in (OLD, None):
        opened = reopen(release, captured)
        assert name in opened.incomplete and opened.id == captured.id


def test_a_written_call_takes_the_installed_signature_and_a_typo_is_still_refused():
    written = Variation.from_json({"op": "ttnn.novel", "args": {"input_tensor": tensor(32, 32)}})
    assert reopen(OLD, reopen(NEXT, written)).schema == "(input_tensor: Tensor)"
    with pytest.raises(InvalidVariation, match="not one of ttnn's operations"):
        reopen(OLD, written)


def test_an_import_keeps_a_new_field_or_names_it():
    def imported(fields, memory="range_lockstep_allocation=0"):
        config = f"SDPAProgramConfig(compute_with_storage_grid_size=2-2, q_chunk_size=32, k_chunk_size=32, {fields})"
        placed = (
            f"MemoryConfig(memory_layout=TensorMemoryLayout::INTERLEAVED,buffer_type=BufferType::L1,{memory})"
        )
        printed = {"type": "ttnn.Tensor", "shape": [1, 1, 32, 32], "dtype": "DataType.BFLOAT16"}
        return parse_call(SDPA, [printed] * 3, {"program_config": config, "memory_config": placed})

    use_survey(OLD)
    assert imported("max_k_splits=1").args["program_config"] == Config("SDPAProgramConfig", **CHUNKS)
    assert imported("max_k_splits=2").args["program_config"]["max_k_splits"] == 2
    assert "'bend'" in imported("bend=2").incomplete
    assert "bend=0" in imported("bend=0").notes[0]
    assert "range_lockstep_allocation" in imported("max_k_splits=1", "range_lockstep_allocation=1").incomplete


def test_an_unbundled_ttnn_is_surveyed_once_in_another_process(tmp_path, monkeypatch):
    package = tmp_path / "ttnn"
    package.mkdir()
    source = f"""
import os, pathlib, types
from opvary.ttnn_api.surveys import _IN_CHILD, stored_survey
assert _IN_CHILD in os.environ and stored_survey() is None
with pathlib.Path({str(tmp_path / "imports")!r}).open("a") as log:
    log.write("x")
def function(): ...
function.__nb_signature__ = [("def novel(input_tensor: ttnn.Tensor) -> ttnn.Tensor", None, None)]
operation = types.SimpleNamespace(python_fully_qualified_name="ttnn.novel", function=function)
decorators = types.SimpleNamespace(REGISTERED_OPERATIONS=[operation], FastOperation=bytes)
"""
    (package / "__init__.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "ttnn", raising=False)
    monkeypatch.setenv("OPVARY_HOME", str(tmp_path / "home"))
    for _ in range(2):
        assert surveys.stored_survey.__wrapped__()["ops"] == {"ttnn.novel": ["(input_tensor: Tensor)"]}
    assert (tmp_path / "imports").read_text() == "x" and "ttnn" not in sys.modules

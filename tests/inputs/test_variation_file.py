import json
import subprocess
import sys
import tracemalloc
from collections import Counter

import pytest
from harness import SSD, call, tensor

from opvary.errors import UserError
from opvary.files import MAX_FILE_BYTES, read_text
from opvary.inputs.variation_file import load_variations, read_variation_file

RELU = {"op": "aten.relu.default", "args": {"self": tensor(2, 3)}}
SOFTPLUS = {"op": "aten.softplus.default", "args": {"self": tensor(2, 3), "beta": 2}}


def text_of(*entries, **header):
    return json.dumps({"format": 1, "model": "m", "variations": list(entries), **header}, indent=1)


def test_ssd_has_every_row():
    variations = load_variations([SSD])
    assert len(variations) == 232
    assert sum(bool(variation.incomplete) for variation in variations) == 17
    assert Counter(variation.op for variation in variations)["aten.convolution.default"] == 31


def test_ids_are_pinned_for_good():
    assert call("relu", self=tensor(1, 128, 3, 3)).id == "relu-550332162759"
    filled = tensor(1, 32, dtype="float32", values={"fill": -1e7})
    assert call("softplus", self=filled).id == "softplus-452106838289"
    assert "convolution-398021722489" in {variation.id for variation in load_variations([SSD])}


def test_what_changes_no_call_changes_no_id():
    plain = call("add.Tensor", self=tensor(1, 4), other=tensor(4))
    noisy = tensor(1, 4, stride=[99, 1], observed={"uniform": [0, 1]}, assumed=True, memory="dram")
    assert call("add.Tensor", alpha=1, other=tensor(4), self=noisy, extra={"calls": 7}).id == plain.id
    assert (
        call("zeros", size=[2], device="cuda", pin_memory=False, layout="strided").id
        == call("zeros", size=[2]).id
    )


def test_what_changes_the_call_changes_the_id():
    forms = [{}, {"stride": [1, 2]}, {"values": {"fill": 0}}, {"layout": "row_major"}, {"memory": "l1"}]
    ids = {call("relu", self=tensor(2, 3, **form)).id for form in forms}
    ids.add(call("relu", self=tensor(2, 3), extra={"settings": {"fidelity": "LoFi"}}).id)
    assert len(ids) == 6


def test_one_call_in_two_models_is_one_case(tmp_path):
    for model, calls in (("a", 2), ("b", 3)):
        (tmp_path / f"{model}.json").write_text(text_of({**RELU, "calls": calls}, model=model))
    (only,) = load_variations(sorted(tmp_path.iterdir()))
    assert (only.models, only.calls) == ({"a": 2, "b": 3}, 5)


def test_a_file_reads_back_as_it_was_written():
    assert read_variation_file(SSD).text() == SSD.read_text()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: f"My variations\n\n```json\n{text}\n```\n".encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, save):
    (tmp_path / "v.json").write_bytes(save(text_of(RELU)))
    assert [variation.id for variation in load_variations([tmp_path / "v.json"])] == [
        call("relu", self=tensor(2, 3)).id
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (text_of(RELU)[:-30], ["line", "truncated"]),
        (text_of(RELU, {**RELU, "op": "aten.rellu.default"}), ["entry 2", "unknown op", "aten.relu.default"]),
        (text_of({**RELU, "args": {"self": tensor(2), "dim": 1}}), ["entry 1", "unknown argument 'dim'"]),
        (text_of({**RELU, "args": {}}), ["entry 1", "'self' is missing"]),
        (text_of({**RELU, "args": {"self": tensor(2, -3)}}), ["entry 1", "'self'", ">= 0", "shape[1]"]),
        (text_of({**RELU, "args": {"self": tensor(2, dtype="bf16")}}), ["entry 1", "unknown dtype 'bf16'"]),
        (text_of({**RELU, "args": {"self": tensor(2, values={"data": [1]})}}), ["data has 1 numbers"]),
        (text_of({**RELU, "args": {"self": "big"}}), ["expected Tensor"]),
        (text_of(RELU, format=2), ["format 2 is newer", "upgrade"]),
        ('{"variations": [{"op": "a", "op": "b"}]}', ["'op' appears twice"]),
        ("[" * 100_000, ["nested too deeply"]),
        ("", ["empty"]),
        (text_of(RELU, settings={"fidelity": "LoFi"}), ["'settings' has no effect at the top level"]),
        (text_of(RELU, settings={"fidelity": "LoFi"}, versions={}, source="net.py:build"), ["'settings'"]),
        (text_of(RELU, grid={"dtype": ["float32"]}), ["'grid' has no effect at the top level"]),
        (text_of(RELU, dtype="float32"), ["top level", "unknown field 'dtype'"]),
        (text_of(RELU, model=3), ["got `int`", "`model`"]),
        (text_of({**RELU, "calls": -1}), ["entry 1", ">= 0", "`calls`"]),
        (
            text_of({**RELU, "settings": {"fidelty": "LoFi"}}),
            ["entry 1", "settings: unknown field 'fidelty'"],
        ),
        (text_of({**RELU, "settings": {"approximate": "no"}}), ["entry 1", "`bool", "`approximate`"]),
        (text_of({**RELU, "device": {"chip": "wormhole"}}), ["entry 1", "'device' is only for a ttnn call"]),
        (
            text_of({**RELU, "args": {"self": tensor(2, 2, placement=[1])}}),
            ["'placement' is only for a ttnn"],
        ),
        (text_of({**RELU, "device": {"meshes": [2]}}), ["entry 1", "device: unknown field 'meshes'"]),
        (text_of({**RELU, "args": {"self": tensor(2, assumed="no")}}), ["'self'", "`assumed`"]),
        (text_of({**RELU, "args": {"self": tensor(2, dtype="\ud800")}}), ["'self'", "unknown dtype"]),
        (text_of({**RELU, "args": {"self": {"shape": [2]}}}), ["'self'", "missing required field `dtype`"]),
        (text_of({**SOFTPLUS, "grid": {"beta.dtype": ["float32"]}}), ["'beta.dtype' has no effect"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_bad_files_name_the_file_the_entry_and_the_cause(tmp_path, text, words):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(UserError) as caught:
        load_variations([tmp_path / "bad.json"])
    for word in ["bad.json", *words]:
        assert word in str(caught.value)


@pytest.mark.parametrize(
    ("saved", "text"),
    [
        ("café ".encode() + b"\xe9 " + "naïve ✅".encode(), "café \ufffd naïve ✅"),
        ("café – 5 €".encode("utf-16"), "café – 5 €"),
        ("é\r\n".encode() * 50_000, "é\n" * 50_000),
    ],
    ids=["one stray byte", "utf-16", "long"],
)
def test_accents_survive(tmp_path, saved, text):
    (tmp_path / "file").write_bytes(saved)
    tracemalloc.start()
    assert read_text(tmp_path / "file") == text
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < MAX_FILE_BYTES / 100


@pytest.mark.parametrize("keywords", [{"hidden_size": 64}, {"approximate": True}])
def test_a_capture_s_record_of_its_model_keywords_still_opens(tmp_path, keywords):
    header = {"source": "net.py:build", "settings": keywords, "weights": "none", "versions": {"torch": "2"}}
    (tmp_path / "v.json").write_text(text_of(RELU, **header))
    file = read_variation_file(tmp_path / "v.json")
    assert file.about == header
    assert file.variations[0].id == call("relu", self=tensor(2, 3)).id


def test_recording_a_variation_needs_no_msgspec():
    """`opvary exec` records inside the user's own Python."""
    code = "import sys; sys.modules['msgspec'] = None; from opvary.data.variation import *; print(Variation('ttnn.exp', {}).id)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith("exp-")

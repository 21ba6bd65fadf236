"""The verdict catches injected faults, and spares sound results of real ttnn."""

import json
import shutil

import pytest
from harness import needs, save_kernels

from opvary.cli import main
from opvary.data.result import RIGHT
from opvary.diagnose.selftest.faults import FAULTS
from opvary.diagnose.selftest.faulty_kernels import FAULTY_KERNELS, faulty_kernels_in
from opvary.diagnose.selftest.sound import RECORDING
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner


def test_the_verdict_beside_pcc_and_assert_close(capsys):
    status = main(["selftest", "--json", "--only", "injected", "--only", "sound"])
    output = capsys.readouterr().out
    print(output)  # shown on failure
    counts = json.loads(output)
    assert status == 0
    caught, alarms = counts["caught"], counts["false_alarms"]
    assert caught["cases"] >= 200
    assert caught["opvary"] >= 0.98 * caught["cases"]
    assert set(counts["caught_by_kind"]) == {fault.kind for fault in FAULTS}
    assert counts["caught_by_kind"]["gain"]["PCC ≥ 0.99"] < counts["caught_by_kind"]["gain"]["cases"] / 10
    assert counts["sound_source"].startswith("sim ")
    assert alarms["cases"] >= 200
    assert alarms["opvary"] == 0 < alarms["assert_close"]


def test_a_faulty_kernel_is_caught_only_by_its_values_or_effects(tmp_path, capsys):
    for name in ("clone_aliases", "relu6_no_ceiling", "relu_inplace_not_written"):
        shutil.copytree(FAULTY_KERNELS / name, tmp_path / name)
    shutil.copytree(tmp_path / "clone_aliases", tmp_path / "raises")
    save_kernels(tmp_path / "raises", "kernel('aten.clone.default')(lambda x: 1 / 0)", "kernel.py")
    assert main(["selftest", "--json", "--faulty", str(tmp_path)]) == 1
    counts = json.loads(capsys.readouterr().out)
    expected = {"cases": 4, "opvary": 3, "opvary --quick": 2, "PCC ≥ 0.99": 1, "assert_close": 1}
    assert counts["faulty_kernels_caught"] == expected
    assert (counts["faulty_kernels_missed"], counts["left_out"]) == (["raises"], [])


@needs("sim")
def test_one_faulty_kernel_of_each_kind_is_caught_on_the_simulator():
    """Their ops differ, so that one worker serves them all."""
    names = [
        "relu6_no_ceiling",
        "addcmul_noop",
        "softmax_no_max",
        "addmm_bias_last_tile",
        "argmax_skips_last_tile",
        "relu_clobbers_input",
        "mm_weights_in_bf8",
    ]
    kernels = [kernel for name in names for kernel in faulty_kernels_in(FAULTY_KERNELS / name)]
    with Runner(RunOptions(target="sim", case_timeout=900)) as runner:
        sound = [runner.attempt(kernel.variations[0]).result for kernel in kernels]
        runner.use_kernels(tuple(str(kernel.folder) for kernel in kernels))
        faulty = [runner.attempt(kernel.variations[0]).result for kernel in kernels]
    print(
        *(f"{result.id}: {result.outcome} {result.message}" for result in sound + faulty), sep="\n"
    )  # shown on failure
    # ttnn's own softmax reads its padding, which only a context probe shows.
    failures = [result.signature for result in sound if result.outcome not in RIGHT]
    assert failures == ["aten._softmax: wrong [dirty_padding]"]
    assert not any(result.is_hazard for result in faulty)
    assert [result.outcome for result in faulty] == ["wrong"] * len(names)


def test_a_folder_without_faulty_kernels_is_bad_input(tmp_path, capsys):
    assert main(["selftest", "--faulty", str(tmp_path)]) == 2
    assert "variations.json" in capsys.readouterr().err


def test_the_recording_is_small():
    assert RECORDING.stat().st_size < 2_000_000


@pytest.mark.parametrize("contents", [b"", b"not a zip", None])
def test_a_corrupt_recording_is_bad_input(tmp_path, capsys, contents):
    path = tmp_path / "sound.npz"
    path.write_bytes(RECORDING.read_bytes()[:5000] if contents is None else contents)
    assert main(["selftest", "--sound", str(path)]) == 2
    assert "not a usable recording" in capsys.readouterr().err

"""The verdict catches injected faults, and spares sound results of real ttnn."""

import json

import pytest

from opvary.cli import main
from opvary.selftest.faults import FAULTS
from opvary.selftest.sound import RECORDING


def test_the_verdict_beside_pcc_and_assert_close(capsys):
    status, said = main(["selftest", "--json"]), capsys.readouterr().out
    print(said)  # shown on failure
    counts = json.loads(said)
    assert status == 0
    caught, alarms = counts["caught"], counts["false_alarms"]
    assert caught["cases"] >= 200
    assert caught["opvary"] >= 0.98 * caught["cases"]
    assert set(counts["caught_by_kind"]) == {fault.kind for fault in FAULTS}
    assert counts["caught_by_kind"]["gain"]["PCC ≥ 0.99"] < counts["caught_by_kind"]["gain"]["cases"] / 10
    assert counts["sound_source"].startswith("sim ")
    assert alarms["cases"] >= 200
    assert alarms["opvary"] == 0 < alarms["assert_close"]


def test_the_recording_is_small():
    assert RECORDING.stat().st_size < 2_000_000


@pytest.mark.parametrize("contents", [b"", b"not a zip", None])
def test_a_spoilt_recording_is_bad_input(tmp_path, capsys, contents):
    path = tmp_path / "sound.npz"
    path.write_bytes(RECORDING.read_bytes()[:5000] if contents is None else contents)
    assert main(["selftest", "--sound", str(path)]) == 2
    assert "not a usable recording" in capsys.readouterr().err

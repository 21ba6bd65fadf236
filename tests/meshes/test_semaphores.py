"""Global semaphores and sub-devices: recording them, and creating them again."""

from unittest.mock import Mock

import pytest
from collective_calls import COLLECTIVE_CALLS, GATHER, SHARD
from harness import ROOT, needs, opvary, results_in, save_variations

from opvary.cli import main
from opvary.data.tensor import Config, InvalidVariation
from opvary.data.variation import Variation
from opvary.inputs.variation_file import read_variation_file
from opvary.ops import canonical
from opvary.runner.worker.semaphores import HandleBuilder
from opvary.targets.choice import unavailable_reason

PROBLEM = unavailable_reason("sim", "wormhole", (1, 2))
needs_simulated_mesh = pytest.mark.skipif(PROBLEM is not None, reason=f"no simulated mesh: {PROBLEM}")
SIMULATED = ["--target=sim", "--mesh=1x2"]
MLP = ROOT / "tests/field/mesh/async_mlp.py"
WORKERS = [[0, 1, 7, 6]]
SUB_DEVICE = Config("SubDeviceId", index=1, sub_devices=[[[0, 0, 7, 0]], WORKERS])
ON_WORKERS = Config("global_semaphore", cores=WORKERS)
# It continues after the MLP, whose manager is no longer loaded.
MORE_CALLS = """
def more(device):
    run(device)
    x = ttnn.from_torch(torch.ones(1, 1, 64, 32).bfloat16(), layout=ttnn.TILE_LAYOUT, device=device)
    cores = ttnn.num_cores_to_corerangeset(64, device.compute_with_storage_grid_size())
    first, second = (ttnn.create_global_semaphore(device, cores, 0, ttnn.BufferType.L1_SMALL) for _ in range(2))
    ttnn.reset_global_semaphore_value(second, 3)
    ttnn.experimental.all_gather_async(x, 3, [first, second], barrier_semaphore=first, subdevice_id=ttnn.SubDeviceId(0))
"""


def gather(**args):
    raw = {"op": "ttnn.experimental.all_gather_async", "args": {"input_tensor": SHARD, **GATHER, **args}}
    return canonical(Variation.from_json(raw | {"device": {"mesh": [1, 2]}}))


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"subdevice_id": SUB_DEVICE.changed(index=2).to_json()}, "no sub-device with the index 2"),
        ({"barrier_semaphore": {"type": "global_semaphore", "address": 32}}, "unknown field 'address'"),
    ],
)
def test_a_wrong_description_is_refused(args, cause):
    with pytest.raises(InvalidVariation, match=cause):
        gather(**args)


@pytest.fixture
def card(monkeypatch):
    """A stand-in for ttnn, with a device of 8x8 cores, in the environment of a card."""
    monkeypatch.delenv("TT_METAL_SLOW_DISPATCH_MODE", raising=False)
    monkeypatch.delenv("TT_METAL_MOCK_CLUSTER_DESC_PATH", raising=False)
    ttnn = Mock(
        CoreCoord=lambda *xy: [*xy],
        CoreRange=list.__add__,
        CoreRangeSet=list,
        SubDeviceId=int,
        SubDevice=tuple,
    )
    ttnn.create_global_semaphore.side_effect = lambda device, cores, *_: Mock(cores=cores)
    ttnn.device.compute_with_storage_grid_size.return_value = Mock(x=8, y=8)
    return ttnn


def manager_calls(ttnn):
    return [name.removeprefix("device.") for name, *_ in ttnn.mock_calls if name.endswith("manager")]


def test_a_worker_on_a_card_loads_the_manager_for_one_call_even_if_it_raises(card):
    shared = ON_WORKERS.changed(shared=1)
    args = {"subdevice_id": SUB_DEVICE, "several": [shared, ON_WORKERS], "barrier": shared}
    with (
        pytest.raises(RuntimeError),
        HandleBuilder(card, card.device, owns_device=True).creating(args) as made,
    ):
        assert manager_calls(card) == ["create_sub_device_manager", "load_sub_device_manager"]
        raise RuntimeError
    card.device.create_sub_device_manager.assert_called_once_with([([[0, 0, 7, 0]],), (WORKERS,)], 0)
    assert manager_calls(card)[2:] == ["clear_loaded_sub_device_manager", "remove_sub_device_manager"]
    assert (made["subdevice_id"], made["barrier"].cores) == (1, WORKERS)
    assert made["barrier"] is made["several"][0] is not made["several"][1]


@pytest.mark.parametrize(
    ("is_slow_dispatch", "owns_device", "expected"),
    [(True, True, (0, [[0, 0, 7, 7]])), (False, False, (1, WORKERS))],
)
def test_no_manager_is_loaded_on_a_simulator_or_on_a_programs_own_device(
    card, monkeypatch, is_slow_dispatch, owns_device, expected
):
    if is_slow_dispatch:
        monkeypatch.setenv("TT_METAL_SLOW_DISPATCH_MODE", "1")
    args = {"subdevice_id": SUB_DEVICE, "barrier": ON_WORKERS}
    with HandleBuilder(card, card.device, owns_device).creating(args) as made:
        assert (made["subdevice_id"], made["barrier"].cores) == expected
    assert manager_calls(card) == []


@needs("dry")
def test_an_llm_ports_collectives_are_captured_and_validated_on_eight_chips(tmp_path):
    (tmp_path / "port.py").write_text(MLP.read_text() + MORE_CALLS)
    file, run = tmp_path / "calls.json", tmp_path / "run"
    assert main(["capture", f"ttnn:{tmp_path}/port.py:more", "-o", str(file), "--mesh=1x8"]) == 0
    variations = read_variation_file(file).variations
    in_layers, last = (variation for variation in variations if variation.name == "all_gather_async")
    assert in_layers.calls == 2  # although each layer has its own semaphores
    assert in_layers.args["subdevice_id"] == SUB_DEVICE
    assert in_layers.args["multi_device_global_semaphore"] == [ON_WORKERS] * 2
    small = Config("global_semaphore", buffer_type="L1_SMALL")
    assert last.args["multi_device_global_semaphore"] == [
        small.changed(shared=1),
        small.changed(initial_value=3),
    ]
    assert last.args["barrier_semaphore"] == small.changed(shared=1)
    assert last.args["subdevice_id"] == Config("SubDeviceId")

    too_few = Variation(last.op, last.args | {"multi_device_global_semaphore": [small]}, device=last.device)
    save_variations(file, [*variations, too_few])
    assert main(["run", "--target=dry", "--mesh=1x8", f"--variations={file}", f"--report-dir={run}"]) == 1
    outcomes = {name: result.outcome for name, result in results_in(run).items()}
    assert outcomes == {variation.id: "accepted" for variation in variations} | {too_few.id: "rejected"}


@needs_simulated_mesh
def test_an_llm_ports_collectives_are_checked_in_place_and_replayed(tmp_path):
    done = opvary("check", f"ttnn:{MLP}:run", *SIMULATED, "--strict", "--report-dir=check", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert "computes what its torch reference does" in done.stdout

    assert opvary("capture", f"ttnn:{MLP}:run", "--mesh=1x2", "-o", "mlp.json", cwd=tmp_path).returncode == 0
    words = ["--variations=mlp.json", "--report-dir=run", "--quick"]
    assert opvary("run", *SIMULATED, "-n0", *words, cwd=tmp_path).returncode == 0
    replayed = results_in(tmp_path / "run")
    assert [result.outcome for result in replayed.values()] == ["pass"] * 6


@needs_simulated_mesh
def test_a_repro_script_creates_its_semaphores(tmp_path):
    """ttnn adds the shards whatever `math_op` is, which gives a real fault to reproduce."""
    raw = next(raw for raw in COLLECTIVE_CALLS if "num_devices" in raw["args"])
    variation = canonical(Variation.from_json(raw | {"args": raw["args"] | {"math_op": "Max"}}))
    save_variations(tmp_path / "max.json", [variation])
    words = ["--variations=max.json", "--report-dir=run", "--quick", "--no-retry"]
    assert opvary("run", *SIMULATED, "-n0", *words, cwd=tmp_path).returncode == 1
    done = opvary("repro", "run", variation.id, "-o", "fault.py", cwd=tmp_path)
    assert done.returncode == 0 and "FAULT" in done.stdout, done.stdout + done.stderr
    assert "ttnn.create_global_semaphore(" in (tmp_path / "fault.py").read_text()

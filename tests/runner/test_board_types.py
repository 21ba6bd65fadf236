"""The boards that dry, sim and model stand for, and the board that a stored case runs on."""

import json

import pytest
from harness import needs, tensor

from opvary.cli import main
from opvary.data.variation import Variation
from opvary.errors import UserError
from opvary.inputs.variation_file import read_variation_file
from opvary.ops import canonical
from opvary.runner.board_choice import board_for
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

P150 = {"chip": "blackhole", "grid": [11, 10], "dram_banks": 8}


def shards(columns, buffer="L1"):
    memory = {"type": "MemoryConfig", "memory_layout": "WIDTH_SHARDED", "buffer_type": buffer}
    memory |= {"grid": [[0, 0, columns - 1, 0]], "shard_shape": [32, 32]}
    return tensor(32, 32 * columns) | {"memory": memory}


def call(op, device=None, **args):
    return canonical(Variation.from_json({"op": op, "args": args, "device": device}))


def relu(columns, device=None, buffer="L1"):
    return call("ttnn.relu", device, input_tensor=shards(columns, buffer))


def matmul(columns, device=None):
    operands = {"input_tensor_a": tensor(32, 32), "input_tensor_b": tensor(32, 32)}
    return call("ttnn.matmul", device, **operands, core_grid={"type": "CoreGrid", "x": columns, "y": 1})


@pytest.mark.parametrize(
    ("case", "board"),
    [
        (relu(11), "p150"),
        (relu(12), "p150-13x10"),
        (matmul(13, {"chip": "blackhole"}), "p150-13x10"),
        (matmul(14), "p150"),
        (relu(12, buffer="DRAM"), "p150"),
        (relu(13, P150), "p150"),
        (relu(1, P150 | {"grid": [13, 10]}), "p150-13x10"),
        (relu(1, P150 | {"dram_banks": 7}), "p100"),
        (relu(1, {"chip": "wormhole", "grid": [8, 7], "dram_banks": 12}), "p150"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_board_that_a_case_needs(case, board):
    assert board_for(case, "blackhole").name == board


def test_the_recorded_board_is_stored_but_is_no_part_of_the_id():
    case = relu(2, P150)
    assert case.id == relu(2).id
    assert Variation.from_json(json.loads(json.dumps(case.to_json()))).device == case.device


def test_a_board_chooses_its_chip():
    assert RunOptions.from_values({"board": "n300"}).arch == "wormhole"
    with pytest.raises(UserError, match="--board p100 has a blackhole chip"):
        RunOptions.from_values({"board": "p100", "arch": "wormhole"})
    with pytest.raises(UserError, match="--cards chooses among real boards"):
        RunOptions(board="p100").check_target("card")


@pytest.mark.parametrize(
    ("target", "fine"),
    [pytest.param("dry", "accepted", marks=needs("dry")), pytest.param("sim", "pass", marks=needs("sim"))],
)
def test_a_stored_case_keeps_its_grid_and_a_new_one_is_refused(target, fine):
    cases = [relu(13), relu(13, P150), relu(7, P150 | {"dram_banks": 7}, "DRAM"), relu(12)]
    with Runner(RunOptions(target=target, no_retry=True, quick=True)) as runner:
        stored, new, on_p100, again = (runner.run(case).result for case in cases)
    assert (stored.outcome, stored.message) == (
        fine,
        "it needs 13x1 cores, so it ran on 13x10 and fits no current card, which has 11x10",
    )
    assert (new.outcome, new.message) == ("rejected", "it needs a grid of 13x1 cores, and p150 has 11x10")
    assert (on_p100.outcome, again.outcome) == (fine, fine)


def test_a_board_that_is_asked_for_is_never_swapped():
    with Runner(RunOptions(target="model", board="p100")) as runner:
        result = runner.run(matmul(13)).result
    assert (result.outcome, result.message) == (
        "not_run",
        "captured for another board: it needs a grid of 13x1 cores, and p100 has 11x10",
    )


@needs("dry")
@pytest.mark.parametrize(("options", "grid", "banks"), [([], (11, 10), 8), (["--board", "n300"], (8, 7), 12)])
def test_a_capture_records_its_board(tmp_path, options, grid, banks):
    program, file = tmp_path / "program.py", tmp_path / "calls.json"
    program.write_text(
        "import ttnn\ndef run(device):\n    ttnn.ones([32, 32], layout=ttnn.TILE_LAYOUT, device=device)\n"
    )
    assert main(["capture", f"ttnn:{program}:run", "-o", str(file), *options]) == 0
    (case,) = read_variation_file(file).variations
    assert (case.device.grid, case.device.dram_banks) == (grid, banks)


@needs("dry")
def test_the_recorded_dispatch_is_replayed():
    def on_last_row(dispatch):
        operand = shards(8)
        operand["memory"]["grid"] = [[0, 7, 7, 7]]
        device = {"chip": "wormhole", "params": {"dispatch_core_config": dispatch}}
        return runner.attempt(call("ttnn.relu", device, input_tensor=operand))

    with Runner(RunOptions(target="dry", arch="wormhole", board="n300")) as runner:
        # Dispatching from the Ethernet cores frees an n300's eighth row.
        assert on_last_row("WORKER ROW").result.outcome == "not_run"
        assert on_last_row("ETH ROW").result.outcome == "accepted"
        assert on_last_row("os.abort()").result.outcome == "not_run"


@needs("sim")
def test_check_refuses_cores_that_only_the_simulator_has(tmp_path, capsys):
    program = tmp_path / "program.py"
    program.write_text(
        "import ttnn\ndef run(device):\n"
        "    x = ttnn.ones([32, 32], layout=ttnn.TILE_LAYOUT, device=device)\n"
        "    ttnn.matmul(x, x, core_grid=ttnn.CoreGrid(x=13, y=10))\n"
    )
    assert (
        main(["check", f"ttnn:{program}:run", "--target=sim", "--json", f"--report-dir={tmp_path / 'r'}"])
        == 1
    )
    culprit = json.loads(capsys.readouterr().out)["culprit"]
    assert (culprit["kind"], culprit["line"]) == ("wrong", 4)
    assert "it needs a grid of 13x10 cores, and the board has 11x10" in culprit["message"]

"""A case's peak L1, and its device time from the stand-in for ttnn's profiler."""

import subprocess
import sys

import pytest
from card_profiler import CYCLES, Profiler
from harness import needs, tensor

from opvary.data.variation import Variation
from opvary.ops import canonical
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner
from opvary.runner.worker import profiler as profiler_module
from opvary.runner.worker.profiler import RealtimeProfiler

TILE_BYTES = 2048


@pytest.mark.parametrize("first_id", [1, 2**16 + 5])
def test_only_the_watched_ops_count_and_the_slowest_chip_decides(first_id):
    ttnn = Profiler(first_id)
    profiler = RealtimeProfiler.if_active(ttnn)
    ttnn.launch([100 * CYCLES] * 2)  # an upload, whose records arrive during the call
    with profiler.watching():
        ttnn.launch([CYCLES, 3 * CYCLES])
        ttnn.launch([2 * CYCLES, CYCLES])
    ttnn.launch([100 * CYCLES] * 2)
    assert profiler.seconds() == pytest.approx(8e-6)
    profiler.close()
    assert not ttnn.callbacks


@pytest.mark.parametrize("lost", [{"is_dropped": True}, {"cycles": [0]}])
def test_no_time_is_given_for_part_of_a_call(monkeypatch, lost):
    monkeypatch.setattr(profiler_module, "_DELIVERY_SECONDS", 0.1)
    ttnn = Profiler(delay=0)
    profiler = RealtimeProfiler.if_active(ttnn)
    with profiler.watching():
        ttnn.launch()
        ttnn.launch(**lost)
    assert profiler.seconds() is None


def test_an_inactive_profiler_is_not_used():
    ttnn = Profiler()
    ttnn.is_active = False
    assert (RealtimeProfiler.if_active(ttnn), ttnn.callbacks) == (None, {})


@needs("dry")
def test_the_stand_in_has_the_names_of_the_installed_ttnn():
    with Runner(RunOptions(target="dry")) as runner:
        variables = runner.device.worker_environment()
    names = [f"device.{name}" for name in vars(Profiler().device)] + ["_ttnn.get_device_operation_id"]
    fields = ("runtime_id", "chip_id", "start_timestamp", "end_timestamp", "frequency")
    names += [f"device.ProgramRealtimeRecord.{name}" for name in fields]
    names.append("device.ProgramRealtimeRecordBatch.records")
    source = "import ttnn\n" + "\n".join(f"ttnn.{name}" for name in names)
    subprocess.run([sys.executable, "-c", source], env=variables, check=True, capture_output=True)


@pytest.mark.parametrize(
    "target", [pytest.param("dry", marks=needs("dry")), pytest.param("sim", marks=needs("sim"))]
)
def test_peak_l1_counts_operands_outputs_and_circular_buffers(target):
    def peak(memory=None, **args):
        operand = tensor(32, 32) | ({"memory": memory} if memory else {})
        case = canonical(Variation.from_json({"op": "ttnn.relu", "args": {"input_tensor": operand, **args}}))
        result = runner.run(case).result
        assert result.device_clock == "host"
        return result.peak_l1

    with Runner(RunOptions(target=target)) as runner:
        buffers = 4 * TILE_BYTES  # two tiles each for the input and the output
        assert peak() == buffers
        assert peak(memory_config="l1") == buffers + TILE_BYTES
        assert peak("l1") == buffers + 2 * TILE_BYTES

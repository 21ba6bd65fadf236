"""The estimate of the time left."""

import pytest
from harness import call, tensor

from opvary import progress
from opvary.data.result import Result
from opvary.runner.batch import Batch, BatchRecorder
from opvary.runner.options import RunOptions


@pytest.mark.parametrize(("reusable", "left"), [("", "12 min"), ("bcd", "2 min")])
def test_results_that_will_be_reused_take_no_time(monkeypatch, tmp_path, reusable, left):
    cases = {name: call("relu", self=tensor(rows, 8)) for rows, name in enumerate("abcde", 1)}
    costs = dict(zip((case.id for case in cases.values()), (1, 5, 5, 5, 2), strict=True))
    results = {name: Result.of(case, "model", "pass") for name, case in cases.items()}
    batch = Batch(RunOptions(target="model"), list(cases.values()), tmp_path)
    batch.reusable = {results[name].id: results[name] for name in reusable}
    now, lines = 0, []
    monkeypatch.setattr("opvary.ops.cost.cost", lambda case: costs[case.id])
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)

    recorder = BatchRecorder(batch, costs, progress.ProgressMeter(lines.append))
    recorder.add(results["b"].changed(reused=True))
    now = 60
    recorder.add(results["a"])
    recorder.finish()
    assert lines == [f"On model: 2 of 5 cases, about {left} left"]

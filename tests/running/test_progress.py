"""The estimate of the time left."""

import pytest

from opvary.plugin import progress


@pytest.mark.parametrize(("reusable", "left"), [("", "12 min"), ("bcd", "2 min")])
def test_results_that_will_be_reused_take_no_time(monkeypatch, reusable, left):
    clock = iter([0, 1, 60])
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    run = progress.Progress({"a": 1, "b": 5, "c": 5, "d": 5, "e": 2}, set(reusable))
    lines = [run.advance("b", was_run=False), run.advance("a", was_run=True)]
    monkeypatch.undo()
    assert lines == [None, f"opvary: 2 of 5 cases, about {left} left"]

"""How summaries, diffs and known-failure files treat a call that is wrong only in some context."""

import pytest
from stored_runs import case, run_of

from opvary.data.reason import make_reason
from opvary.reports.diff import outcome_change
from opvary.reports.known import KnownFailures, draft_entries
from opvary.reports.score import terminal_summary, total_score

GAIN = make_reason("gain", gain=0.5, budget=0.01)
PADDING = make_reason("dirty_padding", name="self", value="inf")
EARLIER = make_reason("earlier_call", call="a call with alpha=2")
OBSERVED = {"prelude": [{"args": {"alpha": 2}, "observed": True}]}
WITHOUT_THAT_PROBE = case(1, probes=["typical"], timing={"context": 0.1})


def hazard(number=1, **fields):
    probe = {"name": "padding", "purpose": "dirty padding", "rel_l2": fields.pop("error", 0.5)}
    trigger = {"op": "aten.relu.default", "args": {}}
    return case(number, "wrong", reasons=[PADDING, GAIN], probe=probe, trigger=trigger, **fields)


def alone(number=1, **fields):
    return case(number, "wrong", reasons=[GAIN], **fields)


def after_a_call(source):
    return case(1, "wrong", reasons=[EARLIER, GAIN, make_reason("cache_cleared")]).changed(
        source=source, rel_l2=0.7
    )


def test_each_fault_has_one_line_after_the_calls_that_are_wrong_alone():
    results = [*map(hazard, range(2, 9)), alone(9, op="aten.neg.default"), after_a_call(OBSERVED)]
    text = terminal_summary(run_of(results), 250, color=False)
    first, _, rest = text.partition("Failing only in some context: 8")
    assert "Failing: 1" in first and "padding" not in first
    padding, earlier = rest.strip().splitlines()
    assert "7 cases of relu, such as" in padding and padding.endswith("the padding of self holds inf")
    assert earlier.endswith("wrong after a call with alpha=2; right with the program cache cleared")
    assert total_score(results).failing == 9


def test_the_line_of_a_fault_describes_the_case_that_it_names_and_prefers_one_that_is_triggered():
    later = make_reason("later_call", call="a call with alpha=3")
    triggered = after_a_call(OBSERVED)
    results = [hazard(2).changed(reasons=[later, GAIN]), hazard(3).changed(reasons=[later, GAIN]), triggered]
    text = terminal_summary(run_of(results), 250, color=False)
    assert f"3 cases of relu, such as {triggered.id}, in its own context: right alone; wrong after" in text


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        (case(1, probes=["typical", "edges"]), hazard(), "new_probes"),
        (case(1, probes=["typical", "padding"]), hazard(), "regressions"),
        (WITHOUT_THAT_PROBE, hazard(), "regressions"),
        (WITHOUT_THAT_PROBE.changed(target="card"), hazard(), "new_probes"),
        (hazard(), WITHOUT_THAT_PROBE, "fixes"),
        (hazard(), case(1), "changed"),
        (hazard(), case(1, probes=["typical", "padding"]), "fixes"),
        (hazard(), hazard(error=500), None),
        (hazard(), alone(), "regressions"),
        (alone(), hazard(), "changed"),
        (case(1), after_a_call(OBSERVED), "new_probes"),
        (case(1).changed(source=OBSERVED), after_a_call(OBSERVED), "regressions"),
        (after_a_call(OBSERVED), case(1), "changed"),
        (case(1).changed(source={"before": {}}), after_a_call({"before": {}}), "regressions"),
        (alone(rel_l2=0.7).changed(source={"before": {}}), after_a_call({"before": {}}), None),
    ],
)
def test_only_a_context_that_the_old_run_tried_can_regress(old, new, change):
    assert outcome_change(old, new) == change


def test_a_drafted_entry_expects_the_context_failure_at_any_size_and_no_other(tmp_path):
    run = run_of([hazard()])
    draft_entries(run, tmp_path / "known.yaml")
    known = KnownFailures.load(tmp_path / "known.yaml")
    assert known.expecting(hazard(error=500), run.info)
    assert not known.expecting(alone(), run.info)
    assert not known.expecting(after_a_call(OBSERVED), run.info)


def test_a_released_entry_still_expects_the_failure_of_a_variation_with_before(tmp_path):
    entry = "failures:\n  - {pattern: relu, outcome: wrong, cause: 'gain # (budget # ± #)', reason: stale}\n"
    (tmp_path / "known.yaml").write_text(entry)
    known, info = KnownFailures.load(tmp_path / "known.yaml"), run_of([]).info
    assert known.expecting(alone(), info) and known.expecting(after_a_call({"before": {}}), info)
    assert not known.expecting(hazard(), info)

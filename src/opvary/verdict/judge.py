"""The judge. Every verdict is made here, for runs, the Python API and `impact` alike."""

from __future__ import annotations

from dataclasses import replace

from opvary.arithmetic.prediction import MODELLED_CHIPS
from opvary.data.reason import make_reason
from opvary.data.result import RIGHT
from opvary.ops.compute import Compute
from opvary.verdict.chips import on_chip, worst_chip
from opvary.verdict.effects import with_effects
from opvary.verdict.observation import CallUnderTest, Observation, Rerun, digest
from opvary.verdict.outputs import WRONG, Verdict, form_fault, judge_outputs
from opvary.verdict.placement import reference_for_outputs, unchecked_reason

# A kernel may call these on the host to prepare a tensor, such as a weight, unless the op itself only moves values.
_REARRANGEMENTS = frozenset(
    """reshape view permute transpose t contiguous clone detach to float bfloat16 flatten squeeze unsqueeze
    getitem cpu""".split()  # noqa: SIM905
)
_MAX_HOST_CALLS_NAMED = 6


def judge(call: CallUnderTest, observation: Observation, rerun: Rerun | None = None) -> Verdict:
    """Decide the outcome of one call from what it produced.

    `rerun` makes the call again. It separates an error that higher settings remove (`imprecise`) from one that
    they do not (`wrong`). Without it, an error that the arithmetic model cannot explain is `wrong`.
    """
    if observation.failure:
        return Verdict(observation.failure).with_reasons(*observation.reasons)
    if call.chips:
        verdicts = [_judge_chip(call, observation, rerun, chip) for chip in range(len(call.chips))]
        return worst_chip(verdicts, call, observation)
    if call.unjudged and call.has_values:
        return Verdict("unjudged").with_reasons(call.unjudged)
    if call.reference is None:
        return _judge_without_values(call, observation)

    reference = call.reference
    if reference.record.takes_placement:
        reference = reference_for_outputs(reference, observation.outputs, observation.placements)
        call = replace(call, reference=reference)

    verdict = _judge_values(call, observation)
    if verdict.outcome == "wrong":
        verdict = _retry_at_higher_settings(verdict, call, observation, rerun)
    if observation.warm and verdict.outcome in RIGHT and reference.kind != "uninitialized":
        verdict = _check_warm_call(verdict, call, replace(observation.warm, compute=observation.compute))
    if not call.is_further_probe:
        verdict = _check_min_pcc(verdict, call.min_pcc)
        if rerun and reference.kind not in ("random", "uninitialized"):
            verdict = _check_repeats(verdict, call.repeat, observation, rerun)
    verdict = _check_host_work(verdict, observation, moves_values=reference.kind in ("exact", "fill"))
    if verdict.outcome in RIGHT and (unchecked := unchecked_reason(call.call)):
        verdict = verdict.with_reasons(unchecked, outcome="unjudged")
    return replace(verdict, reference=reference)


def _judge_chip(call: CallUnderTest, observation: Observation, rerun: Rerun | None, chip: int) -> Verdict:
    """Judge one chip's part of a call on a mesh, as if it were a call of its own."""

    def rerun_on_chip(compute: Compute | None = None, *, exact: bool = False) -> Observation:
        assert rerun is not None
        return on_chip(rerun(compute, exact=exact), call, chip)

    return judge(call.chips[chip], on_chip(observation, call, chip), rerun_on_chip if rerun else None)


def applied_compute(call: CallUnderTest, observation: Observation) -> Compute:
    """Return the settings that the call really ran under, whatever was asked of it."""
    return observation.compute.on_chip(call.defaults.chip) if observation.compute else call.defaults


def _judge_without_values(call: CallUnderTest, observation: Observation) -> Verdict:
    """Check the outputs' shapes and dtypes, and the side effects. At best the call is `accepted`."""
    if not call.unjudged and (fault := form_fault(call.specified_outputs, observation.outputs)):
        return WRONG.with_reasons(fault)
    verdict = with_effects(Verdict("accepted"), call, observation)
    return _check_host_work(verdict, observation, moves_values=not observation.device_ops)


def _judge_values(call: CallUnderTest, observation: Observation, *, predict: bool = True) -> Verdict:
    """Check the outputs and the side effects. With `predict`, the hardware's rounding may explain an error."""
    assert call.reference is not None
    is_modelled = predict and call.defaults.chip in MODELLED_CHIPS and not call.is_decomposed
    compute = applied_compute(call, observation) if is_modelled else None
    return with_effects(judge_outputs(call.reference, observation.outputs, compute), call, observation)


def _retry_at_higher_settings(
    verdict: Verdict, call: CallUnderTest, first: Observation, rerun: Rerun | None
) -> Verdict:
    """Make a wrong verdict `imprecise` if its error is moderate and the highest settings remove it."""
    if rerun is None:
        if verdict.unexplained:
            return verdict.with_reasons(*verdict.reasons, make_reason("settings_untried"))
        return verdict
    approximates = bool(call.exact_arguments)
    if not (call.takes_settings or approximates):
        return verdict

    def passes_under(compute: Compute, *, exact: bool = False) -> bool:
        again = rerun(compute, exact=exact)
        return not again.failure and _judge_values(call, again, predict=False).outcome == "pass"

    compute = applied_compute(call, first)
    if compute.corrupts and passes_under(compute.without_corruption()):
        return verdict.with_reasons(*verdict.reasons, make_reason("corrupting_settings"))
    highest = compute.with_settings(compute.highest)
    if verdict.unexplained and call.takes_settings and highest != call.asked and passes_under(highest):
        return replace(verdict, outcome="imprecise")
    # An approximation is made for ordinary values, and a further probe may well leave their range.
    if approximates and (verdict.unexplained or call.is_further_probe) and passes_under(highest, exact=True):
        return replace(verdict, outcome="imprecise")
    return verdict


def _check_warm_call(first: Verdict, call: CallUnderTest, warm: Observation) -> Verdict:
    """Judge a second call that ran from the program cache and gave other bits than the first."""
    assert call.reference is not None
    second = _judge_values(call, warm)
    if second.outcome == "wrong" and not (second.unexplained and first.unexplained):
        return second.with_reasons(make_reason("warm_call"), *second.reasons)
    if call.reference.kind == "random":
        return first
    return first.with_reasons(*first.reasons, make_reason("warm_bits"))


def _check_min_pcc(verdict: Verdict, min_pcc: float | None) -> Verdict:
    if min_pcc is None or verdict.pcc is None or verdict.pcc >= min_pcc:
        return verdict
    reason = make_reason("min_pcc", pcc=verdict.pcc, least=min_pcc)
    return verdict.with_reasons(reason, *verdict.reasons, outcome="wrong")


def _check_repeats(verdict: Verdict, runs: int, first: Observation, rerun: Rerun) -> Verdict:
    """Make the call `runs` times in all. Each run must give the bits of the first."""
    if runs < 2:
        return verdict
    expected = digest(first.outputs)
    for run in range(2, runs + 1):
        again = rerun()
        if again.failure:
            when = make_reason("on_repeat", run=run, runs=runs)
            return verdict.with_reasons(when, *again.reasons, outcome=again.failure)
        if digest(again.outputs) != expected:
            return verdict.with_reasons(make_reason("unsteady", run=run, runs=runs), outcome="wrong")
    return verdict


def _check_host_work(verdict: Verdict, observation: Observation, *, moves_values: bool) -> Verdict:
    """Turn right values that the host computed into `fallback`: they say nothing about the device."""
    work = [name for name in observation.host_work if moves_values or name not in _REARRANGEMENTS]
    if not work:
        return verdict
    reason = make_reason("host_work", calls=", ".join(work[:_MAX_HOST_CALLS_NAMED]))
    if verdict.outcome in ("pass", "imprecise", "accepted"):
        return Verdict("fallback").with_reasons(reason)
    return verdict.with_reasons(*verdict.reasons, reason)

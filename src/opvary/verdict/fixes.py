"""Finding the cheapest settings under which an imprecise call passes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from opvary.arithmetic.prediction import predict_call
from opvary.data.reason import AdviceKind, Reason, make_reason
from opvary.data.result import Outcome
from opvary.data.variation import FIDELITIES, Settings
from opvary.ops.compute import Compute
from opvary.verdict.judge import judge
from opvary.verdict.metrics import measure
from opvary.verdict.observation import CallUnderTest, Rerun
from opvary.verdict.outputs import Verdict, judge_outputs

# A sample of the outputs says nothing of the worst one, so it has to be well inside the budget.
_BUDGET_SHARE, _SAMPLE = 0.8, 2048


@dataclass(frozen=True)
class JudgedCall:
    """One probe of a case, with its verdict and the means to run it again."""

    call: CallUnderTest
    verdict: Verdict
    compute: Compute  # the settings that it ran under
    rerun: Rerun

    def passes_with(self, settings: Settings, *, exact: bool = False) -> bool:
        assert self.verdict.reference is not None
        again = self.rerun(self.compute.with_settings(settings) if settings else None, exact=exact)
        if self.call.chips:  # the verdict has only the worst chip's reference
            return judge(self.call, again).outcome == "pass"
        return not again.failure and judge_outputs(self.verdict.reference, again.outputs).outcome == "pass"


@dataclass(frozen=True)
class Fix:
    """The result of the search. Without `options`, nothing was found."""

    reason: Reason
    options: str | None = None  # as the user would write them
    outcome: Outcome = "imprecise"


def find_fix(deciding: JudgedCall, probes: Sequence[JudgedCall], own: Settings, *, is_expensive: bool) -> Fix:
    """Find the cheapest change under which every probe passes. `own` are the variation's own settings.

    Each candidate is run, unless that `is_expensive` and the arithmetic model can predict the answer.
    """
    call, compute, reference = deciding.call, deciding.compute, deciding.verdict.reference
    assert reference is not None
    imprecise = [probe for probe in probes if probe.verdict.outcome == "imprecise"]
    imprecise_first = sorted(probes, key=lambda probe: probe.verdict.outcome == "pass")
    is_modelled = all(probe.verdict.predicted_gain is not None for probe in imprecise)
    is_predicted = is_modelled and (is_expensive or not call.takes_settings)

    def is_predicted_to_pass(settings: Settings) -> bool:
        return all(
            _is_predicted_to_pass(probe.verdict, compute.with_settings(settings)) for probe in imprecise
        )

    def passes_when_run(settings: Settings, *, exact: bool = False) -> bool:
        return all(probe.passes_with(settings, exact=exact) for probe in imprecise_first)

    def make_fix(kind: AdviceKind, options: str, settings: Settings) -> Fix:
        return Fix(make_reason(kind, flags=options, settings=settings.to_json()), options)

    exact_arguments = {} if is_modelled else call.exact_arguments
    arguments = " and ".join(f"{name}={value}" for name, value in exact_arguments.items())
    if exact_arguments and passes_when_run(Settings(), exact=True):
        return make_fix("passes_with", arguments, Settings())

    choices = candidates(compute, has_product=reference.kind in ("product", "attention"))
    if is_modelled:  # approximation has no part in a product
        choices = [settings for settings in choices if settings.approximate is None]
    for settings in choices:
        if is_predicted_to_pass(settings) if is_predicted else passes_when_run(settings):
            if not call.takes_settings:
                return make_fix("mend_of_kernel", options_text(settings, own), settings)
            kind: AdviceKind = "mend_predicted" if is_predicted else "passes_with"
            return make_fix(kind, options_text(settings, own), settings)

    if exact_arguments and call.takes_settings and passes_when_run(compute.highest, exact=True):
        return make_fix(
            "passes_with", f"{arguments} and {options_text(compute.highest, own)}", compute.highest
        )
    # The arithmetic model predicts a pass at the highest settings, so the remaining error is not rounding.
    if is_modelled and not is_predicted and choices and is_predicted_to_pass(choices[-1]):
        return Fix(make_reason("unmended"), outcome="wrong")
    return Fix(make_reason("no_mend"))


def options_text(settings: Settings, own: Settings) -> str:
    """Write the settings as options, or as JSON where the variation sets them itself and no option applies."""
    if settings.to_json().keys() & own.to_json().keys():
        return f'"settings": {json.dumps(settings.over(own).to_json())} in the variation'
    return settings.flags()


def candidates(compute: Compute, *, has_product: bool) -> list[Settings]:
    """List the ways to raise these settings, cheapest first, without those that corrupt values on this chip.

    A phase of the matrix unit costs most; then float32 accumulation, which halves the registers; then exact
    functions. The packer's accumulation is nearly free.
    """
    choices = product(
        [None, *FIDELITIES[FIDELITIES.index(compute.fidelity) + 1 :]],
        [None] if compute.fp32_accumulate else [None, True],
        [None, False] if compute.approximate else [None],
        [None, True] if has_product and not compute.packer_l1_accumulate else [None],
    )
    raised = [_without_corruption(settings, compute) for choice in choices if (settings := Settings(*choice))]
    return list(dict.fromkeys(filter(None, raised)))


def _without_corruption(settings: Settings, compute: Compute) -> Settings:
    """Lower the fidelity where these settings would corrupt values."""
    fidelity = replace(compute, **settings.to_json()).without_corruption().fidelity
    return replace(settings, fidelity=None if fidelity == compute.fidelity else fidelity)


def _is_predicted_to_pass(verdict: Verdict, compute: Compute) -> bool:
    """Return whether the arithmetic model predicts an error well inside the budget under `compute`."""
    assert verdict.reference is not None
    expected, budget = verdict.reference.values[0], verdict.budget
    prediction = predict_call(verdict.reference.call, compute, outputs=_SAMPLE, anywhere=True)
    if prediction is None or expected is None or budget is None:
        return False
    metrics = measure(prediction.values, expected.reshape(-1)[prediction.places])
    if metrics.gain is None or metrics.rel_l2 is None:
        return False
    return (
        abs(metrics.gain - 1) <= _BUDGET_SHARE * budget.gain
        and metrics.rel_l2 <= _BUDGET_SHARE * budget.rel_l2
    )

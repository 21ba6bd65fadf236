"""The settings that might mend an imprecise case, cheapest first, and what the model says of one."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from opvary.arithmetic.prediction import predict_call
from opvary.ops.compute import Compute
from opvary.variation import Settings
from opvary.variation.call import FIDELITIES
from opvary.verdict.figures import measure
from opvary.verdict.judge import Verdict
from opvary.verdict.reference import Reference

# A sample of the outputs says nothing of the worst one, so it has to be well inside the budget.
_ROOM, _SAMPLE = 0.8, 2048


def candidates(compute: Compute, *, has_product: bool) -> list[Settings]:
    """Each raises something. A phase of the matrix unit costs most; then float32
    accumulation, which halves the registers; then exact functions; the packer's accumulation is nearly free.

    None corrupts values on this chip. Where a lower fidelity avoids that, the mend names it.
    """
    choices = product(
        [None, *FIDELITIES[FIDELITIES.index(compute.fidelity) + 1 :]],
        [None] if compute.fp32_accumulate else [None, True],
        [None, False] if compute.approximate else [None],
        [None, True] if has_product and not compute.packer_l1_accumulate else [None],
    )
    mends = [_sound(settings, compute) for choice in choices if (settings := Settings(*choice))]
    return list(dict.fromkeys(filter(None, mends)))


def _sound(mend: Settings, compute: Compute) -> Settings:
    asked = replace(compute, **mend.to_json())
    fidelity = asked.sound().fidelity
    return replace(mend, fidelity=None if fidelity == compute.fidelity else fidelity)


def is_predicted_to_pass(reference: Reference, verdict: Verdict, compute: Compute) -> bool:
    call, expected, budget = reference.call, reference.values[0], verdict.budget
    prediction = predict_call(call, compute, outputs=_SAMPLE, anywhere=True)
    if prediction is None or expected is None or budget is None:
        return False
    figures = measure(prediction.values, expected.reshape(-1)[prediction.places])
    if figures.gain is None or figures.rel_l2 is None:
        return False
    return abs(figures.gain - 1) <= _ROOM * budget.gain and figures.rel_l2 <= _ROOM * budget.rel_l2

"""Finding the cheapest settings under which an imprecise case passes."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from opvary.ops.approximations import exact_arguments
from opvary.ops.cost import multiply_adds
from opvary.result import Reason, because
from opvary.runner.messages import KernelInfo
from opvary.runner.native import without_approximations
from opvary.runner.trial import Rerun, Trial
from opvary.variation import Settings
from opvary.verdict import judge
from opvary.verdict.mends import candidates, is_predicted_to_pass

# Multiply-adds: about a second of the simulator. Beyond it each try is too dear, and the model chooses.
_WORTH_RUNNING = 6 * 10**7


def mended(decided: Trial, trials: Sequence[Trial], kernel: KernelInfo, rerun: Rerun) -> Trial:
    """`decided` is imprecise. A mend is given only if every one of `trials` passes under it."""
    prepared, reference = decided.prepared, decided.reference
    assert prepared and reference and decided.compute
    compute, off = decided.compute, [it for it in trials if it.result.outcome == "imprecise"]
    is_modelled = all(it.result.predicted_gain is not None for it in off)
    is_dear = decided.result.target != "card" and multiply_adds(prepared.variation) > _WORTH_RUNNING
    is_predicted = is_modelled and (is_dear or not kernel.takes_settings)

    def should_pass(settings: Settings) -> bool:
        assert all(it.reference and it.verdict for it in off)
        return all(is_predicted_to_pass(it.reference, it.verdict, compute.under(settings)) for it in off)  # type: ignore[arg-type]

    def does_pass(settings: Settings, *, exactly: bool = False) -> bool:
        in_order = sorted(trials, key=lambda it: it.result.outcome == "pass")
        return all(_outcome_under(it, settings, rerun, exactly) == "pass" for it in in_order)

    exact = exact_arguments(prepared.call.specs) if prepared.variation.is_native and not is_modelled else {}
    arguments = " and ".join(f"{name}={value}" for name, value in exact.items())
    if exact and does_pass(Settings(), exactly=True):
        return _with(decided, because("passes_with", flags=arguments, settings={}), mend=arguments)
    works: Callable[[Settings], bool] = should_pass if is_predicted else does_pass
    choices = candidates(compute, has_product=reference.kind in ("product", "attention"))
    if is_modelled:  # approximation has no part in a product
        choices = [it for it in choices if it.approximate is None]
    if mend := next(filter(works, choices), None):
        words = in_words(mend, prepared.variation.settings)
        kind = (
            "mend_of_kernel"
            if not kernel.takes_settings
            else "mend_predicted"
            if is_predicted
            else "passes_with"
        )
        return _with(decided, because(kind, flags=words, settings=mend.to_json()), mend=words)
    if exact and kernel.takes_settings and does_pass(compute.highest, exactly=True):
        words = f"{arguments} and {in_words(compute.highest, prepared.variation.settings)}"
        return _with(
            decided, because("passes_with", flags=words, settings=compute.highest.to_json()), mend=words
        )
    # Rounding that the model explains goes away with the settings that cause it. This error has not.
    if not is_predicted and any(map(should_pass, choices[-1:])) and is_modelled:
        return _with(decided, because("unmended"), outcome="wrong")
    return _with(decided, because("no_mend"))


def _outcome_under(trial: Trial, settings: Settings, rerun: Rerun, exactly: bool) -> str:
    assert trial.prepared and trial.reference and trial.compute
    job = without_approximations(trial.prepared.job) if exactly else trial.prepared.job
    reply = rerun(replace(job, compute=trial.compute.under(settings)) if settings else job)
    return reply.failure or judge(trial.reference, reply.outputs).outcome


def in_words(mend: Settings, own: Settings) -> str:
    """No option overrides what a variation sets itself."""
    if mend.to_json().keys() & own.to_json().keys():
        return f'"settings": {json.dumps(mend.over(own).to_json())} in the variation'
    return mend.flags()


def _with(trial: Trial, reason: Reason, **changes: object) -> Trial:
    return replace(trial, result=trial.result.changed(reasons=[*trial.result.reasons, reason], **changes))

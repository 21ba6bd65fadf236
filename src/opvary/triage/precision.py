"""Whether a wrong result is a matter of precision, and whether another target shares it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from opvary.errors import UserError
from opvary.inputs import on_device_dtypes
from opvary.result.reason import MENDS
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial
from opvary.search.bench import Bench
from opvary.search.signature import effects_of
from opvary.variation import Settings, tensors_in
from opvary.variation.tensor import BLOCK_FLOATS
from opvary.verdict.fixes import candidates, options_text

_MEANINGS = {  # by the witness: what it means if it fails too, and if it passes
    "sim": ("the simulator agrees, so suspect the software", "the simulator disagrees, so suspect the card"),
    "model": (
        "the model agrees, so suspect the kernel's own code",
        "the model disagrees, so suspect ttnn rather than the kernel's own code",
    ),
}


def precision_or_bug(trial: Trial, runner: Runner) -> str:
    """Each try has the inputs of `trial`."""
    case, bench = trial.result.variation(), Bench(runner)
    if effects_of(trial.result):
        return "a bug: no setting can excuse a side effect"
    if advice := next((it for it in trial.result.reasons if it.kind in MENDS), None):  # the run has tried
        return f"precision: {advice}"
    if trial.reference is None or not (trial.verdict and (trial.verdict.budget or not trial.verdict.figures)):
        return "a bug: this op rounds nothing, so no setting can excuse a difference"
    kernel = runner.kernel_for(case.op)
    takes_settings = kernel is not None and kernel.takes_settings
    assert trial.compute

    def passes(cure: Settings) -> bool:
        cured = bench.attempt(replace(case, settings=cure.over(case.settings)), key=case.id)
        return cured.result.outcome == "pass"

    if takes_settings and passes(highest := trial.compute.highest):  # so a bug costs one try
        cures = candidates(trial.compute, has_product=trial.reference.kind in ("product", "attention"))
        return (
            f"precision: it passes with {options_text(next(filter(passes, cures), highest), case.settings)}"
        )
    tried = (
        "neither higher fidelity nor fp32 accumulation mends it"
        if takes_settings
        else f"the {'call' if case.is_native else 'kernel'} takes no compute settings"
    )
    is_narrow = any(it.dtype in ("bfloat16", "float16", *BLOCK_FLOATS) for it in tensors_in(case.args))
    if not is_narrow or runner.options.dtype:
        return f"a bug: {tried}"
    wide = bench.attempt(on_device_dtypes(case, "float32"), key=case.id).result
    if wide.outcome == "pass":
        return f"precision, or a bug in the narrow dtype alone: {tried}, but it passes with --dtype float32"
    return f"a bug: {tried}, and in float32 it is {'wrong too' if wide.outcome == 'wrong' else wide.outcome}"


def second_opinion(trial: Trial, witness: Runner, is_alike: Callable[[Trial], bool]) -> str:
    try:
        other = Bench(witness).attempt(trial.result.variation())
    except UserError as error:
        return f"it cannot run: {error}"
    agrees, disagrees = _MEANINGS[witness.options.target]
    result = other.result
    if is_alike(other):
        digest = result.deciding.output_digest
        same_bits = digest is not None and digest == trial.result.deciding.output_digest
        return f"{result.outcome}, bit for bit: {agrees}" if same_bits else f"{result.outcome}: {agrees}"
    if result.outcome in ("pass", "imprecise"):
        return f"{result.outcome}: {disagrees}"
    return f"{result.outcome}, which says nothing either way"

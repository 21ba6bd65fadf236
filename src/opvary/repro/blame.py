"""Whether a failure is the kernel's own, and so nothing to report to ttnn's makers."""

from __future__ import annotations

from dataclasses import replace

from opvary.errors import UserError
from opvary.result import RIGHT
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial
from opvary.search.errors import is_accident
from opvary.search.patterns import shows, signature_of
from opvary.variation import tensors_in


def against_the_kernel(trial: Trial, options: RunOptions, *, is_users: bool, confirmed: bool) -> str | None:
    """Why ttnn is not the suspect; None if it is. The target's device must be free."""
    result, variation = trial.result, trial.result.variation()
    if variation.is_native:
        return None

    def tried(**changes: object) -> Trial | None:
        try:
            with Runner(replace(options, **changes)) as runner:  # type: ignore[arg-type]
                return runner.attempt(variation)
        except UserError:  # such as a kernel that does not load on the model
            return None

    def on_model() -> Trial | None:
        return trial if options.target == "model" else tried(target="model", cards=None, watcher=False)

    def is_alike(other: Trial | None) -> bool:
        return other is not None and shows(signature_of(trial), other)

    mistaken = "the kernel's calls give this result on opvary's model too, so ttnn does as it is told"
    if not is_users:  # on chosen values, the model copies some of what the hardware does to NaN and inf
        is_plain = result.outcome == "wrong" and not any(it.values for it in tensors_in(variation.args))
        return mistaken if is_plain and is_alike(on_model()) else None
    if result.outcome in ("crash", "hang") or is_accident(result):  # no call entitles ttnn to that
        return None if confirmed else "the kernel's ttnn calls do not fail so by themselves"
    modelled = on_model() if result.outcome in ("wrong", "imprecise") else None
    if modelled and modelled.result.outcome in RIGHT - {result.outcome}:
        return None
    # Its ops may be declared beside it, and must stay known.
    if is_alike(tried(kernels=(), load=tuple(options.definitions))):
        return None
    if is_alike(modelled):
        return mistaken
    if result.outcome in ("rejected", "out_of_memory"):
        return "ttnn refuses a call that your kernel chose to make"
    return "only your kernel is known to fail so, and the model cannot check its calls"

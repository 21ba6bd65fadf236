"""A variation's further probes, and the one result that they come to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opvary.inputs.probes import Sketch, probes_of
from opvary.result import RIGHT, TYPICAL, because
from opvary.runner.preparation import Prepared
from opvary.runner.trial import Trial

_FIGURES = ("pcc", "gain", "rel_l2", "worst", "budget", "input_digest", "output_digest")


def forms(prepared: Prepared, only: str | None = None) -> Iterator[Prepared]:
    """The case on each of its probes in turn, or on `only` one: `edges`, if there is no `edges-2` now."""
    if only is None or only == TYPICAL or prepared.key is None:
        yield prepared
        if only == TYPICAL or prepared.key is None:
            return
    operands = prepared.job.operands
    sketch = Sketch(prepared.call, operands.specs, operands.declared, prepared.key)
    probes = {probe.name: probe for probe in probes_of(sketch)}
    named = only and (probes.get(only) or probes.get(only.rpartition("-")[0]))
    for probe in probes.values() if only is None else [named]:
        if probe and (call := sketch.filled(probe)) is not None:
            job = replace(prepared.job, operands=replace(operands, args=call.args))
            yield replace(prepared, call=call, job=job, probe=probe)
        elif only:
            yield prepared


def is_fair(form: Prepared, first: Trial) -> bool:
    """No kernel is blamed for bits that its settings drop."""
    compute = first.compute
    has_all_bits = compute is not None and compute.fp32_accumulate and compute.fidelity in ("HiFi3", "HiFi4")
    return has_all_bits or not (form.probe and form.probe.needs_all_bits)


def name_of(trial: Trial) -> str:
    return trial.prepared.probe.name if trial.prepared and trial.prepared.probe else TYPICAL


def combined(trials: Sequence[Trial]) -> Trial:
    """The trial that decides: the first of the worst. Its result keeps the first probe's figures."""
    deciding = max(trials, key=lambda it: (it.result.outcome not in RIGHT, it.result.outcome != "pass"))
    first, result = trials[0].result, deciding.result
    timing: Counter[str] = Counter()
    for trial in trials:
        timing.update(trial.result.timing)
    names = [name_of(it) for it in trials]
    result = result.changed(timing=dict(timing), probes=names if names != [TYPICAL] else [])
    if deciding.prepared and (probe := deciding.prepared.probe):
        place = result.worst.get("index")
        found = (
            probe.purpose_at(deciding.prepared.call, place)
            if probe.purpose_at and place is not None
            else None
        )
        named = {"name": probe.name, "purpose": found or probe.purpose}
        result = result.changed(
            probe=named | {name: getattr(result, name) for name in _FIGURES},
            reasons=[*result.reasons, because("probe", **named)],
            **{name: getattr(first, name) for name in _FIGURES},
        )
    return replace(deciding, result=result)

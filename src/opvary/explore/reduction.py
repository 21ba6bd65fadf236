"""From a failing case to a finding: only the edits that it needs, small, and failing under its own id."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from opvary.explore import edits, values
from opvary.explore.bench import Bench, Seen
from opvary.explore.cases import Case, operands, with_tensors
from opvary.explore.diagnosis import symptoms
from opvary.explore.findings import Finding
from opvary.explore.symptom import Symptom
from opvary.runner.trial import Trial
from opvary.search.mutation import checked
from opvary.search.shrink import shrink
from opvary.variation import Values, Variation, tensors_in

_ONE_ROW = edits.same_shape(1, 32)
_SHRINK_ATTEMPTS = 20
_EARLIER_CALLS = 3
_MAX_WRITTEN_OUT = 40


class _OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Reducer:
    bench: Bench
    elementwise: bool
    has_time: Callable[[], bool]

    def see(self, case: Case, *, fresh: bool = False) -> Seen | None:
        variation = case.variation()
        if variation is None:
            return None
        ordinary = not case.has("values")
        return self.bench.see(variation, elementwise=self.elementwise, ordinary=ordinary, fresh=fresh)

    def reduced(self, case: Case, trial: Trial, symptom: Symptom) -> Finding | None:
        """None if one element's inputs do not show it again, so that its neighbours had misled the verdict."""
        finding = Finding(symptom, case, trial, self.elementwise, self.bench.seconds)
        if symptom.pin is not None and (symptom.region is not None or symptom.share < 0.5):
            pin = values.pinned(symptom.pin)
            candidates = [case.only("argument", "dtype").plus(_ONE_ROW, pin)]
            if symptom.region is not None:
                candidates.append(case.without("values").plus(pin))
            pinned = next(filter(None, (self._pinned(finding, candidate) for candidate in candidates)), None)
            if pinned is None and symptom.region is not None:
                return None
            finding = pinned or finding
        for edit in reversed(finding.case.edits):
            is_kept = edit is _ONE_ROW or (edit.kind == "values" and finding.symptom.region is not None)
            if not is_kept and self.has_time():
                finding = self._moved(finding, finding.case.minus(edit)) or finding
        return finding

    def _pinned(self, finding: Finding, case: Case) -> Finding | None:
        seen, old = self.see(case), finding.symptom
        new = seen and next((it for it in seen.symptoms if it.group == old.group), None)
        if not seen or not new or not seen.trial:
            return None
        return replace(finding, symptom=new if old.region is None else old, case=case, trial=seen.trial)

    def _moved(self, finding: Finding, case: Case, *, fresh: bool = False) -> Finding | None:
        """The finding with this case in place of its own, if that fails in the same way."""
        seen = self.see(case, fresh=fresh)
        alike = seen and seen.like(finding.symptom)
        if (
            not seen
            or not alike
            or not seen.trial
            or (alike.region and alike.severity < finding.symptom.severity)
        ):
            return None
        symptom = finding.symptom if alike.region else alike
        return replace(finding, symptom=symptom, case=case, trial=seen.trial)

    def on_its_own(self, finding: Finding, first_seen: Case) -> Finding:
        """Tried in a fresh worker. If it passes there, the earlier call that it needs is looked for."""
        history, failed = self.bench.history, finding.trial.result.variation()
        if self._moved(finding, finding.case, fresh=True):
            return finding
        candidates = [first_seen] * first_seen.has("before")
        for args in _differences(failed, history)[:_EARLIER_CALLS]:
            candidates.append(finding.case.without("before").plus(edits.after_call(args)))
        found = next(filter(None, (self._moved(finding, case, fresh=True) for case in candidates)), None)
        self.bench.leaks |= found is not None
        self.bench.renew()
        return found or replace(finding, repeats=False)

    def shrunk(self, finding: Finding) -> Finding:
        if _ONE_ROW in finding.case.edits or finding.symptom.group == "hang" or not finding.repeats:
            return finding
        best = finding.trial

        def attempt(variation: Variation) -> Trial:
            if not self.has_time():
                raise _OutOfTime
            return self.bench.attempt(variation, fresh=self.bench.leaks)

        def is_alike(trial: Trial) -> bool:
            nonlocal best
            alike = self.shows(finding, trial)
            best = trial if alike else best
            return alike

        with suppress(_OutOfTime):
            shrink(finding.trial, attempt, _SHRINK_ATTEMPTS, is_alike)
        if written_out := _with_data(best):
            is_alike(self.bench.attempt(written_out, fresh=self.bench.leaks))
        # A smaller case may show the same fault without an inf, and the title must fit the case.
        is_blown = (
            any(it.blown for it in self._alike(finding, best))
            if best is not finding.trial
            else finding.symptom.blown
        )
        return replace(finding, trial=best, symptom=replace(finding.symptom, blown=is_blown))

    def shows(self, finding: Finding, trial: Trial) -> bool:
        return bool(self._alike(finding, trial))

    def _alike(self, finding: Finding, trial: Trial) -> list[Symptom]:
        is_chosen = finding.case.has("values") and any(
            it.values for it in tensors_in(trial.result.variation().args)
        )
        found = symptoms(trial, elementwise=self.elementwise, ordinary=not is_chosen)
        # A zero where there was another number is likely to come from another path through ttnn.
        was_zero = finding.symptom.stuck == 0
        return [
            it for it in found if it == finding.symptom and (it.region is None or (it.stuck == 0) == was_zero)
        ]


def _with_data(trial: Trial) -> Variation | None:
    """With its few random values written out: under another seed they might not show the fault."""
    variation = trial.result.variation()
    tensors = values.tensors_of(trial.prepared.call) if trial.prepared else {}
    changes = {
        operand: {"values": Values("data", tuple(tensors[operand].flatten().tolist()))}
        for operand, spec in operands(variation).items()
        if operand in tensors and not tensors[operand].is_meta and spec.numel <= _MAX_WRITTEN_OUT
        if not (spec.values and spec.values.kind in ("fill", "data"))
    }
    return checked(with_tensors(variation, changes)) if changes else None


def _differences(failed: Variation, history: list[Variation]) -> list[dict[str, object]]:
    """The other arguments of earlier calls: first those on the same shapes, and of them the oldest."""
    found = {}

    def has_other_shapes(variation: Variation) -> bool:
        return [it.shape for it in operands(variation).values()] != [
            it.shape for it in operands(failed).values()
        ]

    for earlier in sorted((it for it in history if it.op == failed.op), key=has_other_shapes):
        for args in (earlier.args | (earlier.before or {}), earlier.args):
            differing = edits.other_arguments(failed, args)
            found[repr(differing)] = differing
    return sorted(found.values(), key=lambda args: not args)

"""From a failing case to a finding: only the edits that it needs, small, and failing under its own id."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

from opvary.explore import edits, values
from opvary.explore.cases import Case
from opvary.explore.diagnosis import symptoms
from opvary.explore.findings import Discovery
from opvary.explore.symptom import Symptom
from opvary.result import TYPICAL, Result
from opvary.runner.trial import Trial
from opvary.search.bench import RAN, Bench
from opvary.search.earlier import with_earlier_call
from opvary.search.operands import written_out
from opvary.search.patterns import signature_of
from opvary.search.shrink import shrink
from opvary.variation import Variation, tensors_in

_ONE_ROW = replace(edits.same_shape(1, 32), label="")
_SHRINK_ATTEMPTS = 20


@dataclass
class Reducer:
    bench: Bench
    leaks: bool = False  # the kernel keeps something from one case to the next
    _seen: dict[str, tuple[Trial, list[Symptom]]] = field(default_factory=dict)

    def see(self, case: Case, *, fresh: bool = False) -> tuple[Trial | None, list[Discovery]]:
        """A case is run once, unless `fresh` asks for a new worker. Later its trial comes without the tensors."""
        if (variation := case.variation()) is None:
            return None, []
        if fresh or variation.id not in self._seen:
            is_first, chosen = fresh or not self.bench.history, case.has("values")
            is_probed = not case.has("values", "padding", "before")  # once for each form
            trial = self.bench.attempt(variation, fresh=fresh, probe=None if is_probed else TYPICAL)
            found = symptoms(trial, elementwise=case.elementwise, ordinary=not chosen)
            if not found and self._refuses_what_it_took(case, trial.result):
                found = [Symptom(signature_of(trial))]
            if self.leaks and not chosen and found and not is_first:
                return self.see(case, fresh=True)
            self._seen[variation.id] = Trial(trial.result), found
        else:
            trial, found = self._seen[variation.id]
        seconds, cases = self.bench.seconds, self.bench.outcomes.total()
        return trial, [Discovery(it, case, trial, case.elementwise, seconds, cases=cases) for it in found]

    def _refuses_what_it_took(self, case: Case, result: Result) -> bool:
        """A form that ttnn refuses is only a limit. Refusing it for its values or the call before is a fault."""
        form = case.without("values", "padding", "before")
        if result.outcome != "rejected" or not result.ttnn_calls or form == case:
            return False
        earlier = form.plus(*(edits.argument(*it) for it in (result.variation().before or {}).items()))
        return all((trial := self.see(it)[0]) and trial.result.outcome in RAN for it in (form, earlier))

    def pinned(self, found: Discovery) -> Discovery | None:
        """On one wrong element's inputs. None if they pass, so that its neighbours had misled the verdict."""
        old = found.symptom
        if old.pin is None or (old.inputs is None and old.share >= 0.5):
            return found
        pin = values.pinned(old.pin)
        cases = [
            found.case.only("argument", "dtype").plus(_ONE_ROW, pin),
            found.case.without("values").plus(pin),
        ]
        for case in cases if old.inputs else cases[:1]:
            for new in (it for it in self.see(case)[1] if it.symptom.name == old.name):
                return replace(new, symptom=old) if old.inputs else new
        return None if old.inputs and not found.trial.result.probe else found

    def reduced(self, found: Discovery) -> Discovery:
        for edit in reversed(found.case.edits):
            if edit is not _ONE_ROW and not (edit.kind == "values" and found.symptom.inputs):
                found = self.moved(found, found.case.minus(edit)) or found
        return found

    def moved(self, found: Discovery, case: Case, *, fresh: bool = False) -> Discovery | None:
        """With this case in place of its own, if that fails in the same way."""
        old = found.symptom
        for new in (it for it in self.see(case, fresh=fresh)[1] if it.symptom.signature == old.signature):
            if old.inputs is None or new.symptom.severity >= old.severity:
                return replace(new, symptom=old) if old.inputs else new
        return None

    def on_its_own(self, found: Discovery, first_seen: Case) -> Discovery:
        """Tried in a fresh worker. If it passes there, the earlier call that it needs is looked for."""
        history, alone = self.bench.history, found.case.without("before")
        if self.moved(found, found.case, fresh=True):
            return found
        again = self.moved(found, first_seen, fresh=True) if first_seen.has("before") else None
        variation, is_alike = None if again else alone.variation(), partial(self.shows, found)
        if variation and (trial := with_earlier_call(self.bench, variation, is_alike, history)):
            before = edits.after_call(trial.result.variation().before or {})
            again = replace(found, case=alone.plus(before), trial=trial)
        self.leaks |= again is not None
        self.bench.renew()
        return again or replace(found, repeats=False)

    def shrunk(self, found: Discovery) -> Discovery:
        if _ONE_ROW in found.case.edits or found.symptom.name == "hang" or not found.repeats:
            return found
        best = shrink(found.trial, self.attempt, _SHRINK_ATTEMPTS, partial(self.shows, found))
        if self.bench.left > 0 and (data := written_out(best.result.variation(), self.bench.runner.options)):
            best = trial if self.shows(found, trial := self.attempt(data)) else best
        # A smaller case may show the same fault without an inf, and the title must fit the case.
        alike = self._alike(found, best) if best is not found.trial else [found.symptom]
        return replace(found, trial=best, symptom=replace(found.symptom, blown=any(it.blown for it in alike)))

    def replayed(self, small: Discovery, large: Discovery) -> Discovery:
        for found in [small] if small.trial is large.trial else [small, large]:
            trial = self.attempt(found.variation)
            is_refused = found.symptom.name == trial.result.outcome == "rejected"
            is_same = trial.result.output_digest == (found.trial.result.output_digest or "")
            if is_refused or is_same or self.shows(found, trial):
                return replace(found, trial=trial)
        return replace(large, repeats=False)

    def attempt(self, variation: Variation) -> Trial:
        return self.bench.attempt(variation, fresh=self.leaks)

    def shows(self, found: Discovery, trial: Trial) -> bool:
        return bool(self._alike(found, trial))

    def _alike(self, found: Discovery, trial: Trial) -> list[Symptom]:
        old, args = found.symptom, trial.result.variation().args
        is_chosen = found.case.has("values") and any(it.values for it in tensors_in(args))
        new = symptoms(trial, elementwise=found.elementwise, ordinary=not is_chosen)
        # A zero where there was another number is likely to come from another path through ttnn.
        alike = (it for it in new if it.signature == old.signature)
        return [it for it in alike if not it.inputs or (it.stuck == {0}) == (old.stuck == {0})]

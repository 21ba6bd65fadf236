"""From a failing mutant to a finding: with only the mutations that it needs, small, and confirmed.

The reducer makes the changes. This module decides whether a changed case still shows the same symptom.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from opvary.data.result import TYPICAL, Result
from opvary.data.variation import Variation, tensors_in
from opvary.diagnose import reducer
from opvary.diagnose.explore.findings import Discovery
from opvary.diagnose.explore.symptoms import Symptom, symptom_of_result, symptoms_of
from opvary.diagnose.search_runner import COMPUTED, SearchRunner
from opvary.inputs import mutator
from opvary.inputs.mutator import CONTEXTS, Mutant, Mutation
from opvary.inputs.resizing import validated
from opvary.ops import functional_form
from opvary.runner.trial import Trial
from opvary.verdict.context import causes_in

_ONE_ROW = replace(mutator.set_shape(1, 32), label="")
_SAME_PROGRAM_KINDS = ("values", *CONTEXTS)  # mutations that leave a case's form as it is
_REDUCTION_ATTEMPTS = 20


class Isolator:
    """Runs the mutants of a search, each once, and isolates the faults that they show."""

    def __init__(self, runner: SearchRunner, elementwise_ops: Collection[str]) -> None:
        self._runner, self._elementwise_ops = runner, elementwise_ops
        self._keeps_state = False  # whether the kernel is known to keep something from one case to the next
        self._probed: set[str] = set()  # the ids of the forms whose context probes have run
        self._triggers: set[str] = set()  # and of the cases that those found
        self._observed: dict[str, tuple[Trial, list[Symptom]]] = {}

    def observe(self, case: Mutant, *, fresh: bool = False) -> tuple[Trial | None, list[Discovery]]:
        """Return the case's trial and what it shows. The trial is None if the case is invalid.

        A case runs again only if `fresh` asks for a new worker. A remembered trial has no tensors.
        """
        if (variation := case.variation) is None:
            return None, []
        if fresh or variation.id not in self._observed:
            is_first_in_worker, chosen = fresh or not self._runner.history, case.has("values")
            # All probes run once for each form.
            probe = TYPICAL if case.has(*_SAME_PROGRAM_KINDS) and variation.id not in self._triggers else None
            trial = self._runner.attempt(variation, fresh=fresh, probe=probe)
            symptoms = self._symptoms(trial, chosen=chosen)
            if not symptoms and self._is_inconsistent_refusal(case, trial.result):
                symptoms = [symptom_of_result(trial.result)]
            if symptoms and trial.result.outcome == "rejected" and not self._earlier_calls_run(variation):
                symptoms = []  # the search made up that call, so its refusal says nothing about this one
            if symptoms and self._keeps_state and not chosen and not is_first_in_worker:
                return self.observe(case, fresh=True)
            self._observed[variation.id] = Trial(trial.result), symptoms
        else:
            trial, symptoms = self._observed[variation.id]
        seconds, cases = self._runner.seconds, self._runner.outcomes.total()
        return trial, [Discovery(symptom, case, trial, seconds, cases) for symptom in symptoms]

    def probe_context(self, variation: Variation) -> Mutation | None:
        """Run a form's context probes, once. Return the mutation that supplies the context in which it fails."""
        if variation.id in self._probed:
            return None
        self._probed.add(variation.id)
        result = self._runner.attempt(variation, context=True).result
        if not result.is_hazard or (trigger := validated(result.failing_variation())) is None:
            return None
        self._triggers.add(trigger.id)
        return Mutation(causes_in(trigger)[0], str(result.context_reason), lambda _: trigger)

    def _symptoms(self, trial: Trial, *, chosen: bool) -> list[Symptom]:
        elementwise = functional_form(trial.result.op) in self._elementwise_ops
        return symptoms_of(trial, elementwise=elementwise, chosen=chosen)

    def _is_inconsistent_refusal(self, case: Mutant, result: Result) -> bool:
        """Return whether ttnn refuses the case only because of its values, padding or earlier call.

        That is a fault, whereas refusing the form itself is only a limit of ttnn.
        """
        form = case.without(*_SAME_PROGRAM_KINDS)
        if result.outcome != "rejected" or not result.ttnn_calls or form == case:
            return False
        trial, _ = self.observe(form)
        return trial is not None and trial.result.outcome in COMPUTED

    def _earlier_calls_run(self, variation: Variation) -> bool:
        """Return whether ttnn takes each call of the prelude by itself."""
        trials = (self.observe(Mutant(call))[0] for call in variation.earlier_calls())
        return all(trial and trial.result.outcome in COMPUTED for trial in trials)

    def retry_with(self, found: Discovery, case: Mutant, *, fresh: bool = False) -> Discovery | None:
        """Return the discovery with `case` in place of its own, or None if that lacks the symptom."""
        old = found.symptom
        for new in self.observe(case, fresh=fresh)[1]:
            if not new.symptom.matches(old):
                continue
            if old.inputs is None:
                return new
            if new.symptom.severity >= old.severity:
                return replace(new, symptom=old)
        return None

    def pin_element(self, found: Discovery) -> Discovery | None:
        """Fill the tensors with the inputs of one wrong element.

        Return None if those pass, which means that the other elements had misled the verdict.
        """
        old = found.symptom
        if old.element is None or (old.inputs is None and old.share >= 0.5):
            return found
        fill = mutator.fill_values(old.element)
        cases = [found.case.only("argument", "dtype").plus(_ONE_ROW, fill)]
        if old.inputs:
            cases.append(found.case.without("values").plus(fill))
        for case in cases:
            for new in self.observe(case)[1]:
                if new.symptom.name == old.name:
                    return replace(new, symptom=old) if old.inputs else new
        return None if old.inputs and not found.trial.result.probe else found

    def revert_mutations(self, found: Discovery) -> Discovery:
        """Keep only the mutations that the symptom needs."""

        def still_fails(case: Mutant) -> bool:
            nonlocal found
            again = self.retry_with(found, case)
            found = again or found
            return again is not None

        optional = found.case.without("values") if found.symptom.inputs else found.case
        reducer.revert_mutations(found.case, still_fails, optional.minus(_ONE_ROW).mutations)
        return found

    def confirm_alone(self, found: Discovery, first_seen: Mutant) -> Discovery:
        """Run the case in a fresh worker. If it passes there, look for the earlier calls that it needs."""
        history = self._runner.history
        if self.retry_with(found, found.case, fresh=True):
            return found
        again = self.retry_with(found, first_seen, fresh=True) if first_seen.has("prelude") else None
        alone = found.case.without("prelude")
        if again is None and alone.variation:
            attempt_alone = partial(self._runner.attempt, fresh=True)
            shows = partial(self._shows_symptom, found)
            if trial := reducer.find_prelude(alone.variation, history, attempt_alone, shows):
                prelude = mutator.set_prelude(*trial.result.variation().prelude)
                again = replace(found, case=alone.plus(prelude), trial=trial)
        self._keeps_state |= again is not None
        self._runner.renew_worker()
        return again or replace(found, repeats=False)

    def reduce(self, found: Discovery) -> Discovery:
        """Make the case as small as possible, and write out its values if they are few."""
        if _ONE_ROW in found.case.mutations or found.symptom.name == "hang" or not found.repeats:
            return found
        shows = partial(self._shows_symptom, found)
        best = reducer.reduce(found.trial, self._attempt, _REDUCTION_ATTEMPTS, shows)
        if self._runner.attempts_left > 0:
            explicit = reducer.with_explicit_values(best.result.variation(), self._runner.runner.options)
            if explicit and reducer.fails_like(best, shows)(trial := self._attempt(explicit)):
                best = trial
        if best is found.trial:
            return found
        # A smaller case may show the same fault without an inf, and the title must fit the case.
        non_finite = any(symptom.non_finite for symptom in self._matching_symptoms(found, best))
        return replace(found, trial=best, symptom=replace(found.symptom, non_finite=non_finite))

    def replay(self, reduced: Discovery, original: Discovery) -> Discovery:
        """Run the case as it will be saved. Fall back on the unreduced one if it does not fail again."""
        for found in [reduced] if reduced.trial is original.trial else [reduced, original]:
            trial = self._attempt(found.variation)
            is_refused = found.symptom.name == trial.result.outcome == "rejected"
            has_same_output = trial.result.output_digest == (found.trial.result.output_digest or "")
            if is_refused or has_same_output or self._shows_symptom(found, trial):
                return replace(found, trial=trial)
        return replace(original, repeats=False)

    def _attempt(self, variation: Variation) -> Trial:
        return self._runner.attempt(variation, fresh=self._keeps_state)

    def _shows_symptom(self, found: Discovery, trial: Trial) -> bool:
        return bool(self._matching_symptoms(found, trial))

    def _matching_symptoms(self, found: Discovery, trial: Trial) -> list[Symptom]:
        """Return the trial's symptoms that are the same as the discovery's."""
        old, tensors = found.symptom, tensors_in(trial.result.variation().args)
        chosen = found.case.has("values") and any(tensor.values for tensor in tensors)
        # A zero where there was another number is likely to come from another path through ttnn.
        return [
            new
            for new in self._symptoms(trial, chosen=chosen)
            if new.matches(old) and (not new.inputs or (new.stuck_at == {0}) == (old.stuck_at == {0}))
        ]

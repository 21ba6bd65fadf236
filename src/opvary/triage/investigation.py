"""What a device adds to triage: patterns from real outputs, the smallest case, the boundary and the cure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from opvary.groups import grouped
from opvary.ops.cost import cost
from opvary.reports import wording
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial
from opvary.search import signature as names
from opvary.search.bench import Bench
from opvary.search.earlier import with_earlier_call
from opvary.search.errors import Errors
from opvary.search.mutation import bulk
from opvary.search.patterns import patterns_of, shows, signature_of
from opvary.search.shrink import shrink
from opvary.triage.boundary import Boundary
from opvary.triage.findings import Explanation
from opvary.triage.grouping import Evidence, Group
from opvary.triage.precision import precision_or_bug, second_opinion
from opvary.triage.symptoms import Failure

_OBSERVED = 24  # of the cases of one op that look alike in the stored run
_EXAMPLE_TRIES = 3
_MAP_BULK = 2**12  # a map of a case this large has several tiles
_SHRINK_SHARE = 0.35


def observe(failures: Sequence[Failure], bench: Bench) -> None:
    """Run wrong cases again, for the patterns that only their outputs show. The cheapest speak for the rest."""
    steady = (it for it in failures if it.patterns and not it.unsteady)
    for cases in grouped(steady, lambda it: (it.result.op, it.patterns[0].name)).values():
        cases.sort(key=lambda it: (cost(it.result.variation()), it.result.id))
        seen = [failure for failure in cases[:_OBSERVED] if _observe(failure, bench)]
        shared = [it for it in seen[0].patterns if all(other.fits(it) for other in seen)] if seen else []
        for failure in cases[_OBSERVED:]:
            if len(seen) < _OBSERVED or not shared:
                _observe(failure, bench)
            else:
                failure.patterns += [replace(it, is_shown=False) for it in shared if it.amount is None]


def _observe(failure: Failure, bench: Bench) -> bool:
    trial = bench.attempt(failure.result.variation())
    patterns = patterns_of(trial) if trial.result.outcome == failure.result.outcome else []
    if patterns:
        failure.patterns = patterns + [
            replace(it, is_shown=False) for it in failure.patterns if it.name == names.GAIN
        ]
    return bool(patterns)


def investigate(
    finding: Explanation,
    evidence: Evidence,
    runner: Runner,
    attempts: int,
    witness: Runner | None,
    seconds: float = math.inf,
) -> None:
    """Add what new cases show. `witness` is another target, to compare with. `seconds` limits the search."""
    group, facts, bench = finding.group, finding.facts, Bench(runner)
    example = _example(group, bench)
    if isinstance(example, str):
        facts["Not reproduced"] = example
        return
    is_stale = example.result.id not in {it.id for it in group.results}
    signature = group.signature if not is_stale and shows(group.signature, example) else signature_of(example)
    is_alike = partial(shows, signature)
    if patterns := patterns_of(example):
        pattern = next((it for it in patterns if group.pattern and group.pattern.matches(it)), patterns[0])
        more = "".join(
            f"; also {it.name}: {it.detail}" for it in patterns[:2] if it.is_shown and it is not pattern
        )
        facts["Pattern"] = f"{pattern.name}. In {example.result.id}, {pattern.detail}{more}"
        errors = None if names.effects_of(example.result) else Errors.of(example)
        finding.heat = errors.heat(example.result.id) if errors else None
    if is_stale:
        finding.group, finding.rule = replace(group, signature=signature, unsteady="order"), None
    boundary, smallest = Boundary(group, evidence, bench, signature), example.result
    facts.pop("Boundary", None)
    with bench.limited(attempts, seconds):
        with bench.limited(attempts * _SHRINK_SHARE, seconds * _SHRINK_SHARE):
            smallest = shrink(example, boundary.attempt, attempts, is_alike).result
        if not finding.group.unsteady:
            boundary.search(smallest.variation())
    smallest = min([smallest, *boundary.new_failures], key=lambda it: bulk(it.variation()))
    finding.smallest = smallest.variation()
    if not finding.group.unsteady:
        finding.rule = boundary.rule if finding.rule or all(boundary.foretold) else None
        facts["Boundary"] = str(boundary)
    elif finding.smallest.before is not None:
        changed = ", ".join(finding.smallest.before) or "its values"
        facts["Boundary"] = f"it fails after a call that differs in {changed}"
    said = wording.first_line(smallest.message)
    facts["Smallest case"] = f"{smallest.op}({wording.arguments_text(smallest)}): {said}"
    if not finding.group.unsteady and (nearest := boundary.nearest_pass(finding.smallest)):
        facts["Nearest case that passes"] = str(nearest)
    if patterns and not is_stale:
        facts["Precision or bug"] = precision_or_bug(example, runner)
    if witness and not (witness.options.target == "model" and smallest.variation().is_native):
        facts[f"On {witness.options.target}"] = second_opinion(example, witness, is_alike)


def _example(group: Group, bench: Bench) -> Trial | str:
    """A cheap case that fails again and shows the group's pattern, or else what happened instead."""

    def suitability(failure: Failure) -> tuple[bool, bool, int]:
        case, pattern = failure.result.variation(), group.pattern
        is_vague = not any(it.is_shown and pattern and pattern.matches(it) for it in failure.patterns)
        return is_vague, pattern is not None and bulk(case) < _MAP_BULK, cost(case)

    cases = [it.result.variation() for it in sorted(group.failures, key=suitability)[:_EXAMPLE_TRIES]]
    outcomes = []
    for case in cases if group.unsteady != "order" else ():
        # Without a retry, the run never checked that it fails alone.
        trial = bench.attempt(case, fresh=bool(group.pattern) and group.results[0].retry is None)
        # With another pattern, it is the stored figures that misled.
        if shows(group.signature, trial) or (group.pattern and trial.result.outcome == group.outcome):
            return trial
        why = f" ({trial.result.message})" if trial.result.outcome in ("error", "not_run") else ""
        outcomes.append(f"{case.id} is now {trial.result.outcome}{why}")
    if (group.pattern or group.unsteady == "order") and (
        pair := with_earlier_call(bench, cases[0], lambda it: it.result.outcome == group.outcome)
    ):
        return pair
    alone = ", ".join(outcomes) or "it passes in a fresh worker"
    return f"on {bench.runner.options.target}, {alone}; `opvary explore` searches further"

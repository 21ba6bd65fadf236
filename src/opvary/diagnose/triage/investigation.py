"""What running cases adds to a finding: the error pattern, the smallest case, the boundary and the fix."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from opvary.data.failures import FailureGroup, summarize_result
from opvary.data.reason import ADVICE_KINDS, SIDE_EFFECT_KINDS
from opvary.data.result import Result
from opvary.data.signature import mask_numbers
from opvary.data.store import cases_before
from opvary.data.tensor import BLOCK_FLOATS
from opvary.data.variation import Settings, Variation, tensors_in
from opvary.diagnose.patterns import (
    GAIN,
    OFFSET,
    UNNAMED,
    ElementErrors,
    Pattern,
    fits_pattern,
    pattern_of,
    patterns_of,
)
from opvary.diagnose.reducer import TrialTest, fails_like, find_prelude, reduce
from opvary.diagnose.search_runner import SearchRunner
from opvary.diagnose.synthetic import real_arguments, with_synthetic_values
from opvary.diagnose.triage.boundary import BoundarySearch
from opvary.diagnose.triage.findings import TriageFinding
from opvary.errors import UserError
from opvary.groups import group_by
from opvary.inputs.build import on_device_dtypes
from opvary.inputs.mutator import interleave
from opvary.inputs.slots import element_count
from opvary.ops import record_of
from opvary.ops.cost import cost
from opvary.reports import formatting
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial
from opvary.verdict.fixes import candidates, options_text
from opvary.words import truncated_list

_MAX_RERUNS = 24  # of a group's cases, to see their outputs
_EXAMPLE_TRIES = 3
_MAP_ELEMENTS = 2**12  # the map of a case this large has several tiles
_REDUCER_SHARE = 0.35  # of the budget
_SECOND_OPINIONS = {  # by the second target: what it means if it fails too, and if it passes
    "sim": ("the simulator agrees, so suspect the software", "the simulator disagrees, so suspect the card"),
    "model": (
        "the `model` target agrees, so suspect the kernel's own code",
        "the `model` target disagrees, so suspect ttnn rather than the kernel's own code",
    ),
}


@dataclass(frozen=True)
class _Rerun:
    """A case that failed again, with every pattern that its output fits, the best first."""

    case: Variation
    patterns: list[Pattern]

    def match(self, pattern: Pattern) -> Pattern | None:
        return next(filter(pattern.matches, self.patterns), None)


def investigate(
    finding: TriageFinding,
    results: Sequence[Result],
    runner: Runner,
    attempts: int,
    seconds: float = math.inf,
    second_runner: Runner | None = None,
) -> None:
    """Run cases, and add what they show to the finding. `results` are those of the whole run."""
    group, facts, search = finding.group, finding.facts, SearchRunner(runner)
    reruns = _rerun_sample(group, search)
    shares = _pattern_shares(reruns)
    example = _find_example(group, search, reruns, next(iter(shares), None), results)
    if isinstance(example, str):
        facts["Not reproduced"] = example
        return
    needs_context = bool(example.result.context_reason)
    is_steady = not needs_context and any(result.retry in (None, "steady") for result in group.results)
    pattern = _describe_pattern(finding, example, {} if needs_context else shares)
    # What stale or dirty memory gives differs from shape to shape, so it has no pattern to preserve.
    is_alike = fails_like(example, None if needs_context else partial(fits_pattern, pattern))
    # A kernel may keep state in Python, which clearing the program cache leaves in place.
    may_keep_state = bool(example.result.variation().prelude) and record_of(example.result.op).uses_kernel
    attempt = partial(search.attempt, fresh=may_keep_state)
    shareable = with_synthetic_values(example, attempt, is_alike)
    needed = real_arguments(shareable.result.variation())

    boundary, smallest = BoundarySearch(group, results, search, is_alike), shareable.result
    with search.limited(attempts, seconds):
        share = _REDUCER_SHARE if is_steady else 1
        with search.limited(attempts * share, seconds * share):
            smallest = reduce(
                shareable, boundary.attempt if is_steady else attempt, attempts, is_alike
            ).result
        if is_steady:
            boundary.run(smallest.variation())
    others = [result for result in boundary.alike if set(real_arguments(result.variation())) <= set(needed)]
    smallest = min([smallest, *others], key=lambda result: element_count(result.variation()))
    finding.smallest = case = smallest.variation()
    finding.real_arguments = [name for name in needed if _has_own_values(case, name)]

    if is_steady:
        facts["Boundary"] = boundary.describe()
        finding.boundary = boundary.rule_for_whole_group()
    elif needs_context:
        facts["Boundary"] = summarize_result(smallest)
    if len(case.prelude) > 1 or (case.prelude and not needs_context):  # otherwise the boundary names it
        facts["Earlier calls"] = "; then ".join(map(str, case.prelude))
    message = formatting.first_line(smallest.message)
    facts["Smallest case"] = f"{smallest.op}({formatting.arguments_text(smallest)}): {message}"
    if is_steady and (nearest := boundary.nearest_pass(case)):
        facts["Nearest case that passes"] = str(nearest)
    if pattern and not needs_context:
        facts["Precision or bug"] = precision_or_bug(example, runner)
    if second_runner and (second_runner.options.target != "model" or record_of(case.op).uses_kernel):
        facts[f"On {second_runner.options.target}"] = second_opinion(example, second_runner, is_alike)


def _is_in_group(trial: Trial, group: FailureGroup) -> bool:
    """Return whether the trial fails like the group, though it may name a trigger that the run did not."""
    return group.signature in (trial.result.signature_parts, trial.result.signature_without_trigger)


def _cheapest_first(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda result: (cost(result.variation()), result.id))


def _rerun_sample(group: FailureGroup, search: SearchRunner) -> list[_Rerun]:
    """Run some of a group's wrong cases again, since their outputs are not stored.

    A group may hold two faults of one op, so the sample has the cheapest cases of each stored symptom.
    """
    if group.outcome not in ("wrong", "imprecise") or group.needs_context:
        return []

    def symptom(result: Result) -> tuple[object, ...]:
        return result.op, mask_numbers(summarize_result(result)), round(result.deciding.gain or 0, 1)

    results = _cheapest_first([result for result in group.results if result.retry != "order"])
    reruns = []
    for result in interleave(list(group_by(results, symptom).values()))[:_MAX_RERUNS]:
        trial = search.attempt(result.variation())
        if _is_in_group(trial, group) and (patterns := patterns_of(trial)):
            reruns.append(_Rerun(result.variation(), patterns))
    return reruns


def _pattern_shares(reruns: list[_Rerun]) -> dict[Pattern, int]:
    """Count the cases by pattern. A case that fits several counts for the commonest of them."""
    shares: Counter[Pattern] = Counter()
    while reruns:
        shown = [pattern for rerun in reruns for pattern in rerun.patterns if pattern.is_significant]
        named = [pattern for pattern in shown if pattern.name != UNNAMED] or shown
        fitting = {pattern: [rerun for rerun in reruns if rerun.match(pattern)] for pattern in named}
        best = max(fitting, key=lambda pattern: len(fitting[pattern]))
        matches = [match for rerun in reruns if (match := rerun.match(best))]
        reruns = [rerun for rerun in reruns if not rerun.match(best)]
        if best.amount is not None:
            best = replace(best, amount=median(match.amount or 0 for match in matches))
        shares[best] += len(matches)
    for name in (GAIN, OFFSET):  # many different gains are one gain that depends on the case
        amounts = [pattern for pattern in shares if pattern.name == name]
        if len(amounts) > 2:
            shares[Pattern(name)] = sum(map(shares.pop, amounts))
    return dict(shares.most_common())


def _find_example(
    group: FailureGroup,
    search: SearchRunner,
    reruns: list[_Rerun],
    pattern: Pattern | None,
    results: Sequence[Result],
) -> Trial | str:
    """Return a trial with the group's signature that shows its pattern clearly, or else what happened."""

    def unsuitability(rerun: _Rerun) -> tuple[bool, bool, int]:
        match = rerun.match(pattern) if pattern else None
        return (
            not (match and match.is_significant),
            element_count(rerun.case) < _MAP_ELEMENTS,
            cost(rerun.case),
        )

    cheapest = _cheapest_first(group.results)
    cases = [rerun.case for rerun in sorted(reruns, key=unsuitability)]
    cases = cases or [result.failing_variation() for result in cheapest if result.retry != "order"]
    # Without a retry, the run never checked that a wrong case also fails in a fresh worker.
    fresh = group.needs_context or (bool(reruns) and cheapest[0].retry is None)
    outcomes = []
    for case in cases[:_EXAMPLE_TRIES]:
        trial = search.attempt(case, fresh=fresh)
        if _is_in_group(trial, group):
            return trial
        message = formatting.first_line(trial.result.message)
        outcomes.append(f"{case.id} is now {trial.result.outcome}" + (f" ({message})" if message else ""))
    if group.outcome in ("wrong", "imprecise") or cheapest[0].retry == "order":
        case, history = cheapest[0].variation(), cases_before(cheapest[0], results)
        attempt_alone = partial(search.attempt, fresh=True)
        if found := find_prelude(case, history, attempt_alone, partial(_is_in_group, group=group)):
            return found
    alone = ", ".join(outcomes) or "no earlier calls were found that bring the failure back"
    return f"on {search.runner.options.target}, {alone}"


def _describe_pattern(finding: TriageFinding, example: Trial, shares: dict[Pattern, int]) -> Pattern | None:
    """Add the patterns and the map of errors to the finding, and return the example's pattern."""
    own = pattern_of(example)
    if own is None:
        return None
    commonest = next(iter(shares), own)
    pattern = next(filter(commonest.matches, patterns_of(example)), own)
    names = pattern.name
    if len(shares) > 1:
        listed = truncated_list((f"{other} in {cases}" for other, cases in shares.items()), 4)
        names = f"{listed}, of {sum(shares.values())} cases that ran again"
    case_name = _case_name(example.result.id, finding.group)
    finding.facts["Pattern"] = f"{names}. In {case_name}, {pattern.detail}"
    if example.result.has(*SIDE_EFFECT_KINDS):  # the group's description already says what happened
        return pattern
    is_varying = commonest.name in (GAIN, OFFSET) and commonest.amount is None
    if len(shares) == 1 and commonest.name != UNNAMED and not is_varying:
        finding.pattern = commonest
    if errors := ElementErrors.of(example):
        finding.heat = errors.error_map(case_name)
    return commonest if is_varying and commonest.matches(pattern) else pattern


def _case_name(case_id: str, group: FailureGroup) -> str:
    """Name a case in the run's terms. A hazard's trigger has an id of its own, which is in no report."""
    owners = (
        result.id for result in group.results if result.is_hazard and result.failing_variation().id == case_id
    )
    owner = next(owners, None)
    if owner:
        return f"the trigger of {owner}"
    is_in_run = any(result.id == case_id for result in group.results)
    return case_id if is_in_run else "a case after the earlier calls that it needs"


def _has_own_values(case: Variation, name: str) -> bool:
    """Return whether the argument has explicit values, in the case or in an earlier call."""
    values = [case.args.get(name), *(call.args.get(name) for call in case.prelude)]
    return any(tensor.values for tensor in tensors_in(values))


def precision_or_bug(trial: Trial, runner: Runner) -> str:
    """Run a wrong case on the same inputs at higher settings and in float32, and say what that shows."""
    case, search = trial.result.variation(), SearchRunner(runner)
    if trial.result.has(*SIDE_EFFECT_KINDS):
        return "a bug: no setting can excuse a side effect"
    for reason in trial.result.reasons:
        if reason.kind in ADVICE_KINDS:  # the run has already tried the settings
            return f"precision: {reason}"
    if trial.reference is None or not (trial.verdict and (trial.verdict.budget or not trial.verdict.metrics)):
        return "a bug: this op rounds nothing, so no setting can excuse a difference"
    kernel = runner.kernel_for(case.op)
    assert trial.compute

    def passes(settings: Settings) -> bool:
        other = search.attempt(replace(case, settings=settings.over(case.settings)), key=case.id)
        return other.result.outcome == "pass"

    if kernel is None or not kernel.takes_settings:
        tried = f"the {'kernel' if record_of(case.op).uses_kernel else 'call'} takes no compute settings"
    elif passes(highest := trial.compute.highest):  # tried first, so that a bug costs only one try
        cheaper = candidates(trial.compute, has_product=trial.reference.kind in ("product", "attention"))
        return (
            f"precision: it passes with {options_text(next(filter(passes, cheaper), highest), case.settings)}"
        )
    else:
        tried = "neither higher fidelity nor fp32 accumulation fixes it"
    dtypes = {tensor.dtype for tensor in tensors_in(case.args)}
    if dtypes.isdisjoint(("bfloat16", "float16", *BLOCK_FLOATS)) or runner.options.dtype:
        return f"a bug: {tried}"
    wide = search.attempt(on_device_dtypes(case, "float32"), key=case.id).result
    if wide.outcome == "pass":
        return f"precision, or a bug in the narrow dtype alone: {tried}, but it passes with --dtype float32"
    return f"a bug: {tried}, and in float32 it is {'wrong too' if wide.outcome == 'wrong' else wide.outcome}"


def second_opinion(trial: Trial, second_runner: Runner, is_alike: TrialTest) -> str:
    """Run a failed case on another target, and say whom that makes the suspect."""
    try:
        other = SearchRunner(second_runner).attempt(trial.result.variation())
    except UserError as error:
        return f"it cannot run: {error}"
    agrees, disagrees = _SECOND_OPINIONS[second_runner.options.target]
    result = other.result
    if is_alike(other):
        digest = result.deciding.output_digest
        same_bits = digest is not None and digest == trial.result.deciding.output_digest
        return f"{result.outcome}, bit for bit: {agrees}" if same_bits else f"{result.outcome}: {agrees}"
    if result.outcome in ("pass", "imprecise"):
        return f"{result.outcome}: {disagrees}"
    return f"{result.outcome}, which says nothing either way"

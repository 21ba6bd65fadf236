"""Splitting what a call produced on a mesh into each chip's part, and combining the chips' verdicts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from opvary.data.reason import Reason, make_reason
from opvary.data.result import RIGHT
from opvary.data.variation import by_operand_name
from opvary.verdict.metrics import differs
from opvary.verdict.observation import CallUnderTest, ObservationT
from opvary.verdict.outputs import Verdict, judge_outputs

_SEVERITY = ("accepted", "pass", "imprecise", "unjudged")  # any other outcome is worse


def on_chip(observation: ObservationT, call: CallUnderTest, chip: int) -> ObservationT:
    """Return one chip's part of an observation, whose tensors are stacked by chip."""
    effects = observation.effects
    if effects:
        before = by_operand_name(call.chips[chip].call.args)
        shards = {label: values[chip] for label, values in effects.changed.items()}
        changed = {
            label: shard
            for label, shard in shards.items()
            if differs(shard.double(), before[label].double()).any()
        }
        effects = replace(effects, changed=changed)
    return replace(
        observation,
        outputs=[None if output is None else output[chip] for output in observation.outputs],
        effects=effects,
        warm=observation.warm and on_chip(observation.warm, call, chip),
    )


def worst_chip(verdicts: Sequence[Verdict], call: CallUnderTest, observation: ObservationT) -> Verdict:
    """Return the verdict of the first chip with the worst outcome, and name the chips that have it."""

    def severity(chip: int) -> tuple[int, bool]:
        outcome = verdicts[chip].outcome
        return (*_SEVERITY, outcome).index(outcome), not verdicts[chip].unexplained

    chip = max(range(len(verdicts)), key=severity)
    verdict = replace(verdicts[chip], chip=chip)
    if verdict.outcome in ("accepted", "pass", "unjudged") or verdict.reference is None:
        return verdict
    others = [
        str(other) for other, own in enumerate(verdicts) if other != chip and own.outcome == verdict.outcome
    ]
    remarks = [make_reason("on_chip", chip=chip)]
    if others:
        remarks = [make_reason("on_chips", chip=chip, others=", ".join(others))]
    if verdict.outcome == "wrong":
        remarks += _misplaced_shard(verdicts, on_chip(observation, call, chip).outputs, chip)
    return verdict.with_reasons(*verdict.reasons, *remarks)


def _misplaced_shard(verdicts: Sequence[Verdict], outputs: list[Any], chip: int) -> Iterator[Reason]:
    """Yield a reason if a chip's outputs are not its own, but would be right on another chip."""
    owners = [
        owner
        for owner, verdict in enumerate(verdicts)
        if verdict.reference and judge_outputs(verdict.reference, outputs).outcome in RIGHT
    ]
    if owners and chip not in owners:
        yield make_reason("other_shard", chip=chip, owner=owners[0])

"""Judging what a call produced. docs/verdict.md gives the rules and their reasons."""

from opvary.verdict.judge import judge
from opvary.verdict.observation import CallUnderTest, Observation, Rerun
from opvary.verdict.outputs import Verdict, judge_outputs
from opvary.verdict.reference import Reference, reference_of

__all__ = [
    "CallUnderTest",
    "Observation",
    "Reference",
    "Rerun",
    "Verdict",
    "judge",
    "judge_outputs",
    "reference_of",
]

"""Judging a kernel's outputs against torch. docs/verdict.md gives the rules and their reasons."""

from opvary.verdict.judge import Verdict, judge, judge_shapes
from opvary.verdict.reference import Reference, reference_of

__all__ = ["Reference", "Verdict", "judge", "judge_shapes", "reference_of"]

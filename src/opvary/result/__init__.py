"""Results and stored runs, as plain data. Nothing here imports torch."""

from opvary.result.failures import FailureGroup, group_failures
from opvary.result.reason import Reason, because
from opvary.result.record import FAILING, RIGHT, SKIPPING, TYPICAL, Outcome, Result
from opvary.result.signature import Signature
from opvary.result.store import Run, RunInfo, RunWriter, load_run

__all__ = [
    "FAILING",
    "RIGHT",
    "SKIPPING",
    "TYPICAL",
    "FailureGroup",
    "Outcome",
    "Reason",
    "Result",
    "Run",
    "RunInfo",
    "RunWriter",
    "Signature",
    "because",
    "group_failures",
    "load_run",
]

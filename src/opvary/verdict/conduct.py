"""What a verdict needs beyond one set of outputs: second runs, and where the work was done."""

from __future__ import annotations

from collections.abc import Sequence

from opvary.result import because
from opvary.verdict.judge import Verdict

# On the host these only prepare a tensor, as for a convolution's weights, unless moving values is the op.
_REARRANGEMENTS = frozenset(
    """reshape view permute transpose t contiguous clone detach to float bfloat16 flatten squeeze unsqueeze
    getitem cpu""".split()  # noqa: SIM905
)


def held_to_pcc(verdict: Verdict, least: float | None) -> Verdict:
    if least is None or verdict.pcc is None or verdict.pcc >= least:
        return verdict
    reason = because("min_pcc", pcc=verdict.pcc, least=least)
    return verdict.because(reason, *verdict.reasons, outcome="wrong")


def with_host_work(verdict: Verdict, calls: Sequence[str], *, moves_values: bool) -> Verdict:
    """Wrong values fail wherever they were computed; right ones say nothing of the device."""
    work = [name for name in calls if moves_values or name not in _REARRANGEMENTS]
    if not work:
        return verdict
    reason = because("host_work", calls=", ".join(work[:6]))
    if verdict.outcome in ("pass", "imprecise", "accepted"):
        return Verdict("fallback").because(reason)
    return verdict.because(*verdict.reasons, reason)

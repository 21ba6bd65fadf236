"""Whether a call's context spoils it, and the words for that context. docs/context.md gives the rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from opvary.data.reason import Reason, make_reason
from opvary.data.result import RIGHT, Outcome
from opvary.data.variation import Variation, aliases_in, named_tensors
from opvary.verdict.outputs import Verdict

Cause = Literal["prelude", "padding", "aliasing"]
# Running out of memory, or past the simulator's limits, says nothing against a call that fits alone.
SUSPECT_OUTCOMES = frozenset({"wrong", "rejected", "error", "crash", "hang"})
# A call that is near its budget can cross it by rounding otherwise, as under another cached program.
_ROUNDING_MARGIN = 2


def causes_in(variation: Variation) -> list[Cause]:
    """Return the kinds of context that the variation brings with it."""
    present: dict[Cause, Any] = {
        "prelude": variation.prelude,
        "padding": any(tensor.padding is not None for tensor in named_tensors(variation.args).values()),
        "aliasing": aliases_in(variation.args),
    }
    return [cause for cause, is_present in present.items() if is_present]


def is_spoiled(in_context: Verdict, alone: Verdict) -> bool:
    """Return whether a call fails in a context and is right alone, on the same values."""
    if in_context.outcome not in SUSPECT_OUTCOMES or alone.outcome not in RIGHT:
        return False
    if not in_context.unexplained:
        return True
    errors = [(in_context.rel_l2, alone.rel_l2), (in_context.worst.get("error"), alone.worst.get("error"))]
    return any(
        not isinstance(error, float) or not isinstance(own, float) or error > _ROUNDING_MARGIN * own
        for error, own in errors
    )


def can_be_blamed(cause: Cause, outcome: Outcome) -> bool:
    """Return whether this outcome is a fault. ttnn may refuse one tensor for two operands, or a padding."""
    return cause == "prelude" or outcome != "rejected"


def context_outcome(outcome: Outcome) -> Outcome:
    """Return the outcome of a context failure. A refusal of a call that is valid alone is `wrong` too."""
    return "wrong" if outcome in ("rejected", "error") else outcome


def trigger_reason(variation: Variation, cause: Cause, faults: Sequence[Reason]) -> Reason:
    """Return the reason that names the part of the variation's context that caused these faults."""
    if cause == "padding":
        tensors = named_tensors(variation.args)
        padded = {name: tensor.padding for name, tensor in tensors.items() if tensor.padding is not None}
        values = dict.fromkeys(map(str, padded.values()))
        return make_reason("dirty_padding", name=" and ".join(padded), value=" and ".join(values))
    if cause == "aliasing":
        alias, original = next(iter(aliases_in(variation.args).items()))
        return make_reason("same_tensor", name=original, other=alias)
    prelude = variation.prelude
    if all(fault.kind == "earlier_tensor_changed" for fault in faults):
        return make_reason("result_overwritten")
    if any(call.op or call.args for call in prelude):
        earlier = (
            str(prelude[0]) if len(prelude) == 1 else f"{len(prelude)} calls, the last being {prelude[-1]}"
        )
        return make_reason("earlier_call", call=earlier)
    if prelude[-1].reused:
        return make_reason("reused_buffers")
    return make_reason(
        "repeated_call", calls="the same call" if len(prelude) == 1 else f"{len(prelude)} such calls"
    )

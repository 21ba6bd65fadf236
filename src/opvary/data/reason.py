"""Why a case did not pass, as data. Its message and its signature are both derived from its reasons.

To add a kind of reason, list it below and give it a template in messages.py. Kinds are stored in runs and
in known-failure files, so renaming one needs a migration.
"""

from __future__ import annotations

import math
from typing import Any, Literal, get_args

import msgspec

from opvary.data.messages import MESSAGES, render_message

# The number, shapes or dtypes of the outputs are wrong.
OutputFormKind = Literal["output_count", "missing", "shape", "dtype"]
# Finite values are wrong. Which of these checks fails first depends on the shape and on the inputs.
BudgetKind = Literal["gain", "rel_l2", "worst"]
ValueKind = Literal[BudgetKind, "inexact", "offset", "tile", "line", "ceiling", "flat", "bias"]
IndexKind = Literal[
    "other_indices", "index_outside", "index_twice", "index_outside_window", "index_not_first"
]
RandomKind = Literal[
    "random_not_finite",
    "random_range",
    "random_fraction",
    "random_mask",
    "random_constant",
    "random_twice",
    "random_order",
    "random_impossible",
    "random_classes",
    "random_distribution",
    "random_period",
    "random_moment",
]
# The call did something wrong apart from the values that it returned.
SideEffectKind = Literal[
    "narrow_dtype",
    "placement",
    "aliased",
    "argument_freed",
    "argument_changed",
    "argument_not_updated",
    "argument_misupdated",
    "earlier_tensor_changed",
]
# What makes a call wrong that is right alone. A result with one of these is a context failure.
TriggerKind = Literal[
    "dirty_padding",
    "earlier_call",
    "later_call",
    "repeated_call",
    "reused_buffers",
    "result_overwritten",
    "same_tensor",
]
# The circumstances that a failure needs. These become the `context` of its signature.
ContextKind = Literal[TriggerKind, "warm_call", "on_repeat"]
# The settings that an imprecise case passes with.
AdviceKind = Literal["passes_with", "mend", "mend_predicted", "mend_of_kernel", "no_mend"]
RefusedCallKind = Literal["refused_call", "refused_helper"]
# More about a failure, which does not change what the failure is.
RemarkKind = Literal[
    AdviceKind,
    RefusedCallKind,
    "probe",
    "on_chip",
    "on_chips",
    "other_shard",
    "predicted",
    "unpredictable",
    "unpredictable_zeros",
    "predicted_gain",
    "predicted_spread",
    "unexplained_element",
    "unmended",
    "corrupting_settings",
    "warm_bits",
    "cache_cleared",
    "cache_not_cause",
    "small_copy",
    "nearby_call",
    "prelude_failed",
    "wider_arguments",
    "settings_untried",
    "retry_at_once",
    "retry_other_values",
    "retry_board",
    "retry_order",
    "retry_alone",
    "needs_early_grid",
    "recorded_on_early_grid",
]
# There are no values to judge.
NoVerdictKind = Literal[
    "host_work",
    "declined",
    "kernel_raised",
    "no_kernel",
    "undefined_op",
    "too_large",
    "too_wide",
    "host_memory",
    "torch_refuses",
    "timeout",
    "worker_died",
    "worker_exited",
    "worker_killed",
    "worker_memory",
    "worker_out_of_step",
    "simulator_stopped",
    "device_lost",
    "internal",
    "no_reference",
    "random_reference",
    "not_understood",
    "unchecked",
    "reference_raised",
    "other_chip",
    "beyond_board",
    "mesh",
    "no_mesh",
    "other_release",
    "not_registered",
    "not_rebuilt",
    "not_placed",
    "not_reopened",
    "said",  # text quoted from ttnn, the simulator or a file
]
ReasonKind = Literal[
    OutputFormKind,
    ValueKind,
    IndexKind,
    RandomKind,
    SideEffectKind,
    ContextKind,
    RemarkKind,
    NoVerdictKind,
    "non_finite",
    "min_pcc",
    "unsteady",
    "unwritten",
]

OUTPUT_FORM_KINDS: frozenset[str] = frozenset(get_args(OutputFormKind))
BUDGET_KINDS: frozenset[str] = frozenset(get_args(BudgetKind))
VALUE_KINDS: frozenset[str] = frozenset(get_args(ValueKind))
INDEX_KINDS: frozenset[str] = frozenset(get_args(IndexKind))
RANDOM_KINDS: frozenset[str] = frozenset(get_args(RandomKind))
SIDE_EFFECT_KINDS: frozenset[str] = frozenset(get_args(SideEffectKind))
TRIGGER_KINDS: frozenset[str] = frozenset(get_args(TriggerKind))
CONTEXT_KINDS: frozenset[str] = frozenset(get_args(ContextKind))
ADVICE_KINDS: frozenset[str] = frozenset(get_args(AdviceKind))
REFUSED_CALL_KINDS: frozenset[str] = frozenset(get_args(RefusedCallKind))
REMARK_KINDS: frozenset[str] = frozenset(get_args(RemarkKind))


class Reason(msgspec.Struct, frozen=True, omit_defaults=True):
    """One finding about a case."""

    kind: str  # a ReasonKind, unless a later release stored it
    figures: dict[str, Any] = {}  # the values for its message's template; the name is a stored key
    output: int | None = None  # which output it is about, if the op has several

    def __str__(self) -> str:
        return render_message([self])


def make_reason(kind: ReasonKind, /, **fields: Any) -> Reason:
    """Build a reason whose fields can be stored as strict JSON."""
    if kind not in MESSAGES:
        raise ValueError(f"unknown kind of reason {kind!r}")
    return Reason(kind, {name: _storable(value) for name, value in fields.items()})


def _storable(value: Any) -> Any:
    """Return a value as strict JSON can hold it: a non-finite float becomes text."""
    if isinstance(value, float):
        # The last digits of a sum depend on the number of threads, so they would differ between machines.
        return float(f"{value:.10g}") if math.isfinite(value) else str(value)
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return value

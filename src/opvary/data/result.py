"""What happened to one variation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import msgspec

from opvary.data.messages import render_message
from opvary.data.reason import SIDE_EFFECT_KINDS, TRIGGER_KINDS, Reason, make_reason
from opvary.data.signature import Signature
from opvary.data.variation import Variation

Outcome = Literal[
    "pass",
    "imprecise",
    "accepted",
    "wrong",
    "rejected",
    "out_of_memory",
    "crash",
    "hang",
    "sim_limit",
    "fallback",
    "no_kernel",
    "unjudged",
    "incomplete",
    "not_run",
    "error",
]
TYPICAL = "typical"  # the name of the first probe
RIGHT = frozenset({"pass", "imprecise"})  # the values were checked, and are not wrong
FAILING = frozenset({"wrong", "rejected", "out_of_memory", "crash", "hang", "error"})
SKIPPING = frozenset({"sim_limit", "fallback", "no_kernel", "unjudged", "incomplete", "not_run"})


class Result(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """One line of `results.jsonl`. A metric that is undefined is None; other empty fields are left out."""

    id: str
    op: str
    args: dict[str, Any]  # as in a variation file
    models: list[str]
    target: str
    outcome: Outcome
    pcc: float | None
    gain: float | None
    rel_l2: float | None
    seconds: float
    message: str
    input_digest: str | None
    output_digest: str | None

    reasons: tuple[Reason, ...] = ()  # what `message` was written from, the deciding one first
    # The text of its `Signature`, or None if it passed or was accepted. It is derived, never given.
    signature: str | None = None
    side_effects_checked: bool = True

    # The rest of the variation, as in its file: modules, baseline, settings, before, incomplete...
    source: dict[str, Any] = {}
    calls: dict[str, int] = {}  # the number of calls in each model

    # All other metrics are those of the first probe. If a later probe decided the outcome, this holds its
    # name, purpose, pcc, gain, rel_l2, worst, budget and digests.
    probe: dict[str, Any] = {}
    probes: list[str] = []  # the probes that ran; empty if only the first did
    # If a context probe found the failure: the variation that reproduces it, with its own prelude, padding or
    # shared tensors, as in a variation file.
    trigger: dict[str, Any] = {}

    worst: dict[str, Any] = {}  # index, got, expected, error
    budget: dict[str, float] = {}  # gain, rel_l2, worst, as they were applied
    reduction: int | None = None  # terms summed for each output
    predicted_gain: float | None = None
    mend: str | None = None  # the options that make an imprecise case pass
    settings_applied: bool | None = None  # None when no settings were asked for

    ttnn_calls: list[str] = []
    device_ops: list[str] = []  # a right or accepted case without any counts as "Removed"
    host_trips: int = 0
    decomposed: bool = False
    emulated: bool = False  # an in-place, `out` or `_copy` variant ran as its functional op
    compiled: bool = False  # on dry: its device kernels were also built
    timing: dict[str, float] = {}  # seconds: inputs, reference, compile, device, verdict, context
    # What measured `timing["device"]`. Under ttnn's profiler it is one call's, and `timing["host"]` is the host's.
    device_clock: Literal["host", "profiler"] | None = None
    peak_l1: int | None = None  # the most bytes of one core's L1 that the call held

    host: str | None = None
    board: str | None = None
    retry: str | None = None  # what a second try showed: steady, flaky, order or board
    known: str | None = None  # the reason of the known-failure entry that expects this outcome
    fingerprint: str | None = None  # a hash of everything that decides the result
    reads: dict[str, str] = {}  # the files that its kernel opened, each with a hash
    reused: bool = False

    def __post_init__(self) -> None:
        if self.message and not self.reasons:
            msgspec.structs.force_setattr(self, "reasons", (make_reason("said", text=self.message),))
        signature = self.signature_parts
        msgspec.structs.force_setattr(self, "signature", str(signature) if signature else None)

    @property
    def signature_parts(self) -> Signature | None:
        """The signature as fields, or None if the case passed or was accepted."""
        if self.outcome in ("pass", "accepted"):
            return None
        return Signature.of(self.op, self.outcome, self.reasons)

    @property
    def further_side_effects(self) -> frozenset[str]:
        """The kinds of side effect that the case has, apart from the fault that its signature names."""
        signature = self.signature_parts
        kinds = SIDE_EFFECT_KINDS.intersection(reason.kind for reason in self.reasons)
        if self.context_reason:
            return frozenset()
        return kinds - {signature.fault} if signature else kinds

    @property
    def context_reason(self) -> Reason | None:
        """What makes the call wrong although it is right alone, or None if this is no context failure."""
        return next((reason for reason in self.reasons if reason.kind in TRIGGER_KINDS), None)

    @property
    def is_hazard(self) -> bool:
        """Whether it fails only in a context that a probe supplied, and not in the one that the variation has."""
        return bool(self.trigger)

    @property
    def signature_without_trigger(self) -> Signature:
        """The signature that a context failure has where nothing tells that it is right alone."""
        reasons = [reason for reason in self.reasons if reason.kind not in TRIGGER_KINDS]
        return Signature.of(self.op, self.outcome, reasons)

    @property
    def device_seconds(self) -> float | None:
        """The time of one call's programs on the chip, if ttnn's profiler measured it."""
        return self.timing.get("device") if self.device_clock == "profiler" else None

    @property
    def host_seconds(self) -> float | None:
        """The time for which the host waited for the calls and their outputs, apart from compiling."""
        return self.timing.get("host" if self.device_clock == "profiler" else "device")

    @property
    def timing_by_clock(self) -> dict[str, float]:
        """`timing`, with the time under `host` unless the device measured it."""
        if self.device_clock == "profiler":
            return self.timing
        return {"host" if name == "device" else name: seconds for name, seconds in self.timing.items()}

    @property
    def had_context_probes(self) -> bool:
        """Whether the case reached the context probes. `probes` names only those that applied to it."""
        return "context" in self.timing

    @property
    def reason(self) -> Reason | None:
        """The first reason, or None if there is none."""
        return self.reasons[0] if self.reasons else None

    @property
    def deciding(self) -> Result:
        """This result with the metrics of the probe that decided it."""
        metrics = {name: value for name, value in self.probe.items() if name in self.__struct_fields__}
        return self.changed(**metrics) if metrics else self

    def has(self, *kinds: str) -> bool:
        """Return whether any of the result's reasons is of one of these kinds."""
        return any(reason.kind in kinds for reason in self.reasons)

    def fails(self, *, strict: bool = False) -> bool:
        """Return whether the case counts as a failure. With `strict`, imprecise and skipped cases do too."""
        return self.outcome in FAILING or (strict and self.outcome not in ("pass", "accepted"))

    @classmethod
    def of(
        cls,
        variation: Variation,
        target: str,
        outcome: Outcome,
        message: str = "",
        reasons: Sequence[Reason] = (),
        **rest: Any,
    ) -> Result:
        """Build the result of a variation. The message is rendered from `reasons` unless one is given."""
        source = variation.to_json()
        source.pop("calls", None)
        metrics = dict.fromkeys(("pcc", "gain", "rel_l2", "input_digest", "output_digest"))
        return cls(
            id=variation.id,
            op=source.pop("op"),
            args=source.pop("args"),
            source=source,
            models=list(variation.models),
            calls=variation.models,
            target=target,
            outcome=outcome,
            message=(message or render_message(reasons)).encode(errors="replace").decode(),
            reasons=tuple(reasons),
            **{**metrics, "seconds": 0.0, **rest},
        )

    def variation(self) -> Variation:
        """Rebuild the variation that gave this result, with the same id."""
        variation = Variation.from_json({"op": self.op, "args": self.args, **self.source})
        models = self.calls or dict.fromkeys(self.models, 1)
        return replace(variation, models=models, calls=sum(models.values()) or 1)

    def failing_variation(self) -> Variation:
        """Return the variation that fails without the context probes: the trigger, or else the case itself."""
        return Variation.from_json(self.trigger) if self.trigger else self.variation()

    def changed(self, **fields: Any) -> Result:
        """Return a copy with these fields replaced, and with the message and the signature up to date."""
        if "reasons" in fields:
            fields["reasons"] = tuple(fields["reasons"])
            fields.setdefault("message", render_message(fields["reasons"]))
        elif "message" in fields:
            fields["reasons"] = ()
        return Result(**(msgspec.structs.asdict(self) | fields))

"""What a study found, as plain data. docs/impact.md explains each field."""

from typing import Any

import msgspec

from opvary.groups import grouped
from opvary.impact.plans import Cost, Plan
from opvary.result import FAILING, Outcome


class Choices(msgspec.Struct, frozen=True):
    """What float32 and the other pass each put first, at the first place where they differ, if they do."""

    place: int  # which generated token, or which row of the output; from 0
    expected: int
    got: int
    expected_name: str | None = None
    got_name: str | None = None


class Agreement(msgspec.Struct, kw_only=True):
    """A final output against float32 torch's. A figure that is undefined is None."""

    pcc: float | None = None
    rel_l2: float | None = None
    top1_agrees: bool | None = None
    top1: float | None = None  # the share of rows with the same largest element
    top5: float | None = None  # the share of the five largest that are the same
    top: Choices | None = None
    divergence: float | None = None  # Kullback-Leibler, in nats for each position
    first_different_token: int | None = None
    prefill_pcc: float | None = None
    decode_pcc: float | None = None
    fault: str | None = None  # why there are no figures


class Compared(Agreement, kw_only=True):
    name: str  # of the input
    tokens: int | None = None  # generated
    bfloat16: Agreement


class Layer(msgspec.Struct, kw_only=True):
    """One call of the model, over all inputs and all steps of its phase. The verdict is that of the worst."""

    name: str
    op: str
    phase: str | None  # prefill or decode
    calls: int = 0
    host_calls: int = 0
    outcome: Outcome = "pass"
    message: str = ""
    id: str | None = None  # of its result in the run
    saved: str | None = None  # the variation file, for a call that failed
    pcc: float | None = None
    gain: float | None = None
    rel_l2: float | None = None
    accumulated: float | None = None  # relative L2 against the float32 pass
    accumulated_in_bfloat16: float | None = None
    share: float | None = None  # of the final error


class HostCall(msgspec.Struct):
    layer: str
    op: str
    calls: int
    outcome: Outcome
    message: str


class Tried(msgspec.Struct):
    """Settings that were run. `pcc` is the lowest over the inputs that they were run on."""

    label: str
    cost: Cost
    pcc: float | None


class Search(msgspec.Struct, kw_only=True):
    start: Tried  # without a plan
    best: Tried  # the highest settings
    single: Tried | None = None  # the cheapest one setting for all layers that reaches the goal
    fitted_on: list[str] = []  # the inputs that shaped the plan; the others only confirmed it
    passes: float = 0  # its work on the device


class Answer(msgspec.Struct, kw_only=True):
    """The figures at the top are those of the input with the lowest PCC, but `top1_agrees` is for all."""

    summary: str = ""
    model: str
    target: str
    verified: bool
    pcc: float | None
    rel_l2: float | None
    top1_agrees: bool | None
    inputs: list[Compared]
    calls: int
    host_calls: list[HostCall]
    first_failing: str | None
    ranking: list[str]
    cost: Cost
    goal_pcc: float | None = None
    reached: bool | None = None
    obstacles: list[str] = []
    plan: Plan | None = None
    plan_file: str | None = None
    search: Search | None = None
    caveats: list[str]
    run: str
    layers: list[Layer]

    @property
    def worst(self) -> Compared:
        return min(self.inputs, key=lambda it: lowest_first(it.pcc))

    @property
    def failing(self) -> list[Layer]:
        return [it for it in self.layers if it.outcome in FAILING]

    @property
    def has_findings(self) -> bool:
        """A call fails, an output is not even of the right form, or the device computed nothing."""
        is_all_on_host = bool(self.host_calls) and all(it.host_calls == it.calls for it in self.layers)
        return bool(self.failing) or any(it.fault for it in self.inputs) or is_all_on_host

    def shares(self) -> list[tuple[str, float]]:
        """The layers by what they add to the final error, in prefill and decode together."""
        ranked = grouped((it for it in self.layers if it.share is not None), lambda it: it.name)
        totals = {name: sum(it.share or 0 for it in layers) for name, layers in ranked.items()}
        return sorted(totals.items(), key=lambda it: -it[1])

    def to_json(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self))  # which writes null for a NaN


def lowest_first(pcc: float | None) -> float:
    return -1.0 if pcc is None else pcc

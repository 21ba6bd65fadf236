"""The answer of `opvary impact`, as plain data. docs/impact.md explains each field."""

import json

import msgspec

from opvary.data.result import FAILING, Outcome
from opvary.groups import group_by
from opvary.programs.impact.plans import Cost, Plan


class TopChoice(msgspec.Struct, frozen=True):
    """The class or token that float32 and another pass rank first, at the first place where they differ."""

    place: int  # which generated token, or which row of the output; from 0
    expected: int
    got: int
    expected_name: str | None = None
    got_name: str | None = None


class Agreement(msgspec.Struct, kw_only=True):
    """A final output compared with float32 torch's. A metric that is undefined is None."""

    pcc: float | None = None
    rel_l2: float | None = None
    top1_agrees: bool | None = None
    top1: float | None = None  # the share of rows with the same largest element
    top5: float | None = None  # the share of the five largest that are the same
    top: TopChoice | None = None
    divergence: float | None = None  # Kullback-Leibler, in nats for each position
    first_different_token: int | None = None
    prefill_pcc: float | None = None
    decode_pcc: float | None = None
    fault: str | None = None  # why there are no metrics


class InputComparison(Agreement, kw_only=True):
    """One input's output on the device, beside its output with bfloat16 rounding alone."""

    name: str
    tokens: int | None = None  # how many were generated
    text: str | None = None  # what the device generates when it is fed its own tokens
    expected_text: str | None = None  # what float32 torch generates
    bfloat16: Agreement


class Layer(msgspec.Struct, kw_only=True):
    """One call of the model, over all inputs and all steps of its phase. The verdict is the worst one."""

    name: str
    op: str
    phase: str | None  # prefill or decode
    calls: int = 0
    host_calls: int = 0
    outcome: Outcome = "pass"
    message: str = ""
    id: str | None = None  # of its result in the run
    saved: str | None = None  # the variation file, for a call that failed
    command: str | None = None  # runs that file, and reproduces the failure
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


class TriedPlan(msgspec.Struct):
    """Settings that were run. `pcc` is the lowest over the inputs that they were run on."""

    label: str
    cost: Cost
    pcc: float | None


class PlanSearch(msgspec.Struct, kw_only=True):
    start: TriedPlan  # without a plan
    best: TriedPlan  # the highest settings
    single: TriedPlan | None = None  # the cheapest uniform settings that reach the goal
    fitted_on: list[str] = []  # the inputs that shaped the plan; the others only confirmed it
    passes: float = 0  # the search's work on the device


class Answer(msgspec.Struct, kw_only=True):
    """`pcc` and `rel_l2` are those of the input with the lowest PCC, and `top1_agrees` covers all inputs."""

    summary: str = ""
    model: str
    target: str
    verified: bool
    pcc: float | None
    rel_l2: float | None
    top1_agrees: bool | None
    inputs: list[InputComparison]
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
    search: PlanSearch | None = None
    caveats: list[str]
    run: str
    layers: list[Layer]

    @property
    def failing(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.outcome in FAILING]

    @property
    def has_findings(self) -> bool:
        """Whether a call fails, an output is malformed, or the device computed nothing."""
        all_on_host = bool(self.host_calls) and all(layer.host_calls == layer.calls for layer in self.layers)
        return bool(self.failing) or any(compared.fault for compared in self.inputs) or all_on_host

    @property
    def has_strict_findings(self) -> bool:
        """Whether the answer changes, the goal is missed, or any call is less than a pass on the device."""
        if self.top1_agrees is False or self.reached is False or self.host_calls:
            return True
        return any(layer.outcome != "pass" for layer in self.layers)

    def shares(self) -> list[tuple[str, float]]:
        """List the layers' shares of the final error, largest first, adding up prefill and decode."""
        ranked = group_by(
            (layer for layer in self.layers if layer.share is not None), lambda layer: layer.name
        )
        totals = {name: sum(layer.share or 0 for layer in layers) for name, layers in ranked.items()}
        return sorted(totals.items(), key=lambda total: -total[1])

    def to_json(self) -> str:
        """Return ASCII JSON, which any terminal can print. msgspec writes null for a NaN."""
        return json.dumps(msgspec.json.decode(msgspec.json.encode(self)), indent=1) + "\n"


def pcc_or_lowest(pcc: float | None) -> float:
    """Count an undefined PCC as the lowest."""
    return -1.0 if pcc is None else pcc


def worst_input(inputs: list[InputComparison]) -> InputComparison:
    return min(inputs, key=lambda compared: pcc_or_lowest(compared.pcc))

"""Passes in which each call's outputs are replaced by those of the device, or of bfloat16 alone.

torch makes every call too, on the same inputs, and its outputs are then overwritten. So strides, aliases and
writes to arguments are torch's, and the difference between the two is the layer's own error.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from opvary.capture.calls import frozen
from opvary.errors import UserError
from opvary.impact.operands import Narrowing, Operands, in_dtype
from opvary.impact.plans import Choice, Plan
from opvary.impact.walk import Site, Visit, Walk
from opvary.inputs.build import build_on
from opvary.ops import record_of
from opvary.result import Result
from opvary.result.reason import FORM
from opvary.runner.device import DeviceLost
from opvary.runner.preparation import Given
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial
from opvary.variation import Settings
from opvary.verdict.figures import differs


@dataclass(frozen=True)
class Made:
    """What became of one call."""

    visit: Visit
    operands: Operands
    is_table: bool
    result: Result | None  # None for bfloat16 alone
    on_host: bool
    errors: dict[int, torch.Tensor]  # by output: the new values less torch's


Observer = Callable[[Made], None]


class Kernels:
    """The device, under the run's settings."""

    def __init__(self, runner: Runner, narrowing: Narrowing, settings: Settings) -> None:
        self.runner, self.narrowing, self.settings = runner, narrowing, settings
        self.seen_views: dict[Any, bool] = {}  # of weights, that came back unchanged; whether judged too

    @cached_property
    def chip(self) -> str:
        try:
            self.runner.device.open()
        except DeviceLost as error:
            raise UserError(f"{error}. See `opvary doctor`") from None
        return str(self.runner.device.chip)

    def settings_for(self, op: str, choice: Choice) -> Settings:
        kernel = self.runner.kernel_at_hand(op)
        if kernel is None or not kernel.takes_settings:
            return Settings()
        if record_of(op).work:
            return choice.settings.over(self.settings)
        # Nobody lowers the fidelity of a norm or a softmax to save time.
        return self.settings if self.settings.fidelity == "HiFi4" else replace(self.settings, fidelity=None)

    def operands(self, op: Any, named: dict[str, Any], choice: Choice, *, is_table: bool = False) -> Operands:
        operands = self.narrowing.operands(op, named, choice, is_table=is_table)
        if settings := self.settings_for(str(op), choice):
            return replace(operands, variation=replace(operands.variation, settings=settings))
        return operands

    def run(self, operands: Operands, *, judged: bool) -> Trial:
        trial = self.runner.attempt(operands.variation, given=Given(operands.tensors, judged))
        if trial.result.has("device_lost"):
            raise UserError(f"{trial.result.message}. See `opvary doctor`")
        return trial


class Rounded(Walk):
    """What bfloat16 alone costs: torch computes each call in float32, between rounded inputs and outputs."""

    def __init__(self, narrowing: Narrowing, observe: Observer) -> None:
        super().__init__()
        self._narrowing, self._observe = narrowing, observe

    def visit(self, visit: Visit) -> Any:
        is_table = self._narrowing.makes_table(visit)
        operands = self._narrowing.operands(visit.op, visit.named, Choice(), is_table=is_table)
        result = visit.run()
        self._narrowing.note(visit, is_table=is_table)
        if not (visit.is_view or is_table or operands.variation.incomplete or _is_arbitrary(visit)):
            wide = (it.float() if it.is_floating_point() else it for it in operands.tensors)
            outputs = build_on(operands.variation, wide).outputs()
            _overwrite(visit, [_in_bfloat16(it) for it in outputs])
        self._observe(Made(visit, operands, is_table, None, False, {}))
        return result


class OnDevice(Walk):
    def __init__(self, kernels: Kernels, plan: Plan | None, observe: Observer, *, judged: bool) -> None:
        super().__init__()
        self._kernels, self._plan, self._observe, self._judged = kernels, plan, observe, judged
        self.unopened: list[Site] = []

    def note_unopened(self, name: str) -> None:
        self.unopened.append(self.site(name))

    def visit(self, visit: Visit) -> Any:
        kernels, narrowing = self._kernels, self._kernels.narrowing
        weight_view = self._weight_view(visit)
        if weight_view in kernels.seen_views and (kernels.seen_views[weight_view] or not self._judged):
            return visit.run()
        is_planned = self._plan and record_of(str(visit.op)).work
        choice = self._plan.choice(visit.site.layer) if self._plan and is_planned else Choice()
        is_table = narrowing.makes_table(visit)
        operands = kernels.operands(visit.op, visit.named, choice, is_table=is_table)
        result = visit.run()
        narrowing.note(visit, is_table=is_table)
        trial = kernels.run(operands, judged=self._judged)
        values, errors = trial.reply.outputs, {}
        has_values = trial.prepared is not None and not trial.reply.failure and not trial.result.has(*FORM)
        if has_values and visit.is_view:
            own, result = result, _view_result(visit, result, values, operands)
            if weight_view and result is own and trial.result.outcome in ("pass", "accepted"):
                kernels.seen_views[weight_view] = self._judged
        elif has_values and not _is_arbitrary(visit):
            errors = _overwrite(visit, values, with_errors=self._judged)
        on_host = not has_values or trial.result.outcome == "fallback"
        self._observe(Made(visit, operands, is_table, trial.result, on_host, errors))
        return result

    def _weight_view(self, visit: Visit) -> Any:
        """A model transposes the same weights in every step. The device is asked once."""
        source: Any = visit.named.get("self")
        if not visit.op.is_view or not self._kernels.narrowing.is_weight(source):
            return None
        return visit.op, source.data_ptr(), frozen(visit.named)


def _is_arbitrary(visit: Visit) -> bool:
    """Such values stay torch's, or no two passes could be compared."""
    record = record_of(str(visit.op))
    return record.kind in ("random", "uninitialized")


def _in_bfloat16(output: torch.Tensor | None) -> torch.Tensor | None:
    return in_dtype(output, torch.bfloat16) if output is not None and output.is_floating_point() else output


def _pairs(visit: Visit, values: Sequence[Any]) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
    return [
        (place, output, value)
        for place, (output, value) in enumerate(zip(visit.outputs, values, strict=False))
        if isinstance(output, torch.Tensor) and value is not None and value.shape == output.shape
    ]


def _overwrite(visit: Visit, values: Sequence[Any], *, with_errors: bool = False) -> dict[int, torch.Tensor]:
    errors = {}
    for place, output, value in _pairs(visit, values):
        if with_errors and output.is_floating_point():
            error = (value - output).bfloat16()
            if error.count_nonzero():
                errors[place] = error
        output.data.copy_(value)
    return errors


def _view_result(visit: Visit, result: Any, values: Sequence[Any], operands: Operands) -> Any:
    """torch's own view, unless the device's has other values: those must reach the layers after it."""
    pairs = _pairs(visit, values)
    held = operands.tensors[0].dtype
    wrong = {
        place: value.to(output.dtype)
        for place, output, value in pairs
        for wanted in [in_dtype(output, held if output.is_floating_point() else output.dtype)]
        if not torch.equal(value.to(wanted.dtype), wanted) and differs(value.to(wanted.dtype), wanted).any()
    }
    if not wrong:
        return result
    if visit.op._schema.is_mutable:
        _overwrite(visit, values)
        return result
    visit.outputs = [wrong.get(place, output) for place, output in enumerate(visit.outputs)]
    return visit.outputs[0] if isinstance(result, torch.Tensor) else type(result)(visit.outputs)

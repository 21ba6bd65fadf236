"""The passes over one model: in float32, in bfloat16 alone, and on the device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from opvary.capture.calls import is_plain, tensors_of
from opvary.impact.agreement import agreement, joined, pcc_of
from opvary.impact.answer import Agreement, Compared, HostCall
from opvary.impact.examples import Example, Model, Outputs
from opvary.impact.ledger import Ledger, key_of
from opvary.impact.plans import Load, Plan
from opvary.impact.progress import Meter
from opvary.impact.sensitivity import NoGradients, Sensitivity
from opvary.impact.sketch import sketch
from opvary.impact.substitution import Kernels, Made, OnDevice, Rounded
from opvary.impact.walk import Site, Visit, Walk
from opvary.ops import record_of
from opvary.ops.cost import cost, multiply_adds


@dataclass
class Baseline:
    """What one input gives without the device."""

    example: Example
    expected: Outputs
    sketches: dict[Site, torch.Tensor]  # of each layer's output in float32
    bfloat16: Agreement = field(default_factory=Agreement)
    work: float = 0  # of a pass on the device
    loads: dict[str, Load] = field(default_factory=dict)


@dataclass(frozen=True)
class Judged:
    """A pass on the device, with a verdict on every call."""

    compared: Compared
    outputs: Outputs
    errors: dict[Site, dict[int, torch.Tensor]]  # each call's own, by output


def _first_output(visit: Visit) -> torch.Tensor | None:
    return next(
        (it for it in tensors_of(visit.outputs) if is_plain(it) and it.numel() and not it.is_complex()), None
    )


class _Sketching(Walk):
    def __init__(self) -> None:
        super().__init__()
        self.sketches: dict[Site, torch.Tensor] = {}

    def visit(self, visit: Visit) -> Any:
        result, output = visit.run(), _first_output(visit)
        if output is not None and not visit.is_view and record_of(str(visit.op)).kind != "uninitialized":
            self.sketches[visit.site] = sketch(output)
        return result


class Passes:
    def __init__(self, model: Model, kernels: Kernels, meter: Meter) -> None:
        self.model, self.kernels, self.meter = model, kernels, meter
        self.work = 0.0  # done on the device so far
        self.unranked: str | None = None  # why no share of the final error is known

    def baseline(self, example: Example, ledger: Ledger) -> Baseline:
        plain = _Sketching()
        found = Baseline(example, self.model.run(example, plain), plain.sketches)
        narrowing = self.kernels.narrowing

        def observe(made: Made) -> None:
            self._note_distance(found, ledger, made.visit, "accumulated_in_bfloat16")
            if not (made.visit.is_view and narrowing.is_weight(made.visit.named.get("self"))):
                found.work += cost(made.operands.variation)
            if record_of(str(made.visit.op)).work and not made.operands.variation.incomplete:
                self._note_load(found.loads, made)

        rounded = self.model.run(example, Rounded(narrowing, observe))
        found.bfloat16 = agreement(rounded, found.expected, self.model, example)
        return found

    def _note_load(self, loads: dict[str, Load], made: Made) -> None:
        visit, variation, narrowing = made.visit, made.operands.variation, self.kernels.narrowing
        record = record_of(variation.op)
        if visit.site.layer not in loads:
            weights: Any = record.product and visit.named[record.product.right]
            loads[visit.site.layer] = Load(
                record.default_compute(variation.args, self.kernels.chip).under(self.kernels.settings),
                weights=weights.numel() if narrowing.is_weight(weights) else 0,
                is_table=made.is_table,
                takes_blocks=narrowing.blockable(visit.op, visit.named) is not None,
            )
        loads[visit.site.layer].multiply_adds += multiply_adds(variation)

    @staticmethod
    def _note_distance(baseline: Baseline, ledger: Ledger, visit: Visit, name: str) -> None:
        expected, output = baseline.sketches.get(visit.site), _first_output(visit)
        if expected is not None and output is not None and (got := sketch(output)).shape == expected.shape:
            ledger.add_distance(key_of(visit.site, baseline.example), name, got, expected)

    def spend(self, work: float) -> None:
        self.work += work
        self.meter.advance(work)

    def _on_device(
        self, baseline: Baseline, plan: Plan | None, judge: Callable[[Made], None] | None
    ) -> tuple[Outputs, OnDevice]:
        def observe(made: Made) -> None:
            self.spend(cost(made.operands.variation))
            if judge:
                judge(made)

        walk = OnDevice(self.kernels, plan, observe, judged=judge is not None)
        return self.model.run(baseline.example, walk), walk

    def pcc(self, baseline: Baseline, plan: Plan | None) -> float | None:
        """A pass in which no call is judged."""
        return pcc_of(self._on_device(baseline, plan, None)[0], baseline.expected)

    def judged(self, baseline: Baseline, plan: Plan | None, ledger: Ledger) -> Judged:
        example, errors = baseline.example, {}

        def judge(made: Made) -> None:
            ledger.add(key_of(made.visit.site, example), made)
            self._note_distance(baseline, ledger, made.visit, "accumulated")
            if made.errors:
                errors[made.visit.site] = made.errors

        got, walk = self._on_device(baseline, plan, judge)
        for site in walk.unopened:
            reason = "a higher-order op: the calls inside it are not seen"
            ledger.add_host_call(HostCall(site.layer, "higher_order", 1, "no_kernel", reason))
        found = agreement(got, baseline.expected, self.model, example)
        figures = {name: getattr(found, name) for name in found.__struct_fields__}
        tokens = example.steps if example.generates else None
        compared = Compared(name=example.name, tokens=tokens, bfloat16=baseline.bfloat16, **figures)
        return Judged(compared, got, errors)

    def rank(self, baseline: Baseline, judged: Judged, ledger: Ledger, weight: float) -> None:
        """`weight` is this input's part in each layer's share."""
        try:
            if judged.compared.fault:
                raise NoGradients(f"the output {judged.compared.fault}")
            for site, share in self._shares(baseline, judged.outputs, judged.errors):
                ledger.add_share(key_of(site, baseline.example), share * weight)
        except NoGradients as error:
            self.unranked = str(error)

    def _shares(
        self, baseline: Baseline, got: Outputs, errors: dict[Site, dict[int, torch.Tensor]]
    ) -> list[tuple[Site, float]]:
        """Each call's own error, carried to the output to first order, along the error that arrived there."""
        final = (joined(got) - joined(baseline.expected)).nan_to_num(0, 0, 0)
        size = float(final.double().norm())
        if not size:
            return []
        sensitivity = Sensitivity(self.model, baseline.example, lambda visit: visit.site in errors)
        return [
            (site, float(gradients[0].float() @ error.flatten().float().nan_to_num_(0, 0, 0)) / size)
            for site, place, gradients in sensitivity.along(final[None] / size)
            if (error := errors[site].pop(place, None)) is not None and error.numel() == gradients.shape[1]
        ]

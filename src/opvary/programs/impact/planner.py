"""Searches for the cheapest plan that reaches a PCC. Estimates order the plans, and whole passes decide."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from opvary.capture.dispatch import map_tensors
from opvary.data.tensor import Values
from opvary.data.variation import FIDELITIES
from opvary.groups import group_by
from opvary.inputs.generator import generate
from opvary.ops.compute import Compute
from opvary.ops.cost import cost
from opvary.programs.impact.answer import PlanSearch, TriedPlan, pcc_or_lowest
from opvary.programs.impact.measurement import Baseline, ErrorMeter, GradientPass, NoGradients
from opvary.programs.impact.model import CallSite, LayerCall
from opvary.programs.impact.plans import WEIGHT_BYTES, CostModel, LayerSettings, Plan, Workload

_DIRECTIONS = 16
_ACCUMULATIONS = ((True, False), (False, True), (False, False))  # in float32, and in the packer
# Inputs differ, so a plan may use only this much of the margin between the highest settings and the goal.
_MARGIN_USED = 0.25
_COST_TOLERANCE = 0.01
_HOPELESS = 4  # uniform settings are not run if their estimate exceeds this many times the allowed error
_USUAL_PASSES = 28

# By layer and settings, the final error along some random directions. Its square is in units of 1 - PCC.
Estimates = dict[str, dict[LayerSettings, torch.Tensor]]


def candidate_settings(dtype: str, chip: str) -> list[LayerSettings]:
    """List the combinations of weight dtype, fidelity and accumulation to try, most precise first."""
    block_dtypes = [name for name in ("bfloat8_b", "bfloat4_b") if WEIGHT_BYTES[name] < WEIGHT_BYTES[dtype]]
    return [
        LayerSettings(fidelity, in_float32, in_packer, weights)  # type: ignore[arg-type]
        for weights in (dtype, *block_dtypes)
        # bfloat4_b has no bits for the second phase, and its rounding dwarfs what the third would add.
        for fidelity in (FIDELITIES[:1] if weights == "bfloat4_b" != dtype else FIDELITIES[::-1])
        for in_float32, in_packer in _ACCUMULATIONS
        if not Compute(fidelity, in_float32, chip=chip).corrupts
    ]


def _applicable(settings: LayerSettings, workload: Workload) -> LayerSettings:
    """Drop the dtype of the weights for a layer that cannot take a block format."""
    if workload.takes_blocks:
        return settings
    return LayerSettings(settings.math_fidelity, settings.fp32_dest_acc_en, settings.packer_l1_acc)


def _estimate_errors(meter: ErrorMeter, baseline: Baseline, candidates: list[LayerSettings]) -> Estimates:
    """Run each layer alone under each candidate, on its float32 inputs. Raises `NoGradients`."""
    kernels = meter.kernels
    calls: dict[CallSite, tuple[Any, dict[str, Any]]] = {}

    def snapshot(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach() if kernels.converter.is_weight(tensor) else tensor.detach().clone()

    def track(call: LayerCall) -> bool:
        if call.site.layer in baseline.workloads:
            calls[call.site] = call.op, map_tensors(snapshot, call.arguments)
        return call.site in calls

    gradient_pass = GradientPass(meter.model, baseline.example, track, steps=1)
    estimates: Estimates = {}
    for site, index, gradients in gradient_pass.gradients(_random_directions(gradient_pass.final.detach())):
        if index:
            continue
        (op, arguments), workload = calls.pop(site), baseline.workloads[site.layer]
        exact = LayerCall(site, op, (), arguments)
        exact.run()
        errors = {}
        for settings in dict.fromkeys(_applicable(candidate, workload) for candidate in candidates):
            converted = kernels.convert(op, arguments, settings, workload.is_table)
            trial = kernels.run(converted, judged=False)
            meter.add_work(cost(converted.variation))
            if trial.result.outcome == "accepted":
                errors[settings] = (trial.reply.outputs[0] - exact.outputs[0]).flatten().bfloat16()
        if errors:
            final_errors = zip(
                errors, _dot_products(torch.stack(list(errors.values())), gradients), strict=True
            )
            estimates[site.layer] = {key: error for key, error in final_errors if error.isfinite().all()}
    return estimates


def _dot_products(errors: torch.Tensor, gradients: torch.Tensor) -> torch.Tensor:
    chunks = zip(errors.split(2**16, 1), gradients.split(2**16, 1), strict=True)
    return torch.stack([left.float() @ right.float().T for left, right in chunks]).sum(0)


def _random_directions(output: torch.Tensor) -> torch.Tensor:
    """Draw directions in the output that ignore its offset and its scale, as PCC does."""
    centred = output.nan_to_num(0, 0, 0)
    centred = centred - centred.mean()
    norm = centred.norm().clamp_min(1e-30)
    directions = generate(Values("choice", (-1, 1)), (_DIRECTIONS, len(output)), torch.float32, "directions")
    directions -= directions.mean(1, keepdim=True)
    directions.addr_(directions @ centred / norm, centred / norm, alpha=-1)
    return directions.div_(norm * (2 * _DIRECTIONS) ** 0.5)


class _Option(NamedTuple):
    price: float
    error: float
    settings: LayerSettings


class Planner:
    """Finds a plan for one goal. Inputs are identified by their index in `baselines`."""

    def __init__(
        self, meter: ErrorMeter, baselines: Sequence[Baseline], costs: CostModel, goal: float
    ) -> None:
        self._meter, self._baselines, self._costs, self._goal = meter, baselines, costs, goal
        self._pccs: dict[tuple[LayerSettings, ...], dict[int, float | None]] = {}
        self._candidates = candidate_settings(meter.kernels.converter.dtype, meter.kernels.chip)
        self._highest = next(settings for settings in self._candidates if settings.fp32_dest_acc_en)
        self._highest_plan = self._uniform_plan(self._highest)
        self._work_of_all_inputs = sum(baseline.work for baseline in baselines)

    def find(self) -> tuple[Plan, PlanSearch]:
        """Return the cheapest plan found, or the highest settings if even those miss the goal."""
        meter, first, plan = self._meter, self._baselines[0], self._highest_plan
        meter.progress.begin("Searching", _USUAL_PASSES * first.work + self._work_of_all_inputs)
        work_before = meter.work
        start = self._tried_plan("no plan", self._plan({}))
        search = PlanSearch(start=start, best=self._tried_plan(str(self._highest), plan))
        if self._pcc(0, plan) >= self._goal:
            estimates: Estimates = {}
            with suppress(NoGradients):  # then only uniform settings are tried
                estimates = _estimate_errors(meter, first, self._candidates)
            plan, fitted_on = self._cheapest_plan(self._ordered_plans(estimates))
            search.fitted_on = [self._baselines[example].example.name for example in fitted_on]
            if settings := self._cheapest_uniform_settings(estimates):
                uniform = self._uniform_plan(settings)
                search.single = self._tried_plan(str(settings), uniform)
                if self._cost(uniform) < self._cost(plan) and (not estimates or self._has_margin(0, uniform)):
                    plan = uniform
        search.passes = round((meter.work - work_before) / first.work, 1)
        return plan, search

    def _plan(self, layers: dict[str, LayerSettings]) -> Plan:
        return Plan(model=self._meter.model.name, goal_pcc=self._goal, layers=layers)

    def _uniform_plan(self, settings: LayerSettings) -> Plan:
        workloads = self._costs.workloads
        return self._plan({layer: _applicable(settings, workload) for layer, workload in workloads.items()})

    def _cost(self, plan: Plan) -> float:
        return self._costs.cost(plan).share

    def _pcc(self, example: int, plan: Plan) -> float:
        """Return the plan's PCC on this input. Each pair runs only once."""
        measured = self._pccs.setdefault(tuple(plan.layers.values()), {})
        if example not in measured:
            measured[example] = self._meter.pcc(self._baselines[example], plan)
        return pcc_or_lowest(measured[example])

    def _tried_plan(self, label: str, plan: Plan) -> TriedPlan:
        """Return the plan's cost and its lowest PCC so far, running it on the first input if need be."""
        self._pcc(0, plan)
        lowest = min(self._pccs[tuple(plan.layers.values())].values(), key=pcc_or_lowest)
        return TriedPlan(label, self._costs.cost(plan), lowest)

    def _has_margin(self, example: int, plan: Plan) -> bool:
        """Return whether the plan's PCC on this input is close enough to the highest settings'."""
        best = self._pcc(example, self._highest_plan)
        return self._pcc(example, plan) >= best - _MARGIN_USED * (best - self._goal)

    def _ordered_plans(self, estimates: Estimates) -> list[Plan]:
        """List plans from the cheapest to the highest. Each step buys the most accuracy for its cost."""
        layers, upgrades = dict(self._highest_plan.layers), []
        for layer, errors in estimates.items():
            options = [
                _Option(self._price(layer, settings), float(error @ error), settings)
                for settings, error in errors.items()
            ]
            if not options:
                continue
            current = min(options, key=lambda option: (option.price, option.error))
            layers[layer] = current.settings
            while better := [
                new for new in options if new.price > current.price and new.error < current.error
            ]:
                benefits = [(current.error - new.error) / (new.price - current.price) for new in better]
                current = better[benefits.index(max(benefits))]
                upgrades.append((max(benefits), layer, current.settings))
        plans = [self._plan(dict(layers))]
        for _, layer, settings in sorted(upgrades, key=lambda upgrade: -upgrade[0]):
            layers[layer] = settings
            plans.append(self._plan(dict(layers)))
        return [*plans, self._highest_plan]

    def _price(self, layer: str, settings: LayerSettings) -> float:
        """Return the layer's cost, plus a surcharge that leaves accumulation off where it hardly helps."""
        surcharge = 0.0
        if settings.fp32_dest_acc_en:
            surcharge = 0.02
        elif settings.packer_l1_acc:
            surcharge = 0.01
        return self._costs.layer_share(layer, settings) * (1 + surcharge)

    def _cheapest_plan(self, plans: list[Plan]) -> tuple[Plan, list[int]]:
        """Fit a plan on the first input, and raise it for each input that misses the goal.

        Return the plan, and the inputs that it was fitted on.
        """
        position, fitted_on = self._bisect(plans, 0, -1), [0]
        unchecked = range(1, len(self._baselines))
        while position < len(plans) - 1:
            pccs = {example: self._pcc(example, plans[position]) for example in unchecked}
            missed = [example for example, pcc in pccs.items() if pcc < self._goal]
            if not missed:
                break
            worst = min(missed, key=pccs.__getitem__)
            position = self._bisect(plans, worst, position)
            if worst not in fitted_on:
                fitted_on.append(worst)
            unchecked = range(len(self._baselines))
        return plans[position], fitted_on

    def _bisect(self, plans: list[Plan], example: int, low: int) -> int:
        """Return the position of the cheapest plan above `low` that has margin on this input."""
        high = len(plans) - 1
        if self._pcc(example, plans[high]) < self._goal:
            return high
        while high - low > 1:
            if low >= 0 and self._cost(plans[high]) < self._cost(plans[low]) * (1 + _COST_TOLERANCE):
                break
            bisection_work = math.log2(high - low) * self._baselines[0].work
            self._meter.progress.expect(bisection_work + 2 * self._work_of_all_inputs)
            middle = (low + high) // 2
            if self._has_margin(example, plans[middle]):
                high = middle
            else:
                low = middle
        return high

    def _cheapest_uniform_settings(self, estimates: Estimates) -> LayerSettings | None:
        """Return the cheapest settings that reach the goal on every input when all layers use them."""

        def estimated_error(settings: LayerSettings) -> float:
            total = torch.zeros(1)
            for layer, own in self._uniform_plan(settings).layers.items():
                total = total + estimates.get(layer, {}).get(own, 0)
            return float(total.square().sum())

        by_cost = group_by(self._candidates, lambda settings: self._cost(self._uniform_plan(settings)))
        for _, candidates in sorted(by_cost.items()):
            settings = min(candidates, key=estimated_error)
            if settings != self._highest and estimated_error(settings) > _HOPELESS * (1 - self._goal):
                continue
            plan = self._uniform_plan(settings)
            if all(self._pcc(example, plan) >= self._goal for example in range(len(self._baselines))):
                return settings
        return None

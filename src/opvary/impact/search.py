"""The cheapest settings for each layer that reach a goal. Estimates order the plans, and passes choose."""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch

from opvary.groups import grouped
from opvary.impact.answer import Search, Tried, lowest_first
from opvary.impact.estimates import Estimates, choices_for, estimates, suited
from opvary.impact.passes import Baseline, Passes
from opvary.impact.plans import Choice, Plan, Prices
from opvary.impact.sensitivity import NoGradients

# Inputs differ, so a plan may use only this much of the room between the highest settings and the goal.
_ROOM_USED = 0.25
_CLOSE_ENOUGH = 0.01  # of the cost
_HOPELESS = 4  # times the error that the goal allows: a single setting estimated above that is not run
_USUAL_PASSES = 28


class Planner:
    def __init__(self, passes: Passes, baselines: Sequence[Baseline], prices: Prices, goal: float) -> None:
        self._passes, self._baselines, self._prices, self._goal = passes, baselines, prices, goal
        self._measured: dict[tuple[int, tuple[Choice, ...]], float | None] = {}
        self._choices = choices_for(passes.kernels.narrowing.dtype, passes.kernels.chip)
        self._highest = next(it for it in self._choices if it.fp32_dest_acc_en)

    def find(self) -> tuple[Plan, Search]:
        """The plan, or the highest settings where those miss the goal."""
        passes, first, highest = self._passes, self._baselines[0], self._single(self._highest)
        passes.meter.begin("Searching", _USUAL_PASSES * first.work + sum(it.work for it in self._baselines))
        started = passes.work
        start, best = self._tried("no plan", self._plan({})), self._tried(str(self._highest), highest)
        search = Search(start=start, best=best)
        plan = highest
        if self._pcc(0, highest) >= self._goal:
            table: Estimates = {}
            with suppress(NoGradients):  # then only single settings are tried
                table = estimates(passes, first, self._choices)
            plan, fitted_on = self._cheapest(self._ladder(table))
            search.fitted_on = [self._baselines[it].example.name for it in fitted_on]
            if single := self._cheapest_single(table):
                search.single = self._tried(str(single), uniform := self._single(single))
                if self._cost(uniform) < self._cost(plan) and (not table or self._has_room(0, uniform)):
                    plan = uniform
        search.passes = round((passes.work - started) / first.work, 1)
        return plan, search

    def _plan(self, layers: dict[str, Choice]) -> Plan:
        return Plan(model=self._passes.model.name, goal_pcc=self._goal, layers=layers)

    def _single(self, choice: Choice) -> Plan:
        return self._plan({name: suited(choice, load) for name, load in self._prices.loads.items()})

    def _cost(self, plan: Plan) -> float:
        return self._prices.of(plan).share

    def _pcc(self, example: int, plan: Plan) -> float:
        key = example, tuple(plan.layers.values())
        if key not in self._measured:
            self._measured[key] = self._passes.pcc(self._baselines[example], plan)
        return lowest_first(self._measured[key])

    def _tried(self, label: str, plan: Plan) -> Tried:
        self._pcc(0, plan)
        found = [
            pcc for (_, choices), pcc in self._measured.items() if choices == tuple(plan.layers.values())
        ]
        return Tried(label, self._prices.of(plan), min(found, key=lowest_first))

    def _has_room(self, example: int, plan: Plan) -> bool:
        best = self._pcc(example, self._single(self._highest))
        return self._pcc(example, plan) >= best - _ROOM_USED * (best - self._goal)

    def _ladder(self, table: Estimates) -> list[Plan]:
        """From the cheapest plan to the highest. Each rung buys the most accuracy for its cost."""
        highest = self._single(self._highest)
        layers, steps = dict(highest.layers), []
        for name, options in table.items():
            points = [(self._price(name, it), float(error @ error), it) for it, error in options.items()]
            if points:
                price, error, layers[name] = min(points, key=lambda it: it[:2])
                while better := [it for it in points if it[0] > price and it[1] < error]:
                    gains = [(error - it[1]) / (it[0] - price) for it in better]
                    price, error, choice = better[gains.index(max(gains))]
                    steps.append((max(gains), name, choice))
        ladder = [self._plan(dict(layers))]
        for _, name, choice in sorted(steps, key=lambda it: -it[0]):
            layers[name] = choice
            ladder.append(self._plan(dict(layers)))
        return [*ladder, highest]

    def _price(self, layer: str, choice: Choice) -> float:
        """Accumulation takes no phase and no weight byte. It is still left off where it hardly helps."""
        surcharge = 0.02 if choice.fp32_dest_acc_en else 0.01 if choice.packer_l1_acc else 0
        return self._prices.share(layer, choice) * (1 + surcharge)

    def _cheapest(self, ladder: list[Plan]) -> tuple[Plan, list[int]]:
        """The lowest rung with room on the first input. Another input on which it misses the goal raises it."""
        rung, fitted_on = self._lowest(ladder, 0, -1), [0]
        others = range(1, len(self._baselines))
        while rung < len(ladder) - 1 and (
            missed := [it for it in others if self._pcc(it, ladder[rung]) < self._goal]
        ):
            worst = min(missed, key=lambda it: self._pcc(it, ladder[rung]))
            rung = self._lowest(ladder, worst, rung)
            fitted_on += [] if worst in fitted_on else [worst]
            others = range(len(self._baselines))
        return ladder[rung], fitted_on

    def _lowest(self, ladder: list[Plan], example: int, low: int) -> int:
        high = len(ladder) - 1
        if self._pcc(example, ladder[high]) < self._goal:
            return high
        while high - low > 1:
            if low >= 0 and self._cost(ladder[high]) < self._cost(ladder[low]) * (1 + _CLOSE_ENOUGH):
                break
            self._expect(math.log2(high - low))
            middle = (low + high) // 2
            low, high = (low, middle) if self._has_room(example, ladder[middle]) else (middle, high)
        return high

    def _expect(self, passes: float) -> None:
        self._passes.meter.expect(
            passes * self._baselines[0].work + 2 * sum(it.work for it in self._baselines)
        )

    def _cheapest_single(self, table: Estimates) -> Choice | None:
        """The cheapest setting for all layers that reaches the goal on every input."""

        def estimated(choice: Choice) -> float:
            found = (table[name].get(it) for name, it in self._single(choice).layers.items() if name in table)
            return float(sum((it for it in found if it is not None), torch.zeros(1)).square().sum())

        by_cost = grouped(self._choices, lambda it: self._cost(self._single(it)))
        for _, choices in sorted(by_cost.items()):
            choice = min(choices, key=estimated)
            is_hopeful = choice == self._highest or estimated(choice) <= _HOPELESS * (1 - self._goal)
            plan = self._single(choice)
            if is_hopeful and all(self._pcc(it, plan) >= self._goal for it in range(len(self._baselines))):
                return choice
        return None

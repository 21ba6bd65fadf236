"""From a model and its inputs to the answer, and the run that holds it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from opvary.errors import UserError
from opvary.files import write_text
from opvary.impact.answer import Answer, lowest_first
from opvary.impact.examples import Model
from opvary.impact.ledger import Ledger
from opvary.impact.operands import Narrowing
from opvary.impact.passes import Baseline, Passes
from opvary.impact.plans import Plan, Prices
from opvary.impact.progress import Meter
from opvary.impact.search import Planner
from opvary.impact.substitution import Kernels
from opvary.impact.wording import obstacles, summary
from opvary.ops import record_of
from opvary.result import FAILING, Run, RunWriter
from opvary.runner.device import Crew
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner
from opvary.words import some

PLAN_FILE = "plan.json"


@contextmanager
def passes_over(model: Model, options: RunOptions, folder: Path, meter: Meter) -> Iterator[Passes]:
    # Dtypes and settings go into each call's variation, so that a saved one needs no options.
    switches = dict.fromkeys(("fp32_accumulate", "packer_accumulate", "no_approximate"), False)
    plain = replace(options, dtype=None, fidelity=None, **switches)  # type: ignore[arg-type]
    with Runner(plain, Crew(evidence=folder / "evidence")) as runner:
        kernels = Kernels(runner, Narrowing(model, options.dtype or "bfloat16"), options.settings)
        yield Passes(model, kernels, meter)


def study(
    model: Model, options: RunOptions, folder: Path, meter: Meter, plan: Plan | None, goal: float | None
) -> tuple[Answer, Run]:
    """With a goal and no plan, the answer is for the plan that a search finds."""
    with passes_over(model, options, folder, meter) as passes:
        info, ledger = describe_run(passes.kernels.runner.options), Ledger(model.name)
        meter.begin("In torch", len(model.examples))
        baselines = []
        for example in model.examples:
            baselines.append(passes.baseline(example, ledger))
            meter.advance(1)
        prices, search = _prices(baselines, passes.kernels.narrowing.dtype), None
        if plan and (unused := plan.unused(prices.loads)):
            raise UserError(
                f"the plan names {some(map(repr, unused), 3)}, which {model.name} has no product or attention "
                f"for. Its layers are {some(prices.loads, 3) or 'none of those'}"
            )
        with RunWriter(folder, info) as writer:
            if goal is not None and plan is None:
                plan, search = Planner(passes, baselines, prices, goal).find()
            meter.begin(f"On {info.target}", sum(it.work for it in baselines))
            ledger.write_to(writer)
            inputs = []
            for baseline in baselines:
                judged = passes.judged(baseline, plan, ledger)
                passes.rank(baseline, judged, ledger, 1 / len(baselines))
                inputs.append(judged.compared)
            layers, info.chip = ledger.close(), passes.kernels.chip
    worst = min(inputs, key=lambda it: lowest_first(it.pcc))
    failing = next((it.name for it in layers if it.outcome in FAILING), None)
    is_faulty = failing is not None or any(it.fault for it in inputs)
    caveats = list(model.caveats)
    if drawn := [it.name for it in layers if record_of(it.op).kind == "random"]:
        caveats.append(f"Random values are torch's, so that passes can be compared: {some(drawn, 3)}.")
    if passes.unranked:
        caveats.append(f"No layer is ranked: {passes.unranked}.")
    agreed = [it.top1_agrees for it in inputs if it.top1_agrees is not None]
    goal = plan.goal_pcc if plan and goal is None else goal
    answer = Answer(
        model=model.name,
        target=info.target,
        verified=info.target != "model" and bool(ledger.calls) and not (ledger.host_calls or is_faulty),
        pcc=worst.pcc,
        rel_l2=worst.rel_l2,
        top1_agrees=all(agreed) if agreed else None,
        inputs=inputs,
        calls=ledger.calls,
        host_calls=ledger.host_calls,
        first_failing=failing,
        ranking=[],
        cost=prices.of(plan or Plan(layers={})),
        goal_pcc=goal,
        reached=None if goal is None else lowest_first(worst.pcc) >= goal,
        plan=plan,
        search=search,
        caveats=caveats,
        run=str(folder),
        layers=layers,
    )
    answer.ranking = [name for name, _ in answer.shares()]
    if answer.reached is False:
        answer.obstacles = obstacles(answer)
    if search and plan and answer.reached:
        answer.plan_file = str(folder / PLAN_FILE)
        write_text(folder / PLAN_FILE, plan.text())
    elif search:
        answer.plan = None
    answer.summary = summary(answer)
    return answer, writer.run


def _prices(baselines: list[Baseline], dtype: str) -> Prices:
    """By the first input, and for a layer that it does not reach, by the next that does."""
    loads = dict(baselines[0].loads)
    for baseline in baselines[1:]:
        loads |= {name: load for name, load in baseline.loads.items() if name not in loads}
    return Prices(loads, dtype)

"""The steps of `opvary impact`, from a model's name to the answer and its run folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from opvary.data.result import FAILING
from opvary.data.store import RunWriter, new_run_folder, point_latest_at
from opvary.errors import UserError
from opvary.files import write_atomically
from opvary.ops import load_definitions, record_of
from opvary.programs.impact.answer import Answer, InputComparison, PlanSearch, pcc_or_lowest, worst_input
from opvary.programs.impact.measurement import Baseline, ErrorMeter, NoGradients
from opvary.programs.impact.model import LoadedModel, ModelOptions, load_model
from opvary.programs.impact.page import impact_html
from opvary.programs.impact.planner import Planner
from opvary.programs.impact.plans import CostModel, Plan, Workload, read_plan
from opvary.programs.impact.report import PAGE_FILE, obstacles, summary
from opvary.programs.impact.run_folder import ResultLog, check_plan_file, write_plan
from opvary.programs.impact.substitution import CallConverter, KernelRunner
from opvary.progress import ProgressMeter
from opvary.reports.write import write_reports
from opvary.runner.device import WorkerPool
from opvary.runner.options import RunOptions
from opvary.runner.provenance import describe_run
from opvary.runner.runner import Runner
from opvary.words import truncated_list

ANSWER_FILE = "impact.json"


def analyze(
    model_options: ModelOptions, options: RunOptions, plan_file: Path | None, goal: float | None
) -> Answer:
    """Run the model on the kernels, and write the run folder. `options.target` must not be `auto`.

    With a goal and no plan file, the answer is for the plan that a search finds.
    """
    if options.target == "dry":
        raise UserError("impact needs values, and dry computes none; choose model, sim or card")
    options.check_target(options.target)
    plan = read_plan(plan_file) if plan_file else None
    folder = Path(options.report_dir) if options.report_dir else new_run_folder(options.target)
    if goal is not None and plan is None:
        check_plan_file(folder)
    for source in options.definitions:
        load_definitions(source)

    with load_model(model_options) as model, open_meter(model, options, folder) as meter:
        baselines = _run_baselines(meter)
        costs = _cost_model(baselines, meter.kernels.converter.dtype)
        if plan:
            _check_layer_names(plan, costs, model)
        info, search = describe_run(meter.kernels.runner.options, "impact"), None
        info.chip = meter.kernels.chip
        with RunWriter(folder, info, keep=[plan_file] if plan_file else []) as writer:
            if goal is not None and plan is None:
                plan, search = Planner(meter, baselines, costs, goal).find()
            results = ResultLog(model.name, writer)
            inputs, caveats = _run_judged_passes(meter, baselines, plan, results)
            results.flush()

    answer = _build_answer(meter, inputs, caveats, costs, plan, search, goal, folder)
    if search and answer.plan:
        answer.plan_file = str(write_plan(answer.plan, folder))
    write_atomically(folder / ANSWER_FILE, answer.to_json())
    # The run has the dtype and the settings in each variation, and not among its options.
    as_given = msgspec.structs.replace(info, options=info.options | options.result_affecting())
    write_atomically(folder / PAGE_FILE, impact_html(answer, as_given))
    write_reports(writer.run, folder)
    if not options.report_dir:
        point_latest_at(folder)
    return answer


@contextmanager
def open_meter(model: LoadedModel, options: RunOptions, folder: Path) -> Iterator[ErrorMeter]:
    """Start the device's worker, and yield an `ErrorMeter` that uses it."""
    # The dtype and the settings go into each call's variation, so the runner must not apply them again.
    runner_options = replace(
        options,
        dtype=None,
        fidelity=None,
        fp32_accumulate=False,
        packer_accumulate=False,
        no_approximate=False,
    )
    with (
        Runner(runner_options, WorkerPool(evidence=folder / "evidence")) as runner,
        ProgressMeter() as progress,
    ):
        converter = CallConverter(model, options.dtype or "bfloat16")
        yield ErrorMeter(model, KernelRunner(runner, converter, options.settings), progress)


def _run_baselines(meter: ErrorMeter) -> list[Baseline]:
    meter.progress.begin("In torch", len(meter.model.examples))
    baselines = []
    for example in meter.model.examples:
        baselines.append(meter.baseline(example))
        meter.progress.advance(1)
    return baselines


def _cost_model(baselines: list[Baseline], dtype: str) -> CostModel:
    """Price each layer by the first input that reaches it."""
    workloads: dict[str, Workload] = {}
    for baseline in baselines:
        for layer, workload in baseline.workloads.items():
            workloads.setdefault(layer, workload)
    return CostModel(workloads, dtype)


def _check_layer_names(plan: Plan, costs: CostModel, model: LoadedModel) -> None:
    if unmatched := plan.unmatched_keys(costs.workloads):
        raise UserError(
            f"the plan names {truncated_list(map(repr, unmatched), 3)}, but {model.name} has no matmul, "
            f"convolution or attention layer of that name. Its layers: {truncated_list(costs.workloads, 3) or 'none'}"
        )


def _run_judged_passes(
    meter: ErrorMeter, baselines: list[Baseline], plan: Plan | None, results: ResultLog
) -> tuple[list[InputComparison], list[str]]:
    """Run each input on the device, and return how its output compares, and any caveats."""
    meter.progress.begin(f"On {meter.kernels.runner.options.target}", sum(base.work for base in baselines))
    inputs, caveats = [], []
    for baseline in baselines:
        judged = meter.judged_pass(baseline, plan, results)
        inputs.append(judged.compared)
        try:
            meter.add_shares(baseline, judged, 1 / len(baselines))
        except NoGradients as error:
            caveats = [f"No layer is ranked: {error}."]
    return inputs, caveats


def _build_answer(
    meter: ErrorMeter,
    inputs: list[InputComparison],
    caveats: list[str],
    costs: CostModel,
    plan: Plan | None,
    search: PlanSearch | None,
    goal: float | None,
    folder: Path,
) -> Answer:
    model, target = meter.model, meter.kernels.runner.options.target
    layers, host_calls, worst = meter.log.layers(), meter.log.host_calls(), worst_input(inputs)
    first_failing = next((layer.name for layer in layers if layer.outcome in FAILING), None)
    is_sound = first_failing is None and not host_calls and not any(compared.fault for compared in inputs)
    agreements = [compared.top1_agrees for compared in inputs if compared.top1_agrees is not None]
    if random := [layer.name for layer in layers if record_of(layer.op).kind == "random"]:
        caveats = [
            f"Random values are torch's, so that passes can be compared: {truncated_list(random, 3)}.",
            *caveats,
        ]
    if plan and plan.model not in ("", model.name):
        caveats = [f"The plan was made for {plan.model}.", *caveats]
    if plan and goal is None:
        goal = plan.goal_pcc
    reached = None if goal is None else pcc_or_lowest(worst.pcc) >= goal
    answer = Answer(
        model=model.name,
        target=target,
        verified=target != "model" and bool(meter.log.calls) and is_sound,
        pcc=worst.pcc,
        rel_l2=worst.rel_l2,
        top1_agrees=all(agreements) if agreements else None,
        inputs=inputs,
        calls=meter.log.calls,
        host_calls=host_calls,
        first_failing=first_failing,
        ranking=[],
        cost=costs.cost(plan or Plan(layers={})),
        goal_pcc=goal,
        reached=reached,
        plan=plan,
        search=search,
        caveats=[*model.caveats, *caveats],
        run=str(folder),
        layers=layers,
    )
    answer.ranking = [name for name, _ in answer.shares()]
    if reached is False:
        answer.obstacles = obstacles(answer)
        if search:  # it fell back on the highest settings, which are no plan
            answer.plan = None
    answer.summary = summary(answer)
    return answer

"""An answer in words and tables, for the terminal and the page."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from opvary.groups import grouped
from opvary.impact.answer import Agreement, Answer, Tried, lowest_first
from opvary.impact.plans import COST_MEASURE
from opvary.reports.layout import Document
from opvary.words import count, some

_LISTED = 10


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    left: tuple[int, ...] = (0,)
    notes: tuple[str, ...] = ()
    limit: int | None = None  # of rows in the terminal


def figure(value: float | None, form: str = ".3g") -> str:
    return "-" if value is None else format(value, form)


def pcc_text(pcc: float | None) -> str:
    """With enough digits to tell it from 1."""
    return "undefined" if pcc is None else f"{pcc:.4f}" if pcc < 0.9995 else f"{pcc:.6f}"


def summary(answer: Answer) -> str:
    """The one sentence."""
    worst = answer.worst
    if worst.fault:
        found = f"the output {worst.fault}"
    else:
        lowest = " at the lowest" if len(answer.inputs) > 1 else ""
        figures = f"a PCC of {pcc_text(worst.pcc)}{lowest} (bfloat16 alone: {pcc_text(worst.bfloat16.pcc)})"
        found = f"{_choice_text(answer)}{figures}"
    text = f"{answer.model} on {answer.target}: {_goal_text(answer)}{found}"
    if failing := answer.failing:
        first = failing[0]
        text += f"; the first of {count(len(failing), 'failing layer')} is {first.name} ({first.outcome})"
    if answer.host_calls:
        text += f"; not verified, since {count(sum(it.calls for it in answer.host_calls), 'call')} ran on the host"
    elif answer.target == "model":
        text += "; predicted, not verified"
    return text + "."


def _goal_text(answer: Answer) -> str:
    if answer.goal_pcc is None:
        return ""
    if answer.search and not answer.reached:
        return f"no plan reaches a PCC of {answer.goal_pcc}; at the highest settings "
    verb = "reaches" if answer.reached else "misses"
    return f"the plan {verb} a PCC of {answer.goal_pcc} at {answer.cost.share:.0%} of the highest cost; "


def _choice_text(answer: Answer) -> str:
    if answer.top1_agrees is None:
        return "the output has "
    changed = [it for it in answer.inputs if it.top1_agrees is False]
    first = (changed or answer.inputs)[0]
    inputs = count(len(answer.inputs), "input")
    scope = (
        f" for {len(changed) or 'all'} of {inputs}".replace("all of", "all") if len(answer.inputs) > 1 else ""
    )
    if not changed:
        same = count(first.tokens, "generated token") if first.tokens else "top class"
        return f"the {same} {'are' if (first.tokens or 0) > 1 else 'is'} the same as in float32{scope}, with "
    return f"the answer changes{scope} ({_top_text(first, first.tokens)}), with "


def _top_text(found: Agreement, tokens: int | None) -> str:
    top = found.top
    if top is None:
        return found.fault or "-"
    expected, got = (
        str(index) if name is None else repr(name)
        for index, name in ((top.expected, top.expected_name), (top.got, top.got_name))
    )
    if found.top1_agrees:
        return f"all {tokens} agree" if tokens else expected
    place = f"token {top.place + 1} is " if tokens else f"row {top.place} has " if top.place else ""
    return f"{place}{got}, not {expected}"


def obstacles(answer: Answer) -> list[str]:
    """What stands between this run and its goal."""
    goal, found = answer.goal_pcc or 0, []
    if failing := answer.failing:
        found.append(f"Calls fail, which no setting mends: {some((it.name for it in failing), 3)}.")
    for it in answer.inputs:
        if it.pcc is None:
            found.append(f"For {it.name}, the output {it.fault or 'is constant, so it has no PCC'}.")
        elif it.pcc < goal and lowest_first(it.bfloat16.pcc) < goal:
            found.append(
                f"For {it.name}, bfloat16 alone gives {pcc_text(it.bfloat16.pcc)}; try --dtype float32."
            )
    if shares := answer.shares()[:3]:
        found.append(
            f"Most of the error comes from {', '.join(f'{name} ({it:.0%})' for name, it in shares)}."
        )
    unplanned = [
        it
        for it in answer.layers
        if it.outcome == "imprecise" and not (answer.plan and it.name in answer.plan.layers)
    ]
    if answer.search and unplanned:
        names = some(dict.fromkeys(it.name for it in unplanned), 3)
        found.append(f"A plan sets only products and attention. These are imprecise too: {names}.")
    return found


def tables(answer: Answer) -> list[Table]:
    made = [_outputs(answer), _generation(answer), _failures(answer), _host_calls(answer)]
    made += [*_plan(answer), _ranking(answer)]
    return [it for it in made if it.rows]


def _compared(answer: Answer) -> Iterator[tuple[list[str], Agreement, int | None]]:
    """Two rows for each input: their first cells, their figures, and how many tokens were generated."""
    for it in answer.inputs:
        yield [it.name, answer.target], it, it.tokens
        yield ["", "bfloat16"], it.bfloat16, it.tokens


def _outputs(answer: Answer) -> Table:
    header = ["Input", "On", "PCC", "Rel. L2", "Top-1", "Top-5"]
    has_classes = not all(it.tokens for it in answer.inputs)
    rows = [
        [*first, pcc_text(it.pcc), figure(it.rel_l2), figure(it.top1, ".0%"), figure(it.top5, ".0%")]
        + ["-" if tokens else _top_text(it, None)] * has_classes
        for first, it, tokens in _compared(answer)
    ]
    outcomes = Counter(it.outcome for it in answer.layers)
    verdicts = ", ".join(f"{number:,} {outcome}" for outcome, number in outcomes.most_common())
    note = f"{count(answer.calls, 'call')} in {count(len(answer.layers), 'layer')}: {verdicts or 'none computes'}."
    return Table(
        "The output, against float32 torch", header + ["Top class"] * has_classes, rows, (0, 1, 6), (note,)
    )


def _generation(answer: Answer) -> Table:
    header = ["Input", "On", "Prefill PCC", "Decode PCC", "KL", "Tokens"]
    rows = [
        [
            *first,
            pcc_text(it.prefill_pcc),
            "-" if tokens == 1 else pcc_text(it.decode_pcc),
            figure(it.divergence),
            _top_text(it, tokens),
        ]
        for first, it, tokens in _compared(answer)
        if tokens
    ]
    return Table("The generated tokens", header, rows, (0, 1, 5))


def _failures(answer: Answer) -> Table:
    alike = grouped(answer.failing, lambda it: it.saved).values()
    rows = [
        [
            some(dict.fromkeys(it.name for it in layers), 1),
            layers[0].outcome,
            layers[0].message.partition("\n")[0],
        ]
        for layers in alike
    ]
    notes = tuple(
        f"Saved with their tensors. The first: opvary run --variations {it.saved}"
        for it in answer.failing[:1]
    )
    return Table("Calls that fail", ["Layer", "Outcome", "Why"], rows, (0, 1, 2), notes, _LISTED)


def _host_calls(answer: Answer) -> Table:
    rows = [
        [
            op,
            f"{sum(it.calls for it in calls):,}",
            some((it.layer for it in calls), 2),
            message.partition("\n")[0],
        ]
        for (op, message), calls in grouped(answer.host_calls, lambda it: (it.op, it.message)).items()
    ]
    note = "Their errors on the device are missing from every figure."
    return Table("Calls that ran on the host", ["Op", "Calls", "Layers", "Why"], rows, (0, 2, 3), (note,))


def _plan(answer: Answer) -> list[Table]:
    search = answer.search
    if answer.plan is None and search is None:
        return []
    tried = [Tried("the plan", answer.cost, answer.pcc)] if answer.plan else []
    notes = [COST_MEASURE]
    if search:
        tried.append(search.start)
        if search.single:
            tried.append(
                Tried(
                    f"cheapest for all layers: {search.single.label}", search.single.cost, search.single.pcc
                )
            )
        tried.append(Tried(f"highest: {search.best.label}", search.best.cost, search.best.pcc))
    if search and answer.plan:
        others = len(answer.inputs) - len(search.fitted_on)
        confirmed = (
            f"and confirmed on {count(others, 'other input')}" if others else "so try it on another input"
        )
        notes.append(
            f"The plan was fitted on {some(search.fitted_on, 3)}, {confirmed}. Apply it with --plan {answer.plan_file}"
        )
    rows = [
        [
            it.label,
            f"{it.cost.share:.1%}",
            f"{it.cost.phases:,}",
            f"{it.cost.weight_bytes:,}",
            pcc_text(it.pcc),
        ]
        for it in tried
    ]
    costs = Table(
        "What the settings cost",
        ["Settings", "Cost", "Phases", "Weight bytes", "PCC"],
        rows,
        notes=tuple(notes),
    )
    if not (search and answer.plan):
        return [costs]
    alike = sorted(grouped(answer.plan.layers, answer.plan.choice).items(), key=lambda it: -len(it[1]))
    rows = [[str(choice), str(len(names)), some(names, 1)] for choice, names in alike]
    return [costs, Table("The plan", ["Settings", "Layers", "Names"], rows, (0, 2), limit=_LISTED)]


def _ranking(answer: Answer) -> Table:
    by_name = grouped(answer.layers, lambda it: it.name)
    rows = [
        [name, f"{share:.1%}", figure(worst.rel_l2), figure(worst.gain, ".4f"), worst.outcome]
        for name, share in answer.shares()[:_LISTED]
        for worst in [max(by_name[name], key=lambda it: it.rel_l2 or 0)]
    ]
    by_op = {
        op: sum(it.share or 0 for it in layers)
        for op, layers in grouped(answer.layers, lambda it: it.op).items()
    }
    largest = sorted(by_op.items(), key=lambda it: -it[1])[:3]
    ops = ", ".join(f"{op.split('.')[1]} {share:.0%}" for op, share in largest)
    note = f"By op: {ops}. Shares are to first order, and add up to {sum(by_op.values()):.0%}."
    header = ["Layer", "Share", "Own error", "Gain", "Verdict"]
    return Table("What adds most to the final error", header, rows, (0, 4), (note,))


def write_answer(out: Document, answer: Answer) -> None:
    is_bad = answer.has_findings or answer.reached is False
    out.line(
        answer.summary,
        "bad" if is_bad else "warn" if answer.host_calls or answer.top1_agrees is False else "bold",
    )
    for caveat in answer.caveats:
        out.line(caveat, "warn")
    if answer.obstacles:
        out.heading("What stands in the way")
        for obstacle in answer.obstacles:
            out.item(obstacle)
    for table in tables(answer):
        out.heading(table.title)
        out.table(table.header, table.rows[: table.limit], left=table.left)
        if table.limit and len(table.rows) > table.limit:
            out.line(f"and {len(table.rows) - table.limit:,} more in the page", "dim")
        for note in table.notes:
            out.line(note, "dim")

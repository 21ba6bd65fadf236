"""Renders the answer of `opvary impact`, in words and tables, which the terminal and the page share."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from opvary.data.messages import pcc_text
from opvary.groups import group_by
from opvary.programs.impact.answer import Agreement, Answer, TriedPlan, pcc_or_lowest, worst_input
from opvary.reports.formatting import gain_text
from opvary.reports.layout import Document
from opvary.words import count, short_number, truncated_list

PAGE_FILE = "impact.html"
_MAX_ROWS = 10
_COST_NOTE = (
    "Cost is the mean of two shares, matrix-unit phases and weight bytes, each against HiFi4 with weights "
    "in the run's dtype. It is an estimate, not a time."
)


@dataclass(frozen=True)
class AnswerTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    left: tuple[int, ...] = (0,)  # the columns that hold words
    notes: tuple[str, ...] = ()
    limit: int | None = None  # of rows in the terminal
    commands: tuple[tuple[str, str], ...] = ()  # a label and a command for each row


def number_text(value: float | None, spec: str = ".3g") -> str:
    return "-" if value is None else format(value, spec)


def share_text(share: float | None, spec: str = ".1f") -> str:
    return "-" if share is None else f"{short_number(100 * share, spec)}%"


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


def summary(answer: Answer) -> str:
    """Return the answer in one sentence."""
    worst = worst_input(answer.inputs)
    if worst.fault:
        finding = f"the output {worst.fault}"
    else:
        lowest = " at the lowest" if len(answer.inputs) > 1 else ""
        pccs = f"a PCC of {pcc_text(worst.pcc)}{lowest} (bfloat16 alone: {pcc_text(worst.bfloat16.pcc)})"
        finding = f"{_choice_clause(answer)}{pccs}"
    text = f"{answer.model} on {answer.target}: {_goal_clause(answer)}{finding}"
    if failing := answer.failing:
        first = failing[0]
        text += f"; the first of {count(len(failing), 'failing layer')} is {first.name} ({first.outcome})"
    if host_calls := sum(call.calls for call in answer.host_calls):
        text += f"; not verified, since {count(host_calls, 'call')} ran on the host"
    elif answer.target == "model":
        text += "; predicted, not verified"
    return text + "."


def _goal_clause(answer: Answer) -> str:
    if answer.goal_pcc is None:
        return ""
    if answer.search and not answer.reached:
        return f"no plan reaches a PCC of {answer.goal_pcc}; at the highest settings "
    verb = "reaches" if answer.reached else "misses"
    return f"the plan {verb} a PCC of {answer.goal_pcc} at {answer.cost.share:.0%} of the highest cost; "


def _choice_clause(answer: Answer) -> str:
    if answer.top1_agrees is None:
        return "the output has "
    changed = [compared for compared in answer.inputs if compared.top1_agrees is False]
    scope = ""
    if len(answer.inputs) > 1:
        part = f"{len(changed)} of" if changed else "all"
        scope = f" for {part} {count(len(answer.inputs), 'input')}"
    if changed:
        return f"the answer changes{scope} ({_top_choice_text(changed[0], changed[0].tokens)}), with "
    tokens = answer.inputs[0].tokens or 0
    subject = count(tokens, "generated token") if tokens else "top class"
    return f"the {subject} {'are' if tokens > 1 else 'is'} the same as in float32{scope}, with "


def _top_choice_text(agreement: Agreement, tokens: int | None) -> str:
    top = agreement.top
    if top is None:
        return agreement.fault or "-"
    expected = str(top.expected) if top.expected_name is None else repr(top.expected_name)
    got = str(top.got) if top.got_name is None else repr(top.got_name)
    if agreement.top1_agrees:
        return f"all {tokens} agree" if tokens else expected
    if tokens:
        return f"token {top.place + 1} is {got}, not {expected}"
    if top.place:
        return f"row {top.place} has {got}, not {expected}"
    return f"{got}, not {expected}"


def obstacles(answer: Answer) -> list[str]:
    """Explain why the goal was missed, in a sentence for each cause."""
    goal, causes = answer.goal_pcc or 0, []
    if failing := answer.failing:
        causes.append(
            f"Calls fail, which no setting fixes: {truncated_list((layer.name for layer in failing), 3)}."
        )
    for compared in answer.inputs:
        name, bfloat16 = compared.name, compared.bfloat16.pcc
        if compared.pcc is None:
            causes.append(f"For {name}, the output {compared.fault or 'is constant, so it has no PCC'}.")
        elif compared.pcc < goal and pcc_or_lowest(bfloat16) < goal:
            causes.append(f"For {name}, bfloat16 alone gives {pcc_text(bfloat16)}; try --dtype float32.")
    if largest := [f"{name} ({share_text(share, '.0f')})" for name, share in answer.shares()[:3]]:
        causes.append(f"Most of the error comes from {', '.join(largest)}.")
    planned = answer.plan.layers if answer.plan else {}
    imprecise = dict.fromkeys(layer.name for layer in answer.layers if layer.outcome == "imprecise")
    if answer.search and (unplanned := [name for name in imprecise if name not in planned]):
        causes.append(
            f"A plan sets only products and attention. These are imprecise too: {truncated_list(unplanned, 3)}."
        )
    return causes


def page_tables(answer: Answer) -> list[AnswerTable]:
    """Return the tables that the page shows as the terminal does. It has its own texts and ranking."""
    builders = (_output_table, _token_table, _failure_table, _host_table, _cost_table, _plan_table)
    return [table for build in builders if (table := build(answer)) and table.rows]


def _input_rows(answer: Answer) -> Iterator[tuple[list[str], Agreement, int | None]]:
    """Yield two rows for each input: their first cells, their metrics, and the number of generated tokens."""
    for compared in answer.inputs:
        yield [compared.name, answer.target], compared, compared.tokens
        yield ["", "bfloat16"], compared.bfloat16, compared.tokens


def _output_table(answer: Answer) -> AnswerTable:
    header = ["Input", "On", "PCC", "Rel. L2", "Top-1", "Top-5"]
    has_classes = not all(compared.tokens for compared in answer.inputs)
    if has_classes:
        header.append("Top class")
    rows = []
    for row, metrics, tokens in _input_rows(answer):
        row += [pcc_text(metrics.pcc), number_text(metrics.rel_l2)]
        row += [number_text(metrics.top1, ".0%"), number_text(metrics.top5, ".0%")]
        if has_classes:
            row.append("-" if tokens else _top_choice_text(metrics, None))
        rows.append(row)
    outcomes = Counter(layer.outcome for layer in answer.layers).most_common()
    verdicts = ", ".join(f"{number:,} {outcome}" for outcome, number in outcomes) or "none computes"
    note = f"{count(answer.calls, 'call')} in {count(len(answer.layers), 'layer')}: {verdicts}."
    return AnswerTable("The output, against float32 torch", header, rows, (0, 1, 6), (note,))


def _token_table(answer: Answer) -> AnswerTable:
    header = ["Input", "On", "Prefill PCC", "Decode PCC", "KL", "Tokens"]
    rows = []
    for row, metrics, tokens in _input_rows(answer):
        if tokens:
            row += [pcc_text(metrics.prefill_pcc), "-" if tokens == 1 else pcc_text(metrics.decode_pcc)]
            rows.append([*row, number_text(metrics.divergence), _top_choice_text(metrics, tokens)])
    return AnswerTable("The generated tokens", header, rows, (0, 1, 5))


def _failure_table(answer: Answer) -> AnswerTable:
    rows, commands = [], []
    for command, layers in group_by(answer.failing, lambda layer: layer.command).items():
        names = truncated_list(dict.fromkeys(layer.name for layer in layers), 1)
        rows.append([names, layers[0].outcome, _first_line(layers[0].message)])
        if command:
            commands.append((names, command))
    note = "These commands run each call by itself, on the weights and activations that it was saved with."
    header = ["Layer", "Outcome", "Why"]
    return AnswerTable("Calls that fail", header, rows, (0, 1, 2), (note,), _MAX_ROWS, tuple(commands))


def _host_table(answer: Answer) -> AnswerTable:
    rows = []
    for (op, message), calls in group_by(answer.host_calls, lambda call: (call.op, call.message)).items():
        total, layers = sum(call.calls for call in calls), truncated_list((call.layer for call in calls), 2)
        rows.append([op, f"{total:,}", layers, _first_line(message)])
    note = "Their errors on the device are missing from every metric."
    return AnswerTable(
        "Calls that ran on the host", ["Op", "Calls", "Layers", "Why"], rows, (0, 2, 3), (note,)
    )


def _cost_table(answer: Answer) -> AnswerTable:
    def row(tried: TriedPlan, prefix: str = "") -> list[str]:
        cost = tried.cost
        amounts = [f"{cost.share:.1%}", f"{cost.phases:,}", f"{cost.weight_bytes:,}"]
        return [prefix + tried.label, *amounts, pcc_text(tried.pcc)]

    search, notes = answer.search, [_COST_NOTE]
    rows = [row(TriedPlan("the plan", answer.cost, answer.pcc))] if answer.plan else []
    if search:
        rows.append(row(search.start))
        if search.single:
            rows.append(row(search.single, "cheapest for all layers: "))
        rows.append(row(search.best, "highest: "))
    if search and answer.plan_file:
        others = len(answer.inputs) - len(search.fitted_on)
        check = f"and confirmed on {count(others, 'other input')}" if others else "so try it on another input"
        notes.append(f"The plan was fitted on {truncated_list(search.fitted_on, 3)}, {check}.")
        notes.append(f"Apply it with --plan {shlex.quote(answer.plan_file)}")
    header = ["Settings", "Cost", "Phases", "Weight bytes", "PCC"]
    return AnswerTable("What the settings cost", header, rows, notes=tuple(notes))


def _plan_table(answer: Answer) -> AnswerTable | None:
    if not (answer.search and answer.plan):
        return None
    groups = group_by(answer.plan.layers, answer.plan.settings_of).items()
    largest_first = sorted(groups, key=lambda group: -len(group[1]))
    rows = [[str(settings), str(len(names)), truncated_list(names, 1)] for settings, names in largest_first]
    return AnswerTable("The plan", ["Settings", "Layers", "Names"], rows, (0, 2), limit=_MAX_ROWS)


def _text_table(answer: Answer) -> AnswerTable:
    rows = [
        [compared.name, repr(compared.expected_text), repr(compared.text)]
        for compared in answer.inputs
        if compared.text is not None
    ]
    return AnswerTable("The generated text", ["Input", "float32", answer.target], rows, (0, 1, 2))


def share_table(answer: Answer) -> AnswerTable:
    by_name, rows = group_by(answer.layers, lambda layer: layer.name), []
    for name, share in answer.shares()[:_MAX_ROWS]:
        worst = max(by_name[name], key=lambda layer: layer.rel_l2 or 0)
        rows.append(
            [name, share_text(share), number_text(worst.rel_l2), gain_text(worst.gain), worst.outcome]
        )
    by_op = {
        op: sum(layer.share or 0 for layer in layers)
        for op, layers in group_by(answer.layers, lambda layer: layer.op).items()
    }
    largest = sorted(by_op, key=lambda op: -by_op[op])[:3]
    ops = ", ".join(f"{op.split('.')[1]} {share_text(by_op[op], '.0f')}" for op in largest)
    note = f"By op: {ops}. Shares are to first order, and add up to {share_text(sum(by_op.values()), '.0f')}."
    header = ["Layer", "Share", "Own error", "Gain", "Verdict"]
    return AnswerTable("What adds most to the final error", header, rows, (0, 4), (note,))


def write_answer(out: Document, answer: Answer) -> None:
    style = "bold"
    if answer.has_findings or answer.reached is False:
        style = "bad"
    elif answer.host_calls or answer.top1_agrees is False:
        style = "warn"
    out.line(answer.summary, style)
    for caveat in answer.caveats:
        out.line(caveat, "warn")
    if answer.obstacles:
        out.heading("What stands in the way")
        for obstacle in answer.obstacles:
            out.item(obstacle)
    for table in (*page_tables(answer), _text_table(answer), share_table(answer)):
        if not table.rows:
            continue
        out.heading(table.title)
        out.table(table.header, table.rows[: table.limit], left=table.left)
        if table.limit and len(table.rows) > table.limit:
            out.line(f"and {len(table.rows) - table.limit:,} more in the page", "dim")
        for note in table.notes:
            out.line(note, "dim")
        for label, command in table.commands[: table.limit]:
            out.line(f"{label}:", "dim")
            out.command(command)

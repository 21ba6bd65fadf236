"""Variations as pytest cases: collecting, choosing and running them, and explaining a failed one."""

from __future__ import annotations

import shlex
import shutil
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import pytest

from opvary.data.result import SKIPPING, Result
from opvary.data.store import earlier_cases
from opvary.data.variation import Variation, tensors_in
from opvary.errors import UserError
from opvary.memory import long_lived_objects
from opvary.reports.formatting import metrics_text, worst_text
from opvary.runner.batch import Batch
from opvary.runner.supervisor import Supervisor
from opvary.words import percent, short_number

if TYPE_CHECKING:
    from opvary.runner.runner import Runner

_MESSAGE = pytest.StashKey[dict[str, Any]]()
_MAX_SHAPES = 2
_MAX_EVIDENCE_BYTES = 16 * 2**20


def explain(result: Result, rerun: str) -> str:
    """Return pytest's failure text for a result. `rerun` is the command that runs it again, without its `-k`."""
    variation = result.variation()
    predicted = ", predicted" if result.target == "model" else ""
    lines = [
        f"{result.outcome} on {result.target}{predicted}: {result.message}",
        "",
        f"  call    {variation}",
    ]
    if variation.settings:
        lines.append(f"  with    {variation.settings.to_json()}")
    lines += (f"  after   {call}" for call in variation.prelude)
    deciding = result.deciding
    if result.probe:
        lines.append(f'  probe   "{result.probe.get("name")}" ({result.probe.get("purpose")})')
    if deciding.gain is not None or deciding.budget:
        budget = deciding.budget
        lines += [
            f"  gain    {_format_metric(deciding.gain, '.5f'):<12}budget 1 ± {budget.get('gain', 0):.3g}",
            f"  rel L2  {_format_metric(deciding.rel_l2, '.3g'):<12}budget {budget.get('rel_l2', 0):.3g}",
            f"  PCC     {_format_metric(deciding.pcc, '.6f')}",
        ]
    if deciding.worst:
        allowed = f" (budget {percent(deciding.budget['worst'])})" if "worst" in deciding.budget else ""
        lines.append(f"  worst   {worst_text(deciding)}{allowed}")
    if result.probe and (metrics := metrics_text(result)):
        lines.append(f"  typical {metrics}, on the first probe")
    if result.emulated:
        lines.append("  note    this variant was emulated by the functional op")
    if result.settings_applied is False:
        lines.append("  note    this kernel takes no compute settings, so they were not applied")
    if result.retry == "steady":
        lines.append("  retry   it failed in the same way in a fresh worker")
    if result.models:
        more = f" and {len(result.models) - 5} more" if len(result.models) > 5 else ""
        lines.append(f"  models  {', '.join(result.models[:5])}{more}")
    if rerun:
        ids = [*earlier_cases(result), result.id]
        one_worker = " -n 0" if len(ids) > 1 else ""
        lines.append(f"  rerun   {rerun}{one_worker} -k {shlex.quote(' or '.join(ids))}")
    if result.board:
        lines.append(f"          (it ran on board {result.board} of {result.host})")
    return "\n".join(lines)


def _format_metric(value: float | None, form: str) -> str:
    return "undefined" if value is None else short_number(value, form)


@dataclass(frozen=True)
class Case:
    """A variation that has run."""

    result: Result
    explanation: str
    strict: bool

    @classmethod
    def of(cls, result: Result, batch: Batch, rerun: str = "") -> Case:
        """Wrap a result with its failure text. `rerun` is the command that repeats it, without `-k`."""
        is_failing = result.fails(strict=batch.options.strict)
        return cls(result, explain(result, rerun) if is_failing else "", batch.options.strict)

    def check(self) -> None:
        """Pass, skip or fail the test, by the outcome."""
        __tracebackhide__ = True
        result = self.result
        if result.known is not None:
            pytest.xfail(f"known: {result.known}")
        if result.fails(strict=self.strict):
            pytest.fail(self.explanation, pytrace=False)
        if result.outcome in SKIPPING:
            pytest.skip(f"{result.outcome}: {result.message}")


def case_label(variation: Variation) -> str:
    """Return a case's pytest id: its variation id and its first shapes."""
    shapes = ["x".join(map(str, tensor.shape)) or "0d" for tensor in tensors_in(variation.args)]
    return "-".join([variation.id, *shapes[:_MAX_SHAPES]])


def _variation_of(item: pytest.Item | None) -> Variation | None:
    callspec = getattr(item, "callspec", None)
    return callspec.params.get("variation") if callspec else None


class CasesPlugin:
    """The plugin in each process that collects and runs cases."""

    def __init__(self, config: pytest.Config, batch: Batch, supervisor: Supervisor | None) -> None:
        self._config, self._batch, self._supervisor = config, batch, supervisor
        self._worker_input: dict[str, Any] = getattr(config, "workerinput", {})
        self._upcoming: Variation | None = None
        self._reported_chip: str | None = ""  # the chip of the last description sent to the controller

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, Any, Any]:
        with long_lived_objects():
            return (yield)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        variations = self._batch.variations
        if "variation" in metafunc.fixturenames:
            metafunc.parametrize("variation", variations, ids=list(map(case_label, variations)))
        if "explored_op" in metafunc.fixturenames:
            by_op = defaultdict(list)
            for variation in variations:
                if not variation.incomplete:
                    by_op[variation.op].append(variation)
            metafunc.parametrize("explored_op", list(by_op.values()), ids=list(by_op))

    def pytest_ignore_collect(self, collection_path: Any) -> bool | None:
        is_search = collection_path.parts[-2:] == ("optests", "test_explore.py")
        return True if is_search and not self._config.option.explore else None

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        """Let `-k` match op and model names, then apply `--sample` and `--shard` to what it leaves."""
        for item in items:
            if self._config.option.keyword and (variation := _variation_of(item)):
                item.extra_keyword_matches.update((variation.op, *variation.models))
        yield
        variations = [_variation_of(item) for item in items]
        candidates = [variation for variation in variations if variation is not None]
        chosen = {variation.id for variation in self._batch.select(candidates)}
        keep = [variation is None or variation.id in chosen for variation in variations]
        if not all(keep):
            self._config.hook.pytest_deselected(
                items=[item for item, kept in zip(items, keep, strict=True) if not kept]
            )
            items[:] = [item for item, kept in zip(items, keep, strict=True) if kept]
        if self._worker_input:
            items[:] = _longest_first(items, self._worker_input["workercount"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, nextitem: pytest.Item | None) -> None:
        self._upcoming = _variation_of(nextitem)

    def start_runner(self) -> Runner:
        neighbours = self._worker_input.get("opvary", {}).get("neighbours", 1)
        return self._batch.start_runner(neighbours, self._supervisor)

    @cached_property
    def _rerun(self) -> str:
        """The command that runs these cases again, but for its -k."""
        return self._worker_input.get("opvary", {}).get("rerun") or self._batch.rerun_command()

    def run(self, item: pytest.Item, runner: Runner, variation: Variation) -> Case:
        """Run the item's variation, and attach its result for the controller."""
        try:
            trial = self._batch.run(runner, variation, self._upcoming)
        except UserError as error:  # such as a kernel file that does not load: no case can run
            item.stash[_MESSAGE] = {"fatal": str(error)}
            pytest.fail(str(error), pytrace=False)
        result, info = trial.result, self._batch.info
        if trial.reply.log.strip():
            item.add_report_section("setup", "worker output", trial.reply.log)
        item.stash[_MESSAGE] = {"result": msgspec.json.encode(result).decode()}
        if self._batch.outgoing_evidence and (files := _take_files(self._batch.outgoing_evidence)):
            item.stash[_MESSAGE]["evidence"] = msgspec.json.encode(files).decode()
        if self._reported_chip != info.chip:
            self._reported_chip = info.chip
            item.stash[_MESSAGE]["info"] = msgspec.json.encode(info).decode()
        for name in ("id", "target", "outcome", "pcc", "gain", "rel_l2"):  # for --junitxml
            if getattr(result, name) is not None:
                item.user_properties.append((name, getattr(result, name)))
        case = Case.of(result, self._batch, self._rerun)
        if result.outcome == "error" and result.known is None:
            pytest.fail(case.explanation, pytrace=False)
        return case

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Attach the result to the report as plain data, since only the controller writes the run."""
        report = yield
        if _MESSAGE in item.stash:
            report.opvary = item.stash[_MESSAGE]
            del item.stash[_MESSAGE]
        return report


def _take_files(folder: Path) -> dict[str, bytes]:
    """Remove a folder, and return its files by relative path. Of a large file, only the end is returned."""
    files = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _MAX_EVIDENCE_BYTES, 0))
            files[str(path.relative_to(folder))] = file.read()
    shutil.rmtree(folder, ignore_errors=True)
    return files


def _longest_first(items: list[pytest.Item], workers: int) -> list[pytest.Item]:
    """Order the items so that xdist's processes finish at about the same time."""
    from opvary.ops.cost import cost

    def item_cost(item: pytest.Item) -> int:
        variation = _variation_of(item)
        return cost(variation) if variation else 0

    ordered = sorted(items, key=item_cost, reverse=True)
    if len(ordered) < 2 * workers:
        return ordered
    # xdist first deals two in a row to each process: pair the longest with the shortest of those.
    pairs = zip(ordered[:workers], reversed(ordered[workers : 2 * workers]), strict=True)
    return [item for pair in pairs for item in pair] + ordered[2 * workers :]

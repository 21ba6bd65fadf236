"""Variations as pytest cases: collecting, choosing and running them. Under xdist this is each process's part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
import pytest

from opvary.errors import UserError
from opvary.memory import lasting_objects
from opvary.plugin.plan import Plan
from opvary.result import FAILING, SKIPPING, Result, RunInfo
from opvary.runner.supervisor import Supervisor
from opvary.variation import Variation, tensors_in

if TYPE_CHECKING:
    from opvary.runner.runner import Runner

_MESSAGE = pytest.StashKey[dict[str, Any]]()
_MAX_SHAPES = 2


@dataclass(frozen=True)
class Case:
    """A variation that has run."""

    result: Result
    explanation: str
    strict: bool

    def check(self) -> None:
        """Pass, skip or fail the test, by the outcome."""
        __tracebackhide__ = True
        result = self.result
        if result.known is not None:
            pytest.xfail(f"known: {result.known}")
        if fails(result, strict=self.strict):
            pytest.fail(self.explanation, pytrace=False)
        if result.outcome in SKIPPING:
            pytest.skip(f"{result.outcome}: {result.message}")


def fails(result: Result, *, strict: bool) -> bool:
    return result.outcome in FAILING or (strict and result.outcome not in ("pass", "accepted"))


def _label(variation: Variation) -> str:
    shapes = ["x".join(map(str, tensor.shape)) or "0d" for tensor in tensors_in(variation.args)]
    return "-".join([variation.id, *shapes[:_MAX_SHAPES]])


def _variation_of(item: pytest.Item | None) -> Variation | None:
    callspec = getattr(item, "callspec", None)
    return callspec.params.get("variation") if callspec else None


class Cases:
    def __init__(self, config: pytest.Config, plan: Plan, supervisor: Supervisor | None) -> None:
        self._config, self._plan, self._supervisor = config, plan, supervisor
        self._worker_input: dict[str, Any] = getattr(config, "workerinput", {})
        self._upcoming: Variation | None = None
        self._described: str | None = ""  # the chip of the last description sent to the controller

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, Any, Any]:
        with lasting_objects():
            return (yield)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        variations = self._plan.variations
        if "variation" in metafunc.fixturenames:
            metafunc.parametrize("variation", variations, ids=[_label(it) for it in variations])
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
        """Around pytest's own `-k`: first give it words to match, then choose among what it left."""
        for item in items:
            if self._config.option.keyword and (variation := _variation_of(item)):
                item.extra_keyword_matches.update((variation.op, *variation.models))
        yield
        variations = [_variation_of(item) for item in items]
        chosen = {variation.id for variation in self._chosen([it for it in variations if it is not None])}
        keep = [variation is None or variation.id in chosen for variation in variations]
        if not all(keep):
            self._config.hook.pytest_deselected(
                items=[it for it, kept in zip(items, keep, strict=True) if not kept]
            )
            items[:] = [item for item, kept in zip(items, keep, strict=True) if kept]
        if self._worker_input:
            items[:] = _longest_first(items, self._worker_input["workercount"])

    def _chosen(self, variations: list[Variation]) -> list[Variation]:
        from opvary.runner.selection import sample, shard

        plan = self._plan
        if plan.options.sample:
            variations = sample(variations, plan.options.sample)
        if plan.shard:
            variations = shard(variations, *map(int, plan.shard.split("/")))
        return [variation for variation in variations if variation.id not in plan.done]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, nextitem: pytest.Item | None) -> None:
        upcoming = _variation_of(nextitem)
        self._upcoming = None if upcoming and upcoming.id in self._plan.reusable else upcoming

    def start_runner(self) -> Runner:
        from opvary.runner.device import Crew
        from opvary.runner.runner import Runner

        plan = self._plan
        size = self._worker_input.get("opvary", {}).get("neighbours", 1)
        crew = Crew(plan.name, size, plan.folder and plan.folder / "evidence")
        try:
            return Runner(plan.options, crew, self._supervisor)
        except UserError as error:
            pytest.fail(str(error), pytrace=False)

    def run(self, item: pytest.Item, runner: Runner, variation: Variation) -> Case:
        from opvary.plugin.explanation import explain

        strict = self._plan.options.strict
        try:
            result = self._result(runner, variation, item)
        except UserError as error:  # such as a kernel file that does not load: no case can run
            item.stash[_MESSAGE] = {"fatal": str(error)}
            pytest.fail(str(error), pytrace=False)
        self._info.chip = runner.device.chip or self._info.chip
        if (
            self._known
            and fails(result, strict=strict)
            and (entry := self._known.expecting(result, self._info))
        ):
            result = result.changed(known=entry.reason)
        item.stash[_MESSAGE] = {"result": msgspec.json.encode(result).decode()}
        if self._described != self._info.chip:
            self._described = self._info.chip
            item.stash[_MESSAGE]["info"] = msgspec.json.encode(self._info).decode()
        for name in ("id", "target", "outcome", "pcc", "gain", "rel_l2"):  # for --junitxml
            if getattr(result, name) is not None:
                item.user_properties.append((name, getattr(result, name)))
        explanation = explain(result, variation, self._plan.rerun) if fails(result, strict=strict) else ""
        if result.outcome == "error" and result.known is None:
            pytest.fail(explanation, pytrace=False)
        return Case(result, explanation, strict)

    def _result(self, runner: Runner, variation: Variation, item: pytest.Item) -> Result:
        kernel = None if variation.incomplete else runner.kernel_at_hand(variation.op)
        observed = [it.observed for it in tensors_in(variation.args)] if self._plan.options.observed else None
        fingerprint = kernel and self._fingerprints.of(variation.id, kernel.source_hash, observed)
        old = self._plan.reusable.get(variation.id)
        if old is not None and fingerprint and old.fingerprint == fingerprint:
            now = Result.of(variation, old.target, old.outcome)
            return old.changed(
                reused=True, known=None, args=now.args, models=now.models, calls=now.calls, source=now.source
            )
        trial = runner.run(variation, self._upcoming)
        if trial.reply.log.strip():
            item.add_report_section("setup", "worker output", trial.reply.log)
        return trial.result.changed(fingerprint=fingerprint)

    @cached_property
    def _info(self) -> RunInfo:
        from opvary.runner.provenance import describe_run

        recorder = self._config.pluginmanager.get_plugin("opvary-recorder")
        return recorder.info if recorder else describe_run(self._plan.options)

    @cached_property
    def _fingerprints(self) -> Any:
        from opvary.runner.provenance import Fingerprints

        return Fingerprints(self._plan.options, self._info)

    @cached_property
    def _known(self) -> Any:
        from opvary.reports.known import KnownFailures

        return KnownFailures.load(self._plan.known) if self._plan.known else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Results travel as plain data on the report, since only the controller writes."""
        report = yield
        if _MESSAGE in item.stash:
            report.opvary = item.stash[_MESSAGE]
            del item.stash[_MESSAGE]
        return report


def _longest_first(items: list[pytest.Item], workers: int) -> list[pytest.Item]:
    from opvary.ops.cost import cost

    ordered = sorted(items, key=lambda item: -cost(it) if (it := _variation_of(item)) else 0)
    if len(ordered) < 2 * workers:
        return ordered
    # xdist first deals two in a row to each process: pair the longest with the shortest of those.
    pairs = zip(ordered[:workers], reversed(ordered[workers : 2 * workers]), strict=True)
    return [item for pair in pairs for item in pair] + ordered[2 * workers :]

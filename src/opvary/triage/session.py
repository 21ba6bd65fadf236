"""Triage of a run, from its results to its findings. Torch is imported only if a device is used."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from opvary.errors import UserError
from opvary.result import FAILING, SKIPPING, Result, Run
from opvary.runner.options import RunOptions
from opvary.targets import TARGETS
from opvary.targets.choice import obstacle
from opvary.triage.features import Features, features_of, measured_features
from opvary.triage.findings import Explanation
from opvary.triage.grouping import Evidence, grouped
from opvary.triage.symptoms import Failure
from opvary.variation import Invalid, Variation

_WITNESSES = {"card": "sim", "sim": "model"}


def failures_of(run: Run, *, strict: bool = False) -> list[Failure]:
    """Raises `UserError` if one of them is no valid variation."""
    outcomes = FAILING | SKIPPING | {"imprecise"} if strict else FAILING
    return [Failure.stored(it) for it in run.results if it.outcome in outcomes and variation_of(run, it)]


options_for = RunOptions.restored  # its released name


def why_no_device(options: RunOptions) -> str | None:
    """What keeps the run from being tried again here."""
    if options.target not in TARGETS:
        return f"its target is {options.target}; name one with --target"
    missing = [it for it in (*options.kernels, *options.load) if not Path(it).exists()]
    if missing := [it for it in missing if it in options.kernels or it.endswith(".py")]:
        return f"the run used {missing[0]}, which is not here; name its new place with --kernels or --load"
    return obstacle(options.target, options.arch)


def stored_findings(run: Run, failures: list[Failure], evidence: Evidence | None = None) -> list[Explanation]:
    evidence = evidence or _evidence(run, features_of)
    boards = len({result.board for result in run.results} - {None})
    return [Explanation.stored(group, evidence, boards) for group in grouped(failures, evidence)]


def investigated_findings(
    run: Run,
    failures: list[Failure],
    options: RunOptions,
    top: int,
    attempts: int,
    seconds: float = math.inf,
    on_start: Callable[[int, Explanation], None] = lambda rank, finding: None,
) -> Iterator[Explanation]:
    """In rank order, each as soon as it is ready. Only the first `top` are tried on the device.

    After Ctrl-C, the rest come with what the run alone says.
    """
    from opvary.runner.runner import Runner
    from opvary.search.bench import Bench, Stopped
    from opvary.triage.investigation import investigate, observe

    with ExitStack() as stack:
        runner = stack.enter_context(Runner(options))
        other, witness = _WITNESSES.get(runner.options.target), None
        if other and not obstacle(other, options.arch) and not options.in_process:
            witness = stack.enter_context(Runner(replace(options, target=other, cards=None, watcher=False)))
        evidence = _evidence(run, measured_features)
        with suppress(Stopped):
            observe(failures, Bench(runner))
        for rank, finding in enumerate(stored_findings(run, failures, evidence)):
            if rank < top and finding.group.outcome not in ("no_kernel", "incomplete", "not_run"):
                try:
                    on_start(rank + 1, finding)
                    investigate(finding, evidence, runner, attempts, witness, seconds)
                except KeyboardInterrupt:
                    finding.facts["Cut short"], top = "it was interrupted", 0
                except (Stopped, UserError) as error:  # the device is lost
                    finding.facts["Cut short"], top = str(error), 0
                except Exception as error:  # a fault of ours must cost one group's details, not the rest
                    finding.facts["Cut short"] = f"opvary failed: {type(error).__name__}: {error}"
            yield finding


def _evidence(run: Run, describe: Callable[..., Features]) -> Evidence:
    has_boards = len({result.board for result in run.results} - {None}) > 1
    return Evidence(
        run.results, lambda it: describe(variation_of(run, it), board=it.board if has_boards else None)
    )


def variation_of(run: Run, result: Result) -> Variation:
    try:
        return result.variation()
    except Invalid as error:
        raise UserError(f"{run.path}: the result {result.id}: {error}") from None

"""Triage of a run, from its results to its findings. Torch is imported only if a device is used."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import msgspec

from opvary.errors import UserError
from opvary.result import FAILING, SKIPPING, Result, Run
from opvary.runner.options import RunOptions
from opvary.targets import TARGETS
from opvary.targets.choice import obstacle
from opvary.triage.features import Features, features_of
from opvary.triage.findings import Finding
from opvary.triage.grouping import Evidence, grouped
from opvary.triage.symptoms import Failure
from opvary.variation import Invalid, Variation

_WITNESSES = {"card": "sim", "sim": "model"}
_INHERITED = """arch seed observed dtype fidelity fp32_accumulate no_approximate min_pcc compile repeat max_elements
    watcher kernels load""".split()  # noqa: SIM905


def failures_of(run: Run, *, strict: bool = False) -> list[Failure]:
    outcomes = FAILING | SKIPPING | {"imprecise"} if strict else FAILING
    return [Failure.stored(result) for result in run.results if result.outcome in outcomes]


def options_for(run: Run, given: dict[str, Any]) -> RunOptions:
    """The run's own target and options, under those `given` on the command line."""
    stored = run.info.options
    own = {name: stored[name] for name in _INHERITED if stored.get(name) is not None}
    if isinstance(params := stored.get("device_params"), dict):
        own["device_param"] = [f"{key}={value}" for key, value in params.items()]
    params = own.get("device_param", [])
    names = {field.name for field in fields(RunOptions)}
    own |= {name: it for name, it in given.items() if name in names and it is not None and it is not False}
    own["device_param"] = [*params, *(given.get("device_param") or ())]
    try:
        return msgspec.convert({"target": run.info.target, **own}, RunOptions)
    except msgspec.ValidationError as error:
        raise UserError(f"{run.path}: the options in run.json cannot be used: {error}") from None


def why_no_device(options: RunOptions) -> str | None:
    """What keeps the run from being tried again here."""
    if options.target not in TARGETS:
        return f"its target is {options.target}; name one with --target"
    missing = [it for it in (*options.kernels, *options.load) if not Path(it).exists()]
    if missing := [it for it in missing if it in options.kernels or it.endswith(".py")]:
        return f"the run used {missing[0]}, which is not here; name its new place with --kernels or --load"
    return obstacle(options.target, options.arch)


def stored_findings(run: Run, failures: list[Failure]) -> list[Finding]:
    return _findings(run, failures, Evidence(run.results, _describer(run, features_of)))


def investigated_findings(
    run: Run,
    failures: list[Failure],
    options: RunOptions,
    top: int,
    attempts: int,
    seconds: float = math.inf,
    on_start: Callable[[int, Finding], None] = lambda rank, finding: None,
) -> Iterator[Finding]:
    """In rank order, each as soon as it is ready. Only the first `top` are tried on the device.

    After Ctrl-C, the rest come with what the run alone says.
    """
    from opvary.runner.runner import Runner
    from opvary.triage.investigation import investigate, observe
    from opvary.triage.probing import measured_features

    with ExitStack() as stack:
        runner = stack.enter_context(Runner(options))
        other, witness = _WITNESSES.get(runner.options.target), None
        if other and not obstacle(other, options.arch) and not options.in_process:
            witness = stack.enter_context(Runner(replace(options, target=other, cards=None, watcher=False)))
        evidence = Evidence(run.results, _describer(run, measured_features))
        observe(failures, runner)
        for rank, finding in enumerate(_findings(run, failures, evidence)):
            if rank < top and finding.group.outcome not in ("no_kernel", "incomplete", "not_run"):
                try:
                    on_start(rank + 1, finding)
                    investigate(finding, evidence, runner, attempts, witness, seconds)
                except KeyboardInterrupt:
                    finding.facts["Cut short"], top = "it was interrupted", 0
                except UserError:
                    raise
                except Exception as error:  # a fault of ours must cost one group's details, not the rest
                    finding.facts["Cut short"] = f"opvary failed: {type(error).__name__}: {error}"
            yield finding


def _findings(run: Run, failures: list[Failure], evidence: Evidence) -> list[Finding]:
    boards = len({result.board for result in run.results} - {None})
    return [Finding.stored(group, evidence, boards) for group in grouped(failures, evidence)]


def _describer(run: Run, describe: Callable[..., Features]) -> Callable[[Result], Features]:
    has_boards = len({result.board for result in run.results} - {None}) > 1
    return lambda result: describe(variation_of(run, result), board=result.board if has_boards else None)


def variation_of(run: Run, result: Result) -> Variation:
    try:
        return result.variation()
    except Invalid as error:
        raise UserError(f"{run.path}: the result {result.id}: {error}") from None

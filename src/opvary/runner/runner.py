"""Running a variation and recording its result, with a second try for a failure."""

from __future__ import annotations

import os
import time
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from opvary.arithmetic.matrix_unit import use_threads
from opvary.data.board_types import DEFAULT_BOARDS, EARLY_P150
from opvary.data.reason import Reason, make_reason
from opvary.data.result import FAILING, TYPICAL, Outcome, Result
from opvary.data.variation import Variation
from opvary.errors import UserError
from opvary.memory import keep_freed_memory
from opvary.ops import functional_form, load_definitions, record_of
from opvary.ops.cost import cost
from opvary.runner.board_choice import board_for, note_on_board
from opvary.runner.context import CaseDevice, explained, without_failing_earlier_call
from opvary.runner.context_probes import ContextProbes, Hazard
from opvary.runner.device import DeviceLost, WorkerDevice, WorkerPool
from opvary.runner.eager_meta import load_meta_kernels, skip_dynamo_import
from opvary.runner.limits import cores, default_timeout
from opvary.runner.options import RunOptions
from opvary.runner.preparation import GivenTensors, PreparedCase, Unrunnable, prepare, with_each_probe
from opvary.runner.protocol import KernelInfo, Reply
from opvary.runner.supervisor import Supervisor
from opvary.runner.trial import PendingTrial, Trial, deciding_trial, with_fix
from opvary.targets.choice import choose_target

if TYPE_CHECKING:
    from typing_extensions import Self

_FRESH_WORKER_OCCURRENCES = frozenset(4**power for power in range(16))
# Where a worker is cheap, it still costs as much as 15 small cases.
_CHEAP_FIRST, _CHEAP_EVERY = 32, 16


class RetryPolicy:
    """Decides which failures are retried in a fresh worker, and what a retry shows.

    Only a fresh worker shows that earlier cases caused a failure, but with real ttnn it takes seconds to
    start. So among failures with one signature, the 1st, 4th, 16th… get one, and all do once a retry has
    differed. Where workers are cheap, so do the first failures of a run, and every 16th with one signature.
    """

    def __init__(self, *, is_fresh_cheap: bool) -> None:
        self._is_fresh_cheap = is_fresh_cheap
        self._seen: Counter[Any] = Counter()
        self._unsteady: set[Any] = set()

    def wants_fresh_worker(self, first: Result) -> bool:
        """Count this failure, and return whether its retry should run in a fresh worker."""
        key = _failure_key(first)
        self._seen[key] += 1
        occurrences = self._seen[key]
        # The worker is gone already, or earlier cases may hold its memory.
        if first.outcome in ("crash", "hang", "out_of_memory"):
            return True
        if first.context_reason:  # it blames the case's own context, which only a clean worker can confirm
            return True
        if self._is_fresh_cheap and (self._seen.total() <= _CHEAP_FIRST or occurrences % _CHEAP_EVERY == 0):
            return True
        return occurrences in _FRESH_WORKER_OCCURRENCES or key in self._unsteady

    def with_retry_finding(
        self, first: Result, second: Result, earlier: list[str], *, is_fresh: bool
    ) -> Result:
        """Return the first result, marked with what the retry showed. It fails even if the retry passed."""
        if second.outcome == "not_run":
            return first
        if _have_same_output(first, second):
            return first.changed(retry="steady") if is_fresh else first
        self._unsteady.add(_failure_key(first))
        got_further = len(second.probes) > max(len(first.probes), 1)  # it passed the probe that had failed
        if not is_fresh:
            retry, reason = "flaky", make_reason("retry_at_once", outcome=second.outcome)
        elif second.outcome == first.outcome and not (got_further and earlier):
            retry, reason = "flaky", make_reason("retry_other_values", outcome=second.outcome)
        elif second.board != first.board:
            retry = "board"
            reason = make_reason("retry_board", outcome=second.outcome, other=second.board, board=first.board)
        elif earlier:
            retry = "order"
            reason = make_reason("retry_order", outcome=second.outcome, last=earlier[-1], earlier=earlier)
        else:
            retry, reason = "flaky", make_reason("retry_alone", outcome=second.outcome)
        return first.changed(retry=retry, reasons=[*first.reasons, reason])


def _have_same_output(first: Result, second: Result) -> bool:
    return (second.outcome, second.deciding.output_digest) == (first.outcome, first.deciding.output_digest)


def _failure_key(result: Result) -> Any:
    return result.board, result.signature


def _with_measurements(result: Result, first: Reply) -> Result:
    """Add the L1 use and the device time of a case's first call."""
    if "device" not in result.timing:
        return result
    if first.profiled_seconds is None:
        return result.changed(peak_l1=first.peak_l1, device_clock="host")
    timing = result.timing | {"host": result.timing["device"], "device": first.profiled_seconds}
    return result.changed(peak_l1=first.peak_l1, device_clock="profiler", timing=timing)


class Runner:
    """Runs cases one after another on one device. Use it as a context manager."""

    def __init__(
        self, options: RunOptions, pool: WorkerPool | None = None, supervisor: Supervisor | None = None
    ) -> None:
        self.options = replace(
            options, target=choose_target(options.target, options.arch, options.mesh_shape)[0]
        )
        for source in options.definitions:
            load_definitions(source)
        skip_dynamo_import()
        keep_freed_memory()
        self.device = WorkerDevice(self.options, pool, supervisor, load_meta_kernels)
        self._devices = {self.options.board: self.device}  # by board; each keeps its worker
        if "OMP_NUM_THREADS" not in os.environ:  # except on a card, the worker needs cores too
            share = cores() // self.device.pool.size
            torch.set_num_threads(max(share if self.options.target == "card" else share // 2, 1))
        use_threads(torch.get_num_threads())
        self._prepared_ahead: PreparedCase | None = None
        self._small_copies: dict[str, list[str] | Hazard] = {}
        self._retries = RetryPolicy(is_fresh_cheap=self.options.target == "model")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        for device in self._devices.values():
            device.close(gently=error_type is None)

    def use_kernels(self, folders: tuple[str, ...]) -> None:
        """Replace the `--kernels` folders for the cases that follow."""
        self.options = replace(self.options, kernels=folders)
        for device in self._devices.values():
            device.options = replace(device.options, kernels=folders)
            device.renew()
            vars(device).pop("kernels", None)
        self._small_copies.clear()

    def kernel_for(self, op: str) -> KernelInfo | None:
        """Describe the kernel that runs this op, or return None if there is none. Raises `DeviceLost`."""
        kernels = self.device.kernels
        if not record_of(op).uses_kernel:
            return KernelInfo.of_ttnn_op(op)
        return kernels.get(op) or kernels.get(functional_form(op))

    def available_kernel(self, op: str) -> KernelInfo | None:
        """Return `kernel_for(op)`, or None if the device is lost."""
        try:
            return self.kernel_for(op)
        except DeviceLost:
            return None

    def run(self, variation: Variation, upcoming: Variation | None = None) -> Trial:
        """Run a case, and retry it once if it fails. The inputs of `upcoming` are built while it runs."""
        self._use_board(self._board_for(variation))
        started, self.device.reads = time.perf_counter(), {}
        trial = self.attempt(variation, upcoming=upcoming)
        if self._deserves_retry(trial.result):
            trial = replace(trial, result=self._retry(variation, trial.result))
        if (
            self.device.options.board == EARLY_P150.name != self.options.board
            and trial.result.outcome != "not_run"
        ):
            reasons = [*trial.result.reasons, note_on_board(variation)]
            trial = replace(trial, result=trial.result.changed(reasons=reasons))
        timing = {
            name: round(seconds, 9 if name == "device" else 6)
            for name, seconds in trial.result.timing.items()
        }
        seconds = round(time.perf_counter() - started, 6)
        return replace(
            trial, result=trial.result.changed(seconds=seconds, timing=timing, reads=self.device.reads)
        )

    def attempt(
        self,
        variation: Variation,
        *,
        key: str | None = None,
        record_script: bool = False,
        upcoming: Variation | None = None,
        probe: str | None = None,
        timeout: float | None = None,
        given: GivenTensors | None = None,
        context: bool = True,
    ) -> Trial:
        """Run a case once, with no retry.

        With `key`, the inputs are those of the variation with that id, as far as the shapes agree. With
        `probe`, only the probe of that name runs, or the typical one if the variation has no such probe.
        The context probes run unless `context` is false, or one of `key`, `probe`, `given` and `record_script`
        is given.
        """

        def without_running(outcome: Outcome, reason: Reason) -> Trial:
            return Trial(Result.of(variation, self.options.target, outcome, reasons=[reason]))

        if variation.incomplete:
            return without_running("incomplete", make_reason("said", text=variation.incomplete))
        try:
            self._use_board(self._board_for(variation))
            kernel = self.kernel_for(variation.op)
            if kernel is None:
                return without_running("no_kernel", make_reason("no_kernel", op=variation.op))
            started = time.perf_counter()
            prepared, self._prepared_ahead = self._prepared_ahead, None
            if prepared is None or prepared.variation is not variation or key:
                prepared = prepare(variation, self._options_for_chip(), key, given)
            timing = {"inputs": time.perf_counter() - started}
            prepared = replace(prepared, job=replace(prepared.job, record_script=record_script))
            only = probe or (TYPICAL if self.options.quick else None)
            context = context and not (only or key or given or record_script)
            trial = self._run_case(
                prepared, self._device_for(variation, kernel, timeout), upcoming, only, context
            )
            return replace(trial, result=trial.result.changed(timing=timing | trial.result.timing))
        except Unrunnable as error:
            return without_running(error.outcome, error.reason)
        except DeviceLost as error:
            return without_running("not_run", make_reason("device_lost", text=str(error)))
        except UserError:
            raise
        except Exception as error:  # a bug in opvary fails only this case, and is not blamed on the device
            frame, text = traceback.extract_tb(error.__traceback__)[-1], f"{type(error).__name__}: {error}"
            return without_running(
                "error", make_reason("internal", function=frame.name, line=frame.lineno, text=text)
            )

    def _board_for(self, variation: Variation) -> str | None:
        """Return the `--board` to run a case with. A process that has loaded ttnn cannot change it."""
        options = self.options
        if options.board or options.target == "card" or options.in_process or variation.incomplete:
            return options.board
        board = board_for(variation, options.arch)
        return None if board == DEFAULT_BOARDS[options.arch] else board.name

    def _use_board(self, board: str | None) -> None:
        if board not in self._devices:
            self._devices[board] = WorkerDevice(replace(self.options, board=board), self.device.pool)
        self._devices[board].hang_timeout = self.device.hang_timeout
        self.device = self._devices[board]

    def _device_for(self, variation: Variation, kernel: KernelInfo, timeout: float | None) -> CaseDevice:
        options = self._options_for_chip()
        work = sum(map(cost, [variation, *variation.earlier_calls()]))
        timeout = timeout or options.case_timeout or default_timeout(options.target, work)
        return CaseDevice(self.device, options, kernel, variation.id, timeout)

    def _run_case(
        self,
        prepared: PreparedCase,
        device: CaseDevice,
        upcoming: Variation | None,
        only: str | None,
        with_context: bool,
    ) -> Trial:
        """Run the value probes and, if they are right, the context probes. Explain what fails or is imprecise."""
        context = ContextProbes(device, prepared, self._small_copies) if with_context else None
        trials = self._run_probes(prepared, device, upcoming, only, context)
        if pruned := without_failing_earlier_call(device, prepared, trials[-1]):
            trial = self._run_case(pruned.prepared, device, upcoming, only, with_context)
            return replace(trial, result=trial.result.changed(reasons=[*trial.result.reasons, pruned.reason]))
        trial = deciding_trial([*trials[:-1], explained(device, trials[-1])])
        trial = replace(trial, result=_with_measurements(trial.result, trials[0].reply))
        if context:
            trial = context.run(trial)
        return with_fix(trial, trials, device.execute) if trial.result.outcome == "imprecise" else trial

    def _run_probes(
        self,
        prepared: PreparedCase,
        device: CaseDevice,
        upcoming: Variation | None,
        only: str | None,
        context: ContextProbes | None,
    ) -> list[Trial]:
        """Run and judge each value probe until one fails."""
        trials: list[Trial] = []
        for probed in with_each_probe(prepared, only):
            if trials and not probed.probe_applies_under(trials[0].compute):
                continue
            device.submit(context.job_for(probed) if context else probed.job)
            pending = PendingTrial.of(
                probed, device.kernel, self.options
            )  # torch works while the device does
            if upcoming and self._prepared_ahead is None and self.device.is_working():
                self._prepare_ahead(upcoming)
            reply = self.device.collect()
            if pending.is_in_range or not trials:
                trials.append(
                    context.finish(pending, reply) if context else pending.finish(reply, device.execute)
                )
            if not trials[-1].has_right_values:
                break
        return trials

    def _options_for_chip(self) -> RunOptions:
        if self.options.target != "card":
            return replace(self.options, board=self.device.options.board)
        self.device.open()  # ttnn's defaults depend on the chip, which only the card can tell
        return replace(self.options, arch=str(self.device.chip))

    def _prepare_ahead(self, variation: Variation | None) -> None:
        """Build the next case's inputs while the device is busy."""
        if (
            variation is None
            or variation.incomplete
            or self._board_for(variation) != self.device.options.board
        ):
            return
        if self.kernel_for(variation.op):
            with suppress(Unrunnable):  # it is reported when that case runs
                self._prepared_ahead = prepare(variation, self._options_for_chip())

    def _deserves_retry(self, result: Result) -> bool:
        if result.outcome not in FAILING - {"error"} or self.options.no_retry or self.options.in_process:
            return False
        if result.is_hazard:  # a clean worker has confirmed it already
            return False
        # The mock device has no state that could make ttnn refuse a call once and take it later.
        return not (self.options.target == "dry" and result.outcome == "rejected")

    def _retry(self, variation: Variation, first: Result) -> Result:
        """Run a failed case again, and return its first result marked with what the retry showed."""
        earlier, is_fresh = self.device.preceding_cases, self._retries.wants_fresh_worker(first)
        if is_fresh:
            self.device.renew(other_board=True)
        return self._retries.with_retry_finding(
            first, self.attempt(variation).result, earlier, is_fresh=is_fresh
        )

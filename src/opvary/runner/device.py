"""A device that stays usable: its worker is replaced, and its board reset or swapped, as needed."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opvary.data.reason import make_reason
from opvary.data.variation import RecordedDevice
from opvary.errors import UserError
from opvary.runner import boards
from opvary.runner.boards import reset
from opvary.runner.limits import cores
from opvary.runner.options import RunOptions
from opvary.runner.process import WorkerInProcess, WorkerLost, WorkerProcess
from opvary.runner.protocol import Job, KernelInfo, Reply, WorkerSetup
from opvary.runner.supervisor import Supervisor
from opvary.targets.environment import CacheSlot, environment

if TYPE_CHECKING:
    from typing_extensions import Self

_START_SECONDS = 300
_ON_HANG_SECONDS = 900
# UMD's warnings that another process holds the board. Newer releases lock it through the driver.
_LOCK_WARNING = re.compile(r"Waiting for (?:KMD )?lock")
_BUSY = "it is busy: another process holds it"


def has_waited_for_board(log: str) -> bool:
    return _LOCK_WARNING.search(log) is not None


def is_waiting_for_board(log: str) -> bool:
    """Return whether the last thing that a process printed is that it waits for a board."""
    return has_waited_for_board(log.strip().rpartition("\n")[2])


class DeviceLost(Exception):
    """No case can run any more."""


@dataclass(frozen=True)
class WorkerPool:
    """The settings that the worker processes of one run share."""

    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    size: int = 1
    evidence: Path | None = None  # where the logs of crashed and hung workers are kept
    outgoing_evidence: Path | None = None  # where they are written instead, if `evidence` is on another host


class WorkerDevice:
    """A device that is open in a worker process. `options.target` must be a real target, not `auto`."""

    def __init__(
        self,
        options: RunOptions,
        pool: WorkerPool | None = None,
        supervisor: Supervisor | None = None,
        while_loading: Callable[[], None] | None = None,
    ) -> None:
        """Create the device without starting a worker. `while_loading` is called during each worker's start-up."""
        self.options, self._while_loading = options, while_loading
        self.pool = pool or WorkerPool()
        self.chip: str | None = None
        self.hang_timeout: float | None = None  # a shorter timeout, which does not count compilation
        self.preceding_cases: list[str] = []  # what the last case's worker had run before it
        self.reads: dict[str, str] = {}  # the files and variables that the current kernel has read
        self._worker_history: list[str] = []
        self._case: str | None = None  # submitted, and not yet collected
        self._supervisor = supervisor
        self._worker: WorkerProcess | WorkerInProcess | None = None
        self._cache: CacheSlot | None = None
        self._is_open = False
        self._origin: RecordedDevice | None = None  # how to open the device, if not as the options say
        self._has_waited = False  # whether the last worker had to wait for another job's lock
        self._lost_reason: str | None = None
        self._boards: boards.BoardPool | None = None
        if options.target == "card":
            self._boards = boards.BoardPool(
                options.cards, self.pool.name, options.busy_timeout, options.mesh_shape
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self.close(gently=error_type is None)

    @property
    def board(self) -> str | None:
        return self._boards.held if self._boards else None

    @cached_property
    def kernels(self) -> dict[str, KernelInfo]:
        return self._start()

    def worker_environment(self) -> dict[str, str]:
        """Stop the worker but keep its board, and return the environment in which a process opens that board."""
        if self._lost_reason:
            raise DeviceLost(self._lost_reason)
        options = self.options
        self._stop(gently=True)
        variables = environment(
            options.target, options.arch, options.mesh_shape, board=options.board, watcher=options.watcher
        )
        if options.target != "model":
            self._cache = self._cache or CacheSlot(options.target)
            variables["TT_METAL_CACHE"] = str(self._cache.path)
        if self._boards:
            variables |= boards.board_environment(self._boards.held or self._acquire(self._boards))
        return variables

    def _start(self) -> dict[str, KernelInfo]:
        """Start a worker, have it load ttnn and the kernels, and return their descriptions."""
        options, variables = self.options, self.worker_environment()
        given = os.environ.get("OMP_NUM_THREADS", "")
        threads = max(int(given) if given.isdecimal() else cores() // self.pool.size, 1)
        setup = WorkerSetup(
            options.target,
            options.kernel_folders,
            options.definitions,
            options.device_params,
            threads,
            options.arch,
            is_restart="kernels" in vars(self),
            mesh=options.mesh_shape,
        )
        if options.in_process:
            self._worker = WorkerInProcess(variables)
        else:
            if self._supervisor is not None and not self._supervisor.is_alive:
                self._supervisor.close()
                self._supervisor = None
            self._supervisor = self._supervisor or Supervisor()
            self._worker = WorkerProcess(self._supervisor, variables)
        try:
            self._worker.send("load", setup, timeout=_START_SECONDS)
            if self._while_loading:
                self._while_loading()
            return self._worker.receive()
        except WorkerLost as lost:
            raise UserError(
                f"loading ttnn and the kernels failed: {lost}\n{self._worker.log()[-1500:]}"
            ) from None

    def _acquire(self, pool: boards.BoardPool) -> str:
        try:
            return pool.acquire()
        except boards.NoBoard as error:
            self._lost_reason = str(error)
            raise DeviceLost(self._lost_reason) from None

    def open(self) -> None:
        """Ensure that a worker has the device open. Raises `DeviceLost`."""
        while not self._is_open:
            if self._worker is None:
                vars(self).setdefault("kernels", self._start())
            if problem := self._try_open():
                self._give_up(problem)

    def in_this_process(self, params: dict[str, Any]) -> AbstractContextManager[Any]:
        """Lend ttnn's device, opened with these params too. It is in this process only with `--in-process`."""
        try:
            self.open()
        except DeviceLost as lost:
            raise UserError(str(lost)) from None
        if not isinstance(self._worker, WorkerInProcess):
            raise UserError("the device is open in a worker; name the fixture as an argument of the test")
        return self._worker.session.device_with(params)

    def _try_open(self) -> str | None:
        """Have the worker open the device, and return an error message if it cannot."""
        assert self._worker is not None
        try:
            self._worker.send(
                "open", self._origin, timeout=self.options.busy_timeout if self._boards else _START_SECONDS
            )
            self.chip = self._worker.receive()
            problem = None
        except WorkerLost as lost:
            log = self._worker.log().strip()
            problem = f"the {self.options.target} device does not open: {lost}. {log[-400:]}"
            if has_waited_for_board(log) and lost.outcome == "hang":
                problem = f"{_BUSY}. Stop that one, or raise --busy-timeout"
        except UserError as error:
            problem = str(error)
        self._is_open, self._has_waited = problem is None, has_waited_for_board(self._worker.log())
        return problem

    def _give_up(self, problem: str) -> None:
        """Stop using the current board or, on a target without boards, the device."""
        self._stop(gently=False)
        if self._boards:
            print(f"opvary: board {self.board} will not be used again: {problem}", file=sys.stderr)
            self._boards.release(lost=problem)
        else:
            self._lost_reason = problem

    def renew(self, *, other_board: bool = False) -> None:
        """Stop the worker, so that the next case gets a fresh one, on another board if `other_board` is set."""
        self._stop(gently=True)
        if other_board and self._boards and len(self._boards.boards) > 1 and (board := self._boards.held):
            self._boards.release()
            with suppress(boards.NoBoard):  # the next `open` reports it
                self._boards.acquire(avoid=board)

    def is_working(self) -> bool:
        """Return whether the worker is still running the current job."""
        return self._worker is not None and not self._worker.has_answered()

    def execute(self, job: Job, case: str, timeout: float) -> Reply:
        self.submit(job, case, timeout)
        return self.collect()

    def submit(self, job: Job, case: str, timeout: float) -> None:
        """Start the job. The host is free until it calls `collect`. Raises `DeviceLost`."""
        if self._case is not None:
            self.collect()  # or its answer would be taken for this one's
        if self._boards and self._boards.is_wanted():
            self.renew(other_board=True)
        if self.options.target == "sim" and self.options.mesh:
            self._renew_to_reopen(job.origin)
        self.open()
        assert self._worker is not None
        self.preceding_cases = [name for name in self._worker_history[-50:] if name != case]
        self._case = case
        self._worker.send("run", job, timeout=timeout, hang_timeout=self.hang_timeout)

    def _renew_to_reopen(self, origin: RecordedDevice) -> None:
        """Replace a worker that would have to reopen its device. That stops a simulator whose fabric has run."""
        wanted = RecordedDevice(params=self.options.device_params | origin.params, mesh=origin.mesh)
        usual = RecordedDevice(params={**self.options.device_params}, mesh=self.options.mesh_shape)
        if self._is_open and wanted != (self._origin or usual):
            self.renew()
        self._origin = wanted

    def collect(self) -> Reply:
        """Wait for the submitted job's reply. After a crash or a hang, keep the evidence and recover the device."""
        worker, board, case = self._worker, self.board, self._case
        assert worker is not None and case is not None
        self._case = None
        try:
            reply = worker.receive()
        except WorkerLost as lost:
            reply = Reply(lost.outcome, (lost.reason,), log=worker.log(), board=board)
            # A queued job takes the board when the worker closes it to reopen it with other params.
            if board and lost.outcome == "hang" and is_waiting_for_board(reply.log):
                self._give_up(_BUSY)
                reason = make_reason("device_lost", text=f"board {board}: {_BUSY}")
                return replace(reply, failure="not_run", reasons=(reason,))
        except BaseException:
            self._stop(gently=False)  # its answer would be taken for the next case's
            raise
        else:
            reply = replace(reply, log=worker.log(), board=board)
            self.reads |= reply.reads
            if reply.failure != "hang":  # which ttnn reports itself, when it is given a timeout
                if self._worker_history[-1:] != [case]:  # once, and not for each probe
                    self._worker_history.append(case)
                return reply
        if reply.failure != "sim_limit":
            note = self._keep_evidence(worker, case, is_hung=reply.failure == "hang")
            reply = replace(reply, log=reply.log + note)
        self._stop(gently=False)
        if reply.failure in ("hang", "crash"):
            self.recover(is_hung=reply.failure == "hang")
        return reply

    def _keep_evidence(self, worker: WorkerProcess | WorkerInProcess, case: str, *, is_hung: bool) -> str:
        """Run `--on-hang`, copy the worker's files into the run, and return a line that says where they are.

        This must come before the worker is killed or the board is reset, which destroys the evidence.
        """
        hook_output = self._run_on_hang(worker, case) if is_hung and self.options.on_hang else None
        if self.pool.evidence is None:
            return hook_output or ""
        root = self.pool.outgoing_evidence or self.pool.evidence
        folder = root / case
        with suppress(OSError):
            folder = folder / "retry" if folder.exists() else folder
            shutil.copytree(worker.folder, folder, dirs_exist_ok=True)
            (folder / "earlier-cases.txt").write_text("".join(f"{name}\n" for name in self._worker_history))
            if hook_output is not None:
                (folder / "on-hang.log").write_text(hook_output)
        return f"\nThe worker's log and files are kept in {self.pool.evidence / folder.relative_to(root)}"

    def _run_on_hang(self, worker: WorkerProcess | WorkerInProcess, case: str) -> str:
        """Run the `--on-hang` command and return its output."""
        variables = {
            "OPVARY_CASE": case,
            "OPVARY_WORKER_PID": str(worker.pid),
            "OPVARY_WORKER_DIR": str(worker.folder),
        }
        if self.board is not None:
            variables |= {"OPVARY_BOARD": self.board, **boards.board_environment(self.board)}
        try:
            return subprocess.run(
                str(self.options.on_hang),
                shell=True,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_ON_HANG_SECONDS,
            ).stdout.decode(errors="replace")
        except subprocess.TimeoutExpired:
            return f"--on-hang did not end within {_ON_HANG_SECONDS} s"

    def recover(self, *, is_hung: bool) -> None:
        """Reset the board, or stop using it, if a hang or a crash has left it unusable."""
        board = self.board
        if board is None:
            return
        problem = "it hung" if is_hung else self.check_health()
        if not problem:
            return
        self._stop(gently=False)
        if not is_hung and self._has_waited:  # another job has used the board since the crash
            self._give_up(problem)
        elif self.options.no_reset:
            command = f"tt-smi -r {board.replace(',', ' ')}"
            self._give_up(f"it stopped working, and --no-reset was given; `{command}` resets it")
        elif problem := reset(board):
            self._give_up(f"it stopped working: {problem}")
        elif problem := self.check_health():  # a reset can exit 0 and fail
            self._give_up(f"it stopped working, and a reset did not fix it: {problem}")

    def check_health(self) -> str | None:
        """Open the device in a fresh worker and run a small known case. Return what went wrong, or None."""
        self._start()
        assert self._worker is not None
        if (problem := self._try_open()) or self.options.target == "dry":  # the mock computes nothing
            return problem
        try:
            self._worker.send("check_health", timeout=_START_SECONDS)
            return self._worker.receive()
        except WorkerLost as lost:
            return f"a small known case failed: {lost}"

    def _stop(self, *, gently: bool) -> None:
        worker, self._worker, self._is_open, self._worker_history = self._worker, None, False, []
        self._case = None
        if worker is not None:
            # Only silicon needs closing; a simulator's state dies with its process.
            worker.stop(gently=gently and self._boards is not None)

    def close(self, *, gently: bool = True) -> None:
        try:
            if gently and self._case is not None:
                self.collect()  # a board that it hung must still be recovered
            self._stop(gently=gently)
        finally:
            if self._supervisor is not None:
                self._supervisor.close()
            for held in (self._cache, self._boards):
                if held is not None:
                    held.release()
            self._supervisor = self._cache = None


def kernel_ops(extra_dirs: Sequence[Path] = ()) -> dict[str, bool]:
    """Return whether each overload that has a kernel is decomposed. A worker on the `model` target loads them."""
    with WorkerDevice(RunOptions(target="model", kernels=tuple(map(str, extra_dirs)))) as device:
        return {op: info.decomposed for op, info in device.kernels.items()}

"""A worker: one open device, the jobs that run on it, and the loop that answers the runner."""

from __future__ import annotations

import faulthandler
import gc
import hashlib
import importlib
import os
import resource
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from opvary.arithmetic.matrix_unit import use_threads
from opvary.data.reason import make_reason
from opvary.data.variation import tensors_in
from opvary.errors import UserError
from opvary.files import bundled_folder
from opvary.kernel_api.loading import compile_bundled, load_kernels, source_hash
from opvary.kernel_api.reads import ReadTracker
from opvary.kernel_api.registry import Kernel, buffer_of
from opvary.memory import keep_freed_memory
from opvary.ops import find_op, functional_form, load_definitions, record_of
from opvary.ops.call import flat_outputs
from opvary.runner import protocol
from opvary.runner.protocol import Job, JobOperands, KernelInfo, Reply, WorkerSetup
from opvary.runner.worker.failures import (
    CaseStopped,
    classify,
    refused_call,
    tolerating_missing_functions,
    ttnn_error_text,
)
from opvary.runner.worker.kernel_call import Invoker, takes_settings
from opvary.runner.worker.script import ScriptWriter
from opvary.runner.worker.tracing import Tracer
from opvary.runner.worker.transfer import Transfer, read_back
from opvary.runner.worker.ttnn_call import TtnnReplay
from opvary.targets import model
from opvary.ttnn_api.convert import chip_of
from opvary.verdict.observation import digest


class Session:
    """Its public methods are the requests that a worker answers."""

    def __init__(self) -> None:
        self.device: Any = None
        self._script: ScriptWriter | None = None

    def load(self, setup: WorkerSetup) -> dict[str, KernelInfo]:
        """Import ttnn and the kernels. No device is opened yet."""
        self.setup = setup
        torch.set_num_threads(1 if setup.target == "model" else setup.threads)
        if setup.target == "model":
            use_threads(setup.threads)
            keep_freed_memory()  # real ttnn keeps the allocator that its users have
        self._reads = ReadTracker(setup.kernel_folders)
        with self._in_users_code():
            for source in setup.definitions:
                load_definitions(source)
        try:
            self.ttnn = (
                model.install(setup.arch) if setup.target == "model" else importlib.import_module("ttnn")
            )
        except Exception as error:
            raise UserError(f"ttnn does not import: {error}. Reinstall it, or use --target model") from None
        self.tracer = Tracer(self.ttnn)
        ours = bundled_folder("kernels")
        with tolerating_missing_functions(self.ttnn, modelled=setup.target == "model"), self._in_users_code():
            self.kernels = load_kernels(setup.kernel_folders)
        self._kernel_files = {kernel.file for kernel in self.kernels.values()}
        users = {file for file in self._kernel_files if file.parent != ours}
        for op, kernel in self.kernels.items():
            # A misspelt name would leave the bundled kernel to pass in its place.
            if kernel.file in users and _is_misspelt(op):
                raise UserError(f"{kernel.file}: unknown op {op!r}; write it in full, as in aten.add.Tensor")
        gc.freeze()  # so that collecting after a failure does not walk all of torch
        return {} if setup.is_restart else self._describe_kernels()

    @contextmanager
    def _in_users_code(self) -> Iterator[None]:
        """A child that it forks ends here: it must neither use the device nor answer for the worker."""
        worker, status = os.getpid(), 1
        try:
            with self._reads.watching():
                yield
            status = 0
        except SystemExit as ending:
            status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
            raise
        finally:
            if os.getpid() != worker:
                os._exit(status)

    def _describe_kernels(self) -> dict[str, KernelInfo]:
        hashes = {op: source_hash(kernel.file) for op, kernel in self.kernels.items()}
        everything = hashlib.sha256(repr(sorted(hashes.items())).encode()).hexdigest()
        users = {op for op, kernel in self.kernels.items() if kernel.file.parent != bundled_folder("kernels")}
        return {
            op: KernelInfo(False, takes_settings(kernel), hashes[op], op in users)
            if kernel.function
            else KernelInfo(True, True, everything, bool(users))  # a decomposition may reach any kernel
            for op, kernel in self.kernels.items()
        }

    def open(self) -> str:
        """Open the device, and name its chip."""
        try:
            self._open_with(self.setup.device_params)
        except TypeError:
            given = ", ".join(self.setup.device_params)
            raise UserError(f"--device-param: ttnn.open_device does not take all of {given}") from None
        except Exception as error:
            raise UserError(
                f"the {self.setup.target} device does not open: {ttnn_error_text(error)}"
            ) from None
        return chip_of(self.device)

    def _open_with(self, params: dict[str, Any]) -> None:
        self.device = self.ttnn.open_device(**{"device_id": 0, **params})
        self._params = params

    def _suit_device_to(self, job: Job) -> None:
        """A ttnn call runs under the device params of the program that made it."""
        earlier, params = self._params, self.setup.device_params | job.origin.params
        if params == earlier:
            return
        self.close()
        try:
            self._open_with(params)
        except Exception as error:
            self._open_with(earlier)
            given = ", ".join(f"{name}={value}" for name, value in job.origin.params.items())
            raise CaseStopped(
                "not_run", make_reason("not_reopened", params=given, text=ttnn_error_text(error))
            ) from None

    def close(self) -> None:
        if self.device is not None:
            self.ttnn.close_device(self.device)
            self.device = None

    def check_health(self) -> str | None:
        """What is wrong with the device, if it cannot add small whole numbers."""
        ttnn, values = self.ttnn, torch.arange(1024).remainder(100).reshape(32, 32).bfloat16()
        try:
            tensor = ttnn.from_torch(values, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=self.device)
            is_right = torch.equal(ttnn.to_torch(ttnn.add(tensor, tensor)), values * 2)
        except Exception as error:
            return f"a small known case failed: {ttnn_error_text(error)}"
        return None if is_right else "a small known case gave wrong values"

    def run(self, job: Job) -> Reply:
        reply = Reply()
        self.tracer.reset()
        try:
            self._suit_device_to(job)
            if job.record_script:
                self._script = ScriptWriter(self.ttnn, self.device)
                reply = Reply(script=self._script.events)
            reply = self._run(job, reply)
        except (Exception, SystemExit) as error:
            reply = self._failed(job, reply, error)
        reply = replace(
            reply,
            ttnn_calls=list(dict.fromkeys(self.tracer.calls)),
            compute=self.tracer.compute,
            host_trips=self.tracer.host.trips,
            host_work=list(dict.fromkeys(self.tracer.host.work)),
        )
        self.tracer.reset()
        self._script = None
        if kernel := self._kernel_for(job):  # a decomposition may reach any other
            reads = self._reads.by(kernel.file if kernel.function else None, self._kernel_files)
            reply = replace(reply, reads=reads)
        if reply.failure:
            gc.collect()  # the traceback held device tensors
        self.device.clear_program_cache()  # cached programs keep L1, which later cases would miss
        return reply

    def _failed(self, job: Job, reply: Reply, error: BaseException) -> Reply:
        """Add to the reply the failure that this exception stands for."""
        in_ttnn = error is self.tracer.raised
        failure, reason = classify(error, in_ttnn=in_ttnn)
        reasons = [reason]
        if (
            in_ttnn
            and self.tracer.raised_by
            and self._kernel_for(job)
            and failure in ("rejected", "out_of_memory")
        ):
            reasons.append(refused_call(job.op, self.tracer.raised_by, error))
        return replace(reply, failure=failure, reasons=tuple(reasons))

    def _kernel_for(self, job: Job) -> Kernel | None:
        if not record_of(job.op).uses_kernel:
            return None
        return self.kernels.get(job.op) or self.kernels.get(functional_form(job.op))

    def _run(self, job: Job, reply: Reply) -> Reply:
        kernel = self._kernel_for(job)
        transfer = Transfer(self.ttnn, self.device, self.tracer, job.block_floats, job.dtypes)
        invoker = Invoker(self.kernels, transfer, job.compute)
        # Its tensors stay allocated, so the real call gets other buffers.
        earlier = job.before and self._call(job, job.before, kernel, invoker, Reply())
        reply, held = self._call(job, job.operands, kernel, invoker, reply)
        del earlier
        self._script = None
        if self.setup.target == "card" and (kernel is None or kernel.function):
            return self._call_again(job, kernel, invoker, reply, held)
        return reply

    def _call_again(
        self, job: Job, kernel: Kernel | None, invoker: Invoker, first: Reply, held: list[Any]
    ) -> Reply:
        """Repeat the call on a card, where that is cheap. It gives the warm time, and shows a stale program.

        The first call's tensors are `held` if there is room: in their place, a stale address would be right.
        """
        try:
            warm, _ = self._call(job, job.operands, kernel, invoker, Reply())
        except Exception as error:
            if not held or classify(error, in_ttnn=True)[0] != "out_of_memory":
                raise
        else:
            device_seconds = warm.timing["device"]
            timing = {
                "compile": max(sum(first.timing.values()) - device_seconds, 0),
                "device": device_seconds,
            }
            return replace(
                first, timing=timing, warm=None if digest(first.outputs) == digest(warm.outputs) else warm
            )
        held.clear()
        gc.collect()  # the traceback held device tensors
        return self._call_again(job, kernel, invoker, first, held)

    def _call(
        self, job: Job, operands: JobOperands, kernel: Kernel | None, invoker: Invoker, reply: Reply
    ) -> tuple[Reply, list[Any]]:
        """Make one call, and return the reply and the device tensors that it used. A ttnn call has no kernel.

        Times and device ops are added to `reply` in place, so that a call that raises still has them.
        """
        is_dry = self.setup.target == "dry"
        transfer, script = invoker.transfer, self._script
        self.tracer.reset()
        native = TtnnReplay(transfer, job, operands, is_model=self.setup.target == "model", script=script)

        def prepare() -> Any:
            return invoker.prepare(kernel, job, operands) if kernel else native.upload()

        with script.recording("uploads", operands, job) if script else nullcontext():
            bound = prepare()
        if script:
            script.note_arguments(bound.placed)
        elif (
            is_dry and not job.compile and (not kernel or any(it.memory for it in tensors_in(operands.specs)))
        ):
            # They fit. But without dispatch, ttnn never frees real memory, and its pools refuse any in L1.
            del bound
            with self._captured([], dispatch=False):
                bound = prepare()
        with _timed(reply.timing):
            with (
                self._captured(reply.device_ops, dispatch=not is_dry or job.compile),
                self.tracer.watching(),
                script.recording("kernel", operands, job) if script else nullcontext(),
                self._in_users_code(),
            ):
                returned = flat_outputs(
                    invoker.invoke(kernel, bound.args, bound.meta, bound.destination)
                    if kernel
                    else native.invoke(bound.placed)
                )
            if kernel is None:
                reply = replace(reply, placements=native.placements(returned))
            elif kernel.op == job.op:
                returned = invoker.with_mutated(job, bound.args, returned, len(operands.declared))
            elif self._has_written(bound.destination, returned):
                returned = [bound.destination]  # whatever ttnn returned, this is what the caller reads
            else:
                reply = replace(reply, emulated=True)
            if script:
                script.note_outputs(returned)
            self.tracer.host.check_outputs(returned)
            outputs = [transfer.describe(it) if is_dry else transfer.download(it) for it in returned]
        effects = read_back(
            transfer,
            operands.args,
            bound.placed,
            returned,
            written=operands.written,
            place_again=lambda: prepare().placed,
        )
        if reply.emulated:  # the spelling stands for a copy of what the kernel gave
            effects = replace(effects, aliases=[])
        if is_dry and not job.compile and reply.device_ops:
            transfer.check_room_for(returned)
        return replace(reply, outputs=outputs, effects=effects), [bound, returned]

    def _has_written(self, destination: Any, returned: list[Any]) -> bool:
        if destination is None:
            return False
        if id(destination) in self.tracer.destinations:
            return True
        buffers = [buffer_of(it) for it in returned if isinstance(it, self.ttnn.Tensor)]
        return None not in buffers and buffers == [buffer_of(destination)]

    @contextmanager
    def _captured(self, device_ops: list[str], *, dispatch: bool) -> Iterator[None]:
        # The native functions: ttnn's Python wrappers would also describe every argument of every call.
        graph = getattr(vars(self.ttnn).get("_ttnn"), "graph", self.ttnn.graph)
        modes = self.ttnn.graph.RunMode
        graph.begin_graph_capture(modes.NORMAL if dispatch else modes.NO_DISPATCH)
        try:
            yield
        finally:
            nodes = graph.end_graph_capture()
            names = (node["params"]["name"] for node in nodes if node["node_type"] == "function_start")
            device_ops += dict.fromkeys(
                name for name in names if "::" not in name and not name.startswith("ttnn.")
            )


def _is_misspelt(op: str) -> bool:
    return op.count(".") != 2 or (op.startswith("aten.") and find_op(op) is None)


@contextmanager
def _timed(timing: dict[str, float]) -> Iterator[None]:
    """Compilation is the time of the worker's child processes, which are ttnn's compilers."""

    def compiler_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    started, compiled = time.perf_counter(), compiler_seconds()
    try:
        yield
    finally:
        elapsed = time.perf_counter() - started
        timing["compile"] = min(compiler_seconds() - compiled, elapsed)
        timing["device"] = elapsed - timing["compile"]


def warm_up() -> None:
    """What every worker would do alike, done once in the process that forks them."""
    model.build()
    compile_bundled()


def serve(channel: socket.socket) -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the simulator's core is many gigabytes
    os.register_at_fork(after_in_child=channel.close)  # or a kernel's child would hide the worker's death
    session = Session()
    with suppress(EOFError, ConnectionError):
        while True:
            ticket, method, arguments = protocol.receive(channel)
            try:
                answer = getattr(session, method)(*arguments)
            except UserError as error:
                answer = error
            protocol.send(channel, (ticket, answer))
            del arguments, answer
    session.close()

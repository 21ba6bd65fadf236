"""A worker: one open device, the jobs that run on it, and the loop that answers the runner."""

from __future__ import annotations

import faulthandler
import gc
import hashlib
import importlib
import math
import os
import resource
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opvary.arithmetic.matrix_unit import use_threads
from opvary.data.mesh import MeshShape, mesh_text
from opvary.data.reason import make_reason
from opvary.data.tensor import TensorSpec
from opvary.data.variation import RecordedDevice, by_operand_name, tensors_in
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
from opvary.runner.worker.held_calls import HeldCalls
from opvary.runner.worker.kernel_call import Invoker, takes_settings
from opvary.runner.worker.kernel_state import KernelState
from opvary.runner.worker.l1_usage import allocated_l1, can_measure_l1, peak_l1
from opvary.runner.worker.profiler import RealtimeProfiler
from opvary.runner.worker.script import ScriptWriter
from opvary.runner.worker.tracing import Tracer
from opvary.runner.worker.transfer import Transfer, Uploader, read_back
from opvary.runner.worker.ttnn_call import TtnnReplay
from opvary.targets import model
from opvary.ttnn_api.convert import chip_of
from opvary.ttnn_api.mesh import close_device, open_device
from opvary.verdict.observation import digest


class Session:
    """The state of one worker. Its public methods are the requests that the runner can send."""

    def __init__(self) -> None:
        self.device: Any = None
        self._script: ScriptWriter | None = None
        self._held = HeldCalls()
        self._profiler: RealtimeProfiler | None = None
        self._has_context = False  # a job has left programs in the cache, or tensors in `_held`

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
        bundled = bundled_folder("kernels")
        with tolerating_missing_functions(self.ttnn, is_model=setup.target == "model"), self._in_users_code():
            self.kernels = load_kernels(setup.kernel_folders)
        self._state = KernelState(self.kernels, setup.kernel_folders)
        self._kernel_files = {kernel.file for kernel in self.kernels.values()}
        user_files = {file for file in self._kernel_files if file.parent != bundled}
        for op, kernel in self.kernels.items():
            # A misspelt name would leave the bundled kernel to pass in its place.
            if kernel.file in user_files and _is_misspelt(op):
                raise UserError(f"{kernel.file}: unknown op {op!r}; write it in full, as in aten.add.Tensor")
        gc.freeze()  # so that collecting after a failure does not walk all of torch
        return {} if setup.is_restart else self._describe_kernels()

    @contextmanager
    def _in_users_code(self) -> Iterator[None]:
        """Track what the user's code reads inside the block, and end any child process that it forks.

        A forked child must neither use the device nor answer for the worker.
        """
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
        combined_hash = hashlib.sha256(repr(sorted(hashes.items())).encode()).hexdigest()
        user_ops = {
            op for op, kernel in self.kernels.items() if kernel.file.parent != bundled_folder("kernels")
        }
        infos = {}
        for op, kernel in self.kernels.items():
            if kernel.function:
                infos[op] = KernelInfo(False, takes_settings(kernel), hashes[op], op in user_ops)
            else:  # a decomposition may reach any kernel
                infos[op] = KernelInfo(True, True, combined_hash, bool(user_ops))
        return infos

    def open(self, origin: RecordedDevice | None = None) -> str:
        """Open the device, as `origin` describes it if that is given, and return the name of its chip."""
        origin = origin or RecordedDevice(mesh=self.setup.mesh)
        try:
            self._open_with(self.setup.device_params | origin.params, origin.mesh)
        except TypeError:
            given = ", ".join(self.setup.device_params)
            raise UserError(f"--device-param: ttnn.open_device does not take all of {given}") from None
        except Exception as error:
            raise UserError(
                f"the {self.setup.target} device does not open: {ttnn_error_text(error)}"
            ) from None
        return chip_of(self.device)

    @contextmanager
    def device_with(self, params: dict[str, Any]) -> Iterator[Any]:
        """Yield the device, opened with these params too. Jobs that run inside the block leave it so."""
        self._clear_context()
        setup = self.setup
        self.setup = replace(setup, device_params=setup.device_params | params)
        try:
            if self._opened_with != (self.setup.device_params, self.setup.mesh, False):
                self.close()
                self.open()
            yield self.device
        finally:
            self.setup = setup
            if self.device is None:
                self.open()

    def _open_with(self, params: dict[str, Any], mesh: MeshShape | None, is_ring: bool = False) -> None:
        self.device = open_device(self.ttnn, params, mesh, is_ring=is_ring)
        self._opened_with = params, mesh, is_ring
        if self.setup.target == "card":
            self._profiler = RealtimeProfiler.if_active(self.ttnn)

    def _reopen_device_for(self, job: Job) -> None:
        """Reopen the device if the job's ttnn call was recorded under other device params, or on another mesh."""
        mesh = job.origin.mesh
        earlier, wanted = (
            self._opened_with,
            (self.setup.device_params | job.origin.params, mesh, job.needs_ring),
        )
        if wanted == earlier:
            return
        self.close()
        try:
            self._open_with(*wanted)
        except Exception as error:
            self._open_with(*earlier)
            params = job.origin.params | ({"mesh": mesh_text(mesh)} if mesh else {})
            given = ", ".join(f"{name}={value}" for name, value in params.items()) or "one chip"
            raise CaseStopped(
                "not_run", make_reason("not_reopened", params=given, text=ttnn_error_text(error))
            ) from None

    def close(self) -> None:
        self._held.clear()
        if self._profiler:
            self._profiler.close()
            self._profiler = None
        if self.device is not None:
            close_device(self.ttnn, self.device)
            self.device = None

    def check_health(self) -> str | None:
        """Add two tensors of small integers, or on a mesh gather them. Return what went wrong, or None."""
        ttnn, values = self.ttnn, torch.arange(1024).remainder(100).reshape(32, 32).bfloat16()
        try:
            if self.setup.mesh:
                is_right = self._gathers_right(values, self.setup.mesh)
            else:
                tensor = ttnn.from_torch(
                    values, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=self.device
                )
                is_right = torch.equal(ttnn.to_torch(ttnn.add(tensor, tensor)), values * 2)
        except Exception as error:
            return f"a small known case failed: {ttnn_error_text(error)}"
        return None if is_right else "a small known case gave wrong values"

    def _gathers_right(self, values: torch.Tensor, mesh: MeshShape) -> bool:
        """Return whether every chip gets every other's values, which shows that the links between them work."""
        shards = [values[None, None] + chip for chip in range(math.prod(mesh))]
        transfer = Transfer(self.ttnn, self.device, self.tracer, block_floats=False, mesh=mesh)
        tensor = transfer.upload(torch.stack(shards), TensorSpec(tuple(shards[0].shape), "bfloat16"), "tile")
        for axis in reversed(range(len(mesh))):
            if mesh[axis] > 1:
                tensor = self.ttnn.all_gather(tensor, dim=3, cluster_axis=axis)
        gathered = transfer.download(tensor)
        return gathered is not None and torch.equal(
            gathered, torch.stack([torch.cat(shards, 3)] * len(shards))
        )

    def run(self, job: Job) -> Reply:
        """Run one job, and return its reply. An exception from the kernel becomes the reply's failure."""
        reply = Reply()
        self.tracer.reset()
        if not job.follows:
            self._clear_context()
        self._has_context = True
        try:
            self._reopen_device_for(job)
            if not job.follows:
                self._choose_kernels(job)
            if job.record_script:
                self._script = ScriptWriter(self.ttnn, self.device, is_mesh=job.origin.mesh is not None)
                reply = Reply(script=self._script.events)
            reply = self._run(job, reply)
        except (Exception, SystemExit) as error:
            reply = self._with_failure(job, reply, error)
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
            reads = self._reads.reads_of(kernel.file if kernel.function else None, self._kernel_files)
            reply = replace(reply, reads=reads, keeps_state=self._state.is_kept_by(kernel))
        if reply.failure:
            gc.collect()  # the traceback held device tensors
        self._held.keep_last(job.keeps)
        if not job.keeps:
            self._clear_context()
        return reply

    def _clear_context(self) -> None:
        """Free what earlier jobs have left. Cached programs keep L1, which later cases would miss."""
        self._held.clear()
        if self._has_context:
            self.device.clear_program_cache()
        self._has_context = False

    def _choose_kernels(self, job: Job) -> None:
        """Choose the kernels for this job and those that follow it: the loaded ones, or fresh copies."""
        self.kernels = self._state.loaded
        if job.fresh_kernels:
            wanted = [kernel for call in (*job.prelude, job) if (kernel := self._kernel_for(call))]
            with self._in_users_code():
                loading = partial(
                    tolerating_missing_functions, self.ttnn, is_model=self.setup.target == "model"
                )
                self.kernels = self._state.without_state(wanted, loading)

    def _with_failure(self, job: Job, reply: Reply, error: BaseException) -> Reply:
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
        given = self._run_prelude(job)
        if job.clears_cache:
            self.device.clear_program_cache()
        reply, placed, returned = self._call(job, reply, given)
        self._script = None
        if reply.effects and self._held:
            changed = self._held.changed_tensors(self._transfer_for(job), returned)
            reply = replace(reply, effects=replace(reply.effects, earlier=changed))
        self._hold(job, placed, returned, is_watched=job.keeps > 0)
        del given, placed, returned  # only `_held` may keep them
        kernel = self._kernel_for(job)
        if self.setup.target == "card" and not job.follows and (kernel is None or kernel.function):
            reply = self._call_again(job, reply)
        if self._profiler and not job.follows:
            reply = replace(reply, profiled_seconds=self._profiler.seconds())
        return reply

    def _run_prelude(self, job: Job) -> dict[str, Any]:
        """Make the earlier calls. Return those of the job's operands that had to be uploaded for them."""
        shared = {operand for earlier in job.prelude for operand in earlier.shares.values()}
        operands = {}
        if shared:
            with self._recording("uploads", job):
                operands = by_operand_name(self._upload(job).placed)
        for number, earlier in enumerate(job.prelude, 1):
            if earlier.op == job.op:  # or a rerun under other settings would miss its cached program
                earlier = replace(earlier, compute=job.compute)
            given = {
                name: operands[operand] for name, operand in earlier.shares.items() if operand in operands
            }
            _, placed, returned = self._call(earlier, Reply(), given, number=number)
            # The case's own call may write to a shared tensor, and so to any view of it.
            is_watched = not given and self.setup.target != "dry"
            own = {name: tensor for name, tensor in placed.items() if name not in given}
            self._hold(earlier, own, returned, is_watched=is_watched)
        return {name: tensor for name, tensor in operands.items() if name in shared or not job.reuses_buffers}

    def _hold(self, job: Job, placed: dict[str, Any], returned: list[Any], *, is_watched: bool) -> None:
        # The memory of an operand that the call consumed may be free although the tensor says otherwise.
        consumed = {id(placed.get(name)) for name in record_of(job.op).consumes(job.operands.args)}
        operands = {name: tensor for name, tensor in placed.items() if id(tensor) not in consumed}
        self._held.add(self._transfer_for(job), operands, returned, is_watched=is_watched)

    def _call_again(self, job: Job, first: Reply) -> Reply:
        """Repeat the call on a card, where that is cheap, to get the warm time and to expose a stale program.

        The first call's tensors stay allocated if memory allows. Otherwise the second call would get the same
        addresses, and a program that kept a stale address would still be right.
        """
        try:
            warm = self._call(replace(job, reuses_buffers=False), Reply(), {})[0]
        except Exception as error:
            if not self._held or classify(error, in_ttnn=True)[0] != "out_of_memory":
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
        self._held.clear()
        gc.collect()  # the traceback held device tensors
        return self._call_again(job, first)

    def _transfer_for(self, job: Job) -> Transfer:
        return Transfer(self.ttnn, self.device, self.tracer, job.block_floats, job.dtypes, job.origin.mesh)

    def _replay_for(self, job: Job) -> TtnnReplay:
        is_model = self.setup.target == "model"
        return TtnnReplay(
            self._transfer_for(job),
            job,
            job.operands,
            is_model=is_model,
            script=self._script,
            owns_device=True,
        )

    def _recording(self, part: str, job: Job, number: int = 0) -> AbstractContextManager[None]:
        return self._script.recording(part, job.operands, number) if self._script else nullcontext()

    def _upload(
        self, job: Job, given: dict[str, Any] | None = None, reused: dict[str, Any] | None = None
    ) -> Any:
        """Upload the operands, for the op's kernel or for a direct ttnn call. See `Uploader` for the rest."""
        transfer = self._transfer_for(job)
        uploader = Uploader(transfer, given or {}, reused or {})
        if kernel := self._kernel_for(job):
            return Invoker(self.kernels, transfer, job.compute).prepare(kernel, job, uploader)
        if record_of(job.op).uses_kernel:
            raise CaseStopped("no_kernel", make_reason("no_kernel", op=job.op))
        return self._replay_for(job).upload(uploader)

    def _call(
        self, job: Job, reply: Reply, given: dict[str, Any], *, number: int = 0
    ) -> tuple[Reply, dict[str, Any], list[Any]]:
        """Make one call, and return the reply, the operands on the device and the outputs there.

        `number` is the call's place in a prelude, where nothing is observed. Times and device ops are added to
        `reply` in place, so that a call that raises still has them.
        """
        is_dry, operands, script = self.setup.target == "dry", job.operands, self._script
        kernel, transfer, replay = self._kernel_for(job), self._transfer_for(job), self._replay_for(job)
        invoker = Invoker(self.kernels, transfer, job.compute)
        self.tracer.reset()

        def invoke(uploaded: Any) -> Any:
            if kernel is None:
                return replay.invoke(uploaded.placed)
            with self._state.watching(kernel, self.kernels, always=job.keeps > 0):
                return invoker.invoke(kernel, uploaded.args, uploaded.meta, uploaded.destination)

        measures_l1 = can_measure_l1(self.ttnn)
        may_use_l1 = measures_l1 and _has_memory_config(operands)
        earlier_bytes = allocated_l1(self.ttnn, self.device) if may_use_l1 else 0
        with self._recording("uploads", job, number):
            bound = self._upload(job, given, self._held.take_operands() if job.reuses_buffers else {})
        operand_bytes = max(allocated_l1(self.ttnn, self.device) - earlier_bytes, 0) if may_use_l1 else 0
        if script:
            script.note_arguments(bound.placed)
        elif is_dry and not job.compile and (not kernel or _has_memory_config(operands)):
            # The real upload showed that the operands fit. Upload them again without dispatch: in that mode
            # ttnn never frees real memory, and its pooling ops refuse real tensors in L1.
            del bound
            with self._capturing_graph([], dispatch=False):
                bound = self._upload(job)
        with _timed(reply.timing):
            with (
                self._capturing_graph(reply.device_ops, dispatch=not is_dry or job.compile) as nodes,
                self._profiler.watching() if self._profiler else nullcontext(),
                self.tracer.watching(),
                self._recording("kernel", job, number),
                self._refusing_cache_misses() if job.cached_only else nullcontext(),
                self._in_users_code(),
            ):
                returned = flat_outputs(invoke(bound))
            if kernel is None:
                reply = replace(reply, placements=replay.placements(returned))
            elif kernel.op == job.op:
                returned = invoker.with_mutated(job, bound.args, returned, len(operands.declared))
            elif self._has_written(bound.destination, returned):
                returned = [bound.destination]  # whatever ttnn returned, this is what the caller reads
            else:
                reply = replace(reply, emulated=True)
            if script:
                script.note_outputs(returned)
            if number:
                return reply, by_operand_name(bound.placed), returned
            self.tracer.host.check_outputs(returned)
            outputs = [
                transfer.describe(output) if is_dry else transfer.download(output) for output in returned
            ]
        if measures_l1:
            reply = replace(reply, peak_l1=peak_l1(self.ttnn, nodes, operand_bytes))
        effects = read_back(
            transfer,
            operands.args,
            bound.placed,
            returned,
            written=operands.written,
            place_again=lambda: self._upload(job).placed,
        )
        if reply.emulated:  # the in-place or `out` variant would copy the kernel's output
            effects = replace(effects, aliases=[])
        if is_dry and not job.compile and reply.device_ops:
            transfer.check_room_for(returned)
        return replace(reply, outputs=outputs, effects=effects), by_operand_name(bound.placed), returned

    @contextmanager
    def _refusing_cache_misses(self) -> Iterator[None]:
        self.device.set_program_cache_misses_allowed(False)
        try:
            yield
        finally:
            self.device.set_program_cache_misses_allowed(True)

    def _has_written(self, destination: Any, returned: list[Any]) -> bool:
        """Return whether the kernel wrote its result into the `destination` tensor."""
        if destination is None:
            return False
        if id(destination) in self.tracer.destinations:
            return True
        buffers = [buffer_of(output) for output in returned if isinstance(output, self.ttnn.Tensor)]
        return None not in buffers and buffers == [buffer_of(destination)]

    @contextmanager
    def _capturing_graph(self, device_ops: list[str], *, dispatch: bool) -> Iterator[list[dict[str, Any]]]:
        """Append the device ops that run inside the block to `device_ops`. The yielded list gets the graph's nodes."""
        # Use the C++ bindings: ttnn's Python wrappers would also describe every argument of every call.
        graph = getattr(vars(self.ttnn).get("_ttnn"), "graph", self.ttnn.graph)
        modes = self.ttnn.graph.RunMode
        graph.begin_graph_capture(modes.NORMAL if dispatch else modes.NO_DISPATCH)
        nodes: list[dict[str, Any]] = []
        try:
            yield nodes
        finally:
            nodes += graph.end_graph_capture()
            names = (node["params"]["name"] for node in nodes if node["node_type"] == "function_start")
            device_ops += dict.fromkeys(
                name for name in names if "::" not in name and not name.startswith("ttnn.")
            )


def _has_memory_config(operands: JobOperands) -> bool:
    return any(spec.memory for spec in tensors_in(operands.specs))


def _is_misspelt(op: str) -> bool:
    return op.count(".") != 2 or (op.startswith("aten.") and find_op(op) is None)


@contextmanager
def _timed(timing: dict[str, float]) -> Iterator[None]:
    """Time the block as `compile` and `device`. Compile time is the CPU time of the worker's child processes."""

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
    """Do the start-up work that all workers share, once, in the process that forks them."""
    model.build()
    compile_bundled()


def serve(channel: socket.socket) -> None:
    """Answer the runner's requests until it closes the channel."""
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the simulator's core is many gigabytes
    os.register_at_fork(after_in_child=channel.close)  # or a kernel's child would hide the worker's death
    session = Session()
    with suppress(EOFError, ConnectionError):
        while True:
            request_id, method, arguments = protocol.receive(channel)
            try:
                answer = getattr(session, method)(*arguments)
            except UserError as error:
                answer = error
            protocol.send(channel, (request_id, answer))
            del arguments, answer
    session.close()

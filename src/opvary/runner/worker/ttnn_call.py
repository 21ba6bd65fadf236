"""Replaying a recorded ttnn call directly, with no kernel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from opvary.data.board_types import BOARD_TYPES, DEFAULT_BOARDS, grid_text
from opvary.data.reason import make_reason
from opvary.data.tensor import Config, TensorSpec
from opvary.data.variation import tensors_in
from opvary.ops import record_of
from opvary.ops.call import judged_outputs
from opvary.runner.protocol import Job, JobOperands
from opvary.runner.worker.failures import CaseStopped, MissingFunction, classify, ttnn_error_text
from opvary.runner.worker.script import ScriptWriter
from opvary.runner.worker.semaphores import HandleBuilder
from opvary.runner.worker.transfer import Transfer, Uploader
from opvary.targets.model import NotModelled
from opvary.ttnn_api.arguments import grid_extents, overload_for
from opvary.ttnn_api.convert import build_call_arguments, call_source, chip_of, encode_tensor, find_attribute
from opvary.ttnn_api.introspection import registered_operations
from opvary.ttnn_api.releases import NotInRelease, for_installed
from opvary.ttnn_api.signatures import COMPUTE_CONFIG, INDEXING, PYTHON_OPS, compute_argument, is_known_op


@dataclass(frozen=True)
class Uploaded:
    placed: dict[str, Any]  # the arguments that hold tensors, with those on the device


def _is_sharded(value: Any) -> bool:
    memory = value.memory if isinstance(value, TensorSpec) else value
    return isinstance(memory, Config) and memory.type == "MemoryConfig"


@dataclass(frozen=True)
class TtnnReplay:
    """Uploads the operands of one recorded ttnn call, and makes the call."""

    transfer: Transfer
    job: Job
    operands: JobOperands
    is_model: bool
    script: ScriptWriter | None = None
    owns_device: bool = False  # the device is a worker's, and not a running program's

    def upload(self, uploader: Uploader | None = None) -> Uploaded:
        specs = self.operands.specs
        self._arguments()  # another release's call stops here, before a tensor of its dtype is uploaded
        self._check_chip()
        if self.is_model and any(map(_is_sharded, [*specs.values(), *tensors_in(specs)])):
            raise NotModelled("the model lays out no shards")
        uploader = uploader or Uploader(self.transfer)
        uploader = replace(uploader, transfer=replace(uploader.transfer, keeps_int8=True))
        names = [name for name, spec in specs.items() if any(tensors_in(spec))]
        return Uploaded({name: self._place(uploader, name) for name in names})

    def _place(self, uploader: Uploader, name: str) -> Any:
        try:
            return uploader.place(name, self.operands.args[name], self.operands.specs[name], "tile")
        except (RuntimeError, MemoryError) as error:
            outcome, reason = classify(error, in_ttnn=True)
            if outcome in ("rejected", "out_of_memory"):
                reason = make_reason("not_placed", name=name, text=ttnn_error_text(error))
            raise CaseStopped(outcome, reason) from None

    def invoke(self, placed: dict[str, Any]) -> list[Any]:
        """Make the call and return its outputs. The arguments that it writes replace the first returned tensors."""
        script = self.script

        def source() -> str:
            assert script is not None

            def variable(name: str, place: int | None) -> str:
                return script.source(placed[name] if place is None else placed[name][place])

            sources = {name: script.source(value) for name, value in handles.items()}
            arguments, signature = self._arguments()
            return call_source(self.job.op, arguments, variable, signature, sources)

        builder = HandleBuilder(self.transfer.ttnn, self.transfer.device, self.owns_device, script)
        with builder.creating(self.operands.given) as handles:
            call = partial(self._call, placed | handles)
            returned = script.as_one_line(source, call) if script else call()
        written = {name: placed[name] for name in self.operands.written if name in placed}
        return judged_outputs(record_of(self.job.op), written, returned, self.transfer.ttnn.Tensor)

    def _call(self, placed: dict[str, Any]) -> Any:
        ttnn, op = self.transfer.ttnn, self.job.op
        function = self._function()
        arguments, signature = self._arguments()
        try:
            positional, keywords = build_call_arguments(
                ttnn, op, arguments, placed, self.transfer.device, signature
            )
        except (NotModelled, MissingFunction):
            raise
        except Exception as error:
            raise CaseStopped("error", make_reason("not_rebuilt", text=ttnn_error_text(error))) from None
        try:
            return function(*positional, **keywords)
        except (TypeError, AttributeError, IndexError, ValueError, RuntimeError) as error:
            if self.is_model:  # the `model` target accepts fewer calls than ttnn does
                raise NotModelled(f"the model's {op} does not take this call: {error}") from None
            if isinstance(error, RuntimeError):
                raise
            raise CaseStopped("rejected", make_reason("said", text=ttnn_error_text(error))) from None

    def _arguments(self) -> tuple[dict[str, Any], str | None]:
        """Return the call's arguments and signature for this ttnn, or stop the case if it lacks one of them."""
        if self.is_model:
            return self._with_settings(), self.job.schema
        try:
            return for_installed(self.job.op, self._with_settings(), self.job.schema)
        except NotInRelease as error:
            reason = make_reason("other_release", version=error.version, lacks=error.lacks)
            raise CaseStopped("not_run", reason) from None

    def _with_settings(self) -> dict[str, Any]:
        """Return the call's arguments, with the run's compute settings overriding its own."""
        given, compute = self.operands.given, self.job.compute
        name = compute_argument(overload_for(self.job.op, given, self.job.schema))
        if compute is None or name is None:
            return given
        config = given.get(name, Config(COMPUTE_CONFIG)).changed(
            math_fidelity=compute.fidelity,
            math_approx_mode=compute.approximate,
            fp32_dest_acc_en=compute.fp32_accumulate,
            packer_l1_acc=compute.packer_l1_accumulate,
        )
        return given | {name: config}

    def _function(self) -> Any:
        ttnn, op = self.transfer.ttnn, self.job.op
        if op == INDEXING:
            return self.transfer.tracer.traced(op, ttnn.Tensor.__getitem__)
        if self.is_model and not is_known_op(op):
            raise NotModelled(f"the model has no {op}")
        if not self.is_model and op not in PYTHON_OPS and op not in registered_operations(ttnn):
            raise CaseStopped("not_run", make_reason("not_registered", op=op))
        function = find_attribute(ttnn, op.removeprefix("ttnn."))
        return self.transfer.tracer.traced(op, function)

    def placements(self, outputs: list[Any]) -> list[TensorSpec]:
        """Return each output's layout and memory config, or nothing on the `model` target, which tracks none."""
        return [] if self.is_model else [encode_tensor(output) for output in outputs]

    def _check_chip(self) -> None:
        """Stop the case if it needs more cores or DRAM banks than the board has, which only a card checks."""
        device, given = self.transfer.device, self.operands.given
        chip = chip_of(device)
        if self.is_model:
            board = BOARD_TYPES[self.job.board] if self.job.board else DEFAULT_BOARDS[chip]
            (columns, rows), banks = board.grid, board.dram_banks
        else:  # a card may have fewer cores than others of its kind
            grid, banks = device.compute_with_storage_grid_size(), device.dram_grid_size().x
            columns, rows = grid.x, grid.y
        origin = self.job.origin
        other = None if origin.chip == chip else origin.chip
        other_banks = DEFAULT_BOARDS[other].dram_banks if other in DEFAULT_BOARDS else None
        is_own_board = (origin.chip, origin.grid, origin.dram_banks) == (chip, (columns, rows), banks)
        if is_own_board and self.job.board is None:
            return
        for extent in grid_extents(overload_for(self.job.op, given, self.job.schema), given):
            # A matmul assumes that its weights are spread over every bank, so too few fail like too many.
            if extent.is_dram and (
                extent.x > banks or extent.x == (origin.dram_banks or other_banks) != banks
            ):
                needs, has = f"{extent.x} DRAM banks", str(banks)
            elif not extent.is_dram and (extent.x > columns or extent.y > rows):
                needs, has = f"a grid of {extent.x}x{extent.y} cores", grid_text((columns, rows))
            else:
                continue
            name = self.job.board if self.job.board and not other else chip
            if is_own_board:  # so the program is at fault
                raise CaseStopped("rejected", make_reason("beyond_board", needs=needs, board=name, has=has))
            reason = make_reason(
                "other_chip", other=other or "another board", needs=needs, chip=name, has=has
            )
            raise CaseStopped("not_run", reason)

"""Making a variation's own ttnn call, with no kernel between."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from opvary.native import overload_for
from opvary.native.encode import chip_of, encode_tensor
from opvary.native.rebuild import arguments, call_source, find
from opvary.native.signatures import COMPUTE_CONFIG, INDEXING, PYTHON_OPS, compute_argument, is_known
from opvary.native.survey import registered
from opvary.ops.call import flat_outputs
from opvary.result import because
from opvary.runner.messages import Job, Operands
from opvary.runner.worker.failures import Stop, reason_of
from opvary.runner.worker.lacking import Lacking
from opvary.runner.worker.transfer import Transfer
from opvary.targets.model import NotModelled
from opvary.variation import Config, TensorSpec, tensors_in

_RANGE_SETS = ("grid", "core_grid", "sub_core_grids", "allowed_worker_cores", "hop_cores", "core_range_set")


@dataclass(frozen=True)
class Uploaded:
    placed: dict[str, Any]  # the arguments that hold tensors, with those on the device


@dataclass(frozen=True)
class NativeCall:
    transfer: Transfer
    job: Job
    operands: Operands
    is_model: bool

    def upload(self) -> Uploaded:
        specs = self.operands.specs
        if not self.is_model:
            self._check_chip()
        held = {name: spec for name, spec in specs.items() if any(tensors_in(spec))}
        twins = {name: spec.same_as for name, spec in held.items() if getattr(spec, "same_as", None)}
        placed = {
            name: self.transfer.place(self.operands.args[name], spec, "tile")
            for name, spec in held.items()
            if name not in twins
        }
        return Uploaded(placed | {name: placed[twin] for name, twin in twins.items()})

    def invoke(self, placed: dict[str, Any]) -> list[Any]:
        """Its outputs: the tensors that it writes, in place of the first that it returns."""
        recorder = self.transfer.tracer.recorder

        def source() -> str:
            def variable(name: str, place: int | None) -> str:
                assert recorder is not None
                return recorder.source(placed[name] if place is None else placed[name][place])

            return call_source(self.job.op, self._arguments(), variable, self.job.schema)

        call = partial(self._call, placed)
        returned = flat_outputs(recorder.made(source, call) if recorder else call())
        written = flat_outputs([placed[name] for name in self.operands.written if name in placed])
        tensors = [it for it in returned if isinstance(it, self.transfer.ttnn.Tensor)]
        return written + tensors[len(written) :]

    def _call(self, placed: dict[str, Any]) -> Any:
        ttnn, op = self.transfer.ttnn, self.job.op
        function = self._function()
        try:
            positional, keywords = arguments(
                ttnn, op, self._arguments(), placed, self.transfer.device, self.job.schema
            )
        except (NotModelled, Lacking):
            raise
        except Exception as error:
            raise Stop("error", because("not_rebuilt", text=reason_of(error))) from None
        try:
            return function(*positional, **keywords)
        except (TypeError, AttributeError, IndexError, ValueError) as error:
            if self.is_model:
                raise NotModelled(f"the model's {op} does not take this call: {error}") from None
            raise Stop("rejected", because("said", text=reason_of(error))) from None

    def _arguments(self) -> dict[str, Any]:
        """With the run's settings, if it has any, laid over the call's own."""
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
        if self.is_model and not is_known(op):
            raise NotModelled(f"the model has no {op}")
        if not self.is_model and op not in PYTHON_OPS and op not in registered(ttnn):
            raise Stop("not_run" if is_known(op) else "error", because("not_registered", op=op))
        function = find(ttnn, op.removeprefix("ttnn."))
        return self.transfer.tracer.traced(op, function)

    def placements(self, outputs: list[Any]) -> list[TensorSpec]:
        """The model keeps no tensor's memory config, so it gives none."""
        return [] if self.is_model else [encode_tensor(it) for it in outputs]

    def _check_chip(self) -> None:
        """The mock device takes cores and DRAM banks that the chip lacks."""
        device, made_for = self.transfer.device, self.job.origin.chip
        chip, grid, banks = (
            chip_of(device),
            device.compute_with_storage_grid_size(),
            device.dram_grid_size().x,
        )
        for is_dram, (x, y) in _extents(self.operands.given):
            # Weights sharded in DRAM are spread over every bank that their own chip has.
            if is_dram and (x > banks or (made_for not in (None, chip) and x < banks)):
                needs, has = f"{x} DRAM banks", str(banks)
            elif not is_dram and (x > grid.x or y > grid.y):
                needs, has = f"a grid of {x}x{y} cores", f"{grid.x}x{grid.y}"
            else:
                continue
            other = made_for if made_for not in (None, chip) else "another chip"
            raise Stop("not_run", because("other_chip", other=other, needs=needs, chip=chip, has=has))


def _extents(value: Any, name: str = "", *, is_dram: bool = False) -> Iterator[tuple[bool, tuple[int, int]]]:
    """How many columns and rows each grid reaches, and whether they are DRAM's."""
    if isinstance(value, TensorSpec):
        yield from _extents(value.memory)
    elif isinstance(value, Config) and value.type == "CoreGrid":
        yield False, (value["x"], value["y"])
    elif isinstance(value, Config | dict):
        for field, item in value.items():
            yield from _extents(item, field, is_dram=value.get("buffer_type") == "DRAM")
    elif isinstance(value, list) and value:
        if name.endswith("grid_size") and len(value) == 2:
            yield False, (value[0], value[1])
        elif name in _RANGE_SETS and isinstance(value[0], list):
            yield is_dram, (max(it[2] for it in value) + 1, max(it[3] for it in value) + 1)
        else:
            for item in value:
                yield from _extents(item)

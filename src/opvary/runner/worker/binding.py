"""Calling a kernel function with an op's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from opvary.arithmetic.compute import Compute
from opvary.inputs.build import torch_value
from opvary.ops import Schema, schema_of
from opvary.ops.call import flat_outputs
from opvary.registry import Decline, Kernel, Meta
from opvary.runner.messages import Job, Operands
from opvary.runner.worker.decomposition import run_decomposed
from opvary.runner.worker.transfer import Transfer

# These say how torch stores a tensor, which the device decides for itself.
_STORAGE_KINDS = ("MemoryFormat", "Layout")
_signature = cache(inspect.signature)


def takes_settings(kernel: Kernel) -> bool:
    return kernel.function is not None and "compute_config" in _keywords(kernel.function)


def _keywords(function: Callable[..., Any]) -> list[str]:
    return [name for name, it in _signature(function).parameters.items() if it.kind == it.KEYWORD_ONLY]


@dataclass(frozen=True)
class Bound:
    """A job's operands, on the device."""

    placed: dict[str, Any]  # as the job's op names them
    args: dict[str, Any]  # as the kernel's op does
    meta: Meta
    destination: Any = None  # the one tensor that an in-place or `out` spelling writes


@dataclass(frozen=True)
class Invoker:
    kernels: dict[str, Kernel]
    transfer: Transfer
    compute: Compute | None

    def prepare(self, kernel: Kernel, job: Job, operands: Operands) -> Bound:
        called, specs = schema_of(job.op, job.schema), operands.specs
        is_own = kernel.op == job.op
        sources = {name: name for name in operands.args} if is_own else _sources(called, schema_of(kernel.op))
        layouts = {source: kernel.layout_of(name) for name, source in sources.items() if source}
        destination = None if is_own else _destination(called, operands)
        if destination and kernel.function and "output_tensor" in _keywords(kernel.function):
            layouts.setdefault(destination, "tile")
        placed = {
            name: self.transfer.place(operands.args[name], specs[name], it) for name, it in layouts.items()
        }
        args = {name: source and placed[source] for name, source in sources.items()}
        shapes = {name: it and _without_values(operands.args[it], specs[it]) for name, it in sources.items()}
        if "dtype" in args and "dtype" not in called.parameters:  # an `out` tensor stood for it
            args["dtype"] = shapes["dtype"] = operands.declared[0].dtype
        meta = Meta(kernel.op, shapes, operands.declared, self.transfer.device_dtype)
        return Bound(placed, args, meta, placed.get(destination or ""))

    def invoke(self, kernel: Kernel, args: dict[str, Any], meta: Meta, output_tensor: Any = None) -> Any:
        """`args` are all of the op's, in schema order. A function may leave out those at their defaults."""
        if kernel.function is None:
            return run_decomposed(self.kernels, self.transfer, self.invoke, args, meta)
        parameters = _signature(kernel.function).parameters.values()
        offered = {"device": self.transfer.device, "compute_config": self._config(), "meta": meta}
        offered["output_tensor"] = output_tensor
        keywords = {
            name: (args | offered)[name] for name in _keywords(kernel.function) if name in args | offered
        }
        names = [name for name in args if name not in keywords or name in offered]
        if not any(it.kind == it.VAR_POSITIONAL for it in parameters):
            room = sum(it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD) for it in parameters)
            names, left_over = names[:room], names[room:]
            if any(it.kind == it.VAR_KEYWORD for it in parameters):
                keywords = {name: args[name] for name in left_over} | keywords
            else:
                _check_unneeded(
                    schema_of(kernel.op), {name: args[name] for name in left_over}, "meta" in keywords
                )
        return kernel.function(*(args[name] for name in names), **keywords)

    def with_mutated(self, job: Job, args: dict[str, Any], returned: list[Any], count: int) -> list[Any]:
        """For a kernel of an in-place overload itself, what counts is the argument that it had to change."""
        parameters = schema_of(job.op, job.schema).parameters
        mutated = flat_outputs(
            [args[name] for name in args if parameters[name].mutated and args[name] is not None]
        )
        return returned[: max(count - len(mutated), 0)] + mutated if mutated else returned

    def _config(self) -> Any:
        if self.compute is None:
            return None
        ttnn = self.transfer.ttnn
        return ttnn.WormholeComputeKernelConfig(  # the one class for every chip
            math_fidelity=getattr(ttnn.MathFidelity, self.compute.fidelity),
            math_approx_mode=self.compute.approximate,
            fp32_dest_acc_en=self.compute.fp32_accumulate,
            packer_l1_acc=self.compute.packer_l1_accumulate,
        )


def _without_values(value: Any, spec: Any) -> Any:
    """Tensors reach the worker contiguous, so their strides are taken from the variation."""
    if isinstance(value, list):
        return [_without_values(*pair) for pair in zip(value, spec, strict=True)]
    if not isinstance(value, torch.Tensor):
        return value
    if spec.stride is None:
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return torch.empty_strided(value.shape, spec.stride, dtype=value.dtype, device="meta")


def _check_unneeded(schema: Schema, args: dict[str, Any], has_meta: bool) -> None:
    for name, value in args.items():
        parameter = schema.parameters[name]
        is_ignorable = parameter.is_placement or parameter.kind in _STORAGE_KINDS
        if is_ignorable or value is None or (has_meta and parameter.kind == "ScalarType"):
            continue
        if not isinstance(value, int | float | str | list | torch.dtype) or value != torch_value(
            parameter, parameter.default
        ):
            raise Decline(f"it does not take the argument {name!r}")


def _sources(called: Schema, own: Schema) -> dict[str, Any]:
    """For each parameter of a functional overload, its name in an in-place or `out` spelling, or None."""
    given = [name for name, it in called.parameters.items() if not (it.mutated and it.keyword_only)]
    renamed = iter(name for name in given if name not in own.parameters)
    return {name: name if name in given else next(renamed, None) for name in own.parameters}


def _destination(called: Schema, operands: Operands) -> str | None:
    """None where several tensors are written, or torch would first resize the one."""
    written = [name for name, it in called.parameters.items() if it.mutated]
    if len(written) != 1 or len(operands.declared) != 1:
        return None
    tensor = operands.args[written[0]]
    fits = isinstance(tensor, torch.Tensor) and tensor.shape == operands.declared[0].shape and tensor.numel()
    return written[0] if fits else None

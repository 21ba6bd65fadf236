"""Calling a kernel with an op's arguments, directly or through torch's decomposition of the op."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from inspect import Parameter, signature
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from opvary.data.tensor import TensorSpec
from opvary.inputs.build import torch_value
from opvary.kernel_api.registry import Decline, Kernel, Meta
from opvary.ops import Call, Schema, functional_form, schema_of
from opvary.ops.call import flat_outputs
from opvary.ops.compute import Compute
from opvary.runner.protocol import Job, JobOperands
from opvary.runner.worker.transfer import Transfer, Uploader

# Calls a kernel with its op's arguments.
Invoke = Callable[[Kernel, dict[str, Any], Meta], Any]
# These say how torch stores a tensor, which the device decides for itself.
_STORAGE_KINDS = ("MemoryFormat", "Layout")
_signature = cache(signature)


def run_decomposed(
    kernels: Mapping[str, Kernel], transfer: Transfer, invoke: Invoke, args: dict[str, Any], meta: Meta
) -> Any:
    """Trace torch's decomposition of the call, and run each op in it on that op's kernel."""
    module = _trace(kernels, meta)
    parts = [functional_form(str(node.target)) for node in module.graph.nodes if _is_op(node)]
    if meta.op in parts:
        raise Decline("torch has no decomposition of this call")
    if lacking := [op for op in dict.fromkeys(parts) if not _has_function(kernels, op)]:
        raise Decline(f"its decomposition needs a kernel for {', '.join(lacking)}")
    tensors = (leaf for leaf in tree_leaves(args) if isinstance(leaf, transfer.ttnn.Tensor))
    last_user = {used: node for node in module.graph.nodes for used in node.all_input_nodes}
    values: dict[Node, Any] = {}
    *steps, output = module.graph.nodes
    for node in steps:
        if node.op == "placeholder":
            values[node] = next(tensors)
        elif node.op == "get_attr":  # a constant that the decomposition spells out
            constant = getattr(module, str(node.target))
            spec = TensorSpec(tuple(constant.shape), str(constant.dtype).removeprefix("torch."))
            values[node] = transfer.upload(constant, spec, "tile")
        elif _is_op(node):
            values[node] = _run_part(kernels, transfer, invoke, node, values)
        else:  # picking one of several outputs
            values[node] = values[node.args[0]][node.args[1]]
        for used in node.all_input_nodes:
            if last_user[used] is node:  # its device memory is needed for what follows
                del values[used]
    return map_arg(output.args[0], values.__getitem__)


def _is_op(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def _has_function(kernels: Mapping[str, Kernel], op: str) -> bool:
    return op in kernels and kernels[op].function is not None


@cache
def _decomposition_rules() -> dict[Any, tuple[str, Callable[..., Any]]]:
    """Return each overload's functional form and its decomposition rule."""
    from torch._decomp import decomposition_table

    return {
        op: (functional_form(str(op)), rule)
        for op, rule in decomposition_table.items()
        # A composite op falls into ATen ops by itself, where its reference rule would end in prims.
        if isinstance(op, torch._ops.OpOverload)
        and not (rule.__module__.startswith("torch._refs") and op._can_decompose())
    }


def _trace(kernels: Mapping[str, Kernel], meta: Meta) -> GraphModule:
    """Trace the call into a graph of ops that have kernels, which mutates no tensor except its arguments."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    call = Call(schema_of(meta.op), meta.args)
    table = {
        op: rule for op, (form, rule) in _decomposition_rules().items() if not _has_function(kernels, form)
    }
    # Fake tensors on the CPU, not meta ones: rules choose by device, and their constants need values.
    with FakeTensorMode(allow_non_fake_inputs=True):
        inputs = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in call.tensors()]

    def run(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        return flat_outputs(call.with_tensors(lambda _: next(given)).run())

    try:
        module = make_fx(run, table, "fake")(*inputs)
        if any(_is_op(node) and node.target._schema.is_mutable for node in module.graph.nodes):
            module = make_fx(torch.func.functionalize(module), table, "fake")(*inputs)
    except Exception as error:  # such as a rule that needs values
        reason = str(error).strip().partition("\n")[0]
        raise Decline(f"torch cannot decompose this call: {type(error).__name__}: {reason}") from None
    module.graph.eliminate_dead_code()
    return module


def _run_part(
    kernels: Mapping[str, Kernel], transfer: Transfer, invoke: Invoke, node: Any, values: dict[Node, Any]
) -> Any:
    """Run one op of a decomposition on its kernel. `values` holds the results of the earlier nodes."""
    ttnn, kernel = transfer.ttnn, kernels[functional_form(str(node.target))]
    parameters = schema_of(kernel.op).parameters
    given = {name: torch_value(parameter, parameter.default) for name, parameter in parameters.items()}
    given |= dict(zip(parameters, node.args, strict=False)) | node.kwargs

    def in_layout(part: Node, layout: str) -> Any:
        tensor, wanted = values[part], ttnn.TILE_LAYOUT if layout == "tile" else ttnn.ROW_MAJOR_LAYOUT
        tensor = tensor if tensor.layout == wanted else ttnn.to_layout(tensor, wanted)
        return ttnn.from_device(tensor) if layout == "host" else tensor

    def map_nodes(value: Any, convert: Callable[..., Any], *more: Any) -> Any:
        if isinstance(value, list | tuple):
            return [map_nodes(item, convert, *more) for item in value]
        return convert(value, *more) if isinstance(value, Node) else value

    args = {name: map_nodes(value, in_layout, kernel.layout_of(name)) for name, value in given.items()}
    shapes = {name: map_nodes(value, _meta_outputs) for name, value in given.items()}
    meta = Meta(kernel.op, shapes, flat_outputs(_meta_outputs(node)), transfer.device_dtype)
    result = invoke(kernel, args, meta)
    if node.target is torch.ops.aten.copy_.default:  # the op's last step: writing back into an argument
        return ttnn.copy(ttnn.to_layout(result, values[node.args[0]].layout), values[node.args[0]])
    return result


def _meta_outputs(node: Node) -> Any:
    """Return a node's outputs as meta tensors."""
    return tree_map_only(
        torch.Tensor,
        lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"),
        node.meta["val"],
    )


def takes_settings(kernel: Kernel) -> bool:
    """Return whether the kernel accepts compute settings."""
    return kernel.function is not None and "compute_config" in _keyword_only_names(kernel.function)


def _keyword_only_names(function: Callable[..., Any]) -> list[str]:
    parameters = _signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind == Parameter.KEYWORD_ONLY]


@dataclass(frozen=True)
class BoundOperands:
    """A job's operands, on the device."""

    placed: dict[str, Any]  # as the job's op names them
    args: dict[str, Any]  # as the kernel's op does
    meta: Meta
    destination: Any = None  # the one tensor that an in-place or `out` variant writes


@dataclass(frozen=True)
class Invoker:
    """Uploads a job's operands and calls kernels with them."""

    kernels: dict[str, Kernel]
    transfer: Transfer
    compute: Compute | None

    def prepare(self, kernel: Kernel, job: Job, uploader: Uploader) -> BoundOperands:
        """Upload the operands in the layouts that the kernel asks for, and name them as its op does."""
        operands = job.operands
        called, specs = schema_of(job.op, job.schema), operands.specs
        is_same_overload = kernel.op == job.op
        if is_same_overload:
            sources = {name: name for name in operands.args}
        else:
            sources = _argument_sources(called, schema_of(kernel.op))
        layouts = {source: kernel.layout_of(name) for name, source in sources.items() if source}
        destination = None if is_same_overload else _destination_argument(called, operands)
        if destination and kernel.function and "output_tensor" in _keyword_only_names(kernel.function):
            layouts.setdefault(destination, "tile")
        placed = {
            name: uploader.place(name, operands.args[name], specs[name], layout)
            for name, layout in layouts.items()
        }
        args, shapes = dict.fromkeys(sources), dict.fromkeys(sources)
        for name, source in sources.items():
            if source:
                args[name] = placed[source]
                shapes[name] = _without_values(operands.args[source], specs[source])
        if "dtype" in args and "dtype" not in called.parameters:  # the `out` tensor implied it
            args["dtype"] = shapes["dtype"] = operands.declared[0].dtype
        meta = Meta(kernel.op, shapes, operands.declared, self.transfer.device_dtype)
        return BoundOperands(placed, args, meta, placed.get(destination or ""))

    def invoke(self, kernel: Kernel, args: dict[str, Any], meta: Meta, output_tensor: Any = None) -> Any:
        """Call the kernel with `args`, which holds all of the op's arguments in schema order.

        A kernel's signature may omit the arguments that are at their defaults.
        """
        if kernel.function is None:
            return run_decomposed(self.kernels, self.transfer, self.invoke, args, meta)
        kinds = [parameter.kind for parameter in _signature(kernel.function).parameters.values()]
        offered = {"device": self.transfer.device, "compute_config": self._compute_config(), "meta": meta}
        offered["output_tensor"] = output_tensor
        keywords = {
            name: (args | offered)[name]
            for name in _keyword_only_names(kernel.function)
            if name in args | offered
        }
        names = [name for name in args if name not in keywords or name in offered]
        if Parameter.VAR_POSITIONAL not in kinds:
            positional_count = kinds.count(Parameter.POSITIONAL_ONLY) + kinds.count(
                Parameter.POSITIONAL_OR_KEYWORD
            )
            names, left_over = names[:positional_count], names[positional_count:]
            if Parameter.VAR_KEYWORD in kinds:
                keywords = {name: args[name] for name in left_over} | keywords
            else:
                _check_omitted_arguments(
                    schema_of(kernel.op), {name: args[name] for name in left_over}, "meta" in keywords
                )
        return kernel.function(*(args[name] for name in names), **keywords)

    def with_mutated(self, job: Job, args: dict[str, Any], returned: list[Any], count: int) -> list[Any]:
        """Return the outputs of an in-place overload's own kernel: the mutated arguments replace the last ones."""
        parameters = schema_of(job.op, job.schema).parameters
        mutated = flat_outputs(
            [args[name] for name in args if parameters[name].mutated and args[name] is not None]
        )
        return returned[: max(count - len(mutated), 0)] + mutated if mutated else returned

    def _compute_config(self) -> Any:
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
    """Replace tensors with meta tensors. They reach the worker contiguous, so strides come from the variation."""
    if isinstance(value, list):
        return [_without_values(*pair) for pair in zip(value, spec, strict=True)]
    if not isinstance(value, torch.Tensor):
        return value
    if spec.stride is None:
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return torch.empty_strided(value.shape, spec.stride, dtype=value.dtype, device="meta")


def _check_omitted_arguments(schema: Schema, args: dict[str, Any], has_meta: bool) -> None:
    """Raise `Decline` if an argument that the kernel does not take could affect the result."""
    for name, value in args.items():
        parameter = schema.parameters[name]
        is_ignorable = parameter.is_placement or parameter.kind in _STORAGE_KINDS
        if is_ignorable or value is None or (has_meta and parameter.kind == "ScalarType"):
            continue
        if not isinstance(value, int | float | str | list | torch.dtype) or value != torch_value(
            parameter, parameter.default
        ):
            raise Decline(f"it does not take the argument {name!r}")


def _argument_sources(called: Schema, functional: Schema) -> dict[str, Any]:
    """Map each parameter of a functional overload to its name in the in-place or `out` variant, or to None."""
    given = [
        name
        for name, parameter in called.parameters.items()
        if not (parameter.mutated and parameter.keyword_only)
    ]
    renamed = iter(name for name in given if name not in functional.parameters)
    return {name: name if name in given else next(renamed, None) for name in functional.parameters}


def _destination_argument(called: Schema, operands: JobOperands) -> str | None:
    """Return the name of the written argument, or None if there are several or torch would resize it."""
    written = [name for name, parameter in called.parameters.items() if parameter.mutated]
    if len(written) != 1 or len(operands.declared) != 1:
        return None
    tensor = operands.args[written[0]]
    fits = isinstance(tensor, torch.Tensor) and tensor.shape == operands.declared[0].shape and tensor.numel()
    return written[0] if fits else None

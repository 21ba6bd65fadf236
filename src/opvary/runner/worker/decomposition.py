"""Running an op that ttnn lacks through torch's decomposition of it, on the kernels of its parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from opvary.inputs.build import torch_value
from opvary.ops import Call, functional_form, schema_of
from opvary.ops.call import flat_outputs
from opvary.registry import Decline, Kernel, Meta
from opvary.runner.worker.transfer import Transfer
from opvary.variation import TensorSpec

# Calls a kernel with its op's arguments.
Invoke = Callable[[Kernel, dict[str, Any], Meta], Any]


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
def _rules() -> dict[Any, tuple[str, Callable[..., Any]]]:
    """Each overload's functional form and decomposition."""
    from torch._decomp import decomposition_table

    return {
        op: (functional_form(str(op)), rule)
        for op, rule in decomposition_table.items()
        # A composite op falls into ATen ops by itself, where its reference rule would end in prims.
        if isinstance(op, torch._ops.OpOverload)
        and not (rule.__module__.startswith("torch._refs") and op._can_decompose())
    }


def _trace(kernels: Mapping[str, Kernel], meta: Meta) -> GraphModule:
    """The call as a graph that stops at ops with kernels, and changes no tensor but its arguments."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    call = Call(schema_of(meta.op), meta.args)
    table = {op: rule for op, (form, rule) in _rules().items() if not _has_function(kernels, form)}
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
    ttnn, kernel = transfer.ttnn, kernels[functional_form(str(node.target))]
    parameters = schema_of(kernel.op).parameters
    given = {name: torch_value(it, it.default) for name, it in parameters.items()}
    given |= dict(zip(parameters, node.args, strict=False)) | node.kwargs

    def arranged(part: Node, layout: str) -> Any:
        tensor, wanted = values[part], ttnn.TILE_LAYOUT if layout == "tile" else ttnn.ROW_MAJOR_LAYOUT
        tensor = tensor if tensor.layout == wanted else ttnn.to_layout(tensor, wanted)
        return ttnn.from_device(tensor) if layout == "host" else tensor

    def mapped(value: Any, convert: Callable[..., Any], *more: Any) -> Any:
        if isinstance(value, list | tuple):
            return [mapped(item, convert, *more) for item in value]
        return convert(value, *more) if isinstance(value, Node) else value

    args = {name: mapped(value, arranged, kernel.layout_of(name)) for name, value in given.items()}
    shapes = {name: mapped(value, _described) for name, value in given.items()}
    meta = Meta(kernel.op, shapes, flat_outputs(_described(node)), transfer.device_dtype)
    result = invoke(kernel, args, meta)
    if node.target is torch.ops.aten.copy_.default:  # the op's last step: writing back into an argument
        return ttnn.copy(ttnn.to_layout(result, values[node.args[0]].layout), values[node.args[0]])
    return result


def _described(node: Node) -> Any:
    return tree_map_only(
        torch.Tensor, lambda it: torch.empty(it.shape, dtype=it.dtype, device="meta"), node.meta["val"]
    )

"""Running an op that ttnn lacks through torch's decomposition of it, on the kernels of its parts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves

from opvary.catalog import Call, schema_of
from opvary.catalog.call import flat_outputs
from opvary.inputs.build import torch_value
from opvary.registry import Decline, Kernel, Meta

if TYPE_CHECKING:
    from opvary.runner.worker.binding import Invoker


def run_decomposed(invoker: Invoker, args: dict[str, Any], meta: Meta) -> Any:
    graph = _trace(invoker.kernels, meta)
    tensors = (leaf for leaf in tree_leaves(args) if isinstance(leaf, invoker.transfer.ttnn.Tensor))
    values: dict[torch.fx.Node, Any] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = next(tensors)
        elif node.op == "output":
            return torch.fx.map_arg(node.args[0], values.__getitem__)
        elif isinstance(node.target, torch._ops.OpOverload):
            values[node] = _run_part(invoker, node, values)
        elif node.op == "call_function":  # picking one of several outputs
            values[node] = node.target(*torch.fx.map_arg(node.args, values.__getitem__))
        else:
            raise Decline("its decomposition needs a constant tensor")


def _trace(kernels: Mapping[str, Kernel], meta: Meta) -> Any:
    from torch._decomp import decomposition_table
    from torch.fx.experimental.proxy_tensor import make_fx

    call = Call(schema_of(meta.op), meta.args)

    def run(*tensors: torch.Tensor) -> Any:
        given: Iterator[torch.Tensor] = iter(tensors)
        return flat_outputs(call.with_tensors(lambda _: next(given)).run())

    table = {op: rule for op, rule in decomposition_table.items() if not _has_function(kernels, str(op))}
    traced = make_fx(run, table)(*call.tensors())
    pure = make_fx(torch.func.functionalize(traced), table)(*call.tensors())
    pure.graph.eliminate_dead_code()
    return pure.graph


def _has_function(kernels: Mapping[str, Kernel], op: str) -> bool:
    return op in kernels and kernels[op].function is not None


def _run_part(invoker: Invoker, node: Any, values: dict[Any, Any]) -> Any:
    op, ttnn = str(node.target), invoker.transfer.ttnn
    if not _has_function(invoker.kernels, op):
        raise Decline(f"its decomposition needs {op}, which has no kernel")
    kernel, parameters = invoker.kernels[op], schema_of(op).parameters
    given = {name: torch_value(it, it.default) for name, it in parameters.items()}
    given |= dict(zip(parameters, node.args, strict=False)) | node.kwargs

    def arranged(part: Any, layout: str) -> Any:
        tensor = ttnn.to_layout(values[part], ttnn.TILE_LAYOUT if layout == "tile" else ttnn.ROW_MAJOR_LAYOUT)
        return ttnn.from_device(tensor) if layout == "host" else tensor

    def mapped(value: Any, convert: Any, *more: Any) -> Any:
        if isinstance(value, list | tuple):
            return [mapped(item, convert, *more) for item in value]
        return convert(value, *more) if isinstance(value, torch.fx.Node) else value

    args = {name: mapped(value, arranged, kernel.layout_of(name)) for name, value in given.items()}
    shapes = {name: mapped(value, lambda part: part.meta["val"]) for name, value in given.items()}
    meta = Meta(op, shapes, flat_outputs(node.meta["val"]), invoker.transfer.device_dtype)
    return invoker.invoke(kernel, args, meta)

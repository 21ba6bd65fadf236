"""An op with real arguments, and running its reference on them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import zip_longest
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from opvary.data.reason import Reason, make_reason
from opvary.data.tensor import Config, InvalidVariation
from opvary.ops.mesh import MeshOperands
from opvary.ops.placement import OUTPUT_NAMES
from opvary.ops.record import Op
from opvary.ops.schemas import Schema, find_op
from opvary.ops.table import record_of
from opvary.ttnn_api.releases import unknown_to_references


class Unjudged(Exception):
    """Raised by a reference that does not understand an argument. The outcome is `unjudged`."""

    def __init__(self, argument: str, why: str = "") -> None:
        super().__init__(argument, why)
        self.reason: Reason = make_reason("not_understood", argument=argument + (f" ({why})" if why else ""))


class NoReference(Unjudged):
    """Raised for a ttnn op that has no reference."""

    def __init__(self, op: str) -> None:
        self.reason = make_reason("no_reference", op=op)


class RandomReference(Unjudged):
    """Raised for a call that draws random numbers, though its record gives no distribution to test."""

    def __init__(self, op: str) -> None:
        self.reason = make_reason("random_reference", op=op)


@dataclass(frozen=True)
class Call:
    """An op with all its arguments as torch takes them, in schema order."""

    schema: Schema
    args: dict[str, Any]  # on a mesh, those of one chip
    mesh: MeshOperands | None = None

    @property
    def record(self) -> Op:
        return record_of(self.schema.op)

    @property
    def specs(self) -> dict[str, Any]:
        """The arguments as the variation has them, with each tensor's real dtype, layout and memory."""
        return self.schema.specs

    @property
    def mesh_operands(self) -> MeshOperands:
        """The operands of every chip. Without a mesh, a collective works on one chip alone."""
        return self.mesh or MeshOperands((1, 1), (self.args,))

    @property
    def written(self) -> list[str]:
        """The arguments whose tensors the op writes."""
        return [
            name
            for name, parameter in self.schema.parameters.items()
            if (parameter.mutated or name in self.record.mutates) and self.args[name] is not None
        ]

    def run(self) -> Any:
        """Call torch, or a ttnn call's reference. An in-place op of torch's changes `args`."""
        if not self.record.torch_is_reference:
            return _run_reference(self)
        overload = find_op(self.schema.op)
        if overload is None:
            raise InvalidVariation(
                f"{self.schema.op} is not defined; name the module or file that does so with --load"
            )
        keywords = {name for name, parameter in self.schema.parameters.items() if parameter.keyword_only}
        positional = [value for name, value in self.args.items() if name not in keywords]
        try:
            return overload(*positional, **{name: self.args[name] for name in keywords})
        except RuntimeError as error:
            # Before torch 2.14, group norm refuses strides that a capture with 2.14 records.
            if "X.is_contiguous" not in str(error) or all(
                tensor.is_contiguous() for tensor in self.tensors()
            ):
                raise
            return self.with_tensors(torch.Tensor.contiguous).run()

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in tree_leaves(self.args) if isinstance(leaf, torch.Tensor)]

    def with_tensors(self, convert: Any) -> Call:
        """Return the same call with `convert` applied to each tensor."""
        if self.mesh:
            return replace(self, mesh=self.mesh.with_tensors(convert)).on_chip(self.mesh.chip)
        return Call(self.schema, tree_map_only(torch.Tensor, convert, self.args))

    def on_chip(self, chip: int) -> Call:
        """Return a call on a mesh as this chip sees it."""
        assert self.mesh is not None
        return Call(self.schema, self.mesh.args[chip], replace(self.mesh, chip=chip))

    def on_each_chip(self) -> list[Call]:
        """Return the call of each chip. Only that of a collective keeps the other chips' operands."""
        if self.mesh is None:
            return [self]
        calls = map(self.on_chip, range(len(self.mesh.args)))
        return [call if self.record.is_collective else replace(call, mesh=None) for call in calls]

    def with_chips(self, calls: Sequence[Call]) -> Call:
        """Return the call with the arguments of these calls, one for each chip."""
        if self.mesh is None:
            return calls[0]
        return replace(self, mesh=replace(self.mesh, args=tuple(call.args for call in calls))).on_chip(0)

    def device_args(self) -> dict[str, Any]:
        """Return the arguments to upload. On a mesh, each tensor is stacked by chip."""
        return self.mesh.stacked() if self.mesh else self.args

    def outputs(self) -> list[torch.Tensor | None]:
        """Run the call without changing `args`. Return its results, then any other arguments that it wrote."""
        if not self.record.torch_is_reference:
            return flat_outputs(self.run())
        mutated = [name for name, parameter in self.schema.parameters.items() if parameter.mutated]
        copies = {name: tree_map_only(torch.Tensor, torch.clone, self.args[name]) for name in mutated}
        returned = flat_outputs(Call(self.schema, self.args | copies).run())
        changed = [leaf for leaf in flat_outputs(list(copies.values())) if leaf is not None]
        outputs = returned + [leaf for leaf in changed if not any(leaf is other for other in returned)]
        return [as_tensor(leaf) if isinstance(leaf, int | float) else leaf for leaf in outputs]


@cache
def _reference_parameters(reference: Callable[..., Any]) -> tuple[list[str], bool]:
    """Return the names that a reference takes, and whether it takes all others too."""
    parameters = inspect.signature(reference).parameters.values()
    names = [
        param.name for param in parameters if param.kind not in (param.VAR_POSITIONAL, param.VAR_KEYWORD)
    ]
    return names, any(param.kind == param.VAR_KEYWORD for param in parameters)


def _run_reference(call: Call) -> Any:
    """Call a ttnn op's reference. Raises `Unjudged` for an argument that it neither takes nor may ignore."""
    record, parameters = call.record, call.schema.parameters
    reference: Any = record.reference
    if reference is None:
        raise NoReference(call.schema.op)
    names, takes_all = _reference_parameters(reference)
    # A collective reads its input from `mesh`. It names any further tensor, as other references do.
    from_mesh = list(parameters)[:1] if record.is_collective else []
    for name, value in call.specs.items():
        is_understood = takes_all or name in (
            *names,
            *from_mesh,
            *record.ignores,
            *OUTPUT_NAMES.union(record.results).intersection(call.written),
        )
        if value != parameters[name].default and not is_understood:
            raise Unjudged(name)
        if isinstance(value, Config | str | list) and (
            unknown := unknown_to_references(call.schema.op, name, value)
        ):
            raise Unjudged(name, f"its {unknown} is new")
    offered = call.args | {"specs": call.specs}
    if record.is_collective:
        offered["mesh"] = call.mesh_operands
    keywords = {name: offered[name] for name in names if name in offered}
    returned = reference(**(call.args | keywords if takes_all else keywords))
    return _in_judged_order(call, returned) if record.results else returned


def _in_judged_order(call: Call, returned: Any) -> list[Any]:
    """Order the results of a reference as `judged_outputs` orders the device's."""
    results = [returned] if isinstance(returned, torch.Tensor) else returned
    by_name = dict(zip(call.record.results, results, strict=False))

    def written_value(name: str) -> Any:
        value, given = by_name.get(name), call.args[name]
        return value.to(given.dtype) if isinstance(value, torch.Tensor) else value

    return judged_outputs(call.record, {name: written_value(name) for name in call.written}, results)


def judged_outputs(
    record: Op, written: Mapping[str, Any], returned: Any, tensor_type: Any = torch.Tensor
) -> list[Any]:
    """Return the outputs of a ttnn call: the arguments that it wrote, then the other tensors that it returned.

    `written` holds those arguments by name. Unless the record says which results they stand for, they stand for
    the first ones.
    """
    arguments = flat_outputs(list(written.values()))
    if not record.results:
        tensors = [output for output in flat_outputs(returned) if isinstance(output, tensor_type)]
        return arguments + tensors[len(arguments) :]
    results = returned if isinstance(returned, tuple | list) else [returned]
    named = zip_longest(record.results, results)
    return arguments + [
        output for name, output in named if name not in written and isinstance(output, tensor_type)
    ]


def flat_outputs(returned: Any) -> list[Any]:
    """Flatten an op's result, or its nested results, into a list."""
    if not isinstance(returned, tuple | list):
        return [] if returned is None else [returned]
    return [leaf for item in returned for leaf in (flat_outputs(item) if item is not None else [None])]


def as_tensor(number: float) -> torch.Tensor:
    return torch.tensor(number, dtype=torch.float32 if isinstance(number, float) else None)

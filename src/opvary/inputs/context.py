"""The contexts in which a variation is probed: dirty padding, aliased operands and neighbouring calls.

They follow from the op's record and the call's arguments alone. Nothing here runs a case.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from typing import Any, NamedTuple

from opvary.data.tensor import (
    FLOAT_DTYPES,
    TILE,
    InvalidVariation,
    Number,
    TensorSpec,
    Values,
    reshaped,
)
from opvary.data.variation import (
    MAX_PRELUDE,
    EarlierCall,
    Variation,
    aliases_in,
    named_tensors,
    tensors_in,
    with_operands,
)
from opvary.inputs import mutator
from opvary.inputs.build import build_meta
from opvary.inputs.mutator import Mutation
from opvary.inputs.resizing import (
    Size,
    free_sizes,
    has_fixed_sizes,
    is_program_config,
    meta_outputs,
    refit,
    small_copy,
    validated,
    without_placement,
)
from opvary.inputs.slots import operands, with_sizes
from opvary.ops import canonical, differing_arguments, is_defined, record_of, schema_for, schema_of

# Infinities show the most, so they come first. A finite value tells a milder trigger from them.
PADDING_VALUES: tuple[Number, ...] = ("inf", "-inf", 16384)
# In place of an infinity. It is odd, so that no sum of a tile of them wraps around to zero.
_INTEGER_PADDING = {"inf": 1_000_003, "-inf": -1_000_003}
_UNSIGNED_PADDING = {"bool": 1, "uint8": 255, "uint16": 255, "uint32": 255}
_ELEMENTWISE_KINDS = ("basic", "function", "activation")
_BROADCASTING_KINDS = (*_ELEMENTWISE_KINDS, "exact", "fill", "product", "attention")
# Limits on the neighbours of one call.
_MAX_SIZES, _MAX_OPERANDS, _MAX_VALUES, _MAX_PAIRS, _MAX_OTHER_OPS = 6, 4, 2, 4, 8
_TRACEABLE_VALUES = (
    Values("normal", (0, 1024)),
    Values("fill", (0,)),
    Values("choice", ("inf", 1, 2, 3)),
    Values("uniform", (0.5, 2)),
)


class Neighbour(NamedTuple):
    """A valid call that differs from another in one thing."""

    variation: Variation
    argument: str | None = None  # the argument that differs, unless a tensor does


# Padding


def paddable_operands(variation: Variation) -> list[str]:
    """Return the operands that may have tile padding, in which any value must be harmless."""
    record, specs = record_of(variation.op), schema_for(variation).specs
    names = []
    for operand, tensor in operands(variation).items():
        height, width = (1, 1, *tensor.shape)[-2:]
        if not (height % TILE or width % TILE) or not tensor.numel or tensor.padding is not None:
            continue
        if tensor.layout == "row_major" or tensor.memory == "host" or tensor.tile or tensor.padded_shape:
            continue
        if tensor.dtype not in FLOAT_DTYPES and tensor.dtype != "bool":
            # A wild index could make the device write anywhere.
            rule = record.suitable_values(operand.argument, operand.position or 0, tensor, specs)
            if rule or record.may_hold_indices(operand.argument):
                continue
        names.append(str(operand))
    return names


def with_padding(specs: dict[str, Any], names: Collection[str], value: Number) -> dict[str, Any]:
    """Return the arguments with `value`, or the nearest that suits its dtype, in these operands' padding."""

    def padded(tensor: TensorSpec) -> TensorSpec:
        if tensor.dtype in FLOAT_DTYPES:
            return replace(tensor, padding=value)
        return replace(
            tensor, padding=_UNSIGNED_PADDING.get(tensor.dtype, _INTEGER_PADDING.get(str(value), value))
        )

    tensors = named_tensors(specs)
    wanted = {tensors[name].same_as or name for name in names}
    return with_operands(
        specs,
        {name: padded(tensor) for name, tensor in tensors.items() if (tensor.same_as or name) in wanted},
    )


def alone(variation: Variation) -> Variation:
    """Return the variation without earlier calls and with clean padding."""
    tensors = {name: replace(tensor, padding=None) for name, tensor in named_tensors(variation.args).items()}
    args = with_operands(variation.args, tensors)
    return Variation(
        variation.op, args, schema=variation.schema, settings=variation.settings, device=variation.device
    )


# Earlier calls


def after(variation: Variation, earlier: list[tuple[Variation, bool]]) -> Variation:
    """Return the variation after these calls. With each comes whether its buffers are used again."""
    if all(call.op == variation.op for call, _ in earlier):
        prelude = (
            EarlierCall(differing_arguments(call, variation), reused=reused) for call, reused in earlier
        )
        with suppress(InvalidVariation):  # they may use different overloads
            return canonical(replace(variation, prelude=tuple(prelude)))
    in_full = (EarlierCall(call.args, call.op, schema=call.schema, reused=reused) for call, reused in earlier)
    return replace(variation, prelude=tuple(in_full))


# Aliasing


def may_be_aliased(variation: Variation) -> bool:
    """Return whether any two operands have one shape, without which `aliased_calls` gives nothing."""
    shapes = [tensor.shape for tensor in tensors_in(variation.args)]
    return len(set(shapes)) < len(shapes)


def aliased_calls(variation: Variation) -> list[Variation]:
    """Return the call with one tensor for two operands, for each pair that allows it, or else with none shared."""
    tensors = named_tensors(variation.args)
    if aliases := aliases_in(variation.args):
        changes = [{name: replace(tensors[name], same_as=None) for name in aliases}]
    else:
        pairs = islice(_interchangeable_operands(variation), _MAX_PAIRS)
        changes = [{second: replace(tensors[first], same_as=first)} for first, second in pairs]
    calls = (validated(replace(variation, args=with_operands(variation.args, change))) for change in changes)
    return [call for call in calls if call]


def _interchangeable_operands(variation: Variation) -> Iterator[tuple[str, str]]:
    """Yield the pairs of operands that have one format and accept the same values."""
    record, call = record_of(variation.op), build_meta(variation)
    changed = {*call.written, *record.updates(call.args), *record.consumes(call.args)}
    # torch lets an elementwise op write over its own input. ttnn does not promise that.
    if record.torch_is_reference and (record.pointwise or record.kind in _ELEMENTWISE_KINDS):
        changed = set()
    formats = {
        str(operand): (
            replace(tensor, observed=None),
            record.suitable_values(operand.argument, operand.position or 0, tensor, call.specs),
        )
        for operand, tensor in operands(variation).items()
        if tensor.numel and operand.argument not in changed
    }
    return (pair for pair in combinations(formats, 2) if formats[pair[0]] == formats[pair[1]])


# Small copies, and torch's `out` tensors


def shrunken(variation: Variation) -> Variation | None:
    """Return a copy of a few whole tiles, which many variations share. It depends on this one alone."""
    copy = small_copy(_with_empty_outputs(variation), aligned=True)
    return copy and _with_fitted_outputs(copy)


def _out_tensors(variation: Variation) -> dict[str, TensorSpec]:
    """Return the `out` tensors of a torch op. `refit` looks after those of a ttnn call."""
    if not record_of(variation.op).torch_is_reference:
        return {}
    parameters = schema_of(variation.op, variation.schema).parameters
    return {
        name: value
        for name, value in variation.args.items()
        if isinstance(value, TensorSpec) and parameters[name].mutated and parameters[name].keyword_only
    }


def _with_empty_outputs(variation: Variation) -> Variation:
    """Empty the `out` tensors. torch then gives them any shape, without printing a warning."""
    empty = {name: TensorSpec((0,), tensor.dtype) for name, tensor in _out_tensors(variation).items()}
    return replace(variation, args=variation.args | empty)


def _with_fitted_outputs(variation: Variation) -> Variation:
    tensors = _out_tensors(variation)
    outputs = meta_outputs(variation) if tensors else []
    fitted = {
        name: reshaped(tensor, tuple(output.shape))
        for (name, tensor), output in zip(tensors.items(), outputs, strict=False)
    }
    return replace(variation, args=variation.args | fitted)


# Neighbours


def neighbouring_calls(variation: Variation) -> list[Neighbour]:
    """Return valid calls that each differ from this one in one thing that a cache key might omit."""
    own, variation = variation, _with_empty_outputs(variation)
    sizes = free_sizes(without_placement(variation) if has_fixed_sizes(variation) else variation)[:_MAX_SIZES]
    groups = [
        *_size_groups(variation, sizes),
        *_argument_groups(variation),
        *_operand_groups(variation, sizes),
        *_format_groups(variation),
    ]
    neighbours: dict[str, Neighbour] = {}
    for group in groups:
        valid = filter(
            None, (_neighbour(own, mutation.apply(variation), mutation) for mutation in group.mutations)
        )
        for neighbour in islice(valid, group.limit):
            neighbours.setdefault(neighbour.variation.id, neighbour)
    return list(neighbours.values())


def calls_with_other_values(variation: Variation) -> list[Variation]:
    """Return the call on values whose traces would show in a later call, such as infinities left in a scratch."""
    free = mutator.free_operands(variation, elementwise=False)
    floats = [operand for operand, tensor in free.items() if tensor.dtype in FLOAT_DTYPES]
    mutations = [
        mutator.set_values(str(values), dict.fromkeys(floats, values)) for values in _TRACEABLE_VALUES
    ]
    return list(mutator.apply_each(variation, mutations))


def calls_that_fill_a_cache(variation: Variation) -> Iterator[list[Variation]]:
    """Yield series of calls that overflow a small cache. Each series steps one scalar argument, or one size."""
    if any(map(is_program_config, variation.args.values())):
        return
    schema, steps = schema_for(variation), range(1, MAX_PRELUDE)
    choices, variation = record_of(variation.op).choices, _with_empty_outputs(variation)
    series = [
        [mutator.set_argument(name, value + step) for step in steps]
        for name, value in schema.specs.items()
        if type(value) in (int, float)
        and not (name in choices or name.startswith(("dim", "axis")) or schema.parameters[name].is_placement)
    ]
    if not has_fixed_sizes(variation) and (sizes := free_sizes(variation)):
        size = sizes[-1]
        series.append([mutator.set_sizes({size: size.of(variation) + step}) for step in steps])
    for mutations in series:
        if calls := list(map(_with_fitted_outputs, mutator.apply_each(variation, mutations))):
            yield calls


def calls_of_other_ops(variation: Variation, ops: Iterable[str]) -> list[Variation]:
    """Return the call's arguments as a call of each of the first few of these ops that accept them."""

    def as_call_of(op: str) -> Variation | None:
        parameters = schema_of(op).parameters
        args = {name: value for name, value in variation.args.items() if name in parameters}
        return validated(replace(variation, op=op, schema=None, args=args))

    others = (op for op in ops if op != variation.op and is_defined(op))
    return list(islice(filter(None, map(as_call_of, others)), _MAX_OTHER_OPS))


class _Group(NamedTuple):
    """Mutations of which the first `limit` that give a valid call are used."""

    mutations: list[Mutation]
    limit: int = 1


def _neighbour(own: Variation, changed: Variation | None, mutation: Mutation) -> Neighbour | None:
    case = changed and validated(changed)
    if case is None or (case := _with_fitted_outputs(case)).args == own.args:
        return None
    return Neighbour(case, mutation.subject if mutation.kind == "argument" else None)


def _size_groups(variation: Variation, sizes: list[Size]) -> Iterator[_Group]:
    """Make each size larger, smaller and different within its tile, and exchange two sizes."""
    if any(map(is_program_config, variation.args.values())):  # with other sizes it may hang the device
        return

    def set_sizes(changes: dict[Size, int]) -> Mutation:
        wanted = {slot: value for size, value in changes.items() for slot in size.slots}

        def apply(base: Variation) -> Variation:
            changed = with_sizes(base, wanted)
            return changed if has_fixed_sizes(base) else refit(base, changed)

        return replace(mutator.set_sizes(changes), apply=apply)

    values = {size: size.of(variation) for size in sizes}
    for size, value in values.items():
        choices = [(value + TILE, 2 * value) if size.is_tiled else (2 * value, value + 1), (value // 2,)]
        if size.is_tiled:
            choices.append((value + 1, value + 2) if value % TILE == 1 else (value - 1, value - 2))
        for others in choices:
            yield _Group([set_sizes({size: other}) for other in others if other > 0])
    pairs = [
        (first, second)
        for first, second in combinations(reversed(sizes), 2)
        if values[first] != values[second]
    ]
    yield _Group(
        [set_sizes({first: values[second], second: values[first]}) for first, second in pairs], _MAX_VALUES
    )


def _argument_groups(variation: Variation) -> Iterator[_Group]:
    """Change each argument that is no tensor. Then change some so that the outputs keep their shapes."""
    schema = schema_for(variation)
    for name, others in mutator.alternatives(variation).items():
        is_choice = name in record_of(variation.op).choices or isinstance(schema.specs[name], str)
        limit = 2 * _MAX_VALUES if is_choice or name.startswith(("dim", "axis")) else _MAX_VALUES
        yield _Group([mutator.set_argument(name, other) for other in others if other is not None], limit)
        if None in others:
            yield _Group([mutator.set_argument(name, None)])
    integers = {}
    for name, value in schema.specs.items():
        if schema.parameters[name].is_placement or name in record_of(variation.op).choices:
            continue
        items = value if isinstance(value, list) else [value]
        if value and schema.parameters[name].kind in ("float", "Scalar") and type(value) in (int, float):
            # A key may hold only the scalar's whole part, or its magnitude.
            yield _Group([mutator.set_argument(name, other) for other in (value * 1.25, -value)], 2)
        elif isinstance(value, list) and {type(item) for item in items} == {bool}:
            flipped = (
                [item != (place == flip) for place, item in enumerate(items)] for flip in range(len(items))
            )
            yield _Group([mutator.set_argument(name, other) for other in flipped], len(items))
        if {type(item) for item in items} == {int} and not name.startswith(("dim", "axis")):
            integers[name] = value
    yield from _shape_preserving_groups(variation, integers)


def _shape_preserving_groups(variation: Variation, integers: dict[str, Any]) -> Iterator[_Group]:
    """A key often holds the output's shape, which hides any change that alters it. So move a window instead."""

    def shapes(call: Variation) -> list[Any]:
        return [output.shape for output in meta_outputs(call)]

    def set_arguments(args: dict[str, Any], base: Variation) -> Variation | None:
        changed = replace(base, args=base.args | args)
        return changed if shapes(changed) == own_shapes else None

    def moved(value: Any, step: int, place: int | None) -> Any:
        if not isinstance(value, list):
            return value + step
        return [
            item + step * (place is None or index == place % len(value)) for index, item in enumerate(value)
        ]

    own_shapes = shapes(variation) if integers else []
    for name, value in integers.items():
        if isinstance(value, list) and len(value) > 1:
            shifted = [[value[0] + step, value[1] - step, *value[2:]] for step in (1, -1)]
            for others in ([[*value[:-2], value[-1], value[-2]]], shifted):
                yield _Group([mutator.set_argument(name, other) for other in others])
    for first, second in islice(combinations(integers, 2), 10):
        places = (None, -1, -2, 0) if isinstance(integers[first], list) else (None,)
        changes = [
            {first: moved(integers[first], step, place), second: moved(integers[second], other, place)}
            for step, other in ((TILE, TILE), (-TILE, -TILE), (1, 1), (-1, -1), (2, 1))
            for place in places
        ]
        yield _Group(
            [Mutation("argument", str(args), partial(set_arguments, args), first) for args in changes]
        )


def _operand_groups(variation: Variation, sizes: list[Size]) -> Iterator[_Group]:
    """Add an optional operand, change the length of a list, and change how the operands broadcast."""
    schema, record, tensors = schema_for(variation), record_of(variation.op), named_tensors(variation.args)
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.numel}
    if not tensors or record.trusts_sizes:  # for which torch would read out of bounds
        return
    first = next(iter(tensors.values()))
    if not record.reads_storage and not has_fixed_sizes(variation):
        batched = {name: (2, *first.shape) for name in tensors if tensors[name].shape == first.shape}
        yield _Group([_reshape(variation, batched)])

    lengths = [length for size in sizes if (length := size.of(variation)) > 1]
    shapes = [
        *((length,) for length in lengths),
        *(tuple(output.shape) for output in meta_outputs(variation)[:1]),
    ]
    shapes += [(*first.shape[-2:-1], length) for length in lengths] + [(1, length) for length in lengths]
    for name, value in schema.specs.items():
        parameter = schema.parameters[name]
        if value is None and parameter.kind == "Tensor" and not parameter.is_list and not parameter.mutated:
            if record.torch_is_reference or (record.product and name == record.product.bias):
                added = [TensorSpec(shape, first.dtype) for shape in dict.fromkeys(shapes)]
                yield _Group([mutator.set_argument(name, tensor) for tensor in added])
        elif isinstance(value, list) and value and all(isinstance(item, TensorSpec) for item in value):
            lists = [[*value, replace(value[-1], same_as=None)], value[:-1], value[::-1]]
            yield _Group([mutator.set_argument(name, other) for other in lists if other], len(lists))

    broadcasts = record.pointwise or record.kind in _BROADCASTING_KINDS
    if broadcasts and len(tensors) > 1 and not any(map(is_program_config, variation.args.values())):
        for name in list(tensors)[:_MAX_OPERANDS]:
            others = _broadcast_shapes(tensors[name].shape, [tensor.shape for tensor in tensors.values()])
            yield _Group([_reshape(variation, {name: shape}) for shape in others], 3)


def _broadcast_shapes(shape: tuple[int, ...], shapes: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Return shapes that broadcast otherwise than `shape`, first those with as many dimensions of 1."""
    full = [max(other[dim] for other in shapes if len(other) >= -dim) for dim in range(-len(shape), 0)]
    toggled = [1 if size > 1 else whole for size, whole in zip(shape, full, strict=True)]
    dims = [dim for dim in reversed(range(len(shape))) if toggled[dim] != shape[dim]]
    moves = [pair for pair in combinations(dims, 2) if (shape[pair[0]] == 1) != (shape[pair[1]] == 1)]
    return [
        tuple(toggled[dim] if dim in changed else size for dim, size in enumerate(shape))
        for changed in [*moves[-2:], *((dim,) for dim in dims)]
    ]


def _reshape(variation: Variation, shapes: dict[str, tuple[int, ...]]) -> Mutation:
    """Return the mutation that gives these operands other shapes."""
    tensors = named_tensors(variation.args)
    changes = {name: reshaped(replace(tensors[name], stride=None), shape) for name, shape in shapes.items()}
    changed = replace(variation, args=with_operands(variation.args, changes))
    return Mutation("shape", f"another shape of {', '.join(shapes)}", lambda base: refit(base, changed))


def _format_groups(variation: Variation) -> Iterator[_Group]:
    """Change the dtypes, the layouts, the memory, the output's placement and a fused activation."""

    def refitted(mutation: Mutation) -> Mutation:
        def apply(base: Variation) -> Variation | None:
            changed = mutation.apply(base)
            return changed and refit(base, changed)

        return replace(mutation, apply=apply)

    if not any(tensors_in(variation.args)) or any(map(is_program_config, variation.args.values())):
        return
    dtypes = list(mutator.dtype_mutations(variation))
    if not any(tensor.dtype in FLOAT_DTYPES for tensor in tensors_in(variation.args)):
        floats = {
            name: replace(tensor, dtype="bfloat16", values=None)
            for name, tensor in named_tensors(variation.args).items()
        }
        dtypes.append(
            Mutation("dtype", "bfloat16", partial(replace, args=with_operands(variation.args, floats)))
        )
    yield _Group(
        [refitted(mutation) for mutation in dtypes if mutation.changes_kernels or mutation.subject == ""], 3
    )
    yield _Group([refitted(mutation) for mutation in dtypes if mutation.subject == "mixed dtypes"], 2)
    placements = mutator.placement_mutations(variation)
    layouts = placements.pop("layout")  # each operand alone, and last all together
    yield _Group([refitted(mutation) for mutation in (*layouts[-1:], *layouts[:-1])], 3)
    for mutations in (*placements.values(), list(mutator.activation_mutations(variation))):
        yield _Group(list(map(refitted, mutations)), _MAX_VALUES)

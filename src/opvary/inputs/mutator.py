"""Every way to change a variation in one step, for ATen ops and ttnn calls alike.

A `Mutation` is one change, and a `Mutant` is a variation with the mutations that were applied to it.
`explore` combines mutations, `triage` asks for `neighbours`, and the reducer for `simplifications`.
Nothing here runs a case or draws at random.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, TypeVar

from opvary.data.tensor import BLOCK_FLOATS, FLOAT_DTYPES, TILE, Config, Number, TensorSpec, Values, reshaped
from opvary.data.variation import EarlierCall, Settings, Variation, named_tensors, tensors_in, with_operands
from opvary.inputs import values as library
from opvary.inputs.resizing import (
    Sharding,
    Size,
    free_sizes,
    has_fixed_sizes,
    is_program_config,
    meta_outputs,
    output_spec,
    refit,
    resize,
    validated,
)
from opvary.inputs.slots import SHAPE_ARGUMENTS, Operand, element_count, operands, with_tensors
from opvary.ops import Parameter, argument_names, record_of, schema_for, schema_of
from opvary.ops.compute import HIGHEST
from opvary.ops.cost import cost
from opvary.ops.placement import MEMORY_NAMES, given_output
from opvary.ttnn_api.arguments import overload_for
from opvary.ttnn_api.signatures import fields_in, installed_survey
from opvary.ttnn_api.surveys import bundled_surveys

_T = TypeVar("_T")

TTNN_KINDS = ("shards", "grid", "activation", "output")
CONTEXTS = ("aliasing", "padding", "prelude")  # what a program may surround a call with
# A mutant applies its mutations in this order.
KINDS = ("shape", "argument", "dtype", "layout", "memory", *TTNN_KINDS, "settings", "values", *CONTEXTS)
_MAX_WORK = 150_000_000  # the cost above that of an empty case: about three seconds on the simulator
_MAX_OPERANDS = 3  # how many of a call's tensors are changed one by one
_NEIGHBOUR_ELEMENTS = 2**16  # a neighbour may be this large, or four times the case that it comes from


@dataclass(frozen=True)
class Mutation:
    """One change. `apply` returns None where it does not apply, and need not validate its result."""

    kind: str  # one of KINDS
    label: str  # such as "self in row_major"
    apply: Callable[[Variation], Variation | None] = field(compare=False, repr=False)
    subject: str = ""  # what tells it from other causes of its kind, such as the argument's name
    changes_kernels: bool = False  # ttnn has separate device kernels for it, as for each dtype and layout


@dataclass(frozen=True)
class Mutant:
    """A variation and the mutations applied to it, kept apart so that each can be reverted."""

    base: Variation
    mutations: tuple[Mutation, ...] = ()

    def plus(self, *added: Mutation) -> Mutant:
        ordered = sorted((*self.mutations, *added), key=lambda mutation: KINDS.index(mutation.kind))
        return Mutant(self.base, tuple(ordered))

    def minus(self, reverted: Mutation) -> Mutant:
        return Mutant(self.base, tuple(mutation for mutation in self.mutations if mutation is not reverted))

    def only(self, *kinds: str) -> Mutant:
        return Mutant(self.base, tuple(mutation for mutation in self.mutations if mutation.kind in kinds))

    def without(self, *kinds: str) -> Mutant:
        return self.only(*(kind for kind in KINDS if kind not in kinds))

    def has(self, *kinds: str) -> bool:
        return any(mutation.kind in kinds for mutation in self.mutations)

    @cached_property
    def variation(self) -> Variation | None:
        """The validated result, or None if torch refuses it or it is too expensive for a search."""
        variation, takes_placement = self.base, record_of(self.base.op).takes_placement
        for mutation in self.mutations:
            if (changed := mutation.apply(variation)) is None:
                return None
            variation = refit(variation, changed) if takes_placement else changed
        if cost(variation) - cost(Variation(variation.op, {})) > _MAX_WORK:
            return None
        return validated(variation)


def call_mutations(
    base: Variation, seeds: Sequence[Variation] = (), *, settings: bool = False, floats: bool = True
) -> dict[str, list[Mutation]]:
    """Return the changes that may need new device kernels, by kind, the likeliest to show a fault first.

    `seeds` are other real calls, whose arguments are tried too. `settings` includes the compute settings,
    and `floats` includes other floating dtypes.
    """
    by_kind = {
        "shape": shape_mutations(base),
        "argument": argument_mutations(base, seeds),
        "dtype": [mutation for mutation in dtype_mutations(base) if floats or "int" in mutation.subject],
        **placement_mutations(base),
        "activation": list(activation_mutations(base)),
        "settings": settings_mutations() if settings else [],
    }
    return {kind: mutations for kind, mutations in by_kind.items() if mutations}


def neighbours(variation: Variation) -> Iterator[Variation]:
    """Yield valid cases of a similar size that differ from this one in one respect."""
    elements = element_count(variation)
    limit = max(_NEIGHBOUR_ELEMENTS, 4 * elements)
    mutations = []
    for size in free_sizes(variation):
        value = size.of(variation)
        others = [other for other in library.nearby_sizes(value) if elements * other <= limit * value]
        mutations += [set_sizes({size: other}) for other in others]
    mutations += simplifications(variation)
    mutations.append(_swap_float_dtypes(variation))
    for name, values in alternatives(variation).items():
        mutations += [set_argument(name, value) for value in values[:2]]
    return apply_each(variation, mutations)


def apply_each(variation: Variation, mutations: Sequence[Mutation]) -> Iterator[Variation]:
    """Yield the distinct valid cases that each of the mutations makes by itself."""
    seen = {variation.id}
    for mutation in mutations:
        changed = mutation.apply(variation)
        if changed and (case := validated(changed)) and case.id not in seen:
            seen.add(case.id)
            yield case


def interleave(groups: Sequence[Sequence[_T]]) -> list[_T]:
    """Return the first item of each group, then the second of each, and so on."""
    return [item for row in zip_longest(*groups) for item in row if item is not None]


def _set_tensors(
    kind: str, label: str, changes: Mapping[Operand, Mapping[str, Any]], subject: str = ""
) -> Mutation:
    return Mutation(kind, label, partial(with_tensors, changes=changes), subject)


def _set_arg(name: str, value: Any, variation: Variation) -> Variation:
    return replace(variation, args=variation.args | {name: value})


def _map_tensors(value: Any, change: Callable[[TensorSpec], TensorSpec]) -> Any:
    if isinstance(value, list):
        return [_map_tensors(item, change) for item in value]
    return change(value) if isinstance(value, TensorSpec) else value


def _rank(variation: Variation) -> int:
    return max((len(tensor.shape) for tensor in tensors_in(variation.args)), default=0)


# Shapes


def set_sizes(changes: dict[Size, int]) -> Mutation:
    label = " and ".join(f"{size} = {value}" for size, value in changes.items())
    return Mutation("shape", label, partial(resize, changes=changes))


def shape_mutations(base: Variation) -> list[Mutation]:
    """Return mutations of each free size alone, and of the first tensor's last two sizes together."""
    sizes = sorted(free_sizes(base), key=lambda size: -max(slot.dim for slot in size.slots))
    tiled = [size for size in sizes if size.is_tiled and size.slots[0].argument == sizes[0].slots[0].argument]
    groups = []
    if len(tiled) > 1:
        groups.append(
            [set_sizes({tiled[1]: rows, tiled[0]: columns}) for rows, columns in library.TILED_SIZE_PAIRS]
        )
    for size in sizes:
        values = library.TILED_SIZES if size.is_tiled else library.BATCH_SIZES
        groups.append([set_sizes({size: value}) for value in values if value != size.of(base)])
    return interleave(groups)


def set_shape(*shape: int) -> Mutation:
    """Return the mutation that gives this shape to every tensor that has dimensions, for an elementwise op."""

    def reshape(tensor: TensorSpec) -> TensorSpec:
        return reshaped(replace(tensor, stride=None), shape) if tensor.shape else tensor

    def apply(variation: Variation) -> Variation | None:
        if has_fixed_sizes(variation):
            return None
        return replace(
            variation, args={name: _map_tensors(value, reshape) for name, value in variation.args.items()}
        )

    return Mutation("shape", f"the shape {list(shape)}", apply)


def unalign(base: Variation) -> Mutation:
    """Return the mutation that sets every tiled size of a tile or more to 33, where torch allows it."""

    def apply(variation: Variation) -> Variation:
        for size in free_sizes(base):
            if size.is_tiled and size.of(base) >= TILE:
                variation = resize(variation, {size: TILE + 1}) or variation
        return variation

    return Mutation("shape", f"sizes of {TILE + 1}", apply)


# Arguments

_CHOICES_BY_NAME: dict[str, tuple[Any, ...]] = {
    "approximate": ("none", "tanh"),
    "rounding_mode": ("floor", "trunc"),
    "reduce": ("sum", "prod", "mean", "amax", "amin", "add", "multiply"),
    "eps": library.EPSILONS,
    "epsilon": library.EPSILONS,
    "correction": (0, 1),
    "reduction": (0, 1, 2),
    "dtype": ("float32", "bfloat16", "int32", "bool"),
}
_CHOICES_BY_TYPE = {"DataType": ("float32", "bfloat16", "bfloat8_b"), "TensorLayout": ("row_major", "tile")}
# These follow from the tensors' sizes, or do not affect the result.
_UNVARIED_ARGUMENTS = {
    *SHAPE_ARGUMENTS,
    *("N", "C", "HxW", "groups", "num_weights", "scales", "scales_d", "scales_h", "scales_w"),
    *("output_mask", "momentum", "implicit", "sparse", "sparse_grad"),
}


def set_argument(name: str, value: Any) -> Mutation:
    return Mutation("argument", f"{name} = {value}", partial(_set_arg, name, value), name)


def with_args(variation: Variation, **args: Any) -> Variation | None:
    """Return the variation with these arguments, or None if torch refuses it."""
    return validated(replace(variation, args=variation.args | args))


def argument_mutations(base: Variation, seeds: Sequence[Variation] = ()) -> list[Mutation]:
    by_name = alternatives(base, seeds)
    return interleave([[set_argument(name, value) for value in values] for name, values in by_name.items()])


def alternatives(variation: Variation, seeds: Sequence[Variation] = ()) -> dict[str, list[Any]]:
    """Return other values for each argument, the likeliest to matter first and those of `seeds` last.

    They follow from the op's record and the argument's type, and torch may refuse some.
    """
    schema, choices = schema_for(variation), record_of(variation.op).choices
    by_name = {}
    for name in argument_names(variation):
        parameter, value = schema.parameters[name], schema.specs[name]
        if (
            parameter.is_placement
            or name in _UNVARIED_ARGUMENTS
            or parameter.kind in ("MemoryFormat", "Layout")
        ):
            continue
        omitted = [None] if parameter.optional else []
        if any(tensors_in(value)):
            others = omitted
        elif name in choices:
            others = list(choices[name])
        else:
            used = [seed.args[name] for seed in seeds[:50] if seed.op == variation.op and name in seed.args]
            plain = [other for other in used if not any(tensors_in(other)) and not isinstance(other, Config)]
            others = [*_values_by_type(variation, parameter, value), *omitted, *plain[:4]]
        if distinct := {repr(other): other for other in others if other != value}:
            by_name[name] = list(distinct.values())
    return by_name


def _values_by_type(variation: Variation, parameter: Parameter, value: Any) -> Iterator[Any]:
    """Yield other values to try for a parameter, judging by its type and name."""
    rank = _rank(variation)
    is_dim = parameter.kind == "int" and parameter.name.startswith(("dim", "axis"))
    if parameter.kind in _CHOICES_BY_TYPE:
        yield from _CHOICES_BY_TYPE[parameter.kind]
    elif parameter.name in _CHOICES_BY_NAME:
        yield from _CHOICES_BY_NAME[parameter.name]
    elif parameter.is_list and not isinstance(value, int | float):  # ttnn often takes a number or a list
        if parameter.kind == "int" and all(isinstance(item, int) for item in value or []):
            yield from _other_dims(value or [], rank) if is_dim else _nearby_lists(value or [])
    elif is_dim:
        yield from (dim for dim in range(-1, -rank - 1, -1) if value is None or dim != value % rank - rank)
    elif parameter.kind == "bool":
        yield not value
    elif parameter.kind == "int":
        if isinstance(value, int) and abs(value) < 2**20:
            yield from (value + 1, value - 1)
        yield from library.COUNTS
    elif parameter.kind in ("float", "Scalar") or (parameter.kind == "Tensor" and value is not None):
        dtypes = {tensor.dtype for tensor in tensors_in(variation.args)}
        is_float = parameter.kind == "float" or not dtypes or dtypes & FLOAT_DTYPES
        yield from library.FLOAT_SCALARS if is_float else library.INTEGER_SCALARS


def _other_dims(dims: list[int], rank: int) -> Iterator[list[int]]:
    """Yield other lists of dimensions: single ones, common pairs, all of them, and reorderings of `dims`."""
    yield from ([dim] for dim in range(-1, -rank - 1, -1))
    yield from ([-2, -1], [0, -1], list(range(rank)), dims[::-1], dims[1:] + dims[:1])
    yield dims[:-2] + dims[-2:][::-1]


def _nearby_lists(numbers: list[int]) -> Iterator[list[int]]:
    """Yield lists that differ slightly from `numbers`, then constant lists of the same length."""
    if not numbers:
        return
    yield from ([number + step for number in numbers] for step in (1, -1, 2))
    for step in (1, -1, 2):
        yield [*numbers[:-1], numbers[-1] + step]
        yield [numbers[0] + step, *numbers[1:]]
    yield from ([number] * len(numbers) for number in (0, 1, 2, 3))


# Dtypes and compute settings

_OTHER_FLOAT = {"bfloat16": "float32", "float16": "float32", "float32": "bfloat16", "bfloat8_b": "bfloat16"}
_KINDS_FOR_INTEGERS = ("exact", "fill", "basic", "reduction")


def dtype_mutations(base: Variation) -> Iterator[Mutation]:
    """Yield dtype changes for all floating tensors together, then for each alone. Indices keep theirs."""
    tensors, record = operands(base), record_of(base.op)
    floats = [operand for operand, tensor in tensors.items() if tensor.dtype in FLOAT_DTYPES]
    other = _OTHER_FLOAT.get(tensors[floats[0]].dtype, "bfloat16") if floats else "bfloat16"
    if record.takes_placement:  # the call names ttnn's own dtypes
        changed = floats or [operand for operand in tensors if not record.may_hold_indices(operand.argument)]
        integers = ("int32", "uint32", "uint16") if _works_on_integers(base, changed) else ()
        dtypes, mixed = (other, "bfloat8_b", "float32", *integers, "bfloat4_b"), [other, "bfloat8_b"]
    else:
        changed, dtypes, mixed = floats, (other, "bfloat8_b", "float32", "int32"), [other]
    for dtype in dict.fromkeys(dtypes):
        fields: dict[str, Any] = {"dtype": dtype}
        if not floats or dtype not in FLOAT_DTYPES:
            fields |= {"values": None, "observed": None}
        if any(tensors[operand].dtype != dtype for operand in changed):
            mutation = _set_tensors("dtype", dtype, dict.fromkeys(changed, fields), dtype)
            yield replace(mutation, changes_kernels=True)
    if len(floats) > 1:
        for operand in floats[:_MAX_OPERANDS]:
            for dtype in mixed:
                label = f"{operand} alone in {dtype}"
                yield _set_tensors("dtype", label, {operand: {"dtype": dtype}}, "mixed dtypes")


def _works_on_integers(base: Variation, changed: list[Operand]) -> bool:
    """Return whether the op, given integers in the `changed` tensors, returns integers.

    ttnn accepts integers for many functions that have no meaning for them, so the reference decides.
    """
    if record_of(base.op).kind not in _KINDS_FOR_INTEGERS:
        return False
    outputs = meta_outputs(with_tensors(base, {operand: {"dtype": "int32"} for operand in changed}))
    return bool(outputs) and not any(output.is_floating_point() for output in outputs)


def _swap_float_dtypes(base: Variation) -> Mutation:
    changes = {
        operand: {"dtype": _OTHER_FLOAT[tensor.dtype]}
        for operand, tensor in operands(base).items()
        if tensor.dtype in _OTHER_FLOAT
    }
    return _set_tensors("dtype", "the other floating dtype", changes)


def settings_mutations() -> list[Mutation]:
    return [
        Mutation("settings", settings.flags() or "approximate math", partial(replace, settings=settings))
        for settings in (
            HIGHEST,
            Settings(fp32_accumulate=True),
            Settings("HiFi2"),
            Settings(approximate=True),
        )
    ]


# Placement: layouts, memory, shards, core grids and outputs

_MEMORIES = ("l1", "height_sharded", "width_sharded", "block_sharded")
# Every chip has these cores. Three of them cut most tensors unevenly.
_SHARDINGS = (
    Sharding("BLOCK", 2, 2),
    Sharding("HEIGHT", 2),
    Sharding("WIDTH", 2),
    Sharding("BLOCK", 3, 2, "COL_MAJOR"),
    Sharding("HEIGHT", 3, corner=(1, 1)),
    Sharding("WIDTH", 1, 3, "COL_MAJOR"),
    Sharding("HEIGHT", 1),
)
_GRIDS = ((2, 2), (1, 1), (3, 1), (1, 3), (7, 7))
_CORE_RANGES = ([[1, 1, 2, 1]], [[0, 0, 0, 0]], [[0, 0, 1, 0], [3, 2, 3, 3]])


def placement_mutations(base: Variation) -> dict[str, list[Mutation]]:
    """Change where the tensors are and which cores compute, by kind."""
    if not record_of(base.op).takes_placement:  # the worker chooses the shard specs, and the kernel the rest
        memories = [_set_placement(base, "memory", memory) for memory in _MEMORIES]
        return {"layout": _layout_mutations(base, "row_major"), "memory": interleave(memories)}
    may_shard = not any(map(is_program_config, base.args.values()))  # one fixes the shards and the grid
    return {
        "layout": _layout_mutations(base, "row_major") + _layout_mutations(base, "tile"),
        "memory": _set_placement(base, "memory", "l1"),
        "shards": list(_shard_mutations(base)) if may_shard else [],
        "grid": list(_grid_mutations(base)) if may_shard else [],
        "output": list(_output_mutations(base, may_shard)),
    }


def _set_placement(base: Variation, name: str, value: str) -> list[Mutation]:
    """Set the tensor field `name` for each tensor alone, and last for all together."""
    changed = [
        operand
        for operand, tensor in operands(base).items()
        if tensor.shape and getattr(tensor, name) != value
    ]
    groups = {str(operand): [operand] for operand in changed[:_MAX_OPERANDS]}
    if len(changed) > 1:
        groups["every tensor"] = changed
    subject = "sharded" if "sharded" in value else value
    return [
        _set_tensors(name, f"{label} in {value}", {operand: {name: value} for operand in group}, subject)
        for label, group in groups.items()
    ]


def _layout_mutations(base: Variation, layout: str) -> list[Mutation]:
    mutations = _set_placement(base, "layout", layout)
    if mutations:
        mutations[-1] = replace(mutations[-1], changes_kernels=True)
    return mutations


def _shard_mutations(base: Variation) -> Iterator[Mutation]:
    """Shard the first tensor with all others of its shape, and then alone."""

    def apply(sharding: Sharding, with_others: bool, variation: Variation) -> Variation:
        tensors = operands(variation)
        first = next(iter(tensors))
        changes = {
            operand: {"memory": sharding.memory_for(tensor)}
            for operand, tensor in tensors.items()
            if operand == first or (with_others and tensor.shape == tensors[first].shape)
        }
        return with_tensors(variation, changes)

    shapes = [tensor.shape for tensor in tensors_in(base.args)]
    if not shapes:
        return
    first = str(next(iter(operands(base))))
    if shapes.count(shapes[0]) > 1:
        groups = {"every tensor of its shape": True, first: False}
    else:
        groups = {first: True}
    for label, with_others in groups.items():
        for sharding in _SHARDINGS:
            yield Mutation(
                "shards", f"{label} in {sharding}", partial(apply, sharding, with_others), "sharded"
            )


def _grid_mutations(base: Variation) -> Iterator[Mutation]:
    for path, parameter in _ttnn_options(base):
        name = path[-1]
        if parameter.takes("CoreGrid") or (parameter.takes("CoreCoord") and name.endswith("grid_size")):
            for x, y in _GRIDS:
                grid = Config("CoreGrid", x=x, y=y) if parameter.takes("CoreGrid") else [x, y]
                yield Mutation("grid", f"a {name} of {x}x{y}", partial(_set_option, path, grid), name)
        elif parameter.takes("CoreRangeSet") and name.startswith("sub_core"):
            for ranges in _CORE_RANGES:
                yield Mutation("grid", f"{name} = {ranges}", partial(_set_option, path, ranges), name)


def _output_mutations(base: Variation, may_shard: bool) -> Iterator[Mutation]:
    def preallocate(name: str, variation: Variation) -> Variation | None:
        first, output = next(tensors_in(variation.args), None), output_spec(variation)
        if first is None or output is None:
            return None
        if output.shape == first.shape:
            output = replace(output, memory=first.memory)
        args = {key: value for key, value in variation.args.items() if key not in MEMORY_NAMES}
        return replace(variation, args=args | {name: output})

    def shard(name: str, sharding: Sharding, variation: Variation) -> Variation | None:
        output = output_spec(variation)
        return None if output is None else _set_arg(name, sharding.memory_for(output), variation)

    if given_output(base.args):
        return
    parameters = _ttnn_parameters(base)
    for name, parameter in parameters.items():
        is_output = name in record_of(base.op).output_arguments
        if is_output and parameter.takes("Tensor") and not parameter.is_required:
            yield Mutation("output", f"a given {name}", partial(preallocate, name), f"a given {name}")
    for name in (name for name in MEMORY_NAMES if name in parameters):
        yield Mutation("output", "the output in l1", partial(_set_arg, name, "l1"), "the output in l1")
        for sharding in _SHARDINGS[:3] if may_shard else ():
            label = f"the output in {sharding}"
            yield Mutation("output", label, partial(shard, name, sharding), "a sharded output")


# Options of ttnn calls, such as fused activations

_ACTIVATIONS: dict[str, list[float]] = {
    "RELU": [],
    "SILU": [],
    "GELU": [0.0],
    "LEAKY_RELU": [0.25],
    "TANH": [],
    "RELU6": [],
    "SIGMOID": [],
}
_ACTIVATION_TYPES = {"UnaryWithParam", "EltwiseUnaryWithParam"}


def _ttnn_parameters(variation: Variation) -> Mapping[str, Any]:
    """Return the parameters of the ttnn overload that takes these arguments. An ATen op has none."""
    if not record_of(variation.op).takes_placement:
        return {}
    return overload_for(variation.op, variation.args, variation.schema)


def _ttnn_options(base: Variation) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each parameter, and each field that the installed ttnn has in the given configs, with its path."""
    for name, parameter in _ttnn_parameters(base).items():
        yield (name,), parameter
        if isinstance(config := base.args.get(name), Config):
            fields = fields_in(installed_survey() or bundled_surveys()[0], config.type)
            yield from (((name, key), inner) for key, inner in fields.items())


def _set_option(path: tuple[str, ...], value: Any, variation: Variation) -> Variation | None:
    name, *keys = path
    if not keys:
        return _set_arg(name, value, variation)
    config = variation.args.get(name)
    if not isinstance(config, Config):  # another mutation has removed it
        return None
    return _set_arg(name, config.changed(**{keys[0]: value}), variation)


def activation_mutations(base: Variation) -> Iterator[Mutation]:
    options = [
        (path, accepted.name == "list")
        for path, parameter in _ttnn_options(base)
        for accepted in parameter.types
        if _ACTIVATION_TYPES.intersection(inner.name for inner in (accepted, *accepted.items))
    ]
    for function, params in _ACTIVATIONS.items():
        activation = Config("UnaryWithParam", op_type=function, params=params)
        for path, is_list in options:
            apply = partial(_set_option, path, [activation] if is_list else activation)
            yield Mutation("activation", f"{function} in {path[-1]}", apply, path[-1])


# Values. Changing them costs no compilation.

_CONSTRAINED_NAME_PARTS = ("ind", "offset", "target", "length", "repeats", "sort", "boundaries")


def set_values(label: str, values: Mapping[Operand, Values]) -> Mutation:
    changes = {operand: {"values": chosen, "stride": None} for operand, chosen in values.items()}
    return _set_tensors("values", label, changes)


def fill_values(numbers: Mapping[Operand, float]) -> Mutation:
    """Fill each of these tensors with one number."""
    label = ", ".join(f"{operand} = {number:.9g}" for operand, number in numbers.items())
    return set_values(label, {operand: Values("fill", (number,)) for operand, number in numbers.items()})


def free_operands(variation: Variation, *, elementwise: bool) -> dict[Operand, TensorSpec]:
    """Return the tensors whose values may be anything: not outputs, indices, variances or probabilities."""
    args, record = schema_of(variation.op, variation.schema).filled(variation.args), record_of(variation.op)

    def is_free(operand: Operand, tensor: TensorSpec) -> bool:
        name, is_float = operand.argument, tensor.dtype in FLOAT_DTYPES
        if tensor.dtype in BLOCK_FLOATS or not (is_float or tensor.dtype in ("int32", "int64", "bool")):
            return False
        if name in record.output_arguments or tensor.same_as:
            return False
        if not is_float and record.may_hold_indices(name):
            return False
        if elementwise and (is_float or record.divisor):
            return True
        if record.suitable_values(name, operand.position or 0, tensor, args):
            return False
        has_range = tensor.values is not None and not is_float
        return not has_range and not any(part in name for part in _CONSTRAINED_NAME_PARTS)

    return {operand: tensor for operand, tensor in operands(variation).items() if is_free(operand, tensor)}


def edge_values(variation: Variation, extra_floats: tuple[float, ...] = ()) -> Mutation:
    """Mix every extreme and special value into one call of an elementwise op."""
    values = {}
    for operand, tensor in free_operands(variation, elementwise=True).items():
        if tensor.dtype in FLOAT_DTYPES:
            numbers = library.EDGE_FLOATS + extra_floats
        else:
            numbers = (0, 1) if tensor.dtype == "bool" else library.EDGE_INTEGERS
            if operand.argument == record_of(variation.op).divisor:
                numbers = tuple(number for number in numbers if number not in (0, -1))
        values[operand] = Values("choice", numbers)
    return set_values("notable values", values)


def sweep_mutations(variation: Variation) -> list[Mutation]:
    """Put every bfloat16 value into each floating operand of an elementwise op, and into all at once."""
    free = free_operands(variation, elementwise=True)
    floats = [operand for operand, tensor in free.items() if tensor.dtype in FLOAT_DTYPES and tensor.shape]
    groups = [[operand] for operand in floats[:_MAX_OPERANDS]]
    if len(floats) > 1:
        groups.append(floats)
    return [
        set_values("every bfloat16 value", dict.fromkeys(group, library.ALL_BFLOAT16)) for group in groups
    ]


def distribution_mutations(variation: Variation) -> list[list[Mutation]]:
    """Return, for each free tensor of an op that combines elements, one mutation for each distribution."""
    compares_first = record_of(variation.op).kind in ("softmax", "exact")
    return [
        [
            set_values(f"{label} in {operand}", {operand: values})
            for label, values in library.distributions(tensor.dtype, may_overflow_sums=compares_first).items()
        ]
        for operand, tensor in list(free_operands(variation, elementwise=False).items())[:4]
    ]


# Context: what the device holds when the call begins


def padding_mutations(variation: Variation) -> list[Mutation]:
    """Put each dirty value into the tile padding of every tensor that has padding and can hold the value."""
    return [
        Mutation("padding", f"tile padding that holds {value}", partial(_with_padding, value))
        for value in library.DIRTY_PADDING
        if _with_padding(value, variation)
    ]


def _with_padding(value: Number, variation: Variation) -> Variation | None:
    changes = {}
    for operand, tensor in operands(variation).items():
        is_unaligned = tensor.shape and any(size % TILE for size in (1, *tensor.shape)[-2:])
        if not is_unaligned or tensor.layout == "row_major":
            continue
        # A wild index could make the device write anywhere.
        is_index = tensor.dtype != "bool" and record_of(variation.op).may_hold_indices(operand.argument)
        if tensor.dtype in FLOAT_DTYPES or (isinstance(value, int) and not is_index):
            changes[operand] = {"padding": 1 if tensor.dtype.startswith(("bool", "uint")) else value}
    return with_tensors(variation, changes) if changes else None


def set_alias(alias: str, original: str) -> Mutation:
    """Pass the operand `original` for `alias` too."""

    def apply(variation: Variation) -> Variation | None:
        tensors = named_tensors(variation.args)
        if alias not in tensors or original not in tensors:
            return None
        shared = replace(tensors[original], same_as=original)
        return replace(variation, args=with_operands(variation.args, {alias: shared}))

    return Mutation("aliasing", f"one tensor for {original} and {alias}", apply)


def set_prelude(*prelude: EarlierCall) -> Mutation:
    """Precede the call by these."""
    label = f"after {' and '.join(map(str, prelude))}" if prelude else "no earlier call"
    return Mutation("prelude", label, partial(replace, prelude=prelude))


def differing_arguments(variation: Variation, args: dict[str, Any]) -> dict[str, Any]:
    """Return those of `args` that differ from the variation's, except for tensors, sizes and memory."""
    schema = schema_of(variation.op, variation.schema)
    own = schema.filled(variation.args)
    return {
        name: value
        for name, value in schema.filled(args).items()
        if value != own[name] and name not in _UNVARIED_ARGUMENTS and name not in MEMORY_NAMES
        if not any(tensors_in([value, own[name]]))
    }


# Simplifications

_NEUTRAL_WINDOW = {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}
_DIM_ARGUMENTS = ("dim", "dims", "dim0", "dim1")
_KIND_OF_FIELD = {
    "padding": "padding",
    "memory": "memory",
    "layout": "layout",
    "stride": "layout",
    "values": "values",
}


def simplifications(variation: Variation) -> list[Mutation]:
    """Return the mutations that each remove one feature of this variation."""
    mutations = []
    for place, call in enumerate(variation.prelude):
        first, rest = variation.prelude[:place], variation.prelude[place + 1 :]
        mutations.append(set_prelude(*first, *rest))
        for name in () if call.op else call.args:
            fewer = {key: value for key, value in call.args.items() if key != name}
            mutations.append(set_prelude(*first, replace(call, args=fewer), *rest))
    if variation.settings:
        mutations.append(Mutation("settings", "the default settings", partial(replace, settings=Settings())))
    parameters = schema_of(variation.op, variation.schema).parameters
    for name, value in variation.args.items():
        for key, kind in _KIND_OF_FIELD.items():
            if any(getattr(tensor, key) is not None for tensor in tensors_in(value)):
                plain = _map_tensors(value, partial(replace, **{key: None}))
                mutations.append(
                    Mutation(kind, f"the default {key} of {name}", partial(_set_arg, name, plain))
                )
        if parameters[name].has_default or parameters[name].optional:
            mutations.append(set_argument(name, parameters[name].default))
        if name in _NEUTRAL_WINDOW and isinstance(value, list) and not record_of(variation.op).reads_storage:
            mutations.append(set_argument(name, [_NEUTRAL_WINDOW[name]] * len(value)))
        if isinstance(value, list) and len(value) > 2 and any(tensors_in(value)):
            mutations += [set_argument(name, value[:2]), set_argument(name, value[1:])]
    if _rank(variation) > 2:
        mutations.append(Mutation("shape", "no leading dimension of 1", _squeeze_leading_dim))
    return mutations


def _squeeze_leading_dim(variation: Variation) -> Variation | None:
    rank = _rank(variation)

    def squeeze(tensor: TensorSpec) -> TensorSpec:
        if len(tensor.shape) < rank or tensor.shape[0] != 1:
            return tensor
        return reshaped(replace(tensor, stride=None), tensor.shape[1:])

    def renumber(dim: Any) -> Any:
        if isinstance(dim, list):
            return [renumber(item) for item in dim if item != 0]
        return dim - 1 if isinstance(dim, int) and dim > 0 else dim

    def convert(args: dict[str, Any]) -> dict[str, Any]:
        return {
            name: renumber(value) if name in _DIM_ARGUMENTS else _map_tensors(value, squeeze)
            for name, value in args.items()
        }

    if all(squeeze(tensor) is tensor for tensor in tensors_in(variation.args)):
        return None
    return variation.map_arguments(convert)

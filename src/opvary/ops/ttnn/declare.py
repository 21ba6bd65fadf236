"""What the records of all ttnn's ops have in common."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opvary.data.tensor import FLOAT_DTYPES, HOST_DTYPES, TensorSpec
from opvary.data.variation import tensors_in
from opvary.ops.call import Unjudged
from opvary.ops.placement import DTYPE_NAMES, LAYOUT_NAMES, MEMORY_NAMES, requested_dtype
from opvary.ops.record import Args, CustomProbe
from opvary.ops.table import op, record_of

X = "input_tensor"
# They say where and how precisely the work is done. The verdict checks the output's place by itself.
_NOT_OF_VALUES = (
    *MEMORY_NAMES,
    *LAYOUT_NAMES,
    *("compute_kernel_config", "compute_config", "fast_and_approximate_mode"),
    *("sub_core_grids", "sub_device_id", "use_multicore"),
)
# Facts of an ATen op that name none of its arguments.
_AS_THEY_ARE = (
    "kind",
    "pointwise",
    "is_arithmetic",
    "max_input",
    "extreme_signs",
    "compares",
    "is_sum",
    "centres",
    "cancels",
    "defaults",
)
_UNSIGNED_BITS = {"uint8": 8, "uint16": 16, "uint32": 32}


def ttnn(names: str, reference: Callable[..., Any], **facts: Any) -> None:
    """Declare ops. The reference is given None for any argument that it names and the op lacks.

    `ignores` lists, with spaces between, the arguments that change no value.
    """
    delivering = _delivering(reference, may_truncate=facts["kind"] in ("exact", "fill", "uninitialized"))
    ignores = facts.pop("ignores", "")
    facts.setdefault("may_alias", True)  # ttnn hands its input back wherever it finds nothing to do
    for name in names.split():
        op(f"ttnn.{name}", reference=delivering, ignores=(*_NOT_OF_VALUES, *ignores.split()), **facts)


def taking(function: Callable[..., Any], *names: str) -> Callable[..., Any]:
    """The function as a reference that takes these of ttnn's arguments, in this order."""
    return _naming(lambda **args: function(*(args[name] for name in names)), names)


def like(aten: str, /, **names: str) -> dict[str, Any]:
    """The budget, valid values and probes of the ATen op that means the same.

    `names` gives ttnn's name for each argument that it calls otherwise. Where overloads differ in that, it
    lists them all, the tensor's first.
    """
    record = record_of(f"aten.{aten}" if "." in aten else f"aten.{aten}.default")
    assert record.is_declared, aten

    def ours(name: str) -> str:
        return names.get(name, name).split()[0]

    def with_aten_names(args: Args) -> Args:
        given = {
            old: [args[it] for it in new.split() if args.get(it) is not None] for old, new in names.items()
        }
        return args | {old: values[0] for old, values in given.items() if values}

    def renamed(fact: Any) -> Any:
        return (lambda args, *more: fact(with_aten_names(args), *more)) if callable(fact) else fact

    def renamed_probe(probe: CustomProbe) -> CustomProbe:
        make = renamed(probe.make)
        return replace(probe, make=lambda args: {ours(name): it for name, it in make(args).items()})

    return {
        **{name: getattr(record, name) for name in _AS_THEY_ARE},
        **{name: renamed(getattr(record, name)) for name in ("terms", "kinks", "max_integer_input")},
        "values": {ours(name): renamed(rule) for name, rule in record.values.items()},
        "domain": {ours(name): ends for name, ends in record.domain.items()},
        "custom_probes": {name: renamed_probe(it) for name, it in record.custom_probes.items()},
        "limits": [it for name in record.limits for it in names.get(name, name).split()],
        "linear": [ours(name) for name in record.linear],
        "divisor": record.divisor and ours(record.divisor),
        "indices": record.indices and replace(record.indices, source=ours(record.indices.source)),
    }


def given_up_if(flag: str, config: str | None = None) -> Callable[[Args], list[str]]:
    """For `consumes`: the input, where this argument, or this field of a config, is set."""
    return lambda args: [X] if ((args.get(config) or {}) if config else args).get(flag) else []


def is_sharded(tensor: TensorSpec) -> bool:
    return tensor.memory not in (None, "l1", "host")


def _naming(function: Any, names: Iterable[str]) -> Any:
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in dict.fromkeys(names)]
    function.__signature__ = inspect.Signature(parameters)
    return function


def _delivering(reference: Callable[..., Any], *, may_truncate: bool) -> Callable[..., Any]:
    """With its first output in the dtype that the call asks for."""
    names = list(inspect.signature(reference).parameters)

    def delivering(**args: Any) -> Any:
        result = reference(**{name: args.get(name) for name in names})
        first, *others = [result] if isinstance(result, Tensor) else result
        return [_in_dtype(first, args["specs"], may_truncate=may_truncate), *others]

    return _naming(delivering, [*names, *DTYPE_NAMES, "specs"])


def _in_dtype(result: Tensor, specs: Args, *, may_truncate: bool) -> Tensor:
    dtype = requested_dtype(specs)
    holder = dtype and getattr(torch, HOST_DTYPES.get(dtype, dtype))
    if dtype in FLOAT_DTYPES:  # a float64 result is the reference itself, which the verdict rounds
        return result if result.dtype == torch.float64 else result.to(holder)
    if dtype is not None:
        if result.is_floating_point() and not may_truncate:
            raise Unjudged("dtype", "a rounded result may rightly become either of two integers")
        result = result.to(holder)
    if not may_truncate and not result.is_floating_point():  # unsigned arithmetic wraps round
        bits = _UNSIGNED_BITS.get(dtype or next((it.dtype for it in tensors_in(specs)), ""))
        return result & (2**bits - 1) if bits else result
    return result

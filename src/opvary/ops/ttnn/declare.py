"""Helpers for declaring ttnn ops."""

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
# These arguments say where and how precisely the work is done. The output's placement is checked separately.
_ALWAYS_IGNORED = (
    *MEMORY_NAMES,
    *LAYOUT_NAMES,
    *("compute_kernel_config", "compute_config", "fast_and_approximate_mode"),
    *("sub_core_grids", "sub_device_id", "use_multicore"),
)
# The fields of an ATen op's record that name no argument, so that `like` can copy them unchanged.
_COPIED_FIELDS = (
    "kind",
    "pointwise",
    "is_arithmetic",
    "max_input",
    "extreme_signs",
    "compares",
    "is_sum",
    "centres",
    "cancels",
    "takes_root",
    "selects",
    "defaults",
)
_UNSIGNED_BITS = {"uint8": 8, "uint16": 16, "uint32": 32}


def ttnn(names: str, reference: Callable[..., Any], **facts: Any) -> None:
    """Declare ops. The reference is given None for any argument that it names and the op lacks.

    `ignores` names the arguments that change no value, as a list or with spaces between.
    """
    wrapper = _with_requested_dtype(
        reference, may_truncate=facts["kind"] in ("exact", "fill", "uninitialized")
    )
    ignores = facts.pop("ignores", ())
    if isinstance(ignores, str):
        ignores = ignores.split()
    facts.setdefault("may_alias", True)  # ttnn hands its input back wherever it finds nothing to do
    if facts.get("results"):  # a backward op's `output` is then the forward op's, and not preallocated
        facts["output_arguments"] = [
            name for name in facts["results"] if name not in facts.get("mutates", ())
        ]
    for name in names.split():
        op(f"ttnn.{name}", reference=wrapper, ignores=(*_ALWAYS_IGNORED, *ignores), **facts)


def taking(function: Callable[..., Any], *names: str) -> Callable[..., Any]:
    """Wrap `function` as a reference that passes it these ttnn arguments, in this order."""
    return _with_signature(lambda **args: function(*(args[name] for name in names)), names)


def like(aten: str, /, **names: str) -> dict[str, Any]:
    """Return the record fields (budget, valid values and probes) of the equivalent ATen op.

    `names` maps ATen's argument names to ttnn's. If ttnn's overloads use several names, list them with spaces
    between, the tensor's first.
    """
    record = record_of(f"aten.{aten}" if "." in aten else f"aten.{aten}.default")
    if not record.is_declared:
        raise ValueError(
            f"aten.{aten} has no record; declare it in ops/aten/, or give kind= instead of like()"
        )

    def ttnn_name(name: str) -> str:
        return names.get(name, name).split()[0]

    def with_aten_names(args: Args) -> Args:
        given = {
            old: [args[alias] for alias in new.split() if args.get(alias) is not None]
            for old, new in names.items()
        }
        return args | {old: values[0] for old, values in given.items() if values}

    def renamed(fact: Any) -> Any:
        return (lambda args, *more: fact(with_aten_names(args), *more)) if callable(fact) else fact

    def renamed_probe(probe: CustomProbe) -> CustomProbe:
        make = renamed(probe.make)
        return replace(
            probe, make=lambda args: {ttnn_name(name): tensor for name, tensor in make(args).items()}
        )

    return {
        **{name: getattr(record, name) for name in _COPIED_FIELDS},
        **{name: renamed(getattr(record, name)) for name in ("terms", "kinks", "max_integer_input")},
        "values": {ttnn_name(name): renamed(rule) for name, rule in record.values.items()},
        "domain": {ttnn_name(name): ends for name, ends in record.domain.items()},
        "custom_probes": {name: renamed_probe(probe) for name, probe in record.custom_probes.items()},
        "limits": [alias for name in record.limits for alias in names.get(name, name).split()],
        "linear": [ttnn_name(name) for name in record.linear],
        "divisor": record.divisor and ttnn_name(record.divisor),
        "indices": record.indices and replace(record.indices, source=ttnn_name(record.indices.source)),
    }


def consumes_input_if(flag: str, config: str | None = None) -> Callable[[Args], list[str]]:
    """Return a `consumes` rule: the input may be freed if `flag` is set, in the arguments or in `config`."""

    def consumes(args: Args) -> list[str]:
        options = (args.get(config) or {}) if config else args
        return [X] if options.get(flag) else []

    return consumes


def is_sharded(tensor: TensorSpec) -> bool:
    return tensor.memory not in (None, "l1", "host")


def _with_signature(function: Any, names: Iterable[str]) -> Any:
    """Give a function of `**kwargs` a signature with these keyword parameters."""
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in dict.fromkeys(names)]
    function.__signature__ = inspect.Signature(parameters)
    return function


def _with_requested_dtype(reference: Callable[..., Any], *, may_truncate: bool) -> Callable[..., Any]:
    """Wrap a reference so that its first output has the dtype that the call asks for."""
    names = list(inspect.signature(reference).parameters)

    def wrapper(**args: Any) -> Any:
        result = reference(**{name: args.get(name) for name in names})
        first, *others = [result] if isinstance(result, Tensor) else result
        if first is None:  # the call does not ask for its first output
            return result
        return [_to_requested_dtype(first, args["specs"], may_truncate=may_truncate), *others]

    return _with_signature(wrapper, [*names, *DTYPE_NAMES, "specs"])


def _to_requested_dtype(result: Tensor, specs: Args, *, may_truncate: bool) -> Tensor:
    """Convert a result to the requested dtype. Floats become integers only with `may_truncate`."""
    dtype = requested_dtype(specs)
    host_dtype = dtype and getattr(torch, HOST_DTYPES.get(dtype, dtype))
    if dtype in FLOAT_DTYPES:  # a float64 result is the reference itself, which the verdict rounds
        return result if result.dtype == torch.float64 else result.to(host_dtype)
    if dtype is not None:
        if result.is_floating_point() and not may_truncate:
            raise Unjudged("dtype", "a rounded result may rightly become either of two integers")
        result = result.to(host_dtype)
    if not may_truncate and not result.is_floating_point():  # unsigned arithmetic wraps round
        bits = _UNSIGNED_BITS.get(dtype or next((spec.dtype for spec in tensors_in(specs)), ""))
        return result & (2**bits - 1) if bits else result
    return result

"""The Python API: judging tensors that the caller has computed, and running variations."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opvary import verdict as verdicts
from opvary.data.reason import make_reason
from opvary.data.store import Run
from opvary.data.tensor import BLOCK_FLOATS, InvalidVariation, check_choice
from opvary.data.variation import Settings, Variation
from opvary.errors import UserError
from opvary.inputs.build import build_meta
from opvary.ops import Call, Schema, canonical, record_of, schema_of
from opvary.ops.call import as_tensor, flat_outputs
from opvary.ops.compute import GRIDS, Compute, compute_of
from opvary.programs.reruns import judge_ttnn_result, judge_with_kernel_reruns
from opvary.runner.batch import Batch
from opvary.runner.execution import run_and_store
from opvary.runner.options import RunOptions, parse_values
from opvary.ttnn_api.convert import chip_of
from opvary.verdict import CallUnderTest, Observation, Verdict

_TTNN_INTEGERS = {"uint16": "int32", "uint32": "int64"}
_SETTINGS = {name: name for name in ("fidelity", "fp32_accumulate", "approximate")}
_SETTINGS["packer_accumulate"] = "packer_l1_accumulate"


def run(variations: Any = None, **options: Any) -> Run:
    """Run variations, store the run with its reports, and return it. A failing case raises nothing.

    `variations` is a file, a folder, `"zoo"`, a `Variation`, an entry of a variation file, or a list of these.
    `options` are those of `opvary run`, as in `target="sim", fp32_accumulate=True`. Raises `UserError`.
    """
    if variations is None:
        sources = []
    elif isinstance(variations, str | dict) or not isinstance(variations, Iterable):
        sources = [variations]
    elif not (sources := list(variations)):
        raise UserError("the list of variations is empty")
    files = [source for source in sources if isinstance(source, str | os.PathLike)]
    objects = [source for source in sources if not isinstance(source, str | os.PathLike)]
    return run_and_store(Batch.from_arguments(parse_values(options | {"variations": files}), objects))


def judge(op: Any, got: Any, /, *args: Any, arch: str | None = None, **named: Any) -> Verdict:
    """Judge `got` as the result of `op(*args, **named)`. Tensors are torch's or ttnn's. Raises `UserError`.

    `op` is a ttnn op with ttnn's own arguments, or a torch op with torch's. For a torch op, say how `got` was
    computed, if not with ttnn's defaults: by ttnn's `compute_config`, or by the keywords `fidelity`,
    `fp32_accumulate`, `packer_accumulate` and `approximate` (unless the op has an argument of that name).
    Give an in-place op its arguments as they were before it ran. A result that does not pass may be computed
    again on copies of the device tensors, to tell `imprecise` from `wrong`.
    `arch` is the chip: by default that of the ttnn tensors' device, or else blackhole.
    """
    name = _op_name(op)
    if not record_of(name).takes_placement:
        return _judge_torch_result(name, got, args, named, arch)
    try:
        chip = arch or _chip_of_tensors((got, args, named))
        check_choice("arch", chip, GRIDS)
        return judge_ttnn_result(name, got, args, named, RunOptions(arch=chip))
    except InvalidVariation as error:
        raise UserError(f"{name}: {error}") from None


def _op_name(op: Any) -> str:
    name = getattr(op, "python_fully_qualified_name", op)
    if not isinstance(name, str | torch._ops.OpOverload):
        raise UserError(
            "the first argument names the op, as in 'ttnn.matmul' or 'aten.mm.default'; "
            f"this is a {type(op).__name__}"
        )
    return str(name)


def _judge_torch_result(
    op: str, got: Any, args: tuple[Any, ...], named: dict[str, Any], arch: str | None
) -> Verdict:
    compute_config = named.pop("compute_config", None)
    has_block_floats = not _ttnn_dtypes((got, args, named)).isdisjoint(BLOCK_FLOATS)
    try:
        schema = schema_of(op)
        setting_names = [name for name in _SETTINGS if name in named and name not in schema.parameters]
        asked = {_SETTINGS[name]: named.pop(name) for name in setting_names}
        settings = Settings.from_json({name: value for name, value in asked.items() if value is not None})
        given = _arguments_by_name(schema, args, named)
        entry = {"op": op, "args": {name: _to_json(value) for name, value in given.items()}}
        variation = canonical(Variation.from_json(entry))
        outputs = _on_host(flat_outputs(got))
        tensors = {name: _on_host(value) for name, value in given.items() if _has_tensor(value)}
        other_args = {name: _with_cpu_device(value) for name, value in build_meta(variation).args.items()}
        call = Call(schema, other_args | tensors)
        chip = arch or _chip_of_tensors((got, args, named))
        check_choice("arch", chip, GRIDS)
        compute = _compute_from_config(compute_config) or call.record.default_compute(variation.args, chip)
        compute = compute.on_chip(chip)
    except InvalidVariation as error:
        raise UserError(f"{op}: {error}") from None
    outputs = [as_tensor(output) if isinstance(output, int | float) else output for output in outputs]
    try:
        with torch.random.fork_rng(devices=[]):
            # Each run gets its own copies, since an op may write to arguments that its schema does not mark.
            declared = call.with_tensors(copy.deepcopy).outputs()
            tested = CallUnderTest(
                call.with_tensors(copy.deepcopy),
                declared,
                compute.with_settings(settings),
                block_floats=has_block_floats,
            )
            tested = tested.with_reference()
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"torch refuses {variation}: {error}") from None
    if tested.reference is None:
        raise UserError(f"{variation} cannot be judged: {verdicts.judge(tested, Observation()).message}")
    if "bfloat4_b" in _ttnn_dtypes(got):
        tested = replace(tested, reference=replace(tested.reference, is_coarse=True))
    try:
        verdict = verdicts.judge(tested, Observation(outputs=outputs))
    except NotImplementedError as error:
        raise UserError(f"{variation} cannot be judged: {error}") from None
    if verdict.outcome == "wrong" and verdict.unexplained and (device := _device_of((got, args, named))):
        verdict = judge_with_kernel_reruns(variation, tested, Observation(outputs=outputs), device) or verdict
    dtypes = [
        (output.dtype, wanted.dtype)
        for output, wanted in zip(outputs, declared, strict=False)
        if output is not None and wanted is not None
    ]
    if verdict.outcome == "wrong" and (torch.bfloat16, torch.float32) in dtypes:
        # This is the likelier cause, so the hint about low settings gives way to it.
        reasons = [reason for reason in verdict.reasons if reason.kind != "settings_untried"]
        return verdict.with_reasons(*reasons, make_reason("wider_arguments"))
    return verdict


def assert_right(op: Any, got: Any, /, *args: Any, strict: bool = False, **named: Any) -> Verdict:
    """Call `judge`, and raise `AssertionError` if the outcome is `wrong` or, with `strict`, `imprecise`."""
    __tracebackhide__ = True
    verdict = judge(op, got, *args, **named)
    if verdict.outcome == "wrong" or (strict and verdict.outcome != "pass"):
        metrics = {"PCC": verdict.pcc, "gain": verdict.gain, "rel L2": verdict.rel_l2}
        summary = ", ".join(
            f"{name} undefined" if value is None else f"{name} {value:.6g}" for name, value in metrics.items()
        )
        raise AssertionError(f"{_op_name(op)} is {verdict.outcome}: {verdict.message}\n{summary}")
    return verdict


def _arguments_by_name(schema: Schema, args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    names = [name for name, parameter in schema.parameters.items() if not parameter.keyword_only]
    if len(args) > len(names):
        raise InvalidVariation(
            f"{len(args)} arguments follow the result; by position it takes {', '.join(names)}"
        )
    if twice := [name for name in names[: len(args)] if name in named]:
        raise InvalidVariation(f"argument {twice[0]!r} is given twice")
    return dict(zip(names, args, strict=False)) | named


def _is_ttnn(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("ttnn"), "Tensor", ()))


def _ttnn_dtypes(values: Any) -> set[str]:
    return {leaf.dtype.name.lower() for leaf in tree_leaves(values) if _is_ttnn(leaf)}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or _is_ttnn(value)


def _has_tensor(value: Any) -> bool:
    return any(map(_is_tensor, tree_leaves(value)))


def _to_json(value: Any) -> Any:
    """Return an argument in the form that a variation file uses."""
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if _is_ttnn(value):
        name = value.dtype.name.lower()
        return {"shape": list(value.shape), "dtype": _TTNN_INTEGERS.get(name, name)}
    if isinstance(value, torch.Tensor):
        return {"shape": list(value.shape), "dtype": _to_json(value.dtype)}
    is_named = isinstance(value, torch.dtype | torch.memory_format | torch.layout | torch.device)
    return str(value).removeprefix("torch.") if is_named else value


def _on_host(value: Any) -> Any:
    """Convert torch or ttnn tensors to CPU tensors, and raise for those that cannot be judged."""
    if isinstance(value, list | tuple):
        return [item if item is None else _on_host(item) for item in value]
    if not _is_tensor(value):
        if isinstance(value, int | float):
            return value
        raise InvalidVariation(f"expected a torch or ttnn tensor, not {type(value).__name__}")
    if (name := _to_json(value)["dtype"]) == "float16":
        raise InvalidVariation("the device has no float16; give the tensors that it was given")
    if name.startswith(("complex", "float8", "float4")):
        raise InvalidVariation(f"the device has no {name}")
    if isinstance(value, torch.Tensor) and (value.is_meta or value.layout != torch.strided):
        raise InvalidVariation(
            "a tensor is sparse or on the meta device; give dense tensors that hold values"
        )
    if _is_ttnn(value):
        value = sys.modules["ttnn"].to_torch(value).as_subclass(torch.Tensor)
    if name in BLOCK_FLOATS:
        return value.bfloat16()
    return value.long() if value.dtype in (torch.uint16, torch.uint32) else value.detach().cpu()


def _with_cpu_device(value: Any) -> Any:
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _compute_from_config(config: Any) -> Compute | None:
    compute = compute_of(config)
    if compute is None and config is not None:
        raise InvalidVariation(
            f"compute_config is a {type(config).__name__}, not ttnn's compute kernel config"
        )
    return compute


def _device_of(tensors: Any) -> Any:
    """Return the device of the first ttnn tensor that is on one, or None."""
    allocated = (leaf for leaf in tree_leaves(tensors) if _is_ttnn(leaf) and leaf.is_allocated())
    return next(filter(None, (tensor.device() for tensor in allocated)), None)


def _chip_of_tensors(tensors: Any) -> str:
    device = _device_of(tensors)
    return chip_of(device) if device else "blackhole"

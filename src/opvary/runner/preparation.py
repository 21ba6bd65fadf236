"""Preparing a variation to run: building its inputs and the job that the worker gets."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from opvary.data.board_types import board_type
from opvary.data.mesh import mesh_text
from opvary.data.reason import Reason, make_reason
from opvary.data.result import TYPICAL, Outcome
from opvary.data.tensor import BLOCK_FLOATS, InvalidVariation
from opvary.data.variation import (
    DISPATCH_CONFIGS,
    DISPATCH_PARAM,
    EarlierCall,
    RecordedDevice,
    Settings,
    Variation,
    dtypes_in,
    tensors_in,
)
from opvary.inputs.build import build, build_meta, build_on, chip_key, on_device_dtypes
from opvary.inputs.probes import Probe, ProbeInputs, probes_of
from opvary.ops import Call, Unjudged, is_defined, record_of
from opvary.ops.compute import Compute
from opvary.runner.limits import element_limit
from opvary.runner.options import RunOptions
from opvary.runner.protocol import Job, JobOperands
from opvary.verdict.observation import unjudged_reason

# The device params that decide whether a call fits. The others only set memory aside for traces.
_DECIDING_DEVICE_PARAMS = ("l1_small_size", "worker_l1_size")


class Unrunnable(Exception):
    """The case cannot be sent to the device, and ends with this outcome."""

    def __init__(self, outcome: Outcome, reason: Reason) -> None:
        super().__init__(str(reason))
        self.outcome, self.reason = outcome, reason


def torch_refusal(error: Exception) -> Unrunnable:
    """Convert an error from building the inputs or computing the reference into an `Unrunnable`."""
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return Unrunnable("not_run", make_reason("host_memory"))
    text = str(error).strip().partition("\n")[0]
    return Unrunnable(
        "error", make_reason("said" if isinstance(error, InvalidVariation) else "torch_refuses", text=text)
    )


@dataclass(frozen=True)
class GivenTensors:
    """Tensors to use instead of random inputs, in argument order. Unless `is_judged`, no values are compared."""

    tensors: Sequence[torch.Tensor]
    is_judged: bool = True
    # The outputs on the meta device, by variation id. Calls that share this dict compute each only once.
    known_outputs: dict[str, list[torch.Tensor | None]] = field(default_factory=dict)


@dataclass(frozen=True)
class PreparedCase:
    """A variation with its inputs built, ready to be submitted to a worker."""

    variation: Variation
    call: Call  # with values, except on `dry`
    job: Job
    settings: Settings  # the variation's own, over the run's
    defaults: Compute
    key: str | None = None  # seeds the further probes; None if the case has none
    probe: Probe | None = None  # None for the first
    unjudged: Reason | None = None  # why this ttnn call has no reference
    given: GivenTensors | None = None

    @property
    def is_real(self) -> bool:
        """Whether its tensors are a model's own."""
        specs = tensors_in(self.variation.args)
        return self.given is not None or any(spec.values and spec.values.source for spec in specs)

    def with_settings(self, settings: Settings) -> PreparedCase:
        job = replace(self.job, compute=self.defaults.with_settings(settings) if settings else None)
        return replace(self, job=job, settings=settings)

    def probe_applies_under(self, compute: Compute | None) -> bool:
        """Return whether the probe applies: one that needs full precision would wrongly fail lower settings."""
        if not (self.probe and self.probe.needs_all_bits):
            return True
        return compute is not None and compute.fp32_accumulate and compute.fidelity in ("HiFi3", "HiFi4")


def prepare(
    variation: Variation, options: RunOptions, key: str | None = None, given: GivenTensors | None = None
) -> PreparedCase:
    """Build the variation's inputs and job, or raise `Unrunnable`. Nothing is allocated for an oversized case.

    `key` is the id that seeds the inputs, by default the variation's own. With `given`, no inputs are drawn.
    """
    if (mesh := variation.device.mesh) and mesh_text(mesh) != options.mesh:
        raise Unrunnable("not_run", make_reason("mesh", shape=mesh_text(mesh)))
    if not is_defined(variation.op):
        raise Unrunnable("not_run", make_reason("undefined_op", op=variation.op))
    # One that was captured on a single chip runs there, to show what the program met.
    if record_of(variation.op).is_collective and not (variation.device.mesh or variation.device.chip):
        raise Unrunnable("not_run", make_reason("no_mesh"))
    key = key or variation.id
    resolved = on_device_dtypes(variation, options.dtype)
    call, operands, has_known_shapes, unjudged = _build_operands(resolved, options, key, given)
    job = _job_for(resolved, operands, options)
    for number, earlier in enumerate(variation.prelude, 1):
        earlier_job = _earlier_job(variation, earlier, options, earlier_key(key, number))
        earlier_job = replace(earlier_job, reuses_buffers=job.reuses_buffers)
        job = replace(job, prelude=(*job.prelude, earlier_job), reuses_buffers=earlier.reused)
    job = replace(job, fresh_kernels=bool(job.prelude))  # the prelude is all that came before
    defaults = call.record.default_compute(resolved.args, options.arch)
    # Where the outputs' shapes depend on the values, other values would be another case.
    has_probes = not unjudged and (call.record.has_static_shapes or has_known_shapes)
    probe_key = f"{options.seed}/{key}" if has_probes and options.target != "dry" and not given else None
    prepared = PreparedCase(
        variation, call, job, Settings(), defaults, probe_key, unjudged=unjudged, given=given
    )
    return prepared.with_settings(variation.settings.over(options.settings))


def earlier_key(key: str, number: int) -> str:
    """Return what seeds the inputs of a prelude's call. The calls are numbered from 1."""
    return f"{key}/before" if number == 1 else f"{key}/before{number}"


def _job_for(resolved: Variation, operands: JobOperands, options: RunOptions) -> Job:
    dtypes = dtypes_in(resolved.args)
    return Job(
        resolved.op,
        resolved.schema,
        operands,
        block_floats=not dtypes.isdisjoint(BLOCK_FLOATS),
        compile=options.compile,
        dtypes=dtypes,
        origin=_recorded_device(resolved, options),
        board=None if options.target == "card" else board_type(options.arch, options.board).name,
    )


def _earlier_job(variation: Variation, call: EarlierCall, options: RunOptions, key: str) -> Job:
    """Return the job of one call of the variation's prelude. Raises `Unrunnable`."""
    earlier = variation.in_full(call)
    if not is_defined(earlier.op):
        raise Unrunnable("not_run", make_reason("undefined_op", op=earlier.op))
    resolved = on_device_dtypes(earlier, options.dtype)
    operands = _build_operands(resolved, options, key)[1]
    return replace(_job_for(resolved, operands, options), shares=call.shares)


def with_each_probe(prepared: PreparedCase, only: str | None = None) -> Iterator[PreparedCase]:
    """Yield the case on each of its probes, or `only` on the one of that name.

    If the variation lacks that one, `edges` stands in for `edges-2`, and the typical values for the rest.
    """
    if only == TYPICAL or prepared.key is None:
        yield prepared
        return
    if only is None:
        yield prepared
    operands = prepared.job.operands
    chips = [
        ProbeInputs(call, operands.specs, operands.declared, chip_key(prepared.key, chip))
        for chip, call in enumerate(prepared.call.on_each_chip())
    ]
    probes_by_chip = [{probe.name: probe for probe in probes_of(inputs)} for inputs in chips]
    probes = probes_by_chip[0]

    def filled(name: str) -> Call | None:
        """Return the call with the probe's values, unless some chip cannot have them."""
        pairs = zip(chips, probes_by_chip, strict=True)
        calls = [call for inputs, own in pairs if name in own and (call := inputs.filled(own[name]))]
        return prepared.call.with_chips(calls) if len(calls) == len(chips) else None

    named = only and (probes.get(only) or probes.get(only.rpartition("-")[0]))
    for probe in probes.values() if only is None else [named]:
        if probe and (call := filled(probe.name)) is not None:
            job = replace(prepared.job, operands=replace(operands, args=call.device_args()))
            yield replace(prepared, call=call, job=job, probe=probe)
        elif only:
            yield prepared


def _recorded_device(variation: Variation, options: RunOptions) -> RecordedDevice:
    """Keep the device params that the call was recorded under, except those that the run overrides."""
    overridden = {param.partition("=")[0] for param in options.device_param}
    params = {
        name: value
        for name, value in variation.device.params.items()
        if name in _DECIDING_DEVICE_PARAMS and name not in overridden
    }
    # It decides which cores are left for programs. Another chip has other choices, and the model has none.
    dispatch = variation.device.params.get(DISPATCH_PARAM)
    if dispatch in DISPATCH_CONFIGS and variation.device.chip == options.arch and options.target != "model":
        params[DISPATCH_PARAM] = dispatch
    return replace(variation.device, params=params)


def _build_operands(
    variation: Variation, options: RunOptions, key: str, given: GivenTensors | None = None
) -> tuple[Call, JobOperands, bool, Reason | None]:
    """Build one call.

    Return the call, its operands for the worker, whether its output shapes follow from the input shapes
    alone, and the reason if it has no reference.
    """
    is_dry = options.target == "dry"
    limit = options.max_elements or element_limit(with_values=not is_dry)
    chips = 1 if is_dry else math.prod(variation.device.mesh or ())
    size = chips * sum(max(spec.numel, spec.storage_size) for spec in tensors_in(variation.args))
    _check_size(size, limit)
    declared: list[torch.Tensor | None] | None
    unjudged = None
    known_outputs = given.known_outputs if given and not is_dry else {}
    try:
        if key not in known_outputs:
            call = build_meta(variation)
            known_outputs[key] = call.outputs()
        meta_outputs = known_outputs[key]
    except Unjudged as error:
        declared, unjudged = [], error.reason
    except Exception:  # the outputs depend on the values, or the call is wrong: real torch decides
        _check_size(size, min(limit, element_limit(with_values=True)))
        declared = None
    else:
        _check_size(
            size + chips * sum(output.numel() for output in meta_outputs if output is not None), limit
        )
        declared = meta_outputs
    has_known_shapes = declared is not None
    try:
        if not is_dry or declared is None:
            if given is None:
                real = build(variation, options.seed, key=key, observed=options.observed)
            else:
                real = build_on(variation, given.tensors)
            if declared is None:
                declared, unjudged = _real_outputs(real)
            call = real.with_tensors(lambda tensor: tensor.to("meta")) if is_dry else real
    except Exception as error:
        raise torch_refusal(error) from None
    if not is_dry and any(
        spec.dtype == "int64" and not torch.equal(tensor, tensor.int().long())
        for tensor, spec in zip(call.tensors(), tensors_in(call.specs), strict=True)
    ):
        raise Unrunnable("not_run", make_reason("too_wide"))
    outputs = [None if output is None else output.to("meta") for output in declared]
    return (
        call,
        JobOperands(call.device_args(), call.specs, outputs, variation.args, call.written),
        has_known_shapes,
        unjudged,
    )


def _real_outputs(call: Call) -> tuple[list[torch.Tensor | None], Reason | None]:
    """Compute the outputs from real values. For a ttnn call whose reference fails, return the reason instead."""
    try:
        return call.outputs(), None
    except Exception as error:
        if call.record.torch_is_reference:
            raise
        return [], unjudged_reason(error)


def _check_size(elements: int, limit: int) -> None:
    if elements > limit:
        raise Unrunnable("not_run", make_reason("too_large", elements=elements, limit=limit))

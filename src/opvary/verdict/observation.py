"""The two inputs of the judge: a call with its expected result, and everything that the call produced."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import torch

from opvary.data.reason import Reason, make_reason
from opvary.data.result import Outcome
from opvary.data.tensor import TensorSpec
from opvary.ops import Call, Unjudged
from opvary.ops.compute import Compute
from opvary.verdict.metrics import raw_bytes
from opvary.verdict.reference import Reference, reference_of


@dataclass(frozen=True)
class CallUnderTest:
    """A call, what it should produce, and the conditions that it is held to."""

    call: Call
    declared: Sequence[torch.Tensor | None]  # the outputs' shapes and dtypes
    defaults: Compute  # the settings that apply if ttnn is given none, and the chip
    reference: Reference | None = None  # without one, only the form of the outputs is checked
    unjudged: Reason | None = None  # why this call can have no reference
    has_values: bool = True  # false on the mock device
    block_floats: bool = False
    asked: Compute | None = None  # the settings that it was told to run under
    takes_settings: bool = False
    is_decomposed: bool = False  # it ran as several ops, so no one op's rounding predicts its error
    is_further_probe: bool = False  # its values are a probe's, and not the typical ones
    min_pcc: float | None = None
    repeat: int = 1  # how many runs must agree bit for bit
    chips: tuple[CallUnderTest, ...] = ()  # on a mesh, each chip's own call and reference

    def with_reference(self) -> CallUnderTest:
        """Return the call with its reference. An error leaves it unjudged, unless torch refuses the call."""
        try:
            reference = reference_of(self.call, list(self.declared), block_floats=self.block_floats)
        except Exception as error:
            if self.call.record.torch_is_reference and not isinstance(error, Unjudged):
                raise
            return replace(self, unjudged=unjudged_reason(error))
        return replace(self, reference=reference)

    @property
    def specified_outputs(self) -> list[Any]:
        """`declared`, with None for each output whose contents may be anything."""
        skipped = self.call.record.unspecified_for(self.call.args)
        return [None if position in skipped else output for position, output in enumerate(self.declared)]

    @property
    def exact_arguments(self) -> dict[str, Any]:
        """The arguments that ask for an approximation, with the values that would turn it off."""
        return self.call.record.exact_arguments(self.call.specs)


def unjudged_reason(error: Exception) -> Reason:
    """Turn what a call's reference raised into the reason why the call is unjudged."""
    if isinstance(error, Unjudged):
        return error.reason
    return make_reason("reference_raised", text=f"{type(error).__name__}: {error}".partition("\n")[0][:300])


@dataclass(frozen=True)
class Effects:
    """What a call did to its arguments and to memory. Arguments are named by their labels."""

    freed: list[str] = field(default_factory=list)
    changed: dict[str, torch.Tensor] = field(default_factory=dict)  # with their new values
    aliases: list[tuple[int, str]] = field(default_factory=list)  # (output, label of the shared tensor)
    dtypes: list[str | None] = field(default_factory=list)  # ttnn's, of each output
    earlier: list[str] = field(default_factory=list)  # the tensors of earlier calls that it changed or freed


@dataclass(frozen=True)
class Observation:
    """Everything that one call produced: its outputs as torch tensors and its side effects, or a failure.

    On a mesh, each tensor holds the chips' shards, stacked in a new first dimension.
    """

    failure: Outcome | None = None
    reasons: tuple[Reason, ...] = ()  # of the failure
    outputs: list[Any] = field(default_factory=list)
    effects: Effects | None = None  # None if they were not observed
    placements: list[TensorSpec] = field(default_factory=list)  # of a ttnn call's outputs, on real ttnn
    compute: Compute | None = None  # the config that ttnn was given; None is ttnn's defaults
    device_ops: list[str] = field(default_factory=list)
    host_work: list[str] = field(default_factory=list)  # what a kernel did to values on the host
    warm: Observation | None = None  # a second call with its programs cached, if that gave other bits


ObservationT = TypeVar("ObservationT", bound=Observation)


class Rerun(Protocol):
    def __call__(self, compute: Compute | None = None, *, exact: bool = False) -> Observation:
        """Make the call again, under `compute` if that is given. With `exact`, use no approximation."""


def digest(tensors: Sequence[torch.Tensor | None]) -> str:
    """Hash the tensors' dtypes, shapes and bits."""
    hashed = hashlib.blake2b(digest_size=8)
    for tensor in tensors:
        if tensor is not None:
            hashed.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
            hashed.update(raw_bytes(tensor).data if tensor.numel() else b"")
    return hashed.hexdigest()

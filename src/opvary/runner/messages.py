"""What a runner and its worker say to each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opvary.arithmetic.compute import Compute
from opvary.result import Outcome, Reason, because
from opvary.variation import Origin, TensorSpec
from opvary.verdict.effects import Effects


@dataclass(frozen=True)
class Setup:
    target: str
    kernel_folders: list[Path] = field(default_factory=list)
    definitions: list[str] = field(default_factory=list)  # modules and files that define custom ops
    device_params: dict[str, int] = field(default_factory=dict)
    threads: int = 1
    arch: str = "blackhole"  # the chip that the model stands in for
    is_restart: bool = False  # the runner already knows the kernels


@dataclass(frozen=True)
class KernelInfo:
    decomposed: bool
    takes_settings: bool
    source_hash: str
    is_users: bool = False  # it is, or may reach, a kernel from outside the bundled folder


@dataclass(frozen=True)
class Operands:
    """One call's arguments. On `dry` its tensors are on torch's meta device."""

    args: dict[str, Any]  # as torch takes them
    specs: dict[str, Any]  # as the variation has them: each tensor's dtype, layout and memory
    declared: list[Any]  # the outputs, on the meta device
    given: dict[str, Any] = field(default_factory=dict)  # `specs`, without those at their defaults
    written: list[str] = field(default_factory=list)  # the arguments that the op writes


@dataclass(frozen=True)
class Job:
    op: str
    schema: str | None
    operands: Operands
    before: Operands | None = None  # a call to make first, which fills the program cache
    compute: Compute | None = None  # None leaves ttnn's defaults
    block_floats: bool = False
    compile: bool = False
    record_script: bool = False
    dtypes: frozenset[str] = frozenset()  # all that the variation names
    origin: Origin = field(default_factory=Origin)  # of a ttnn call, with the device params to run it under


@dataclass
class Reply:
    """With no `failure`, `outputs` are the kernel's, as torch tensors."""

    failure: Outcome | None = None
    message: str = ""
    outputs: list[Any] = field(default_factory=list)
    ttnn_calls: list[str] = field(default_factory=list)
    device_ops: list[str] = field(default_factory=list)
    host_trips: int = 0
    host_work: list[str] = field(default_factory=list)  # what the kernel did to values on the host
    timing: dict[str, float] = field(default_factory=dict)
    script: Any = None  # the calls that were made, when the job asked for them
    log: str = ""
    board: str | None = None
    placements: list[TensorSpec] = field(default_factory=list)  # of a ttnn call's outputs; none on the model
    reason: Reason | None = None  # of the failure, where `message` is not just ttnn's own words
    warm: Reply | None = None  # of the second call on a card, where its outputs have other bits
    reads: dict[str, str] = field(default_factory=dict)  # the files that the kernel has opened
    refused: Reason | None = None  # which of the kernel's calls ttnn refused
    effects: Effects | None = None
    compute: Compute | None = None  # the config that its ttnn calls were given; None is ttnn's defaults
    emulated: bool = False  # an in-place, `out` or `_copy` spelling ran as its functional op

    @property
    def reasons(self) -> list[Reason]:
        if not self.failure:
            return []
        return [self.reason or because("said", text=self.message), *([self.refused] if self.refused else [])]

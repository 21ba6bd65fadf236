"""What a runner and its worker say to each other."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opvary.arithmetic.compute import Compute
from opvary.native.signatures import compute_argument, is_known, overloads_of
from opvary.variation import Origin
from opvary.verdict.observation import Observation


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

    @classmethod
    def of_ttnn_op(cls, op: str) -> KernelInfo:
        """Describe a ttnn op, which is called directly and has no kernel."""
        takes_settings = is_known(op) and any(map(compute_argument, overloads_of(op)))
        return cls(decomposed=False, takes_settings=takes_settings, source_hash="")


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


@dataclass(frozen=True)
class Reply(Observation):
    """A worker's observation of one job, with the details that a result records but the judge does not need."""

    ttnn_calls: list[str] = field(default_factory=list)
    host_trips: int = 0
    timing: dict[str, float] = field(default_factory=dict)
    script: Any = None  # the calls that were made, when the job asked for them
    log: str = ""
    board: str | None = None
    reads: dict[str, str] = field(
        default_factory=dict
    )  # the files and environment variables that the kernel has read
    emulated: bool = False  # an in-place, `out` or `_copy` variant ran as its functional op

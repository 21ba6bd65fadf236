"""What a live check knows about a program: its calls, their tensors, and the call to blame."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from opvary.capture.ttnn_calls.recorder import short_path
from opvary.data.mesh import MeshShape, Placement
from opvary.data.variation import Variation
from opvary.programs.live.store import StoredValues
from opvary.runner.trial import Trial

SPLIT_BY_CHIP = "ttnn.get_device_tensors"
CulpritKind = Literal["wrong", "context", "overwritten", "diverges"]
Role = Literal["upload", "compute", "download", "free"]
# Makes a call on fresh uploads of these tensors, which are in argument order, and judges it.
RunOnCopies = Callable[[Variation, Sequence[torch.Tensor]], Trial]


class Producer(NamedTuple):
    """The call that last wrote a tensor, and the tensor's position among that call's outputs."""

    call: int
    output: int


@dataclass(frozen=True)
class LiveTensor:
    """An input as it was before the call, or an output."""

    name: str  # such as "input_tensor_a", "tensors[1]" or "output 0"
    shape: tuple[int, ...]
    dtype: str  # ttnn's, or torch's for the source of an upload
    values: StoredValues | None = None  # None if they could not be read, or the store is full
    producer: Producer | None = None  # None for an output, and for a tensor from before the check
    padding: float | None = None  # the largest value in the tile padding, unless it is all zero
    padded_by: int | None = None  # the call that left that value there
    mesh: MeshShape | None = None  # if set, `shape` and `values` are those of its shards, stacked by chip
    placement: Placement | None = None


@dataclass(frozen=True)
class LiveCall:
    """One call of the program.

    An upload's input is the torch tensor, and its output is what the device then holds. The outputs of an
    in-place op start with the arguments that it wrote.
    """

    index: int  # its position among all the calls of its process
    op: str
    file: str
    line: int
    role: Role
    inputs: tuple[LiveTensor, ...] = ()
    outputs: tuple[LiveTensor, ...] = ()
    variation: Variation | None = None  # None for a transfer, or a call that cannot be written down
    outcome: str | None = None  # as in a run; None if it was not judged
    rel_l2: float | None = None  # against the op's reference on the call's own inputs
    advice: str | None = None  # what an imprecise call passes with
    callers: tuple[tuple[str, int], ...] = ()  # the files and lines that led to it, innermost first
    # If it did not pass: the index of the call like it, perhaps itself, whose reruns decide its outcome.
    represented_by: int | None = None

    @property
    def place(self) -> str:
        """The file and line, as in `port.py:53`."""
        return f"{short_path(self.file)}:{self.line}"

    def summary(self) -> dict[str, Any]:
        """Return the call's op, place and index as plain data."""
        return {"op": self.op, "file": self.file, "line": self.line, "call": self.index}


@dataclass(frozen=True)
class Culprit:
    """A call that spoils the program's answer. `details` is plain data, which `--json` prints with it."""

    kind: CulpritKind
    call: LiveCall
    message: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Trace:
    """The calls of one process whose tensors were read, by index and in order.

    Calls that were passed over are absent, so a producer may be missing.
    """

    folder: Path
    calls: dict[int, LiveCall]
    is_complete: bool  # the program finished, and none of its calls was passed over


@dataclass(frozen=True)
class Comparison:
    """What comparing a trace with the program's torch reference adds to the answer."""

    culprit: Culprit | None = None
    has_reference: bool = False
    lines: Sequence[str] = ()  # for the terminal, after the culprit
    fields: dict[str, Any] = field(default_factory=dict)  # for `--json`, at its top level
    gap: str | None = None  # why a result that has a reference could not be compared with it

"""The graph of a replayed program, whose nodes are torch ops and ttnn calls, and ways to walk it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opvary.ops import Call, Op, record_of
from opvary.programs.live.reference import TorchStep
from opvary.programs.live.store import StoredValues
from opvary.programs.live.trace import LiveCall, LiveTensor


@dataclass(eq=False)
class Value:
    """A tensor of the replay."""

    held: Tensor | StoredValues
    node: Node | None = None  # what last wrote it
    leaf: int | None = None  # its buffer, if the program's torch ops did not compute it
    # The relative error that it may have because some call before it could not be replayed.
    noise: float = 0.0
    is_inner: bool = False  # an intermediate value of a fused op
    lacks: str | None = None  # see `InnerValue`

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.held.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def load(self) -> Tensor:
        return self.held if isinstance(self.held, Tensor) else self.held.load()


@dataclass(eq=False)
class Node:
    """A torch op or a ttnn call."""

    position: int
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    step: TorchStep | None = None
    call: LiveCall | None = None
    is_port: bool = False  # a ttnn call, or a torch op on what one returned
    is_movement: bool = False  # it only moves or copies values
    exact_call: Call | None = None  # the ttnn call in float32, without its tensors; None if not replayed
    children: list[Node] = field(default_factory=list)
    # For a ttnn call, what the device held for each of `inputs` and of `outputs`.
    device_inputs: list[LiveTensor] = field(default_factory=list)
    device_outputs: list[LiveTensor] = field(default_factory=list)
    # What became of a torch tensor that it wrote last. See `TorchRecord`.
    is_exported: bool = False
    is_held: bool = False
    is_internal: bool = True

    @property
    def is_arithmetic(self) -> bool:
        """Whether it is a ttnn call that computes new values."""
        return self.call is not None and not self.is_movement

    @property
    def record(self) -> Op:
        if self.call:
            return record_of(self.call.op)
        assert self.step
        return self.step.record

    @property
    def parents(self) -> list[Node]:
        return [value.node for value in self.inputs if value.node]


def origin_of(value: Value) -> Node | int | None:
    return value.node or value.leaf


def reachable(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Return these nodes and all that `neighbours` leads to, in the program's order."""
    found = set(starts)
    waiting = list(found)
    while waiting:
        new = set(neighbours(waiting.pop())) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda node: node.position)


def ancestors(*nodes: Node) -> list[Node]:
    """Return these nodes and all that they follow from, in the program's order."""
    return reachable(nodes, lambda node: node.parents)


def descendants(*nodes: Node) -> list[Node]:
    """Return these nodes and all that follow from them, in the program's order."""
    return reachable(nodes, lambda node: node.children)


def aten_op(step: TorchStep) -> Any:
    name, overload = step.op.split(".")
    return getattr(getattr(torch.ops.aten, name), overload)


def is_copy(node: Node) -> bool:
    """Return whether a torch op only copies or reshapes."""
    return node.step is not None and (node.is_movement or node.record.only_reshapes)


def computing_step(node: Node) -> TorchStep:
    """Return one of the reference's ops or, if it only copies or reshapes, the op that computed its values."""
    while node.parents and is_copy(node):
        node = node.parents[0]
    assert node.step
    return node.step


def describe(node: Node) -> str:
    """Name one of the reference's ops, with its module."""
    step = computing_step(node)
    op = f"aten.{step.op.partition('.')[0]}"
    return f"{op} in {step.module}" if step.module else op


def is_pointwise(node: Node) -> bool:
    if node.step:
        return torch.Tag.pointwise in aten_op(node.step).tags and not node.is_movement
    return bool(node.exact_call and node.exact_call.record.kind in ("basic", "function", "activation"))


def place_of(node: Node) -> str:
    assert node.call
    return f"{os.path.basename(node.call.file)}:{node.call.line}"


def upload_of(value: Value) -> Node | None:
    """Return the upload from which a tensor was only moved."""
    node = moves_to(value)[-1].node
    return node if node and node.call and node.call.role == "upload" else None


def moves_to(value: Value) -> list[Value]:
    """Return a tensor and those from which the port moved it, back to an upload or a computed one."""
    moves = [value]
    while (node := moves[-1].node) and node.call and node.is_movement and node.inputs:
        if node.call.role == "upload":
            break
        moves.append(node.inputs[0])
    return moves

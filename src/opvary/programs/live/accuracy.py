"""Sharing out a port's rounding error among its calls.

A call's own error is its output less what its reference gives for the same inputs. To first order, the error of
the answer is the sum of these, each carried forward by the later calls. One backward pass gives every share.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opvary.data.tensor import BLOCK_FLOATS
from opvary.data.variation import Variation
from opvary.ops.cost import multiply_adds
from opvary.programs.live.graph import Node
from opvary.programs.live.judging import ordered_tensors
from opvary.programs.live.replay import (
    comparable,
    evaluate,
    relative_error,
    transferred,
    widen,
    with_operands,
)
from opvary.programs.live.trace import SPLIT_BY_CHIP, Producer, RunOnCopies
from opvary.runner.preparation import Unrunnable
from opvary.words import percent

_MAX_WORK_TO_RERUN = 6 * 10**7  # multiply-adds: about a second of the simulator


@dataclass(frozen=True)
class ErrorShares:
    """The relative error of a port's results, and each call's share of its square."""

    error: float
    shares: dict[Node, float]

    def effect(self, node: Node) -> float:
        """Return the error that the results would have from this call alone."""
        return self.error * math.sqrt(max(self.shares[node], 0))


def share_out_error(port: Sequence[Node], results: Sequence[Node]) -> ErrorShares:
    """Return the error of these downloads against their replayed values, and who adds it."""
    gradients: dict[Producer, Tensor] = {}
    squares = []
    for result in results:
        live, exact = result.device_inputs[0], comparable(result.inputs[0].load())
        if live.values and live.producer and exact.any() and result.outputs[0].load().is_floating_point():
            error = comparable(live.values.load()).reshape(exact.shape) - exact
            _accumulate(gradients, live.producer, error / exact.square().sum())
            squares.append(float(error.square().sum() / exact.square().sum()))
    if not sum(squares):
        return ErrorShares(0.0, {})
    shares = {}
    for node in reversed(port):
        if node.call and node.call.role != "download":
            places = [node.call.outputs.index(live) for live in node.device_outputs]
            incoming = [gradients.pop(Producer(node.call.index, place), None) for place in places]
            if any(gradient is not None for gradient in incoming):
                shares[node] = _step_back(node, incoming, gradients) / sum(squares)
    return ErrorShares(math.sqrt(sum(squares) / len(squares)), shares)


def _accumulate(gradients: dict[Producer, Tensor], producer: Producer, gradient: Tensor) -> None:
    gradient = gradient.flatten().nan_to_num(0, 0, 0)
    earlier = gradients.get(producer)
    gradients[producer] = (
        gradient if earlier is None or earlier.shape != gradient.shape else earlier + gradient
    )


def _device_inputs(node: Node) -> list[Tensor]:
    return [
        widen(live.values.load()) if live.values else value.load().clone()
        for live, value in zip(node.device_inputs, node.inputs, strict=True)
    ]


def _ideal_outputs(node: Node, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """Return what a call would give without rounding."""
    if node.exact_call:
        return evaluate(with_operands(node.exact_call, inputs), node.device_outputs)
    assert node.call
    is_upload_to_mesh = node.call.role == "upload" and any(live.mesh for live in node.device_outputs)
    if inputs and (is_upload_to_mesh or node.call.op == SPLIT_BY_CHIP):
        outputs = transferred(node.call, inputs[0])
        return [outputs[node.call.outputs.index(live)] for live in node.device_outputs]
    is_copy = node.is_movement and inputs and all(value.size == inputs[0].numel() for value in node.outputs)
    return [inputs[0] if is_copy else None for _ in node.outputs]


def _step_back(node: Node, incoming: Sequence[Tensor | None], gradients: dict[Producer, Tensor]) -> float:
    """Pass gradients from a call's outputs to its inputs, and return its part of the squared error."""
    assert node.call
    # The source of an upload is taken unrounded, so that a cast on the host counts as the upload's.
    is_upload = node.call.role == "upload" and not any(parent.is_port for parent in node.parents)
    inputs = [value.load().clone() for value in node.inputs] if is_upload else _device_inputs(node)
    needed = [
        (live.producer, tensor.requires_grad_())
        for live, tensor in zip(node.device_inputs, inputs, strict=True)
        if live.producer and tensor.is_floating_point()
    ]
    part, weighted = 0.0, []
    with torch.enable_grad():
        for ideal, live, gradient in zip(
            _ideal_outputs(node, inputs), node.device_outputs, incoming, strict=True
        ):
            if ideal is None or gradient is None or ideal.numel() != gradient.numel():
                continue
            if live.values:
                own_error = comparable(live.values.load()).flatten() - comparable(ideal.detach()).flatten()
                part += float(own_error @ gradient.float())
            if ideal.requires_grad:
                weighted.append((ideal.flatten() * gradient).sum())
        if not weighted:
            return part
        try:
            outgoing = torch.autograd.grad(weighted, [tensor for _, tensor in needed], allow_unused=True)
        except RuntimeError:  # the reference has no derivative, so the calls before it get no share
            return part
    for (producer, _), gradient in zip(needed, outgoing, strict=True):
        if gradient is not None:
            _accumulate(gradients, producer, gradient)
    return part


def tested_advice(node: Node, run_on_copies: RunOnCopies | None) -> str | None:
    """Return the dtype or setting that most reduces a call's own error, if one at least halves it."""
    assert node.call
    live, inputs = node.device_outputs[0], _device_inputs(node)
    ideal = _ideal_outputs(node, inputs)[0]
    if ideal is None or live.values is None:
        return None
    error = relative_error(live.values.load(), ideal)
    errors = {}
    if node.is_movement and live.dtype in BLOCK_FLOATS:
        errors["bfloat16"] = relative_error(ideal.bfloat16(), ideal)
    elif node.call.advice:
        return f"passes with {node.call.advice}"
    elif run_on_copies and node.exact_call and not node.is_movement:
        by_name = {tensor.name: values for tensor, values in zip(node.device_inputs, inputs, strict=True)}
        for text, variation in _more_precise_calls(node).items():
            try:
                reply = run_on_copies(variation, ordered_tensors(variation, by_name)).reply
            except Unrunnable:
                continue
            output = reply.outputs[0] if reply.outputs and not reply.failure else None
            if output is not None and output.numel() == ideal.numel():
                errors[text] = relative_error(output, ideal)
    best = min(errors, key=errors.__getitem__, default=None)
    if best is None or errors[best] > error / 2:
        return None
    return f"with {best}, its own error falls from {percent(error)} to {percent(errors[best])}"


def _more_precise_calls(node: Node) -> dict[str, Variation]:
    assert node.call and node.call.variation and node.exact_call
    variation, record = node.call.variation, node.exact_call.record
    if multiply_adds(variation) > _MAX_WORK_TO_RERUN:
        return {}
    highest = record.default_compute(variation.args, variation.device.chip or "blackhole").highest
    calls = {highest.flags(): replace(variation, settings=highest)}
    if exact := record.exact_arguments(node.exact_call.specs):
        text = " and ".join(f"{name}={value}" for name, value in exact.items())
        calls[text] = replace(variation, args=variation.args | exact)
    if node.device_outputs[0].dtype in BLOCK_FLOATS and "dtype" in node.exact_call.args:
        calls["dtype=bfloat16"] = replace(variation, args=variation.args | {"dtype": "bfloat16"})
    return calls

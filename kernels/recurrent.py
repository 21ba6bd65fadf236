"""The pointwise part of a recurrent cell, after its matrix products."""

import ttnn

from opvary import kernel

from ._movement import cast, joined, sliced, unblocked


@kernel("aten._thnn_fused_lstm_cell.default")
def lstm_cell(
    input_gates: ttnn.Tensor,
    hidden_gates: ttnn.Tensor,
    cell: ttnn.Tensor,
    input_bias: ttnn.Tensor | None,
    hidden_bias: ttnn.Tensor | None,
) -> list[ttnn.Tensor]:
    gates, width = ttnn.add(unblocked(input_gates), hidden_gates), cell.shape[-1]
    for bias in (input_bias, hidden_bias):
        gates = gates if bias is None else ttnn.add(gates, bias)
    activations = (ttnn.sigmoid, ttnn.sigmoid, ttnn.tanh, ttnn.sigmoid)
    opened = [
        activate(sliced(gates, -1, at * width, (at + 1) * width)) for at, activate in enumerate(activations)
    ]
    admit, keep, candidate, emit = opened
    cell = ttnn.add(ttnn.multiply(keep, cell), ttnn.multiply(admit, candidate))
    results = ttnn.multiply(emit, ttnn.tanh(cell)), cell, joined(opened, -1)
    return [cast(it, input_gates.dtype) for it in results]

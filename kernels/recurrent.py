"""The pointwise part of a recurrent cell, after its matrix products."""

import ttnn

from opvary import kernel

from ._movement import cast, joined, sliced, widen_block_float


@kernel("aten._thnn_fused_lstm_cell.default")
def lstm_cell(
    input_gates: ttnn.Tensor,
    hidden_gates: ttnn.Tensor,
    cell: ttnn.Tensor,
    input_bias: ttnn.Tensor | None,
    hidden_bias: ttnn.Tensor | None,
) -> list[ttnn.Tensor]:
    gates, width = ttnn.add(widen_block_float(input_gates), hidden_gates), cell.shape[-1]
    for bias in (input_bias, hidden_bias):
        gates = gates if bias is None else ttnn.add(gates, bias)
    activations = (ttnn.sigmoid, ttnn.sigmoid, ttnn.tanh, ttnn.sigmoid)
    activated = [
        activate(sliced(gates, -1, index * width, (index + 1) * width))
        for index, activate in enumerate(activations)
    ]
    input_gate, forget_gate, candidate, output_gate = activated
    cell = ttnn.add(ttnn.multiply(forget_gate, cell), ttnn.multiply(input_gate, candidate))
    results = ttnn.multiply(output_gate, ttnn.tanh(cell)), cell, joined(activated, -1)
    return [cast(result, input_gates.dtype) for result in results]

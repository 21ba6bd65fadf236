"""How much of a core's L1 a call needs, from the graph capture that the worker makes anyway."""

from __future__ import annotations

from typing import Any

_WRAPPED = 2**63  # ttnn's unsigned total wraps if a call frees a tensor that is none of its operands


def can_measure_l1(ttnn: Any) -> bool:
    """Return whether this ttnn accounts for memory, which the `model` target does not."""
    return "extract_resource_usage_per_core" in vars(ttnn.graph)


def allocated_l1(ttnn: Any, device: Any) -> int:
    """Return the bytes of each core's L1 that tensors hold now."""
    return int(ttnn.get_memory_view(device, ttnn.BufferType.L1).total_bytes_allocated_per_bank)


def peak_l1(ttnn: Any, nodes: list[dict[str, Any]], operand_bytes: int) -> int | None:
    """Return the most bytes per core that a captured call's tensors and circular buffers hold at once."""
    # The operands were uploaded before the capture, so one allocation of them replaces its opening node.
    operands = {"node_type": "buffer_allocate", "params": {"type": "L1", "max_size_per_bank": operand_bytes}}
    peak = ttnn.graph.extract_resource_usage_per_core([nodes[0] | operands, *nodes[1:]]).peak_total
    return peak if peak < _WRAPPED else None

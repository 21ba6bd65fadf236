"""Which ttnn tensors share memory."""

from typing import Any


def buffer_of(tensor: Any) -> tuple[Any, int] | None:
    """Equal for two tensors in one buffer. None for a tensor that has none on the device."""
    if not tensor.is_allocated() or tensor.device() is None or not tensor.logical_volume():
        return None
    # Address 0 is that of every result while ttnn does not dispatch.
    return (tensor.memory_config().buffer_type, address) if (address := tensor.buffer_address()) else None

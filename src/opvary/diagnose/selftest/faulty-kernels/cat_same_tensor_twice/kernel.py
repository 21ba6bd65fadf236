"""Output offsets are kept in a map by buffer address, so cat([f, f]) writes f once and leaves the other part zero."""

import ttnn

from opvary import kernel

OFFSETS = {}


@kernel("aten.cat.default")
def k(tensors, dim):
    OFFSETS.clear()
    keys = [tensor.buffer_address() for tensor in tensors]
    OFFSETS.update({key: place for place, key in enumerate(keys)})
    parts = [
        tensor if OFFSETS[key] == place else ttnn.zeros_like(tensor)
        for place, (key, tensor) in enumerate(zip(keys, tensors, strict=True))
    ]
    return ttnn.concat(parts, dim % len(parts[0].shape)) if len(parts) > 1 else ttnn.clone(parts[0])

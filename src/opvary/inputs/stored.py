"""Reading a tensor from the safetensors file that a variation names."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from opvary.variation import Invalid
from opvary.variation.stored import Stored, file_digest


def stored_values(source: Stored, shape: tuple[int, ...]) -> torch.Tensor:
    """A search resizes tensors: a smaller one is the leading corner, and a larger one repeats."""
    try:
        if source.sha256 not in ("", file_digest(Path(source.file))):
            raise Invalid(f"{source.file} is not the file that the variation was saved with")
        with safe_open(source.file, "pt") as file:
            values = file.get_tensor(source.name).clone()  # or it would be a map of the file
    except OSError as error:
        raise Invalid(f"{source.file} cannot be read: {error.strerror}") from None
    except SafetensorError as error:
        raise Invalid(f"{source.file}: {error}") from None
    if values.shape == shape:
        return values
    if not values.numel():
        return values.new_zeros(shape)
    if values.ndim != len(shape):
        return values.flatten()[torch.arange(torch.Size(shape).numel()) % values.numel()].reshape(shape)
    for dim, size in enumerate(shape):
        values = values.index_select(dim, torch.arange(size) % values.shape[dim])
    return values

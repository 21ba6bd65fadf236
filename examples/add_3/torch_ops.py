"""The op as torch knows it. Its body is the reference that the kernel is judged against."""

import torch


@torch.library.custom_op("custom::add_3", mutates_args=())
def add_3(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return a + b + c


@add_3.register_fake
def _shape_of_add_3(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return a + b + c

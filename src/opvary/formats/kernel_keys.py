"""ExecuTorch's kernel keys: the dtype and dim order of each of a call's tensors. This loads torch."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

from opvary.inputs import Call, build, build_meta
from opvary.variation import Variation, tensors_in

# By the number that each has in torch's C++.
DTYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")))
DTYPES |= {8: "complex32", 9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16"}
_CODES = {getattr(torch, name): code for code, name in DTYPES.items()}
_MAX_ON_CPU = 2**24


@dataclass(frozen=True)
class KernelKey:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __str__(self) -> str:
        """ExecuTorch's generator lists the returned value, of which it takes the first tensor, last."""
        return "v1/" + "|".join(self.inputs + self.outputs + self.outputs[:1])

    def serves(self, key: str) -> bool:
        """Hand-written keys leave out the returned value, or every output."""
        tensors = tuple(key.partition("/")[2].split("|"))
        ends = (self.outputs + self.outputs[:1], self.outputs, ())
        return any(tensors == self.inputs + end for end in ends)


def kernel_key(variation: Variation) -> KernelKey | None:
    """None where torch cannot tell what the call returns."""
    if variation.incomplete:
        return None
    # The meta device cannot run an op whose output's shape depends on values.
    small = sum(tensor.storage_size for tensor in tensors_in(variation.args)) <= _MAX_ON_CPU
    for builder in (build_meta, build) if small else (build_meta,):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _key(builder(variation))
        except Exception as error:
            if not isinstance(error, NotImplementedError) and "meta" not in str(error).lower():
                break
    return None


def _key(call: Call) -> KernelKey:
    first = next((value for value in call.args.values() if isinstance(value, torch.Tensor)), None)
    inputs = []
    for name, value in call.args.items():
        if call.schema.parameters[name].kind == "Tensor" and isinstance(value, int | float):
            # A number given for a tensor becomes one of rank 0 on export.
            like = torch.tensor(value) if first is None else first
            value = torch.empty((), dtype=torch.result_type(like, value), device="meta")
        inputs += _described(value)
    returned = call.run()
    results = returned if isinstance(returned, tuple) else [returned]
    outputs = [text for value in results for text in _described(value)]
    return KernelKey(tuple(inputs), tuple(outputs))


def _described(value: Any) -> list[str]:
    """A list gives its first tensor; anything but a tensor gives nothing."""
    items = value if isinstance(value, list) else [value]
    tensors = [item for item in items if isinstance(item, torch.Tensor)]
    return [f"{_CODES[tensor.dtype]};{','.join(map(str, _dim_order(tensor)))}" for tensor in tensors[:1]]


def _dim_order(tensor: torch.Tensor) -> list[int]:
    """Channels last, or else in order: ExecuTorch has no views, so it copies any other layout."""
    dims = list(range(tensor.dim()))
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(dims))
    if layout is not None and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=layout):
        return [0, *dims[2:], 1]
    return dims

"""The integers that a program uploads. They are followed on the host, since the mock holds no values."""

from __future__ import annotations

import math
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opvary.capture.ranges import integer_range
from opvary.variation import FLOAT_DTYPES, TensorSpec, Values

_MAX_ELEMENTS = 2**16
_MAX_TENSORS = 1024
_FROM_TORCH = ("from_torch", "as_tensor")
_COPIES = ("copy_host_to_device_tensor", "copy")  # from the first argument into the second
_KEEP_VALUES = """to_device to_layout to_memory_config reshape view squeeze unsqueeze unsqueeze_to_4D clone move
reallocate typecast tilize untilize interleaved_to_sharded sharded_to_interleaved reshard to""".split()  # noqa: SIM905
# The arguments whose integers define the call: positions, lengths, bounds and page tables. Any other integer
# tensor may be the user's data.
_DEFINING_ARGUMENT = re.compile(
    r"(cur_pos|update_idxs|batch_idx|chunk_start_idx|valid_seq_len|kv_actual_isl)_tensor"
    r"|\w+_(table|mapping|offsets?)(_tensor)?|(batch|slot)_id|slot_idx|user_ids|starts?|ends|k"
    r"|cu_window_seqlens|kv_actual_global|valid_global|padding_config|(\w+_)?counts(_tensor)?"
)


def _holds_integers(tensor: Any) -> bool:
    return hasattr(tensor, "tensor_id") and hasattr(tensor, "padded_shape") and "INT" in tensor.dtype.name


class Uploads:
    """Knows a tensor by ttnn's id for it: holding it would change when its memory is freed."""

    def __init__(self) -> None:
        self._numbers: OrderedDict[int, list[int]] = OrderedDict()

    def follow(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """See a call that has been made."""
        name = op.rpartition(".")[2]
        # By name, each of these ops has its source before its destination, but for the one with a host tensor.
        keywords = sorted(kwargs, key=lambda it: (it != "host_tensor", it))
        given: list[Any] = [
            it for it in (*args, *map(kwargs.get, keywords)) if hasattr(it, "shape") and hasattr(it, "dtype")
        ]
        target = given[1] if name in _COPIES and len(given) > 1 else result
        for tensor in target if isinstance(target, list | tuple) else [target]:
            if not _holds_integers(tensor):
                continue
            numbers = None
            if name not in _KEEP_VALUES:  # whatever goes wrong below, these are stale
                self._numbers.pop(tensor.tensor_id, None)
            if name in _FROM_TORCH and math.prod(tensor.shape) <= _MAX_ELEMENTS:
                numbers = given[0].reshape(-1).tolist()
            elif name in _COPIES or name in _KEEP_VALUES:
                numbers = self._numbers_of(given[0])
            if numbers and len(numbers) == math.prod(tensor.shape) and all(map(math.isfinite, numbers)):
                self._numbers[tensor.tensor_id] = numbers
                if len(self._numbers) > _MAX_TENSORS:
                    self._numbers.popitem(last=False)

    def _numbers_of(self, tensor: Any) -> list[int] | None:
        if not _holds_integers(tensor):
            return None
        if tensor.tensor_id in self._numbers:
            self._numbers.move_to_end(tensor.tensor_id)
            return self._numbers[tensor.tensor_id]
        if tensor.device() is None and math.prod(tensor.shape) <= _MAX_ELEMENTS:
            return tensor.to_torch().reshape(-1).tolist()
        return None

    def described(self, op: str, name: str, spec: TensorSpec, tensor: Any) -> TensorSpec:
        """Add the integers of an argument that defines the call, or else only their range."""
        if spec.dtype in FLOAT_DTYPES or not (numbers := self._numbers_of(tensor)):
            return spec
        bits = int(spec.dtype.rpartition("int")[2])
        least = 0 if spec.dtype.startswith("u") else -(2 ** (bits - 1))
        held = tuple((int(number) - least) % 2**bits + least for number in numbers)
        if _DEFINING_ARGUMENT.fullmatch(name):
            return replace(spec, values=Values("data", held))
        if "scatter" in op and name == "index":  # they must be distinct, which a range cannot say
            return spec
        return replace(spec, observed=integer_range(min(held), max(held)))

"""Whether torch accepts a variation, found out cheaply."""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opvary.data.tensor import TensorSpec
from opvary.data.variation import Variation, tensors_in
from opvary.inputs.build import build, build_meta, on_device_dtypes
from opvary.ops import Unjudged, record_of, schema_of
from opvary.ops.record import ARGUMENT_ERRORS

# Limits on a call's largest tensor, in elements.
_MAX_AS_IS = 2**14  # up to here, a call runs on the CPU as it is
_MAX_SHRUNKEN = 2**18  # a shrunken call that is still larger is not run
_MAX_DATA_DEPENDENT = 2**24  # for a call that cannot run on the meta device
_MAX_POSSIBLE = 2**40

_MAX_OUTPUTS = 2**16
_SHRUNKEN_SIZE = 8  # of each dimension of a shrunken call
_NOT_ON_META = re.compile(r"\bmeta\b|data.dependent", re.IGNORECASE)
# Shrinking can break a call's shapes, so only a refusal of another kind counts.
_NOT_ABOUT_SHAPES = re.compile(
    r"not implemented|not supported|could not run|dtype|\btype\b|overflow", re.IGNORECASE
)
_TRIED_NAMESPACES = ("aten.", "prims.", "torchvision.")


class TorchValidator:
    """Finds out whether torch accepts a call, without running it at a large size.

    Each call is tried on meta tensors. These check no dtypes, so it also runs on the CPU: a small call as it
    is, and a large one shrunken, unless one with the same op and pattern of arguments has already passed.
    """

    def __init__(self) -> None:
        self._passed: set[Hashable] = set()

    def __call__(self, variation: Variation) -> str | None:
        """Return torch's reason to refuse the call, or None."""
        if not record_of(variation.op).is_pure:  # importing a file must not run ops that touch other files
            return "it is not a computation on tensors"
        if variation.schema or not variation.op.startswith(_TRIED_NAMESPACES):
            return None
        if _largest_input(variation) > _MAX_POSSIBLE or _output_count(variation) > _MAX_OUTPUTS:
            return "it is too large for any machine"
        logging.disable(logging.WARNING)
        try:
            with warnings.catch_warnings(), torch.no_grad(), torch.random.fork_rng(devices=[]):
                warnings.simplefilter("ignore")
                return self._refusal(variation)
        finally:
            logging.disable(logging.NOTSET)

    def _refusal(self, variation: Variation) -> str | None:
        try:
            size = _size_on_meta(variation)
        except Exception as error:
            if not isinstance(error, NotImplementedError) and not _NOT_ON_META.search(str(error)):
                return _short_message(error)
            size = 0 if _largest_input(variation) <= _MAX_DATA_DEPENDENT else _MAX_POSSIBLE
        if size <= _MAX_AS_IS:
            return _refusal_on_cpu(variation)
        pattern = (
            variation.op,
            *((name, _argument_pattern(value)) for name, value in variation.args.items()),
        )
        if pattern in self._passed:
            return None
        shrunken = _shrink_sizes(variation)
        try:
            if _size_on_meta(shrunken) > _MAX_SHRUNKEN:
                return None
        except Exception as error:
            if not isinstance(error, NotImplementedError) or _largest_input(shrunken) > _MAX_SHRUNKEN:
                return None
        refusal = _refusal_on_cpu(shrunken)
        if refusal is None:
            self._passed.add(pattern)
        return refusal if refusal and _NOT_ABOUT_SHAPES.search(refusal) else None


def reference_refusal(variation: Variation) -> str | None:
    """Return torch's reason to refuse the reference of a ttnn call, or None if it runs or there is none."""
    try:
        try:
            build_meta(variation).outputs()
        except Exception as error:
            if _largest_input(variation) <= _MAX_SHRUNKEN:
                build(variation).outputs()  # it may need values
            elif not isinstance(error, NotImplementedError) and not _NOT_ON_META.search(str(error)):
                raise
    except Unjudged:
        return None
    except Exception as error:
        return _short_message(error)
    return None


def _largest_input(variation: Variation) -> int:
    return max(
        (max(tensor.numel, tensor.storage_size, *tensor.shape, 0) for tensor in tensors_in(variation.args)),
        default=0,
    )


def _output_count(variation: Variation) -> int:
    """Return how many tensors the call returns. Each costs time, even on the meta device."""
    pieces = record_of(variation.op).pieces
    with suppress(*ARGUMENT_ERRORS):
        return pieces(variation.args) if pieces else 1
    return 1


def _size_on_meta(variation: Variation) -> int:
    """Run the call on the meta device, and return the size of its largest input, output or window."""
    outputs = [leaf for leaf in tree_leaves(build_meta(variation).run()) if isinstance(leaf, torch.Tensor)]
    lists = [value for value in variation.args.values() if isinstance(value, list)]
    numbers = [abs(item) for items in lists for item in items if isinstance(item, int)]
    return max([_largest_input(variation), *(output.numel() for output in outputs), *numbers])


def _refusal_on_cpu(variation: Variation) -> str | None:
    """Run the call as recorded and in the dtypes that a run gives it. Return torch's error, or None."""
    try:
        as_run = on_device_dtypes(variation)
        for form in [variation] if as_run == variation else [variation, as_run]:
            build(form).run()
    except Exception as error:
        return _short_message(error)
    return None


def _short_message(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0].partition(". This could be because")[0]
    return first[:300] or type(error).__name__


def _argument_pattern(value: Any) -> Hashable:
    """Return what decides whether torch supports an argument, apart from its size."""
    if isinstance(value, TensorSpec):
        return value.dtype, len(value.shape)
    if isinstance(value, list):
        return frozenset(map(_argument_pattern, value))
    if isinstance(value, bool | str):
        return value
    # A scalar may be too large for float16.
    return type(value).__name__, value if isinstance(value, int | float) and abs(value) > 65504 else None


def _shrink_sizes(variation: Variation) -> Variation:
    """Replace every large size by the same small one, so that equal sizes stay equal."""

    def shrink(value: Any, is_size: bool) -> Any:
        if isinstance(value, TensorSpec):
            return TensorSpec(tuple(min(size, _SHRUNKEN_SIZE) for size in value.shape), value.dtype)
        if isinstance(value, list):
            return [shrink(item, is_size) for item in value]
        return min(value, _SHRUNKEN_SIZE) if is_size and type(value) is int else value

    parameters = schema_of(variation.op).parameters
    args = {name: shrink(value, parameters[name].kind == "int") for name, value in variation.args.items()}
    return replace(variation, args=args, prelude=())

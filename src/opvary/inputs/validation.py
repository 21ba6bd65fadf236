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

_SMALL = 2**14  # elements; up to here, a call runs on the CPU as it is
_SHRUNKEN = 2**18
_DATA_DEPENDENT = 2**24
_ABSURD = 2**40
_MAX_PIECES = 2**16
_KEPT_SIZE = 8
_NOT_ON_META = re.compile(r"\bmeta\b|data.dependent", re.IGNORECASE)
# Shrinking can break a call's shapes, so only a refusal of another kind counts.
_NOT_ABOUT_SHAPES = re.compile(
    r"not implemented|not supported|could not run|dtype|\btype\b|overflow", re.IGNORECASE
)
_TRIED_NAMESPACES = ("aten.", "prims.", "torchvision.")


class TorchValidator:
    """Tries each call on meta tensors. These check no dtype, so calls also run on the CPU: a small one as
    it is, and large ones shrunken, until one with the same op and pattern of arguments has passed.
    """

    def __init__(self) -> None:
        self._passed: set[Hashable] = set()

    def __call__(self, variation: Variation) -> str | None:
        """torch's reason to refuse the call, or None."""
        if not record_of(variation.op).is_pure:  # a file must not make an import touch others
            return "it is not a computation on tensors"
        if variation.schema or not variation.op.startswith(_TRIED_NAMESPACES):
            return None
        if _largest(variation) > _ABSURD or _pieces(variation) > _MAX_PIECES:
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
                return _reason(error)
            size = 0 if _largest(variation) <= _DATA_DEPENDENT else _ABSURD
        if size <= _SMALL:
            return _on_cpu(variation)
        pattern = (variation.op, *((name, _pattern(value)) for name, value in variation.args.items()))
        if pattern in self._passed:
            return None
        shrunken = _shrunken(variation)
        try:
            if _size_on_meta(shrunken) > _SHRUNKEN:
                return None
        except Exception as error:
            if not isinstance(error, NotImplementedError) or _largest(shrunken) > _SHRUNKEN:
                return None
        refusal = _on_cpu(shrunken)
        if refusal is None:
            self._passed.add(pattern)
        return refusal if refusal and _NOT_ABOUT_SHAPES.search(refusal) else None


def reference_refusal(variation: Variation) -> str | None:
    """torch's reason to refuse the reference of a ttnn call. None too where there is no reference."""
    try:
        try:
            build_meta(variation).outputs()
        except Exception as error:
            if _largest(variation) <= _SHRUNKEN:
                build(variation).outputs()  # it may need values
            elif not isinstance(error, NotImplementedError) and not _NOT_ON_META.search(str(error)):
                raise
    except Unjudged:
        return None
    except Exception as error:
        return _reason(error)
    return None


def _largest(variation: Variation) -> int:
    return max((max(t.numel, t.storage_size, *t.shape, 0) for t in tensors_in(variation.args)), default=0)


def _pieces(variation: Variation) -> int:
    """How many tensors the call returns: each costs time even on the meta device."""
    pieces = record_of(variation.op).pieces
    with suppress(*ARGUMENT_ERRORS):
        return pieces(variation.args) if pieces else 1
    return 1


def _size_on_meta(variation: Variation) -> int:
    """The largest of the call's inputs, outputs and windows."""
    outputs = [leaf for leaf in tree_leaves(build_meta(variation).run()) if isinstance(leaf, torch.Tensor)]
    lists = [value for value in variation.args.values() if isinstance(value, list)]
    numbers = [abs(item) for items in lists for item in items if isinstance(item, int)]
    return max([_largest(variation), *(output.numel() for output in outputs), *numbers])


def _on_cpu(variation: Variation) -> str | None:
    """The call must work as it is recorded, and in the dtypes that a run gives it."""
    try:
        as_run = on_device_dtypes(variation)
        for form in [variation] if as_run == variation else [variation, as_run]:
            build(form).run()
    except Exception as error:
        return _reason(error)
    return None


def _reason(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0].partition(". This could be because")[0]
    return first[:300] or type(error).__name__


def _pattern(value: Any) -> Hashable:
    if isinstance(value, TensorSpec):
        return value.dtype, len(value.shape)
    if isinstance(value, list):
        return frozenset(map(_pattern, value))
    if isinstance(value, bool | str):
        return value
    # A scalar may be too large for float16.
    return type(value).__name__, value if isinstance(value, int | float) and abs(value) > 65504 else None


def _shrunken(variation: Variation) -> Variation:
    """Every large size becomes one small size, so that equal sizes stay equal."""

    def shrink(value: Any, sizes: bool) -> Any:
        if isinstance(value, TensorSpec):
            return TensorSpec(tuple(min(size, _KEPT_SIZE) for size in value.shape), value.dtype)
        if isinstance(value, list):
            return [shrink(item, sizes) for item in value]
        return min(value, _KEPT_SIZE) if sizes and type(value) is int else value

    parameters = schema_of(variation.op).parameters
    args = {name: shrink(value, parameters[name].kind == "int") for name, value in variation.args.items()}
    return replace(variation, args=args, before=None)

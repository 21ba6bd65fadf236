"""Running a model with no weights.

Weights, and floats computed from them, are shape-only: they have a shape and strides but no memory.
Everything else (token ids, positions, masks) is computed, so its values are known. Where integers
or a decision come from shape-only floats, as in routing to experts, seeded values are substituted.

torch's `FakeTensor` infers the shapes, but is not handed to the model: libraries take other
branches when they see one, and it cannot pass a data-dependent op.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses import fake_tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from opvary.capture.dispatch import TensorMetadata, has_dynamic_shape, hashable_key, map_tensors, tensors_of
from opvary.data.tensor import Values
from opvary.inputs.generator import generate

_MAX_COMPUTED_ELEMENTS = 2**22
_MAX_DECISIONS = 20_000  # calls such as `item` on shape-only tensors; more suggests an endless loop
_AS_STRIDED = (torch.ops.aten.as_strided.default, torch.ops.aten.as_strided_.default)
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)

# Real tensors into which shape-only values were written.
_overwritten_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_metadata_cache: dict[Any, Any] = {}


class ShapeOnlyTensor(torch.Tensor):
    """A tensor that has a shape, strides and a dtype, but no memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, metadata: TensorMetadata) -> ShapeOnlyTensor:
        return torch.Tensor._make_wrapper_subclass(
            cls, metadata.shape, strides=metadata.stride, dtype=metadata.dtype, device=torch.device("cpu")
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run_without_values(op, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShapeOnlyTensor({list(self.shape)}, {self.dtype})"

    def tolist(self) -> Any:
        with no_dispatch():
            return _seeded_values(self, 0).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with no_dispatch():
            return _seeded_values(self, 0).numpy()


def is_shape_only(tensor: torch.Tensor) -> bool:
    """Return whether the tensor has no known values, because it is shape-only or was overwritten by one."""
    if isinstance(tensor, ShapeOnlyTensor):
        return True
    return (
        bool(_overwritten_storages)
        and tensor.layout == torch.strided
        and tensor.untyped_storage() in _overwritten_storages
    )


class _OpTraits(NamedTuple):
    makes_arbitrary_values: bool  # uninitialised or random ones
    returns_self: bool
    changes_layout: bool


@cache
def _op_traits(op: Any) -> _OpTraits:
    returns = op._schema.returns
    written = [value.alias_info is not None and value.alias_info.is_write for value in returns]
    return _OpTraits(
        makes_arbitrary_values=op._opname in ("empty", "empty_strided", "randn", "rand", "normal"),
        returns_self=written == [True] and not any(arg.is_out for arg in op._schema.arguments),
        changes_layout=torch.Tag.inplace_view in op.tags,
    )


class _WeightlessMode(TorchDispatchMode):
    """A mode in which uninitialised, random and very large float tensors are created shape-only."""

    def __init__(self) -> None:
        super().__init__()
        self.decisions = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_of((args, kwargs))
        if any(map(is_shape_only, tensors)):
            self.decisions += torch.Tag.data_dependent_output in op.tags
            if self.decisions > _MAX_DECISIONS:
                raise RuntimeError("a loop seems to wait for values that only real weights give")
            return _run_without_values(op, args, kwargs)
        if not tensors and args and isinstance(args[0], list | tuple) and op.namespace == "aten":
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            needs_no_values = (
                _op_traits(op).makes_arbitrary_values or torch.Size(args[0]).numel() > _MAX_COMPUTED_ELEMENTS
            )
            if needs_no_values and dtype.is_floating_point and str(kwargs.get("device")) != "meta":
                return _shape_only_tensors(_infer_metadata(op, args, kwargs))
        return op(*args, **kwargs)


@contextmanager
def weightless() -> Iterator[None]:
    """Build and run models in this block without allocating their weights."""
    # This initialiser redraws until every value is within its bounds, which needs real values.
    skip = mock.patch.object(torch.nn.init, "_no_grad_trunc_normal_", lambda tensor, *_, **__: tensor)
    with skip, _WeightlessMode():
        yield


def _run_without_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an op that has a shape-only argument.

    Float results are shape-only. The op really runs, on seeded values, only if its result's shape depends on
    data, or if it gives integers or booleans and is small enough.
    """
    traits = _op_traits(op)
    first: Any = args[0] if args else None
    is_real = isinstance(first, torch.Tensor) and not isinstance(first, ShapeOnlyTensor)
    if is_real and (op.is_view or traits.changes_layout):
        return op(*args, **kwargs)
    if traits.returns_self and not traits.changes_layout:
        if is_real and not _is_inexact(first.dtype) and not is_shape_only(first):
            return _run_on_seeded_values(op, args, kwargs)
        if is_real:
            _overwritten_storages.add(first.untyped_storage())
        return first
    if op in _AS_STRIDED:  # may reach outside its argument
        result: Any = TensorMetadata(tuple(args[1]), tuple(args[2]), first.dtype)
    else:
        result = None if has_dynamic_shape(op, args) else _infer_metadata(op, args, kwargs)
    if result is None:
        return _run_on_seeded_values(op, args, kwargs)
    if traits.changes_layout:
        with no_dispatch():
            torch.ops.aten.as_strided_(first, result.shape, result.stride)
        return first
    if (out := kwargs.get("out")) is not None:
        if not isinstance(out, ShapeOnlyTensor):
            _overwritten_storages.add(out.resize_(result.shape).untyped_storage())
        return out
    results = [result] if isinstance(result, TensorMetadata) else result
    has_integer_result = any(
        isinstance(item, TensorMetadata) and not _is_inexact(item.dtype) for item in results
    )
    should_compute = (
        has_integer_result and sum(tensor.numel() for tensor in tensors_of(args)) <= _MAX_COMPUTED_ELEMENTS
    )
    if should_compute and not op.is_view and "pool" not in op._opname:
        return _run_on_seeded_values(op, args, kwargs)
    return _shape_only_tensors(result)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _shape_only_tensors(result: Any) -> Any:
    """Replace each `TensorMetadata` in an op's result with a shape-only tensor."""
    if isinstance(result, TensorMetadata):
        return ShapeOnlyTensor(result)
    return type(result)(map(_shape_only_tensors, result)) if isinstance(result, list | tuple) else result


@cache
def _fake_mode() -> fake_tensor.FakeTensorMode:
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False
    return mode


def _infer_metadata(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the metadata of the op's results, or None if it cannot be known without running the op."""
    key = (op, hashable_key(args), hashable_key(kwargs), torch.get_default_dtype())
    if key not in _metadata_cache:
        mode = _fake_mode()

        def fake(tensor: torch.Tensor) -> torch.Tensor:
            return fake_tensor.FakeTensor(mode, TensorMetadata.of(tensor).meta_tensor(), torch.device("cpu"))

        fake_args, fake_kwargs = map_tensors(fake, (args, kwargs))
        try:
            # torch would log a traceback for each call that it refuses.
            with mock.patch.object(fake_tensor.log, "disabled", True), mode:
                result = op(*fake_args, **fake_kwargs)
            has_tensors = isinstance(result, torch.Tensor | list | tuple)
            _metadata_cache[key] = map_tensors(TensorMetadata.of, result) if has_tensors else None
        except (*_NEEDS_VALUES, fake_tensor.UnsupportedOperatorException):
            _metadata_cache[key] = None
        except RuntimeError:
            if op.namespace == "aten":
                raise
            _metadata_cache[key] = None  # a custom op need not have a fake kernel
    return _metadata_cache[key]


def _run_on_seeded_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the op with seeded values for its shape-only arguments. Float results become shape-only."""
    positions = itertools.count()
    args, kwargs = map_tensors(
        lambda tensor: _seeded_values(tensor, next(positions)) if is_shape_only(tensor) else tensor,
        (args, kwargs),
    )
    if op._opname == "multinomial":
        args = (args[0].abs(), *args[1:])
    result = op(*args, **kwargs)
    return map_tensors(
        lambda tensor: ShapeOnlyTensor(TensorMetadata.of(tensor)) if _is_inexact(tensor.dtype) else tensor,
        result,
    )


def _seeded_values(tensor: torch.Tensor, position: int) -> torch.Tensor:
    """Return values that depend only on the tensor's metadata and position, so that repeated reads agree."""
    values = Values("normal", (0, 1)) if _is_inexact(tensor.dtype) else Values("fill", (0,))
    dense = generate(values, tuple(tensor.shape), tensor.dtype, f"stand-in/{position}")
    return torch.empty_like(TensorMetadata.of(tensor).meta_tensor(), device="cpu").copy_(dense)

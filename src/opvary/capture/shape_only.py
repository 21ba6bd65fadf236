"""Running a model with no weights.

Weights, and floats computed from them, are hollow: they have a shape and strides but no memory.
Everything else (token ids, positions, masks) is computed, so its values are known. Where integers
or a decision come from hollow floats, as in routing to experts, seeded stand-ins supply the values.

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

from opvary.capture.dispatch import TensorMetadata, frozen, has_dynamic_shape, map_tensors, tensors_of
from opvary.data.tensor import Values
from opvary.inputs.generator import generate

_MAX_COMPUTED = 2**22  # elements
_MAX_DECISIONS = 20_000
_AS_STRIDED = (torch.ops.aten.as_strided.default, torch.ops.aten.as_strided_.default)
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)

# Real tensors into which hollow values were written.
_overwritten: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_inferred: dict[Any, Any] = {}


class ShapeOnlyTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, layout: TensorMetadata) -> ShapeOnlyTensor:
        return torch.Tensor._make_wrapper_subclass(
            cls, layout.shape, strides=layout.stride, dtype=layout.dtype, device=torch.device("cpu")
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _without_values(op, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Hollow({list(self.shape)}, {self.dtype})"

    def tolist(self) -> Any:
        with no_dispatch():
            return _stand_in(self, 0).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with no_dispatch():
            return _stand_in(self, 0).numpy()


def is_shape_only(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, ShapeOnlyTensor):
        return True
    return bool(_overwritten) and tensor.layout == torch.strided and tensor.untyped_storage() in _overwritten


class _Traits(NamedTuple):
    is_source: bool  # of values that nobody can rely on
    returns_self: bool
    changes_layout: bool


@cache
def _traits(op: Any) -> _Traits:
    returns = op._schema.returns
    written = [value.alias_info is not None and value.alias_info.is_write for value in returns]
    return _Traits(
        is_source=op._opname in ("empty", "empty_strided", "randn", "rand", "normal"),
        returns_self=written == [True] and not any(arg.is_out for arg in op._schema.arguments),
        changes_layout=torch.Tag.inplace_view in op.tags,
    )


class Weightless(TorchDispatchMode):
    """Inside this mode, uninitialised, random and very large float tensors are made hollow."""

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
            return _without_values(op, args, kwargs)
        if not tensors and args and isinstance(args[0], list | tuple) and op.namespace == "aten":
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            wanted = _traits(op).is_source or torch.Size(args[0]).numel() > _MAX_COMPUTED
            if wanted and dtype.is_floating_point and str(kwargs.get("device")) != "meta":
                return _hollowed(_infer(op, args, kwargs))
        return op(*args, **kwargs)


@contextmanager
def weightless() -> Iterator[None]:
    # This initialiser draws again until every value is within its bounds.
    skip = mock.patch.object(torch.nn.init, "_no_grad_trunc_normal_", lambda tensor, *_, **__: tensor)
    with skip, Weightless():
        yield


def _without_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    traits = _traits(op)
    first: Any = args[0] if args else None
    is_real = isinstance(first, torch.Tensor) and not isinstance(first, ShapeOnlyTensor)
    if is_real and (op.is_view or traits.changes_layout):
        return op(*args, **kwargs)
    if traits.returns_self and not traits.changes_layout:
        if is_real and not _is_inexact(first.dtype) and not is_shape_only(first):
            return _on_stand_ins(op, args, kwargs)
        if is_real:
            _overwritten.add(first.untyped_storage())
        return first
    if op in _AS_STRIDED:  # may reach outside its argument
        result: Any = TensorMetadata(tuple(args[1]), tuple(args[2]), first.dtype)
    else:
        result = None if has_dynamic_shape(op, args) else _infer(op, args, kwargs)
    if result is None:
        return _on_stand_ins(op, args, kwargs)
    if traits.changes_layout:
        with no_dispatch():
            torch.ops.aten.as_strided_(first, result.shape, result.stride)
        return first
    if (out := kwargs.get("out")) is not None:
        if not isinstance(out, ShapeOnlyTensor):
            _overwritten.add(out.resize_(result.shape).untyped_storage())
        return out
    layouts = [result] if isinstance(result, TensorMetadata) else result
    exact = any(isinstance(item, TensorMetadata) and not _is_inexact(item.dtype) for item in layouts)
    affordable = exact and sum(tensor.numel() for tensor in tensors_of(args)) <= _MAX_COMPUTED
    if affordable and not op.is_view and "pool" not in op._opname:
        return _on_stand_ins(op, args, kwargs)
    return _hollowed(result)


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _hollowed(result: Any) -> Any:
    if isinstance(result, TensorMetadata):
        return ShapeOnlyTensor(result)
    return type(result)(map(_hollowed, result)) if isinstance(result, list | tuple) else result


@cache
def _fake_mode() -> fake_tensor.FakeTensorMode:
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False
    return mode


def _infer(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The layouts of the op's results, or None if only running it tells."""
    key = (op, frozen(args), frozen(kwargs), torch.get_default_dtype())
    if key not in _inferred:
        mode = _fake_mode()

        def fake(tensor: torch.Tensor) -> torch.Tensor:
            return fake_tensor.FakeTensor(mode, TensorMetadata.of(tensor).meta(), torch.device("cpu"))

        fake_args, fake_kwargs = map_tensors(fake, (args, kwargs))
        try:
            # torch would log a traceback for each call that it refuses.
            with mock.patch.object(fake_tensor.log, "disabled", True), mode:
                result = op(*fake_args, **fake_kwargs)
            known = isinstance(result, torch.Tensor | list | tuple)
            _inferred[key] = map_tensors(TensorMetadata.of, result) if known else None
        except (*_NEEDS_VALUES, fake_tensor.UnsupportedOperatorException):
            _inferred[key] = None
        except RuntimeError:
            if op.namespace == "aten":
                raise
            _inferred[key] = None  # a custom op need not have a fake kernel
    return _inferred[key]


def _on_stand_ins(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    places = itertools.count()
    args, kwargs = map_tensors(
        lambda t: _stand_in(t, next(places)) if is_shape_only(t) else t, (args, kwargs)
    )
    if op._opname == "multinomial":
        args = (args[0].abs(), *args[1:])
    result = op(*args, **kwargs)
    return map_tensors(lambda t: ShapeOnlyTensor(TensorMetadata.of(t)) if _is_inexact(t.dtype) else t, result)


def _stand_in(tensor: torch.Tensor, place: int) -> torch.Tensor:
    """Values that depend on the shape alone, so that two looks at one tensor agree."""
    values = Values("normal", (0, 1)) if _is_inexact(tensor.dtype) else Values("fill", (0,))
    dense = generate(values, tuple(tensor.shape), tensor.dtype, f"stand-in/{place}")
    return torch.empty_like(TensorMetadata.of(tensor).meta(), device="cpu").copy_(dense)

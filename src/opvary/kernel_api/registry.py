"""What a kernel file imports: the decorator that registers a kernel, and what a kernel may ask for."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
_LAYOUTS = ("tile", "row_major", "host")
_FROM_HELPER = "_opvary_helper"


class Decline(Exception):
    """Raised by a kernel that cannot take a case, with the reason. The outcome is `fallback`."""


@contextmanager
def helper() -> Iterator[None]:
    """Mark ttnn calls that only prepare for the op's main call. Use it in a `with` or as a decorator.

    If ttnn refuses such a call, the result says that a helper call was refused.
    """
    try:
        yield
    except Exception as error:
        vars(error)[_FROM_HELPER] = True
        raise


def is_from_helper(error: BaseException) -> bool:
    return _FROM_HELPER in vars(error)


@dataclass(frozen=True)
class Meta:
    """The call as torch sees it, without values. A kernel gets it by declaring the keyword-only `meta`."""

    op: str
    args: dict[str, Any]  # by name; tensors are on torch's meta device, with their own dtypes
    outputs: list[Any]  # meta tensors, flattened; None where torch returns none
    device_dtype: Callable[[Any], Any]  # from a torch dtype to the ttnn dtype that holds it in this run

    @property
    def shape(self) -> list[int]:
        """The shape of the first output."""
        return list(self.outputs[0].shape)

    @property
    def dtype(self) -> Any:
        """The ttnn dtype of the first output."""
        return self.device_dtype(self.outputs[0].dtype)


@dataclass(frozen=True)
class Kernel:
    op: str
    function: Callable[..., Any] | None  # None: reached through torch's decomposition
    layout: str | Mapping[str, str]
    file: Path

    def layout_of(self, argument: str) -> str:
        return self.layout if isinstance(self.layout, str) else self.layout.get(argument, "tile")


registered: list[Kernel] = []


def kernel(*ops: str, layout: str | Mapping[str, str] = "tile") -> Callable[[Function], Function]:
    """Register a function as the kernel of these overloads, and of their in-place and `out` variants.

    `layout` is how tensors arrive, for all or by argument name: `tile` or `row_major` on the device, or
    `host` for a row-major ttnn tensor that is not on it.
    """
    if not ops or not all(isinstance(op, str) for op in ops):
        raise TypeError('name the op, as in @kernel("aten.relu.default")')
    for name in [layout] if isinstance(layout, str) else layout.values():
        if name not in _LAYOUTS:
            raise ValueError(f"unknown layout {name!r}; choose from {', '.join(_LAYOUTS)}")

    def register(function: Function) -> Function:
        registered.extend(Kernel(op, function, layout, _loading_file()) for op in ops)
        return function

    return register


def decomposed(*ops: str) -> None:
    """Run these overloads through torch's decomposition table, on the kernels of their parts."""
    registered.extend(Kernel(op, None, "tile", _loading_file()) for op in ops)


def _loading_file() -> Path:
    """Return the file of the innermost module that is being imported, rather than that of a shared factory."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return Path(frame.f_code.co_filename)


def buffer_of(tensor: Any) -> tuple[Any, int] | None:
    """Return a key that is equal for tensors in the same device buffer, or None if the tensor has no buffer."""
    if not tensor.is_allocated() or tensor.device() is None or not tensor.logical_volume():
        return None
    # Without dispatch, every result has address 0.
    return (tensor.memory_config().buffer_type, address) if (address := tensor.buffer_address()) else None

"""A pass over a model, in which each call has a name that is the same in every pass."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from opvary.capture.calls import is_plain, tensors_of
from opvary.capture.dispatch import CallMode, by_name
from opvary.ops.call import flat_outputs


class Site(NamedTuple):
    step: int  # 0, or which token is being decoded
    layer: str  # `layer1.0.conv1:convolution`; the module's second such call ends in `#2`


class Walk(CallMode):
    """By itself, it leaves every call to torch."""

    def __init__(self) -> None:
        super().__init__()
        self._step = 0
        self._made: Counter[str] = Counter()

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        self._step, self._made = number, Counter()
        with ExitStack() as cleanup:
            self.install(cleanup)
            yield

    def site(self, op_name: str) -> Site:
        name = f"{self.tracker.current}:{op_name}".removeprefix(":")
        self._made[name] += 1
        return Site(self._step, name if self._made[name] == 1 else f"{name}#{self._made[name]}")

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.visit(Visit(self.site(op._opname), op, args, kwargs))

    def visit(self, visit: "Visit") -> Any:
        return visit.run()


class Visit:
    """One call, as the model makes it."""

    def __init__(self, site: Site, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.site, self.op, self._args, self._kwargs = site, op, args, kwargs
        self.named = by_name(op, args, kwargs)
        self.outputs: list[Any] = []  # once it has run: as a kernel gives them, with the arguments it wrote
        self.is_view = op.is_view or torch.Tag.inplace_view in op.tags

    def run(self) -> Any:
        result = self.op(*self._args, **self._kwargs)
        self.outputs = flat_outputs(result)
        if self.op._schema.is_mutable:
            written = (
                it.name for it in self.op._schema.arguments if it.alias_info and it.alias_info.is_write
            )
            changed = tensors_of([self.named.get(name) for name in written])
            self.outputs += [it for it in changed if not any(it is output for output in self.outputs)]
        elif not self.is_view:  # some schemas hide it
            sources = set(map(storage_of, tensors_of(self.named))) - {0}
            self.is_view = any(storage_of(it) in sources for it in tensors_of(self.outputs))
        return result


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for a tensor and its views. 0 where it has no memory."""
    return tensor.untyped_storage().data_ptr() if is_plain(tensor) else 0

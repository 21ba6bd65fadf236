"""How a small change of a layer's output moves the model's, from the gradients of the float32 model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from opvary.capture.calls import is_plain
from opvary.errors import UserError
from opvary.impact.examples import Example, Model
from opvary.impact.walk import Site, Visit, Walk

_HELD_ELEMENTS = 2**24  # of gradients at a time; more take another backward pass


class NoGradients(Exception):
    """Autograd cannot follow this model."""


@dataclass(frozen=True)
class _Output:
    site: Site
    place: int
    edge: GradientEdge
    size: int
    region: Callable[[torch.Tensor], torch.Tensor]  # from the edge's gradient to the output's


class Sensitivity(Walk):
    """A float32 pass that notes where the outputs of the `wanted` calls lie in autograd's graph."""

    def __init__(
        self, model: Model, example: Example, wanted: Callable[[Visit], bool], steps: int | None = None
    ) -> None:
        """`wanted` sees each call before it runs. Raises `NoGradients`."""
        super().__init__()
        self._wanted = wanted
        self._last: Visit | None = None
        self._outputs: list[_Output] = []
        frozen = [it for it in model.module.parameters() if it.is_floating_point() and not it.requires_grad]
        try:
            for parameter in frozen:
                parameter.requires_grad_(True)
            results = model.run(example, self, steps=steps, gradients=True)
        except UserError as error:
            raise NoGradients(str(error)) from None
        finally:
            for parameter in frozen:
                parameter.requires_grad_(False)
        self._settle()
        self.final = torch.cat([it.flatten() for step in results for it in step])
        if not self.final.requires_grad:
            raise NoGradients("its output has no gradient")

    def visit(self, visit: Visit) -> Any:
        self._settle()
        is_wanted = self._wanted(visit)
        result = visit.run()
        self._last = visit if is_wanted else None
        return result

    def _settle(self) -> None:
        """Autograd links an output only after the call has returned to it."""
        visit, self._last = self._last, None
        for place, output in enumerate(visit.outputs if visit else ()):
            if visit and isinstance(output, torch.Tensor) and is_plain(output):
                # A write through a view becomes a step of the tensor behind it.
                whole = output._base if output._base is not None and visit.op._schema.is_mutable else output
                if whole.grad_fn is not None:
                    edge = GradientEdge(whole.grad_fn, whole.output_nr)
                    self._outputs.append(
                        _Output(visit.site, place, edge, whole.numel(), _region(output, whole))
                    )

    def along(self, directions: torch.Tensor) -> Iterator[tuple[Site, int, torch.Tensor]]:
        """For each wanted output, the gradient of the final one along each direction: [directions, elements]."""
        for outputs in self._batches(len(directions)):
            found: list[list[torch.Tensor]] = [[] for _ in outputs]
            for direction in directions:
                try:
                    gradients = torch.autograd.grad(
                        self.final,
                        [it.edge for it in outputs],
                        direction,
                        retain_graph=True,
                        allow_unused=True,
                    )
                except RuntimeError as error:
                    raise NoGradients(str(error).partition("\n")[0]) from None
                for rows, output, gradient in zip(found, outputs, gradients, strict=True):
                    if gradient is not None:
                        rows.append(output.region(gradient).flatten().bfloat16())
            for output in outputs:
                if rows := found.pop(0):
                    yield output.site, output.place, torch.stack(rows)

    def _batches(self, directions: int) -> Iterator[list[_Output]]:
        batch: list[_Output] = []
        held = 0
        for output in self._outputs:
            if batch and held + output.size * directions > _HELD_ELEMENTS:
                yield batch
                batch, held = [], 0
            batch.append(output)
            held += output.size * directions
        if batch:
            yield batch


def _region(view: torch.Tensor, whole: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    if view is whole:
        return lambda gradient: gradient
    outer = whole.shape, whole.stride()
    inner = view.shape, view.stride(), view.storage_offset() - whole.storage_offset()
    return lambda gradient: torch.empty_strided(*outer).copy_(gradient).as_strided(*inner)

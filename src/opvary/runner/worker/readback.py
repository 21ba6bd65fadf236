"""Looking at a call's arguments once it has returned."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import torch

from opvary.registry.buffers import buffer_of
from opvary.runner.worker.transfer import Transfer
from opvary.verdict.effects import labelled
from opvary.verdict.figures import differs
from opvary.verdict.observation import Effects


def read_back(
    transfer: Transfer,
    sent: dict[str, Any],
    placed: dict[str, Any],
    outputs: Sequence[Any],
    *,
    written: Collection[str],
    place_again: Callable[[], dict[str, Any]],
) -> Effects:
    """`sent` are the arguments in torch and `placed` the same in ttnn. Those in `written` may hold anything.

    Only an argument that has changed travels back to the runner.
    """

    def is_tensor(value: Any) -> bool:
        return isinstance(value, transfer.ttnn.Tensor)

    @cache
    def untouched() -> dict[str, Any]:
        return {label: value for label, _, value in labelled(place_again())}

    effects = Effects(dtypes=[it.dtype.name.lower() if is_tensor(it) else None for it in outputs])
    before = {label: value for label, _, value in labelled(sent)}
    owners: dict[Any, str] = {}
    for label, name, tensor in labelled(placed):
        if not is_tensor(tensor):
            continue
        if not tensor.is_allocated():
            effects.freed.append(label)
        elif buffer := buffer_of(tensor):
            owners[buffer] = label
            if name in written or before[label].is_meta:
                continue
            after = transfer.download(tensor)
            assert after is not None
            # ttnn's way to the device and back may itself alter a value, which is not the call's doing.
            if _differ(after, before[label]) and _differ(after, transfer.download(untouched()[label])):
                effects.changed[label] = after
    for position, output in enumerate(outputs):
        if is_tensor(output) and (buffer := buffer_of(output)):
            if buffer in owners:
                effects.aliases.append((position, owners[buffer]))
            owners.setdefault(buffer, f"output {position}")
    return effects


def _differ(after: Any, before: Any) -> bool:
    before = before.to(after.dtype)
    return not torch.equal(after, before) and bool(differs(after, before).any())

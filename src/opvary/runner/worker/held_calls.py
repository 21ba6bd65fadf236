"""Keeping the tensors of earlier calls allocated, as a program does, and checking that they stay unchanged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from opvary.kernel_api.registry import buffer_of
from opvary.runner.worker.transfer import Transfer
from opvary.verdict.observation import digest

# Reading a larger call's tensors again costs about as much as making it, so that is left to its small copy.
_MAX_WATCHED_ELEMENTS = 2**20


@dataclass(frozen=True)
class _HeldCall:
    operands: dict[str, Any]  # by operand name
    outputs: list[Any]
    watched: dict[str, tuple[Any, str]]  # by label: a tensor, and the digest of its values after the call
    is_large: bool


class HeldCalls:
    """The device tensors of the last few calls."""

    def __init__(self) -> None:
        self._calls: list[_HeldCall] = []

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(
        self, transfer: Transfer, operands: dict[str, Any], outputs: list[Any], *, is_watched: bool
    ) -> None:
        """Hold a call's tensors. With `is_watched`, `changed_tensors` checks them from now on."""
        labelled = {
            "the output" if len(outputs) == 1 else f"output {n}": out for n, out in enumerate(outputs)
        }
        labelled |= {f"the argument {name}": operand for name, operand in operands.items()}
        tensors = {
            label: tensor
            for label, tensor in labelled.items()
            if isinstance(tensor, transfer.ttnn.Tensor) and buffer_of(tensor)
        }
        is_large = sum(tensor.volume() for tensor in tensors.values()) > _MAX_WATCHED_ELEMENTS
        watched = {}
        if is_watched and not is_large:
            watched = {label: (tensor, _digest_of(transfer, tensor)) for label, tensor in tensors.items()}
        self._calls.append(_HeldCall(operands, outputs, watched, is_large))

    def changed_tensors(self, transfer: Transfer, outputs: list[Any]) -> list[str]:
        """Return the labels of the watched tensors that a call with these outputs freed, overwrote or returned."""
        returned = {buffer_of(output) for output in outputs if isinstance(output, transfer.ttnn.Tensor)}
        changed = []
        for call in self._calls:
            for label, (tensor, expected) in list(call.watched.items()):
                is_taken = not tensor.is_allocated() or buffer_of(tensor) in returned
                if is_taken or _digest_of(transfer, tensor) != expected:
                    changed.append(label)
                    del call.watched[label]
        return changed

    def take_operands(self) -> dict[str, Any]:
        """Return the last call's operands, to be overwritten. Its outputs may be views of them, so are dropped."""
        return self._calls.pop().operands if self._calls else {}

    def keep_last(self, count: int) -> None:
        """Free all but the last `count` calls. Of large calls, only the very last stays."""
        kept = self._calls[-count:] if count else []
        self._calls = [call for call in kept if not call.is_large or call is kept[-1]]

    def clear(self) -> None:
        self._calls.clear()


def _digest_of(transfer: Transfer, tensor: Any) -> str:
    return digest([transfer.download(tensor)])

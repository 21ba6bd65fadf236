"""The calls of one capture, counted, and what there is to say about them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opvary.capture.thinning import thinned
from opvary.variation import TensorSpec, Variation
from opvary.words import count, some

NO_WORK = "the capture holds no device work: no ttnn operation ran on a tensor on the device"
_LONGEST_LOOP = 32
# A decoding loop repeats its calls with only these changed, and the values of its tensors.
_POSITIONS = (
    "cur_pos",
    "update_idx",
    "update_idxs",
    "update_index",
    "token_index",
    "batch_idx",
    "chunk_start_idx",
)


class Tally:
    def __init__(self, on_new: Callable[[], None] | None = None) -> None:
        self._on_new = on_new
        self._calls: dict[str, tuple[Variation, Counter[str]]] = {}
        self._unseen: dict[str, Counter[str]] = defaultdict(Counter)

    def __len__(self) -> int:
        return len(self._calls)

    def call(self, variation: Variation, line: str) -> None:
        is_new = variation.id not in self._calls
        self._calls.setdefault(variation.id, (variation, Counter()))[1][line] += 1
        if is_new and self._on_new:
            self._on_new()

    def unseen(self, name: str, line: str) -> None:
        self._unseen[name][line] += 1

    def variations(self) -> list[Variation]:
        """The distinct calls, in the order in which each was first made."""
        variations = [
            replace(it, calls=lines.total(), modules=dict(lines)) for it, lines in self._calls.values()
        ]
        families = [_family(it) for it in variations]
        sizes = Counter(families)
        long = [family if sizes[family] > _LONGEST_LOOP else None for family in families]
        return thinned(variations, long, "they differ only in positions or indices")

    def about(self) -> dict[str, Any]:
        """For the file's header."""
        return {"unseen": {name: dict(lines) for name, lines in self._unseen.items()}} if self._unseen else {}

    def remarks(self) -> list[str]:
        said = [] if self._calls else [NO_WORK]
        for name, lines in self._unseen.items():
            mend = "; ttnn.reshape would be" if name == "ttnn.Tensor.reshape" else ""
            said.append(f"not recorded: {count(lines.total(), 'call')} of {name}, at {some(lines, 3)}{mend}")
        return said


def _family(variation: Variation) -> str:
    rest = {
        name: replace(value, values=None) if isinstance(value, TensorSpec) else value
        for name, value in variation.args.items()
        if name not in _POSITIONS
    }
    return replace(variation, args=rest).id

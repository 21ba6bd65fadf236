"""The calls of one capture, counted, and what there is to say about them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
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


@dataclass
class _Seen:
    variation: Variation
    family: str
    lines: Counter[str] = field(default_factory=Counter)
    latest_line: str = ""
    running: int = 0
    has_raised: bool = False

    def __str__(self) -> str:
        return f"{self.variation.id} at {self.latest_line}"


class Tally:
    def __init__(self, on_new: Callable[[], None] | None = None) -> None:
        self._on_new = on_new
        self._calls: dict[str, _Seen] = {}
        self._unseen: dict[str, Counter[str]] = defaultdict(Counter)
        self.stop_reason: str | None = None
        self.read_back_line: str | None = None

    def __len__(self) -> int:
        return len(self._calls)

    def call(self, variation: Variation, line: str) -> None:
        if is_new := variation.id not in self._calls:
            self._calls[variation.id] = _Seen(variation, _family(variation))
        seen = self._calls[variation.id]
        seen.lines[line] += 1
        seen.latest_line, seen.running = line, seen.running + 1
        if is_new and self._on_new:
            self._on_new()

    def ended(self, name: str, *, raised: bool) -> None:
        self._calls[name].running -= 1
        self._calls[name].has_raised |= raised

    def unseen(self, name: str, line: str) -> None:
        self._unseen[name][line] += 1

    def stopped(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    def read_back(self, line: str) -> None:
        self.read_back_line = self.read_back_line or line

    def running(self) -> list[str]:
        """The calls that have not ended, each with its line."""
        return [str(it) for it in self._calls.values() if it.running]

    def variations(self) -> list[Variation]:
        """The distinct calls, in the order in which each was first made. One that failed is always kept."""
        seen = self._calls.values()
        variations = [replace(it.variation, calls=it.lines.total(), modules=dict(it.lines)) for it in seen]
        sizes = Counter(it.family for it in seen)
        long = [
            it.family if sizes[it.family] > _LONGEST_LOOP and not (it.running or it.has_raised) else None
            for it in seen
        ]
        return thinned(variations, long, "they differ only in positions")

    def header(self, *, has_ended: bool) -> dict[str, Any]:
        """Return the fields of a variation file's header that say how complete the capture is."""
        optional = {
            "stopped": self.stop_reason,
            "read_back": self.read_back_line,
            "unseen": {name: dict(lines) for name, lines in self._unseen.items()},
        }
        finished = has_ended and not self.stop_reason
        return {"finished": finished} | {key: value for key, value in optional.items() if value}

    def remarks(self, *, expects_ttnn: bool = True) -> list[str]:
        """Return a warning for each thing that the capture lacks."""
        said = [NO_WORK] if expects_ttnn and not self._calls else []
        for name, lines in self._unseen.items():
            hint = "; ttnn.reshape would be" if name == "ttnn.Tensor.reshape" else ""
            said.append(f"not recorded: {count(lines.total(), 'call')} of {name}, at {some(lines, 3)}{hint}")
        if raised := [str(it) for it in self._calls.values() if it.has_raised]:
            said.append(f"ttnn raised in {some(raised, 3)}")
        said += [f"this call never returned: {call}" for call in self.running()]
        if self.stop_reason and self._calls:
            said.append(f"{self.stop_reason}\nThe capture ends there, and lacks any later calls.")
        if self.read_back_line:
            said.append(
                f"the capture may be partial: the program went on after reading a tensor at {self.read_back_line}, "
                "and the mock device gives only zeros. Capture it on sim or a card."
            )
        return said


def _family(variation: Variation) -> str:
    rest = {
        name: replace(value, values=None) if isinstance(value, TensorSpec) else value
        for name, value in variation.args.items()
        if name not in _POSITIONS
    }
    return replace(variation, args=rest).id

"""Following a program's tensors: which call wrote each one, which share a buffer, and what their padding holds.

Holding a ttnn tensor would change when its memory is freed, and it takes no weak reference. So a tensor is
known by the id of its Python object, together with ttnn's own id in case the first is used again.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from opvary.programs.live.judging import tensor_id
from opvary.programs.live.trace import Culprit, LiveCall, Producer

_MAX_TENSORS = 2**16
_HARMFUL_PADDING = 2**14  # the least that has been seen to change a result


@dataclass(eq=False)
class Buffer:
    """The memory that a tensor and its aliases share."""

    handles: WeakSet[Handle] = field(default_factory=WeakSet)
    padding: float | None = None
    padded_by: int | None = None

    def note_padding(self, padding: float | None, call: int, sources: Iterable[Buffer] = ()) -> None:
        """Record what the padding holds after a call. If it only passes on a source's, that one's cause stays."""
        origin = next((source for source in (self, *sources) if _is_like(source.padding, padding)), None)
        self.padding, self.padded_by = padding, origin.padded_by if origin else call
        if padding is None:
            self.padded_by = None


def _is_like(first: float | None, second: float | None) -> bool:
    if first is None or second is None:
        return False
    return first == second or not (abs(first) < _HARMFUL_PADDING or abs(second) < _HARMFUL_PADDING)


@dataclass(eq=False)
class Handle:
    """A tensor as the program sees it. What an in-place op returns is the same handle as its argument."""

    buffer: Buffer
    producer: Producer | None = None
    made_by: LiveCall | None = None
    is_alias: bool = False  # it was made from another handle of its buffer
    damaged_by: LiveCall | None = None  # the first call that changed it without being asked to
    freed_by: LiveCall | None = None
    is_freed_directly: bool = False

    def __post_init__(self) -> None:
        self.buffer.handles.add(self)

    def note_write(self, call: LiveCall, producer: Producer | None, *, is_expected: bool = True) -> None:
        """Record that a call changed the buffer through this handle."""
        for handle in self.buffer.handles:
            handle.producer = producer or handle.producer
            if handle is not self or not is_expected:
                handle.damaged_by = handle.damaged_by or call
        if is_expected:
            self.damaged_by = None

    def note_free(self, call: LiveCall, *, frees_aliases: bool) -> None:
        for handle in self.buffer.handles if frees_aliases else [self]:
            if handle.freed_by is None:
                handle.freed_by, handle.is_freed_directly = call, handle is self

    def check_use(self, user: LiveCall, name: str, *, is_read: bool) -> Culprit | None:
        """Return the call that freed or overwrote the tensor behind the back of `user`, if one did."""
        if self.freed_by and not self.is_freed_directly:
            culprit, verb = self.freed_by, "frees"
        elif self.damaged_by and is_read:
            culprit, verb = self.damaged_by, "overwrites"
        else:
            return None
        self.damaged_by = None  # only the first use is reported
        message = f"it {verb} the tensor that {user.op} at {user.place} then uses as {name}"
        details: dict[str, Any] = {"used_by": user.summary(), "freed": verb == "frees"}
        aliases = (handle for handle in (self, *self.buffer.handles) if handle.is_alias)
        if alias := next((handle.made_by for handle in aliases if handle.made_by), None):
            message += f"; {alias.op} at {alias.place} returned the same buffer, not a copy"
            details["cause"] = alias.summary()
        return Culprit("overwritten", culprit, message, details)


class TensorTracker:
    """Finds the handle of each of the program's tensors. Those unused for longest are forgotten."""

    def __init__(self) -> None:
        self._handles: OrderedDict[int, tuple[int, Handle]] = OrderedDict()

    def handle_of(self, tensor: Any) -> Handle:
        """Return a tensor's handle, which is a new one if the tensor has not been seen."""
        known_id, handle = self._handles.get(id(tensor), (None, None))
        if handle is None or known_id != tensor_id(tensor):
            handle = Handle(Buffer())
        self.register(tensor, handle)
        return handle

    def register(self, tensor: Any, handle: Handle) -> None:
        self._handles[id(tensor)] = tensor_id(tensor), handle
        self._handles.move_to_end(id(tensor))
        if len(self._handles) > _MAX_TENSORS:
            self._handles.popitem(last=False)

"""Following a program's tensors: which call wrote each one, which share a buffer, and what their padding holds.

Holding a ttnn tensor would change when its memory is freed, and it takes no weak reference. So a tensor is
known by the id of its Python object, together with ttnn's own id in case the first is used again.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from opvary.kernel_api.registry import buffer_of
from opvary.programs.live.judging import Reading, tensor_id
from opvary.programs.live.trace import Culprit, LiveCall, Producer
from opvary.verdict.metrics import differs, same_bits

_MOVES = ("to_device", "from_device", "cpu")  # the result has the values of the argument
_MAX_TENSORS = 2**16
_HARMFUL_PADDING = 2**14  # the least that has been seen to change a result


@dataclass(eq=False)
class DeviceBuffer:
    """The memory that a tensor and its aliases share."""

    handles: WeakSet[Handle] = field(default_factory=WeakSet)
    padding: float | None = None
    padded_by: int | None = None

    def note_padding(self, padding: float | None, call: int, sources: Iterable[DeviceBuffer] = ()) -> None:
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

    buffer: DeviceBuffer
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


@dataclass
class TrackedOperand:
    """A tensor argument while its call runs."""

    tensor: Any
    handle: Handle
    address: Any
    was_allocated: bool
    is_written: bool
    reading: Reading | None = None


class TensorTracker:
    """Finds the handle of each of the program's tensors. Those unused for longest are forgotten."""

    def __init__(self) -> None:
        self._handles: OrderedDict[int, tuple[int, Handle]] = OrderedDict()

    def handle_of(self, tensor: Any) -> Handle:
        """Return a tensor's handle, which is a new one if the tensor has not been seen."""
        known_id, handle = self._handles.get(id(tensor), (None, None))
        if handle is None or known_id != tensor_id(tensor):
            handle = Handle(DeviceBuffer())
        self.register(tensor, handle)
        return handle

    def register(self, tensor: Any, handle: Handle) -> None:
        self._handles[id(tensor)] = tensor_id(tensor), handle
        self._handles.move_to_end(id(tensor))
        if len(self._handles) > _MAX_TENSORS:
            self._handles.popitem(last=False)

    def note_outputs(
        self,
        call: LiveCall,
        operands: Sequence[TrackedOperand],
        outputs: Sequence[Any],
        readings: Sequence[Reading | None],
        returned: Sequence[Any],
    ) -> None:
        """Give each output a handle: that of the argument that it is, an alias's, or a new one."""
        sources = [operand.handle.buffer for operand in operands]
        by_id = {id(tensor): position for position, tensor in enumerate(outputs)}
        for tensor in [*outputs, *(item for item in returned if id(item) not in by_id)]:
            position, address = by_id.get(id(tensor)), address_of(tensor)
            reading = None if position is None else readings[position]
            producer = None if position is None else Producer(call.index, position)
            sharing = [
                operand
                for operand in operands
                if operand.tensor is tensor
                or (address and operand.address == address and operand.tensor.is_allocated())
            ]
            shared = max(sharing, key=lambda operand: operand.is_written, default=None)
            if shared is None:
                if call.op.rpartition(".")[2] in _MOVES and operands:
                    producer = operands[0].handle.producer
                handle = Handle(DeviceBuffer(), producer, call)
            elif shared.is_written or _has_changed(shared.reading, reading):
                handle, shared.is_written = shared.handle, True
                if producer and not is_unchanged(shared.reading, reading):
                    handle.note_write(call, producer)
                handle.producer = producer or handle.producer
            elif shared.tensor is tensor:
                handle = shared.handle
            else:
                handle = Handle(shared.handle.buffer, producer, call, is_alias=True)
            self.register(tensor, handle)
            if reading:
                handle.buffer.note_padding(reading.padding, call.index, sources)


def note_freed_inputs(call: LiveCall, operands: Sequence[TrackedOperand], *, frees_aliases: bool) -> None:
    for operand in operands:
        if operand.was_allocated and not operand.tensor.is_allocated():
            operand.handle.note_free(call, frees_aliases=frees_aliases and operand.address is not None)


def note_changed_inputs(
    call: LiveCall,
    operands: Sequence[TrackedOperand],
    read: Callable[[Any], Reading | None],
    *,
    is_judged: bool,
) -> None:
    """Read again the arguments that a call is not known to write, and record what it did to them."""
    written = [operand.handle.buffer for operand in operands if operand.is_written]
    for operand in operands:
        handle, before = operand.handle, operand.reading
        if (
            before is None
            or not operand.address
            or handle.buffer in written
            or not operand.tensor.is_allocated()
        ):
            continue
        after = read(operand.tensor)
        if _has_changed(before, after):
            # Without a reference, nothing says that the op does not work in place.
            handle.note_write(call, None, is_expected=not is_judged)
        if after and str(after.padding) != str(before.padding):  # as text, since it may be NaN
            handle.buffer.note_padding(after.padding, call.index)


def address_of(tensor: Any) -> Any:
    try:
        return buffer_of(tensor)
    except RuntimeError:  # such as a tensor with an address for each core
        return None


def is_unchanged(before: Reading | None, after: Reading | None) -> bool:
    if before is None or after is None or before.values.numel() != after.values.numel():
        return False
    first, second = before.values.reshape(-1), after.values.reshape(-1).to(before.values.dtype)
    return same_bits(first, second) or not differs(first, second).any()


def _has_changed(before: Reading | None, after: Reading | None) -> bool:
    """Return whether a buffer is known to hold other values. A view of another shape says nothing about that."""
    if before is None or after is None or before.values.shape != after.values.shape:
        return False
    return not is_unchanged(before, after)

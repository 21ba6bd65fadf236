"""From each ttnn call that a program makes to a variation."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from opvary.capture.native.hooks import CLOSERS, OPENERS, Interception
from opvary.capture.native.uploads import Uploads
from opvary.native import named
from opvary.native.encode import chip_of, encode
from opvary.native.signatures import TRANSFERS, overloads_of, table
from opvary.native.survey import registered, signatures_of
from opvary.variation import Invalid, Origin, TensorSpec, Variation

# These run in C++, where no hook reaches, or repeat calls that were recorded once.
_UNSEEN_METHODS = ("reshape", "to", "pad", "unpad", "pad_to_tile", "unpad_from_tile", "extract_shard")
_UNSEEN_FUNCTIONS = ("execute_trace",)
_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_DEVICE_CLASSES = ("MeshDevice", "Device")


class Sink(Protocol):
    def call(self, variation: Variation, line: str) -> None: ...

    def ended(self, name: str, *, raised: bool) -> None: ...

    def unseen(self, name: str, line: str) -> None: ...


class Recorder:
    """Tells the sink of each call before it is made, so that one which never returns is there too."""

    def __init__(self, sink: Sink, aside: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        """`aside` is entered around each operation."""
        self.saw_ttnn = False
        self._sink, self._aside, self._uploads = sink, aside, Uploads()
        self._opened_with: dict[str, int | str] = {}
        self._origins: dict[int, Origin] = {}

    def install(self, ttnn: ModuleType, cleanup: ExitStack) -> None:
        if "decorators" not in vars(ttnn):
            warnings.warn("only real ttnn's calls can be captured, and this is a stand-in", stacklevel=2)
            return
        self._ttnn, self._own_folders = ttnn, (_PACKAGE, str(Path(str(ttnn.__file__)).parent) + os.sep)
        hooks = Interception(ttnn, cleanup)
        hooks.operations(self._around_operation)
        hooks.methods(_UNSEEN_METHODS, self._around_unseen)
        hooks.functions(_UNSEEN_FUNCTIONS, self._around_unseen)
        hooks.functions(OPENERS + CLOSERS, self._around_opening)

    def _around_operation(self, op: str, make: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.saw_ttnn = True
        with self._aside():
            variation = None if op in TRANSFERS else self._described(op, args, kwargs)
            result = self._recorded(variation, make) if variation else make()
            with suppress(Exception):  # recording must never stop the program
                self._uploads.follow(op, args, kwargs, result)
        return result

    def _described(self, op: str, args: Any, kwargs: dict[str, Any]) -> Variation | None:
        try:
            return self._variation(op, args, kwargs)
        except Exception as error:
            return _incomplete(op, args, kwargs, f"{type(error).__name__}: {error}")

    def _recorded(self, variation: Variation, make: Callable[[], Any]) -> Any:
        self._sink.call(variation, self._calling_line())
        raised = True
        try:
            result, raised = make(), False
        finally:
            self._sink.ended(variation.id, raised=raised)
        return result

    def _around_unseen(self, name: str, make: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.saw_ttnn = True
        result = make()
        with suppress(Exception):
            if not name.startswith("ttnn.Tensor.") or args[0].device() is not None:
                self._sink.unseen(name, self._calling_line())
            self._uploads.follow(name, args, kwargs, result)
        return result

    def _around_opening(self, name: str, make: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._origins.clear()
        self._opened_with = {key: it for key, it in kwargs.items() if type(it) is int and key != "device_id"}
        if (dispatch := kwargs.get("dispatch_core_config")) is not None:
            self._opened_with["dispatch_core_config"] = f"{dispatch.type.name} {dispatch.axis.name}"
        return make()

    def _variation(self, op: str, args: Any, kwargs: dict[str, Any]) -> Variation | None:
        """None for work on the host."""
        given = [*args, *kwargs.values()]
        device = next(self._devices(given), None)
        if device is None:
            return None
        op, origin = table()["aliases"].get(op, op), self._origin(device)
        tensors: dict[int, Any] = {}

        def described(value: Any) -> Any:
            """Each tensor's place in `tensors` rides along in `padding`, until its argument has a name."""
            if isinstance(value, self._ttnn.Tensor):
                tensors[len(tensors)] = value
                return replace(encode(value), padding=len(tensors) - 1)
            if isinstance(value, list | tuple) and any(isinstance(it, self._ttnn.Tensor) for it in value):
                return [described(item) for item in value]
            return encode(value)

        try:
            positional, keywords = list(map(described, args)), {k: described(it) for k, it in kwargs.items()}
            arguments, schema = self._named(op, positional, keywords)
        except Invalid as error:
            return replace(_incomplete(op, args, kwargs, str(error)), device=origin)
        return Variation(op, self._with_values(op, arguments, tensors), schema=schema, device=origin)

    def _named(
        self, op: str, positional: list[Any], keywords: dict[str, Any]
    ) -> tuple[dict[str, Any], str | None]:
        """With the installed ttnn's signature, where the bundled one does not take the call."""
        try:
            return named(op, positional, keywords), None
        except Invalid:
            operation = registered(self._ttnn).get(op)
            for signature in signatures_of(operation.function) if operation else ():
                try:
                    return named(op, positional, keywords, signature), signature
                except Invalid:
                    continue
            raise

    def _with_values(self, op: str, arguments: dict[str, Any], tensors: dict[int, Any]) -> dict[str, Any]:
        first_names: dict[int, str] = {}  # by ttnn's id: an in-place op returns a new handle of its input

        def finished(name: str, value: Any, *, is_listed: bool = False) -> Any:
            if isinstance(value, list):
                return [finished(name, item, is_listed=True) for item in value]
            if not isinstance(value, TensorSpec):
                return value
            tensor = tensors[int(value.padding or 0)]
            first = name if is_listed else first_names.setdefault(tensor.tensor_id, name)
            spec = replace(value, padding=None, same_as=None if first == name else first)
            return self._uploads.described(op, name, spec, tensor)

        return {name: finished(name, value) for name, value in arguments.items()}

    def _devices(self, values: Any) -> Iterator[Any]:
        for value in values:
            if isinstance(value, list | tuple):
                yield from self._devices(value)
            elif type(value).__name__ in _DEVICE_CLASSES:
                yield value
            elif isinstance(value, self._ttnn.Tensor) and (device := value.device()) is not None:
                yield device

    def _origin(self, device: Any) -> Origin:
        if device.id() not in self._origins:
            # Read from the device, which may have been opened before the capture began.
            small = self._ttnn.get_memory_view(device, self._ttnn.BufferType.L1_SMALL).total_bytes_per_bank
            mesh = tuple(device.shape) if device.get_num_devices() > 1 else None
            self._origins[device.id()] = Origin(
                chip_of(device), self._opened_with | {"l1_small_size": small}, mesh
            )
        return self._origins[device.id()]

    def _calling_line(self) -> str:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(self._own_folders):
            frame = frame.f_back
        return f"{_short(frame.f_code.co_filename)}:{frame.f_lineno}"


@lru_cache(maxsize=1024)
def _short(file: str) -> str:
    path = Path(file).absolute()
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name


def _incomplete(op: str, args: Any, kwargs: dict[str, Any], why: str) -> Variation:
    """What can be written down is kept, so that the calls stay apart and can be completed by hand."""

    def written(value: Any) -> Any:
        try:
            return encode(value)
        except Exception:
            return f"<{type(value).__name__}>"

    try:
        names = list(overloads_of(op)[0])
    except Invalid:
        names = []
    names += [f"arg{place}" for place in range(len(names), len(args))]
    given = dict(zip(names, args, strict=False)) | kwargs
    return Variation(
        op, {name: written(it) for name, it in given.items()}, incomplete=why.partition("\n")[0][:300]
    )

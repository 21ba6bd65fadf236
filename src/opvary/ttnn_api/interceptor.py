"""Intercepts a program's ttnn calls and passes each one to listeners.

A listener is a function `listener(call, proceed)`. It may look at the call, must call `proceed()` unless it
means to skip the call, may look again, and returns the result that the program gets:

    def log(call, proceed):
        print(call.location, call.name, call.arguments["input_tensor"].shape)
        return proceed()

    with Interceptor(ttnn, log) as interceptor:
        interceptor.operations()
        ...

A listener sees only the outermost of the calls that it subscribed to, on every thread. The first listener to
subscribe runs outermost. No listener sees the calls that a listener makes itself.

This module runs inside the user's Python under `opvary exec`, so it needs only the standard library.
"""

from __future__ import annotations

import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from functools import WRAPPER_ASSIGNMENTS, cached_property, partial, wraps
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from opvary.data.tensor import InvalidVariation
from opvary.ttnn_api.arguments import positional_names, resolve
from opvary.ttnn_api.convert import encode
from opvary.ttnn_api.introspection import read_signatures, signatures_of
from opvary.ttnn_api.releases import captured_call
from opvary.ttnn_api.semaphores import CREATING_FUNCTIONS, MANAGER_METHODS, note_creation, with_descriptions
from opvary.ttnn_api.signatures import (
    INDEXING,
    PYTHON_OPS,
    TRANSFERS,
    Overload,
    is_known_op,
    overloads_of,
    parse_signature,
    signature_table,
)

OPENERS = ("open_device", "CreateDevice", "CreateDevices", "open_mesh_device")
CLOSERS = ("close_device", "CloseDevice", "CloseDevices", "close_mesh_device")
# ttnn exports its device functions from each of these modules.
_REEXPORTING_MODULES = ("ttnn.device", "ttnn.distributed", "ttnn.distributed.distributed")
# A proxy in place of these classes would break the type checks in ttnn and in kernels.
_NOT_CONFIG_CLASSES = ("Tensor", "Shape", "Device", "MeshDevice", "ModuleType")
_OPVARY_FOLDER = str(Path(__file__).parents[1]) + os.sep

Listener = Callable[["TtnnCall", Callable[[], Any]], Any]

# Each attribute is patched once, with its original value and the interceptors that share the patch. So a
# reference that the program took earlier reaches later listeners, and listeners may leave in any order.
_patches: dict[tuple[Any, str], tuple[Any, list[Interceptor]]] = {}


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int


class EncodedCall(NamedTuple):
    """A call as plain data, in the form that a variation holds."""

    op: str
    overload: Overload
    args: dict[str, Any]
    schema: str | None  # the installed ttnn's signature, if no bundled release takes the call


@dataclass(eq=False)
class TtnnCall:
    """One call, with the program's live objects.

    A listener may replace `args` and `kwargs` before it proceeds. It must not keep the call afterwards,
    because holding a tensor would change when its memory is freed.
    """

    ttnn: ModuleType
    name: str  # such as ttnn.add, ttnn.Tensor.reshape or ttnn.MemoryConfig
    function: Any
    args: tuple[Any, ...]  # a method's first argument is its tensor
    kwargs: dict[str, Any]

    @cached_property
    def encoded(self) -> EncodedCall:
        """The operation's arguments as plain data. Raises `InvalidVariation` if they cannot be encoded.

        Read it before the call, which may free its inputs.
        """
        op = signature_table()["aliases"].get(self.name, self.name)
        values = list(map(encode, with_descriptions(self.ttnn, [*self.args, *self.kwargs.values()])))
        args, kwargs = values[: len(self.args)], dict(zip(self.kwargs, values[len(self.args) :], strict=True))
        try:
            return EncodedCall(op, *captured_call(op, args, kwargs))
        except InvalidVariation:
            for schema in signatures_of(self._implementation):
                with suppress(InvalidVariation):
                    return EncodedCall(op, *resolve(op, args, kwargs, schema), schema)
            raise

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The live arguments by parameter name. One whose name is unknown is called `arg0`, `arg1`, and so on."""
        names = self._positional_names()
        names += [f"arg{position}" for position in range(len(names), len(self.args))]
        given = dict(zip(names, self.args, strict=False)) | self.kwargs
        with suppress(Exception):  # a default that this release has changed is stored as if it were given
            return given | {name: value for name, value in self.encoded.args.items() if name not in given}
        return given

    @property
    def tensors(self) -> list[Any]:
        """The ttnn tensors among the arguments, and in those that are lists."""
        values = (*self.args, *self.kwargs.values())
        items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
        return [item for item in items if isinstance(item, self.ttnn.Tensor)]

    @cached_property
    def location(self) -> Location:
        """The innermost caller outside ttnn and opvary. Read it while the listener runs."""
        frame = self._calling_frame()
        return Location(frame.f_code.co_filename, frame.f_lineno)

    def outer_locations(self, limit: int) -> tuple[Location, ...]:
        """Return the callers beyond `location`, innermost first, up to the first one in a test runner or opvary."""
        locations: list[Location] = []
        frame = self._calling_frame().f_back
        while frame and len(locations) < limit:
            file = frame.f_code.co_filename
            if file.startswith(_OPVARY_FOLDER) or "/_pytest/" in file:
                break
            if "/torch/" not in file and not file.startswith("<frozen"):
                locations.append(Location(file, frame.f_lineno))
            frame = frame.f_back
        return tuple(locations)

    def _calling_frame(self) -> FrameType:
        ttnn_file = vars(self.ttnn).get("__file__")
        skipped = (_OPVARY_FOLDER, os.path.dirname(ttnn_file) + os.sep) if ttnn_file else (_OPVARY_FOLDER,)
        frame = sys._getframe()
        while frame.f_back and frame.f_code is not _call_intercepted.__code__:  # the listeners' own frames
            frame = frame.f_back
        while frame.f_back and frame.f_code.co_filename.startswith(skipped):
            frame = frame.f_back
        return frame

    @property
    def _implementation(self) -> Any:
        """The function behind one of ttnn's registered operations."""
        return getattr(self.function, "function", self.function)

    def _positional_names(self) -> list[str]:
        with suppress(Exception):  # ttnn raises errors of any type for a freed tensor
            return positional_names(self.encoded.overload)
        with suppress(InvalidVariation):
            return list(overloads_of(self.name)[0])
        with suppress(InvalidVariation):
            for schema in signatures_of(self._implementation):
                return positional_names(parse_signature(schema))
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(self._implementation).parameters.values()
            return [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
        return []


class _InterceptionState(threading.local):
    # The interceptors whose listeners have proceeded with a call that is still running.
    active: frozenset[Interceptor] = frozenset()
    in_listener = False


_thread = _InterceptionState()


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide this thread's calls from every listener, because they are opvary's own and not the program's."""
    was_in_listener, _thread.in_listener = _thread.in_listener, True
    try:
        yield
    finally:
        _thread.in_listener = was_in_listener


def _call_intercepted(
    interceptors: Iterable[Interceptor], call: TtnnCall, original: Callable[..., Any]
) -> Any:
    """Make the call through the listeners that are to see it."""
    outer = _thread.active
    waiting = [interceptor for interceptor in interceptors if interceptor not in outer]
    if _thread.in_listener or not waiting:
        return original(*call.args, **call.kwargs)
    _thread.active = outer.union(waiting)
    try:
        return _run_listeners(waiting, call, original)
    finally:
        _thread.active = outer


def _run_listeners(waiting: Sequence[Interceptor], call: TtnnCall, original: Callable[..., Any]) -> Any:
    """Call the first waiting listener, whose `proceed` runs the others and then the original function."""
    was_in_listener, _thread.in_listener = _thread.in_listener, bool(waiting)
    try:
        if not waiting:
            return original(*call.args, **call.kwargs)
        return waiting[0].listener(call, lambda: _run_listeners(waiting[1:], call, original))
    finally:
        _thread.in_listener = was_in_listener


class _Proxy:
    """Stands in for one of ttnn's functions or classes. A C++ constructor cannot be patched in place."""

    def __init__(self, ttnn: ModuleType, name: str, original: Any, interceptors: list[Interceptor]) -> None:
        self._ttnn, self._name, self._interceptors = ttnn, name, interceptors
        self.__wrapped__ = original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = TtnnCall(self._ttnn, self._name, self.__wrapped__, args, kwargs)
        return _call_intercepted(self._interceptors, call, self.__wrapped__)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self.__wrapped__)

    def __or__(self, other: Any) -> Any:  # as in the annotation `ttnn.SubDevice | None`
        return self.__wrapped__ | other

    __ror__ = __or__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def unwrapped(value: Any) -> Any:
    """Return the function or class that an attribute of ttnn was before it was intercepted."""
    return value.__wrapped__ if type(value) is _Proxy else value


def op_namespaces(ttnn: ModuleType) -> list[ModuleType]:
    """Return the modules in which ttnn keeps the ops that kernels use."""
    inner = (vars(ttnn).get(name) for name in ("transformer", "experimental"))
    return [ttnn, *(module for module in inner if isinstance(module, ModuleType))]


def _is_registered_by_user(operation: Any) -> bool:
    name = operation.python_fully_qualified_name
    return not (
        operation.is_cpp_operation
        or name in TRANSFERS
        or name in signature_table()["aliases"]
        or is_known_op(name)
    )


class Interceptor:
    """Subscribes one listener to the calls that its methods name, until it is closed."""

    def __init__(self, ttnn: ModuleType, listener: Listener) -> None:
        read_signatures(ttnn)
        self.listener = listener
        self._ttnn = ttnn
        self._patched: list[tuple[Any, str]] = []

    def __enter__(self) -> Interceptor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Unsubscribe, and restore every attribute that no other listener needs."""
        while self._patched:
            key = self._patched.pop()
            original, interceptors = _patches[key]
            interceptors.remove(self)
            if not interceptors:
                setattr(*key, original)
                del _patches[key]

    def operations(self) -> None:
        """Subscribe to real ttnn's registered operations, by their registered names, however they are reached.

        That includes `@`, `+`, slicing and raw bindings such as `ttnn.operations.moreh.adamw`. ttnn's own hooks
        see nothing in its default mode. An operation that the program registered cannot be replayed, so the
        listener sees the calls inside it instead.
        """

        def replacement(original: Any, interceptors: list[Interceptor]) -> Any:
            @wraps(original)
            def call_operation(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
                if _is_registered_by_user(operation):
                    return original(operation, *args, **kwargs)
                call = TtnnCall(self._ttnn, operation.python_fully_qualified_name, operation, args, kwargs)
                return _call_intercepted(interceptors, call, original.__get__(operation))

            return call_operation

        for operation_class in (self._ttnn.decorators.FastOperation, self._ttnn.decorators.Operation):
            self._patch(operation_class, "__call__", replacement)
        self.functions([name.removeprefix("ttnn.") for name in PYTHON_OPS if name != INDEXING])
        for operation in self._ttnn.decorators.REGISTERED_OPERATIONS:
            # ttnn gives each C++ function a class of its own.
            if type(operation.function).__module__.startswith("ttnn._ttnn."):
                self._patch_binding(operation)

    def functions(self, names: Collection[str], module: ModuleType | None = None) -> None:
        """Subscribe to those of the named functions that exist in `module`, by default `ttnn` itself."""
        if module:
            modules = [module]
        else:
            modules = [self._ttnn, *filter(None, map(sys.modules.get, _REEXPORTING_MODULES))]
        for namespace in modules:
            for name in vars(namespace).keys() & names:
                self._patch_with_proxy(namespace, name, f"{modules[0].__name__}.{name}")

    def public_functions(self) -> None:
        """Subscribe to every public function, by the name that the caller uses. It works on `model` too."""
        for module in op_namespaces(self._ttnn):
            for name, value in list(vars(module).items()):
                if callable(value) and not isinstance(unwrapped(value), type) and not name.startswith("_"):
                    self._patch_with_proxy(module, name, f"{module.__name__}.{name}")

    def constructors(self) -> None:
        """Subscribe to the construction of configs."""
        for name, attribute in list(vars(self._ttnn).items()):
            value = unwrapped(attribute)
            is_class = isinstance(value, type) and not issubclass(value, Enum | BaseException)
            if is_class and name not in _NOT_CONFIG_CLASSES:
                self._patch_with_proxy(self._ttnn, name, f"ttnn.{name}")

    def methods(self, names: Collection[str], owner: str = "Tensor") -> None:
        """Subscribe to those of the named methods that the class `owner` of ttnn has."""
        for name in vars(unwrapped(getattr(self._ttnn, owner))).keys() & names:
            self._patch_method(owner, name)

    def wrap(self, name: str, function: Any) -> Callable[..., Any]:
        """Return a function that makes the same call where this listener sees it. Nothing is patched."""
        return _Proxy(self._ttnn, name, function, [self])

    def _patch_binding(self, operation: Any) -> None:
        """Subscribe to direct calls of the C++ function behind a registered operation."""

        def replacement(original: Any, interceptors: list[Interceptor]) -> Any:
            @wraps(original, assigned=(*WRAPPER_ASSIGNMENTS, "__nb_signature__"))
            def call_binding(binding: Any, /, *args: Any, **kwargs: Any) -> Any:
                call = TtnnCall(self._ttnn, operation.python_fully_qualified_name, binding, args, kwargs)
                return _call_intercepted(interceptors, call, partial(original, binding))

            return call_binding

        self._patch(type(operation.function), "__call__", replacement)

    def _patch_method(self, owner: str, name: str) -> None:
        def replacement(original: Any, interceptors: list[Interceptor]) -> Any:
            @wraps(original)
            def call_method(*args: Any, **kwargs: Any) -> Any:
                call = TtnnCall(self._ttnn, f"ttnn.{owner}.{name}", original, args, kwargs)
                return _call_intercepted(interceptors, call, original)

            return call_method

        self._patch(unwrapped(getattr(self._ttnn, owner)), name, replacement)

    def _patch_with_proxy(self, module: ModuleType, attribute: str, name: str) -> None:
        self._patch(module, attribute, lambda original, shared: _Proxy(self._ttnn, name, original, shared))

    def _patch(
        self, owner: Any, attribute: str, replacement: Callable[[Any, list[Interceptor]], Any]
    ) -> None:
        """Subscribe to an attribute. The first subscriber patches it with `replacement`."""
        key = (owner, attribute)
        if key not in _patches:
            _patches[key] = (vars(owner)[attribute], [])
            setattr(owner, attribute, replacement(*_patches[key]))
        interceptors = _patches[key][1]
        if self not in interceptors:
            interceptors.append(self)
            self._patched.append(key)


def watch_semaphores(ttnn: ModuleType, cleanup: ExitStack) -> None:
    """Note how semaphores and sub-devices are created until `cleanup` is closed, for `TtnnCall.encoded`."""
    interceptor = cleanup.enter_context(Interceptor(ttnn, note_creation))
    interceptor.functions(CREATING_FUNCTIONS)
    interceptor.methods(MANAGER_METHODS, "MeshDevice")


class _ImportHook:
    """A finder that runs callbacks around the import of ttnn."""

    def __init__(self, before: Callable[[], None] | None, after: Callable[[ModuleType], None]) -> None:
        self._before, self._after = before, after
        self._is_searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "ttnn" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_with_callbacks(module: ModuleType) -> None:
                if self._before:
                    self._before()
                execute(module)
                self._after(module)

            spec.loader.exec_module = execute_with_callbacks
        return spec


def when_imported(
    action: Callable[[ModuleType], None], cleanup: ExitStack, before: Callable[[], None] | None = None
) -> None:
    """Pass ttnn to `action` now, or as soon as the program imports it. `before` runs just ahead of the import."""
    if (ttnn := sys.modules.get("ttnn")) is not None:
        action(ttnn)
        return
    hook = _ImportHook(before, action)
    sys.meta_path.insert(0, hook)
    cleanup.callback(sys.meta_path.remove, hook)

"""The registry of the `model` target's ttnn functions, and the checks that they share."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

Value = TypeVar("Value")

PROVIDED: dict[str, Any] = {}  # by path under ttnn, such as "transformer.scaled_dot_product_attention"
device_ops: list[str] = []  # the device ops run since the last graph capture began
# The dtype of the current call's output tensor, if it has one, so that the result is rounded only once.
output_dtype: ContextVar[Any] = ContextVar("written_dtype", default=None)
# Every other device op takes `memory_config`, which is applied to its result.
WITHOUT_MEMORY_CONFIG = ("copy", "chunk", "stack", "roll", "uniform")


class NotModelled(Exception):
    """The kernel used something that the `model` target lacks. The outcome is `sim_limit`."""


def require(condition: object, reason: str) -> None:
    """Refuse a call as ttnn would. The outcome is `rejected`."""
    if not condition:
        raise RuntimeError(reason)


def provide(*paths: str, on_device: bool = True, into: str | None = None) -> Callable[[Value], Value]:
    """Register a function, class or constant as `ttnn.<path>`.

    A function refuses arguments that its signature lacks. Each call counts as a device op unless `on_device`
    is false; a function that only sometimes runs one appends to `device_ops` itself. `into` names the keyword
    argument for its output tensor.
    """

    def register(value: Value) -> Value:
        for path in paths:
            if path in PROVIDED:
                raise ValueError(f"ttnn.{path} is modelled twice")
            PROVIDED[path] = (
                _wrap_function(path, value, on_device, into) if inspect.isfunction(value) else value
            )
        return value

    return register


def _wrap_function(
    path: str, function: Callable[..., Any], on_device: bool, into: str | None
) -> Callable[..., Any]:
    """Wrap `function` to check its arguments, record its device op and handle its output options."""

    @functools.cache
    def check_arguments(positional: int, *keywords: str) -> None:
        inspect.signature(function).bind(*range(positional), **dict.fromkeys(keywords))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        takes_memory_config = on_device and path not in WITHOUT_MEMORY_CONFIG
        memory = kwargs.pop("memory_config", None) if takes_memory_config else None
        destination = kwargs.pop(into, None) if into else None
        try:
            check_arguments(len(args), *kwargs)
        except TypeError as error:
            raise NotModelled(f"the model's ttnn.{path} does not take this call: {error}") from None
        if on_device:
            device_ops.append(path)
        output_dtype.set(None if destination is None else destination.dtype)
        result = function(*args, **kwargs)
        if destination is not None:
            (output,) = result if isinstance(result, list) else [result]
            require(destination.layout == output.layout, "the output tensor must have the result's layout")
            destination.overwrite(output.values).with_padding(output.padding)
            return [destination] if isinstance(result, list) else destination
        return result.placed_in(memory) if memory and not isinstance(result, list | tuple) else result

    return call

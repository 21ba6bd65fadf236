"""The one interceptor, on a small module that is built like ttnn."""

import threading
from types import ModuleType, SimpleNamespace

import pytest

from opvary.ttnn_api.interceptor import Interceptor


class Operation:
    is_cpp_operation = True

    def __init__(self, name, function):
        self.python_fully_qualified_name, self.function = name, function

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)


@pytest.fixture
def ttnn():
    ttnn = ModuleType("ttnn")
    ttnn.decorators = SimpleNamespace(
        REGISTERED_OPERATIONS=[], FastOperation=Operation, Operation=type("Slow", (), {"__call__": print})
    )
    ttnn.inner = Operation("ttnn.inner", lambda value: value + 1)
    ttnn.twice = Operation("ttnn.twice", lambda first, second: ttnn.inner(first) * second)
    ttnn.helper = lambda value: ttnn.inner(value)
    return ttnn


def log_to(names):
    def listener(call, proceed):
        names.append(call.name)
        return proceed()

    return listener


def test_a_listener_gets_the_live_arguments_by_name_and_the_callers_line(ttnn):
    seen = {}

    def listener(call, proceed):
        seen.update(call.arguments, location=call.location)
        return -proceed()

    def program():
        return ttnn.twice(2, second=5)

    with Interceptor(ttnn, log_to([])) as first, Interceptor(ttnn, listener) as second:
        first.operations()
        second.operations()
        assert program() == -15
    assert seen == {"first": 2, "second": 5, "location": (__file__, program.__code__.co_firstlineno + 1)}


def test_each_listener_sees_the_outermost_of_its_own_calls(ttnn):
    operations, functions = [], []
    with Interceptor(ttnn, log_to(operations)) as first, Interceptor(ttnn, log_to(functions)) as second:
        first.operations()
        second.public_functions()
        ttnn.twice(1, 1)
        ttnn.helper(1)
    assert (operations, functions) == (["ttnn.twice", "ttnn.inner"], ["ttnn.twice", "ttnn.helper"])


def test_a_listeners_own_calls_are_hidden_and_another_threads_are_not(ttnn):
    names = []

    def listener(call, proceed):
        if call.name == "ttnn.twice":
            ttnn.twice(0, 0)
            thread = threading.Thread(target=ttnn.inner, args=[0])
            thread.start()
            thread.join()
        return proceed()

    with Interceptor(ttnn, listener) as first, Interceptor(ttnn, log_to(names)) as second:
        first.operations()
        second.operations()
        ttnn.twice(1, 1)
    assert names == ["ttnn.inner", "ttnn.twice"]


def test_listeners_share_a_patch_and_leave_in_any_order(ttnn):
    original, early, late = ttnn.helper, [], []
    first, second = Interceptor(ttnn, log_to(early)), Interceptor(ttnn, log_to(late))
    first.functions(["helper"])
    kept = ttnn.helper
    second.functions(["helper"])
    first.close()
    kept(1)
    second.close()
    kept(1)
    assert (early, late) == ([], ["ttnn.helper"])
    assert ttnn.helper is original

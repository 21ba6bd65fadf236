"""Running a program that loads a sub-device manager on a target that cannot load one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from opvary.ttnn_api.convert import rebuild
from opvary.ttnn_api.interceptor import Interceptor, TtnnCall
from opvary.ttnn_api.semaphores import whole_grid
from opvary.ttnn_api.signatures import SUB_DEVICE

_SKIPPED = ("load_sub_device_manager", "clear_loaded_sub_device_manager")


class OneSubDevice:
    """Skips the loading of managers, and runs every op in the sub-device that a device starts with.

    That one has all the cores, so the semaphores that a program creates after a manager get them all too.
    """

    def __init__(self, ttnn: Any) -> None:
        self._ttnn = ttnn
        self._has_manager = False
        interceptor = Interceptor(ttnn, self._on_call)
        interceptor.operations()
        interceptor.functions(("create_global_semaphore", "synchronize_device"))
        interceptor.methods(
            (*_SKIPPED, "create_sub_device_manager", "set_sub_device_stall_group"), "MeshDevice"
        )

    def _on_call(self, call: TtnnCall, proceed: Callable[[], Any]) -> Any:
        name = call.name.rpartition(".")[2]
        if name in _SKIPPED:
            return None
        if name == "create_sub_device_manager" and not self._has_manager:
            self._has_manager = True
            print(
                "opvary: only a card can load sub-devices; here each op may use every core", file=sys.stderr
            )
        if not self._has_manager:
            return proceed()
        call.args = tuple(map(self._in_first_sub_device, call.args))
        call.kwargs = {keyword: self._in_first_sub_device(value) for keyword, value in call.kwargs.items()}
        if name == "create_global_semaphore":
            device = call.args[0] if call.args else call.kwargs["mesh_device"]
            cores = rebuild(self._ttnn, "CoreRangeSet", whole_grid(device))
            if "cores" in call.kwargs:
                call.kwargs["cores"] = cores
            else:
                call.args = (device, cores, *call.args[2:])
        return proceed()

    def _in_first_sub_device(self, value: Any) -> Any:
        if isinstance(value, list | tuple) and value and type(value[0]).__name__ == SUB_DEVICE:
            return [self._ttnn.SubDeviceId(0)]
        return self._ttnn.SubDeviceId(0) if type(value).__name__ == SUB_DEVICE else value

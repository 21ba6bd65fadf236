"""Creating the global semaphores and the sub-devices that a recorded ttnn call takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opvary.data.tensor import Config
from opvary.runner.worker.script import ScriptWriter
from opvary.ttnn_api.arguments import with_defaults
from opvary.ttnn_api.convert import rebuild
from opvary.ttnn_api.semaphores import can_load_sub_devices, whole_grid
from opvary.ttnn_api.signatures import SEMAPHORE, SUB_DEVICE


def _holds(value: Any, type_name: str) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, Config) and item.type == type_name for item in items)


@dataclass(frozen=True)
class HandleBuilder:
    """Makes new semaphores for each call, so that none depends on the state that another left."""

    ttnn: Any
    device: Any
    owns_device: bool  # otherwise it is a running program's, whose sub-devices must stay as they are
    script: ScriptWriter | None = None

    @contextmanager
    def creating(self, args: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield ttnn's objects for the arguments that hold semaphores or name a sub-device."""
        sub_devices = {
            name: with_defaults(value) for name, value in args.items() if _holds(value, SUB_DEVICE)
        }
        manager = next((value for value in sub_devices.values() if value["sub_devices"]), None)
        loads = manager is not None and self.owns_device and can_load_sub_devices()
        # Without its manager, the op runs in the device's first sub-device, and may choose any core.
        has_manager = loads or (can_load_sub_devices() and not self.owns_device)
        created = self._semaphores(args, on_every_core=manager is not None and not has_manager)
        for name, value in sub_devices.items():
            created[name] = self.ttnn.SubDeviceId(value["index"] if has_manager else 0)
        if not created:
            yield created
            return
        self.ttnn.synchronize_device(self.device)  # no chip may signal one whose semaphores are not yet set
        manager_id = self._load(manager) if manager and loads else None
        try:
            yield created
            self.ttnn.synchronize_device(self.device)  # the semaphores must outlive the op's work
        finally:
            if manager_id is not None:
                self._call_device("clear_loaded_sub_device_manager")
                self._call_device("remove_sub_device_manager", manager_id)

    def _semaphores(self, args: Mapping[str, Any], *, on_every_core: bool) -> dict[str, Any]:
        shared: dict[int, Any] = {}

        def create(value: Any) -> Any:
            if isinstance(value, list):
                return [create(item) for item in value]
            fields = with_defaults(value)
            if fields["shared"] in shared:
                return shared[fields["shared"]]
            cores = whole_grid(self.device) if on_every_core or not fields["cores"] else fields["cores"]
            semaphore = self.ttnn.create_global_semaphore(
                self.device,
                rebuild(self.ttnn, "CoreRangeSet", cores),
                fields["initial_value"],
                rebuild(self.ttnn, "BufferType", fields["buffer_type"]),
            )
            if fields["shared"]:
                shared[fields["shared"]] = semaphore
            return semaphore

        return {name: create(value) for name, value in args.items() if _holds(value, SEMAPHORE)}

    def _load(self, manager: Config) -> Any:
        ttnn = self.ttnn
        sub_devices = [
            ttnn.SubDevice([rebuild(ttnn, "CoreRangeSet", cores)]) for cores in manager["sub_devices"]
        ]
        manager_id = self._call_device("create_sub_device_manager", sub_devices, manager["local_l1_size"])
        self._call_device("load_sub_device_manager", manager_id)
        return manager_id

    def _call_device(self, method: str, *args: Any) -> Any:
        """Call a method of the device. A script records only ttnn's functions by itself."""
        function: Callable[..., Any] = getattr(self.device, method)
        script = self.script
        if script is None:
            return function(*args)
        return script.as_one_line(
            lambda: f"device.{method}({', '.join(map(script.source, args))})", lambda: function(*args)
        )

"""Global semaphores and sub-devices: noting how a program creates them, and describing them as plain data.

Python sees these objects only as handles, so what they were made from is noted as they are made. A description
holds no address, and leaves out cores that are the whole grid, so a call has the same id in every capture.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from opvary.data.tensor import Config
from opvary.ttnn_api.convert import encode
from opvary.ttnn_api.signatures import SEMAPHORE, SUB_DEVICE

# The functions of ttnn, and the methods of its devices, that `note_creation` must see.
CREATING_FUNCTIONS = ("create_global_semaphore", "reset_global_semaphore_value", "SubDevice")
MANAGER_METHODS = ("create_sub_device_manager", "load_sub_device_manager", "clear_loaded_sub_device_manager")
_PARAMETERS = {
    "create_global_semaphore": ("mesh_device", "cores", "initial_value", "buffer_type"),
    "reset_global_semaphore_value": ("global_semaphore", "reset_value"),
    "SubDevice": ("cores",),
    "create_sub_device_manager": ("self", "sub_devices", "local_l1_size"),
    "load_sub_device_manager": ("self", "sub_device_manager_id"),
    "clear_loaded_sub_device_manager": ("self",),
}

# These objects take no weak reference, and holding a semaphore would keep its memory. So they are known by
# `id`, which a later object of the same kind takes over when it is created.
_semaphores: dict[int, tuple[int, Config]] = {}  # with its address
_sub_device_cores: dict[int, Any] = {}
_managers: dict[int, dict[str, Any]] = {}  # the fields of a `SubDeviceId`
_loaded_managers: dict[int, dict[str, Any]] = {}  # by the device's own id, which ttnn never reuses


def can_load_sub_devices() -> bool:
    """Return whether this process can load a sub-device manager. Slow dispatch refuses, and the mock crashes."""
    return not {"TT_METAL_SLOW_DISPATCH_MODE", "TT_METAL_MOCK_CLUSTER_DESC_PATH"} & os.environ.keys()


def whole_grid(device: Any) -> list[list[int]]:
    """Return all of a device's compute cores, as a variation holds a `CoreRangeSet`."""
    grid = device.compute_with_storage_grid_size()
    return [[0, 0, grid.x - 1, grid.y - 1]]


def _is_whole_grid(cores: list[list[int]], device: Any) -> bool:
    ((_, _, last_x, last_y),) = whole_grid(device)
    count = sum((x1 - x0 + 1) * (y1 - y0 + 1) for x0, y0, x1, y1 in cores)
    return count == (last_x + 1) * (last_y + 1) and all(x1 <= last_x and y1 <= last_y for *_, x1, y1 in cores)


def note_creation(call: Any, proceed: Callable[[], Any]) -> Any:
    """The listener that notes what each semaphore, sub-device and manager is made from."""
    name = call.name.rpartition(".")[2]
    given = dict(zip(_PARAMETERS[name], call.args, strict=False)) | call.kwargs
    result = proceed()
    for known in (_semaphores, _sub_device_cores, _managers):
        known.pop(id(result), None)
    with suppress(Exception):  # noting must never stop the program
        _note(call.ttnn, name, given, result)
    return result


def _note(ttnn: Any, name: str, given: dict[str, Any], result: Any) -> None:
    if name == "create_global_semaphore":
        cores, device = encode(given["cores"]), given.get("mesh_device", given.get("device"))
        description = Config(
            SEMAPHORE,
            cores=None if _is_whole_grid(cores, device) else cores,
            initial_value=int(given["initial_value"]),
            buffer_type=encode(given.get("buffer_type", "L1")),
        )
        _semaphores[id(result)] = ttnn.get_global_semaphore_address(result), description
    elif name == "reset_global_semaphore_value":
        semaphore = given["global_semaphore"]
        description = _describe_semaphore(ttnn, semaphore).changed(initial_value=int(given["reset_value"]))
        _semaphores[id(semaphore)] = ttnn.get_global_semaphore_address(semaphore), description
    elif name == "SubDevice":  # the first set has the Tensix cores, and any second one the Ethernet cores
        _sub_device_cores[id(result)] = encode(list(given["cores"])[:1])
    elif name == "create_sub_device_manager":
        _managers[id(result)] = _describe_manager(given["self"], given["sub_devices"], given["local_l1_size"])
    else:
        _loaded_managers[given["self"].id()] = _managers.get(id(given.get("sub_device_manager_id")), {})


def _describe_manager(device: Any, sub_devices: Sequence[Any], local_l1_size: int) -> dict[str, Any]:
    """Return the fields that rebuild a manager, or none if it is like the one that every device starts with."""
    grids = [cores for sub_device in sub_devices for cores in _sub_device_cores.get(id(sub_device), ())]
    is_default = len(grids) == 1 and _is_whole_grid(grids[0], device) and not local_l1_size
    if is_default or len(grids) != len(sub_devices):
        return {}
    return {"sub_devices": grids, "local_l1_size": int(local_l1_size)}


def _describe_semaphore(ttnn: Any, semaphore: Any) -> Config:
    """Describe a semaphore. One that was created before the capture began counts as zero on every core."""
    address, description = _semaphores.get(id(semaphore), (None, Config(SEMAPHORE)))
    return description if address == ttnn.get_global_semaphore_address(semaphore) else Config(SEMAPHORE)


def _items(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]


def with_descriptions(ttnn: Any, values: Sequence[Any]) -> Sequence[Any]:
    """Return a call's arguments with a `Config` in place of each semaphore and each sub-device's id."""
    handles = [item for item in _items(values) if type(item).__name__ in (SEMAPHORE, SUB_DEVICE)]
    if not handles:
        return values
    uses = Counter(id(handle) for handle in handles if type(handle).__name__ == SEMAPHORE)
    repeated = [identity for identity, count in uses.items() if count > 1]
    devices = (item.device() for item in _items(values) if isinstance(item, ttnn.Tensor))
    manager = next((_loaded_managers.get(device.id(), {}) for device in devices if device is not None), {})

    def describe(value: Any) -> Any:
        kind = type(value).__name__
        if kind == SUB_DEVICE:  # its number shows only in its text
            return Config(SUB_DEVICE, index=int(re.findall(r"\d+", repr(value))[0]), **manager)
        if kind == SEMAPHORE:
            shared = repeated.index(id(value)) + 1 if id(value) in repeated else 0
            return _describe_semaphore(ttnn, value).changed(shared=shared)
        if isinstance(value, list | tuple) and any(type(item).__name__ == SEMAPHORE for item in value):
            return [describe(item) for item in value]
        return value

    return [describe(value) for value in values]

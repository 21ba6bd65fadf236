"""ttnn's enums, configs and device."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from opvary.data.tensor import BLOCK_FLOATS, HOST_DTYPES
from opvary.ops import table
from opvary.ops.compute import Compute
from opvary.targets.model.api import NotModelled, device_ops, provide


@provide("DataType")
class DataType(Enum):
    BFLOAT16 = "bfloat16"
    BFLOAT4_B = "bfloat4_b"
    BFLOAT8_B = "bfloat8_b"
    FLOAT32 = "float32"
    INT32 = "int32"
    UINT32 = "uint32"
    UINT16 = "uint16"
    UINT8 = "uint8"

    @property
    def is_float(self) -> bool:
        return "float" in self.value

    @property
    def is_block(self) -> bool:
        return self.value in BLOCK_FLOATS

    @property
    def torch_dtype(self) -> torch.dtype:
        """The torch dtype that stores values of this dtype."""
        return getattr(torch, HOST_DTYPES.get(self.value, self.value))


@provide("Layout")
class Layout(Enum):
    ROW_MAJOR = "row_major"
    TILE = "tile"


@provide("MathFidelity")
class MathFidelity(Enum):
    LoFi = "LoFi"
    HiFi2 = "HiFi2"
    HiFi3 = "HiFi3"
    HiFi4 = "HiFi4"


@dataclass(frozen=True)
class MemoryConfig:
    """A tensor's memory placement. It affects no value, so it is only recorded."""

    name: str

    @property
    def buffer_type(self) -> str:
        return "dram" if self.name == "dram" else "l1"

    def is_sharded(self) -> bool:
        return self.name.endswith("_sharded")


DRAM = provide("DRAM_MEMORY_CONFIG")(MemoryConfig("dram"))
provide("L1_MEMORY_CONFIG")(MemoryConfig("l1"))
provide("TILE_SIZE")(32)
for _dtype in DataType:
    provide(_dtype.value)(_dtype)
for _layout in Layout:
    provide(f"{_layout.name}_LAYOUT")(_layout)


@provide("Shape")
class Shape(tuple[int, ...]):
    @property
    def rank(self) -> int:
        return len(self)

    def in_tiles(self) -> Shape:
        """Return the shape rounded up to whole tiles."""
        *outer, height, width = (1,) * (2 - len(self)) + tuple(self)
        return Shape((*outer, height + -height % 32, width + -width % 32))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            raise TypeError("a ttnn.Shape cannot be sliced; use list(shape)")
        return super().__getitem__(index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


class PartlyModelled:
    """A base class whose missing public attributes raise `NotModelled`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NotModelled(f"the model has no ttnn.{type(self).__name__}.{name}")


@provide("Device", "MeshDevice")
class Device(PartlyModelled):
    chip = "blackhole"

    def arch(self) -> str:
        return self.chip

    def clear_program_cache(self) -> None:
        """Do nothing, because the `model` target compiles no programs."""

    enable_program_cache = disable_and_clear_program_cache = clear_program_cache

    def num_program_cache_entries(self) -> int:
        return 0


DEVICE = Device()


def default_compute(op_name: str, dtype: str) -> Compute:
    """Return ttnn's default compute settings for this op and dtype on the modelled chip."""
    return table.default_compute(op_name, dtype, DEVICE.chip)


@provide("open_device", on_device=False)
def open_device(*, device_id: int = 0, **sizes: Any) -> Device:
    return DEVICE


@provide("close_device", "synchronize_device", on_device=False)
def synchronize_device(device: Device) -> None:
    """Do nothing, because ops on the `model` target finish before they return."""


@provide("WormholeComputeKernelConfig", on_device=False)
def compute_config(
    *,
    math_fidelity: MathFidelity = MathFidelity.LoFi,
    math_approx_mode: bool = True,
    fp32_dest_acc_en: bool = False,
    packer_l1_acc: bool = False,
) -> Compute:
    return Compute(math_fidelity.value, fp32_dest_acc_en, math_approx_mode, packer_l1_acc, DEVICE.chip)


@provide("init_device_compute_kernel_config", on_device=False)
def init_device_compute_kernel_config(
    arch: str,
    device_kernel_config: Compute | None = None,
    math_fidelity: MathFidelity = MathFidelity.LoFi,
    math_approx_mode: bool = True,
    fp32_dest_acc_en: bool = False,
    packer_l1_acc: bool = False,
) -> Compute:
    return device_kernel_config or Compute(
        math_fidelity.value, fp32_dest_acc_en, math_approx_mode, packer_l1_acc, DEVICE.chip
    )


provide("graph.RunMode")(Enum("RunMode", "NORMAL"))


@provide("graph.begin_graph_capture", on_device=False)
def begin_graph_capture(run_mode: Enum | None = None) -> None:
    device_ops.clear()


@provide("graph.end_graph_capture", on_device=False)
def end_graph_capture() -> list[dict[str, Any]]:
    return [{"node_type": "function_start", "params": {"name": f"model:{name}"}} for name in device_ops]

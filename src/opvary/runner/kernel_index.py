"""Which ops have a kernel."""

from collections.abc import Sequence
from pathlib import Path

from opvary.runner.device import Device
from opvary.runner.options import RunOptions


def kernel_ops(extra_dirs: Sequence[Path] = ()) -> dict[str, bool]:
    """Each overload that has a kernel, and whether it is decomposed. A worker loads them, on the model."""
    with Device(RunOptions(target="model", kernels=tuple(map(str, extra_dirs)))) as device:
        return {op: info.decomposed for op, info in device.kernels.items()}

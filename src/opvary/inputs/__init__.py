"""From a variation to the torch arguments of its call."""

from opvary.inputs.build import Call, build, build_meta
from opvary.inputs.dtypes import on_device_dtypes, torch_dtype
from opvary.inputs.generator import GENERATOR_VERSION

__all__ = ["GENERATOR_VERSION", "Call", "build", "build_meta", "on_device_dtypes", "torch_dtype"]

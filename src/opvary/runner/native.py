"""What stands in for a kernel's facts when a variation is a ttnn call."""

from __future__ import annotations

from dataclasses import replace

from opvary.native.signatures import compute_argument, is_known, overloads_of
from opvary.runner.messages import KernelInfo
from opvary.runner.options import RunOptions
from opvary.variation import Origin, Variation

# The options of a device that decide whether a call fits. The others only set memory aside for traces.
_HEEDED = ("l1_small_size", "worker_l1_size")


def kernel_info(op: str) -> KernelInfo:
    takes_settings = is_known(op) and any(map(compute_argument, overloads_of(op)))
    return KernelInfo(decomposed=False, takes_settings=takes_settings, source_hash="")


def origin_for(variation: Variation, options: RunOptions) -> Origin:
    """With the device params that it was recorded under, but for those that the run was given."""
    usual = RunOptions().device_params
    params = {
        name: value
        for name, value in variation.device.params.items()
        if name in _HEEDED and options.device_params.get(name) == usual.get(name)
    }
    return replace(variation.device, params=params)

"""The runner's whole verdict, on outputs that come from somewhere other than a worker."""

from __future__ import annotations

from opvary.runner.device import Device
from opvary.runner.messages import KernelInfo
from opvary.runner.options import RunOptions
from opvary.runner.preparation import Prepared
from opvary.runner.trial import Execute, PendingTrial, Trial

Respond = Execute


def judged(prepared: Prepared, kernel: KernelInfo, options: RunOptions, respond: Respond) -> Trial:
    """`respond` is asked again if the verdict wants a second try at other settings."""
    return PendingTrial.of(prepared, kernel, options).finish(respond(prepared.job), respond)


def on_device(device: Device, prepared: Prepared) -> Respond:
    return lambda job: device.execute(job, prepared.variation.id, device.options.case_timeout or 1800)

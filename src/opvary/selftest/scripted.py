"""The runner's whole verdict, on outputs that come from somewhere other than a worker."""

from __future__ import annotations

from opvary.runner.device import Device
from opvary.runner.messages import KernelInfo
from opvary.runner.options import RunOptions
from opvary.runner.preparation import Prepared
from opvary.runner.trial import Examination, Rerun, Trial

Respond = Rerun


def judged(
    prepared: Prepared, kernel: KernelInfo, options: RunOptions, chip: str | None, respond: Respond
) -> Trial:
    """`respond` is asked again if the verdict wants a second try at other settings."""
    return Examination(prepared, kernel, options).conclude(respond(prepared.job), chip, respond)


def on_device(device: Device, prepared: Prepared) -> Respond:
    return lambda job: device.execute(job, prepared.variation.id, device.options.case_timeout or 1800)

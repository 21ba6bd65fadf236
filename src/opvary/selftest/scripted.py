"""The runner's whole verdict, on outputs that come from somewhere other than a worker."""

from __future__ import annotations

from collections.abc import Callable

from opvary.runner.device import Device
from opvary.runner.messages import Job, KernelInfo, Reply
from opvary.runner.options import RunOptions
from opvary.runner.preparation import Prepared
from opvary.runner.trial import Attempt, Trial

Respond = Callable[[Job], Reply]


class _ScriptedDevice(Device):
    def __init__(self, options: RunOptions, chip: str | None, respond: Respond) -> None:
        self.options, self.chip, self._respond = options, chip, respond

    def execute(
        self, job: Job, case: str, timeout: float, meanwhile: Callable[[], None] | None = None
    ) -> Reply:
        if meanwhile:
            meanwhile()
        return self._respond(job)


def judged(
    prepared: Prepared, kernel: KernelInfo, options: RunOptions, chip: str | None, respond: Respond
) -> Trial:
    """`respond` is asked again if the verdict wants a second try at the highest settings."""
    return Attempt(_ScriptedDevice(options, chip, respond), prepared, kernel).run()


def on_device(device: Device, prepared: Prepared) -> Respond:
    return lambda job: device.execute(job, prepared.variation.id, device.options.case_timeout or 1800)

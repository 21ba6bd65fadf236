"""The worker's loop: load kernels, then answer requests until the channel closes."""

import faulthandler
import os
import resource
import socket
from contextlib import suppress

from opvary.errors import UserError
from opvary.registry.loading import compile_bundled
from opvary.runner import wire
from opvary.runner.worker.session import Session
from opvary.targets import model


def warm_up() -> None:
    """What every worker would do alike, done once in the process that forks them."""
    model.build()
    compile_bundled()


def serve(channel: socket.socket) -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the simulator's core is many gigabytes
    os.register_at_fork(after_in_child=channel.close)  # or a kernel's child would hide the worker's death
    session = Session()
    with suppress(EOFError, ConnectionError):
        while True:
            ticket, method, arguments = wire.receive(channel)
            try:
                answer = getattr(session, method)(*arguments)
            except UserError as error:
                answer = error
            wire.send(channel, (ticket, answer))
            del arguments, answer
    session.close()

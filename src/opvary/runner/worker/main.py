"""The worker's loop: load kernels, then answer requests until the channel closes."""

import faulthandler
import resource
import socket
from contextlib import suppress

from opvary.errors import UserError
from opvary.runner import wire
from opvary.runner.worker.session import Session


def serve(channel: socket.socket) -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the simulator's core is many gigabytes
    session = Session()
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = wire.receive(channel)
            try:
                answer = getattr(session, method)(*arguments)
            except UserError as error:
                answer = error
            wire.send(channel, answer)
            del arguments, answer
    session.close()

"""From a failed case to a script that needs only torch and ttnn, confirmed, with its bug report."""

from opvary.repro.reproduction import NothingToReproduce, Reproduction, find_case, reproduce

__all__ = ["NothingToReproduce", "Reproduction", "find_case", "reproduce"]

"""The errors that users see as one message, with no traceback."""


class UserError(Exception):
    """Bad input, bad usage or a missing prerequisite. The message names the place and the cause."""

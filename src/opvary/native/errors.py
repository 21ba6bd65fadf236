"""What ttnn says when it refuses a call."""

import re

_MAX_REASON = 1200


def reason_of(error: BaseException) -> str:
    """ttnn's own words and the place of its assertion, without the native backtrace."""
    text = re.split(r"\n\s*backtrace:", str(error))[0]
    text = re.sub(r"@ \S*?/((?:ttnn|tt_metal)/)", r"@ \1", text).replace("\ninfo:\n", ": ")
    return " ".join(text.split())[:_MAX_REASON] or type(error).__name__

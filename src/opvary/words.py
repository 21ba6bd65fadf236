"""Formatting of counts, percentages, lists and settings."""

import json
from collections.abc import Iterable
from typing import Any

_HUGE = 1e6  # from here on, a number is written with an exponent


def count(number: int, noun: str, plural: str = "") -> str:
    """Return a number with its noun, such as `1 case` or `2,000 cases`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def short_number(value: float, spec: str) -> str:
    """Format a number by a fixed-point `spec` such as `.4f`, or with an exponent if it is huge."""
    return format(value, spec if abs(value) < _HUGE else ".1e")


def percent(share: float) -> str:
    """Format a ratio as a percentage with three significant digits, so that a small one is not 0.0%."""
    return f"{short_number(100 * share, ',.0f')}%" if abs(share) >= 1 else f"{100 * share:.3g}%"


def size_text(size: int) -> str:
    """Format a number of bytes in KiB, the unit of a core's L1."""
    return f"{size / 1024:,.1f} KiB"


def truncated_list(names: Iterable[str], limit: int) -> str:
    """Join the first `limit` names with commas, and say how many more there are."""
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit:,} more" if len(listed) > limit else "")


def setting_text(value: Any) -> str:
    """Format the value of an option: text as it is, a dict as `name=value` pairs, the rest as JSON."""
    if isinstance(value, dict) and value:
        return " ".join(f"{name}={setting_text(item)}" for name, item in value.items())
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def shortened(text: str, limit: int) -> str:
    """Cut text to `limit` characters, ending it with an ellipsis if anything was cut."""
    return text if len(text) <= limit else text[: limit - 1] + "…"

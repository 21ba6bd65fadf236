"""Counts, lists and settings in words."""

import json
from collections.abc import Iterable
from typing import Any


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def percent(share: float) -> str:
    """Three digits however small it is, so that float32's budgets do not read as 0.0%."""
    return f"{100 * share:,.0f}%" if abs(share) >= 1 else f"{100 * share:.3g}%"


def truncated_list(names: Iterable[str], limit: int) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit:,} more" if len(listed) > limit else "")


def setting_text(value: Any) -> str:
    if isinstance(value, dict) and value:
        return " ".join(f"{name}={setting_text(item)}" for name, item in value.items())
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"

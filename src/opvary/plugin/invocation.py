"""What pytest was asked to do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from opvary.errors import UserError


def runs_optests(config: pytest.Config) -> bool:
    """Return whether pytest's arguments include the `optests/` folder."""
    return any(_is_in_optests(path) or (path / "optests").is_dir() for path in _paths(config))


def runs_only_optests(config: pytest.Config) -> bool:
    """Return whether pytest's arguments include none of the user's own tests."""
    return all(map(_is_in_optests, _paths(config)))


def _paths(config: pytest.Config) -> list[Path]:
    return [(config.invocation_params.dir / str(arg).partition("::")[0]).resolve() for arg in config.args]


def _is_in_optests(path: Path) -> bool:
    return "optests" in (path.name, path.parent.name)


def remote_hosts(config: pytest.Config) -> list[str]:
    """Return the `--tx` specs of xdist processes that may not share this folder."""
    return [spec for spec in getattr(config.option, "tx", []) if is_remote(spec)]


def is_remote(spec: str) -> bool:
    """Return whether the process of this `--tx` spec may not share this folder."""
    keys = {part.partition("=")[0].rpartition("*")[2] for part in spec.split("//")}
    return "popen" not in keys or bool(keys & {"chdir", "via"})


@contextmanager
def usage_errors() -> Iterator[None]:
    """Turn a `UserError` inside the block into pytest's usage error."""
    try:
        yield
    except UserError as error:
        raise pytest.UsageError(str(error)) from None

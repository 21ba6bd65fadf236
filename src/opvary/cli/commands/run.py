"""Run variations, with opvary's options and all of pytest's (see `opvary run --help`)."""

import argparse
import os

from opvary.files import bundled


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("options", nargs=argparse.REMAINDER)


def run(args: argparse.Namespace) -> int:
    import pytest

    optests = bundled("optests")
    # The folder's own pytest settings and conftest.py are for its tests, not for ours.
    isolation = [f"--config-file={os.devnull}", f"--rootdir={optests.parent}", f"--confcutdir={optests}"]
    cache = f"--override-ini=cache_dir={os.path.abspath('.pytest_cache')}"
    plugin = ["-p", "opvary.plugin", "--bundled-optests", "--import-mode=importlib"]
    return int(pytest.main([*plugin, *isolation, cache, *args.options]))

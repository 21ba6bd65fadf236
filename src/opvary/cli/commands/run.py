"""Run variations on a target, judge each against its torch reference, and store the run with its reports.

This is `pytest optests`, so it also takes all of pytest's options, which `pytest --help` lists.
"""

import argparse
import os
from typing import Any

from opvary.files import bundled_folder
from opvary.runner.options import OPTIONS, add_options

_PYTEST_OPTIONS = """\
some of pytest's options:
  -k EXPRESSION         run only the cases whose names match
  -x                    stop at the first failure
  -n N, --tx SPEC       run in N processes (on sim, the default is every core), or on other hosts
  -s, --capture=no      show what kernels print
  --pdb, --trace        debug at a failure, or at the start of each case
  --junitxml FILE       also write a JUnit report"""


def configure(parser: argparse.ArgumentParser) -> None:
    """Describe the options for `--help`. pytest parses them."""
    parser.usage = "opvary run [options] [pytest's options]"
    parser.epilog = _PYTEST_OPTIONS
    add_options(parser, OPTIONS)


class _ProgramName:
    """A plugin that makes pytest's usage errors name this command."""

    def pytest_addoption(self, parser: Any) -> None:
        parser.prog = "opvary run"


def run(args: argparse.Namespace) -> int:
    import pytest

    optests = bundled_folder("optests")
    # The folder's own pytest settings and conftest.py are for its tests, not for ours.
    isolation = [f"--config-file={os.devnull}", f"--rootdir={optests.parent}", "--noconftest"]
    cache = f"--override-ini=cache_dir={os.path.abspath('.pytest_cache')}"
    plugin = ["-p", "opvary.plugin", "--bundled-optests", "--import-mode=importlib"]
    return int(pytest.main([*plugin, *isolation, cache, *args.options], plugins=[_ProgramName()]))

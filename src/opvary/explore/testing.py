"""A search as a pytest test."""

import json

import pytest

from opvary.explore.explorer import INTERRUPTED, explore
from opvary.explore.report import write_exploration
from opvary.reports.layout import Terminal
from opvary.runner.runner import Runner
from opvary.variation import Variation


def check_op(runner: Runner, seeds: list[Variation], budget: float) -> None:
    """Fail on a finding. Most ops show the known kinds, so those fail only with `--strict`."""
    if runner.kernel_for(seeds[0].op) is None:
        pytest.skip(f"no_kernel: there is no kernel for {seeds[0].op}")
    done = explore(runner, seeds, budget)
    if done.cut_short == INTERRUPTED:
        raise KeyboardInterrupt
    out = Terminal(110, color=False)
    write_exploration(out, done, runner.options)
    faults = [finding for finding in done.findings if runner.options.strict or not finding.is_known]
    if faults or done.cut_short or (runner.options.strict and done.not_computed):
        entries = "".join(f"{json.dumps(finding.variation.to_json())}\n" for finding in faults)
        pytest.fail(out.text() + (entries and f"\nAs entries of a variation file:\n{entries}"), pytrace=False)
    if not done.judged:
        pytest.skip(f"no case could be judged\n{out.text()}")
    print(out.text())

import json
from contextlib import nullcontext
from pathlib import Path

import pytest

from opvary.cli import main
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner


@pytest.fixture(scope="session")
def shared_runner():
    with Runner(RunOptions(target="model")) as runner:
        yield runner


@pytest.fixture
def impact(shared_runner, tmp_path, capsys, monkeypatch):
    """Return a function that runs the command on a model, and returns its exit status and answer."""

    def runner_for(options, pool):  # a worker takes seconds to start
        is_usual = (options.target, options.arch, options.kernels) == ("model", "blackhole", ())
        return nullcontext(shared_runner) if is_usual else Runner(options, pool)

    def run(model, *words):
        model = model if ":" in model else f"{Path(__file__).with_name('nets.py')}:{model}"
        status = main(["impact", model, "--target=model", "--report-dir=run", "--json", *map(str, words)])
        printed = capsys.readouterr()
        return status, printed.err if status == 2 else json.loads(printed.out)

    monkeypatch.setattr("opvary.programs.impact.analysis.Runner", runner_for)
    monkeypatch.chdir(tmp_path)
    return run

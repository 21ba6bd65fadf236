"""What each Python process of a checked command does once it has imported ttnn."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from opvary.capture.ttnn_calls.child import NoDispatch
from opvary.ops import load_definitions
from opvary.programs.live.listener import LiveListener
from opvary.runner.options import RUN_OPTIONS, RunOptions, add_options


def start(
    ttnn: Any, cleanup: ExitStack, *, folder: str, options: list[str], judges_all: bool, budget: float
) -> None:
    """Check the process's calls until `cleanup` is closed.

    Past the budget they are made without dispatch, so that the program ends soon, its later calls are captured,
    and a reference that it computes afterwards is still recorded.
    """
    parser = argparse.ArgumentParser()
    add_options(parser, RUN_OPTIONS)
    run_options = RunOptions.from_namespace(parser.parse_args(options))
    for source in run_options.definitions:
        load_definitions(source)
    listener = LiveListener(
        ttnn,
        Path(folder),
        run_options,
        judges_all=judges_all,
        budget=budget,
        past_budget=lambda: NoDispatch(ttnn).on_call,
    )
    cleanup.enter_context(listener)

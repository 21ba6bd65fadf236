"""The `opvary` command.

Each module in `commands/` is one command: its docstring is the help, `configure(parser)` adds its
arguments, and `run(args)` returns the exit status. Only the chosen one is imported.
"""

import argparse
import keyword
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from opvary import __version__
from opvary.cleanup import termination_as_interrupt
from opvary.errors import UserError

_INTERNAL_ERROR, _SKIP_THIS_COMMIT = 3, 125  # the exit statuses of pytest and `git bisect run`

_COMMANDS_BY_TASK = {
    "Test kernels": {
        "run": "run variations against their torch references",
        "sweep": "run one op over a grid of sizes, dtypes and settings",
        "explore": "search an op for faults that its variations miss",
        "coverage": "show which of the ops that you need have a kernel",
    },
    "Check a model or a ttnn program": {
        "check": "say what works, what blocks the rest, and which line spoils a port",
        "impact": "measure what the kernels' errors do to a model's output",
        "exec": "run any command on a chosen target",
    },
    "Get variations": {
        "capture": "record the calls that a model makes",
        "import": "convert other tools' files to variation files",
        "zoo": "capture the bundled models again",
    },
    "Understand failures": {
        "triage": "group a run's failures by cause, and explain each",
        "repro": "write a standalone script and a bug report for one case",
        "known": "draft or check a file of known failures",
    },
    "Report and compare runs": {
        "report": "print a run's score, and write its pages again",
        "diff": "say what changed between two runs",
        "history": "show the trend over several runs",
        "merge": "join the shards of a run",
        "export": "write variations or a run in another tool's format",
    },
    "Set up and verify a machine": {
        "setup": "install the compiler and the simulator",
        "doctor": "say which targets work here",
        "bringup": "test a device in steps, from opening it to a convolution",
        "selftest": "measure how many planted faults opvary catches",
    },
}
COMMANDS = [name for commands in _COMMANDS_BY_TASK.values() for name in commands]


def _main_parser() -> argparse.ArgumentParser:
    lines = ["Per-op tests for Tenstorrent hardware."]
    for task, commands in _COMMANDS_BY_TASK.items():
        lines += ["", f"{task}:", *(f"  {name:<10}{summary}" for name, summary in commands.items())]
    parser = argparse.ArgumentParser(
        prog="opvary",
        usage="opvary COMMAND [options]",
        description="\n".join(lines),
        epilog="`opvary COMMAND --help` describes a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"opvary {__version__}")
    parser.add_argument("COMMAND", choices=COMMANDS, help=argparse.SUPPRESS)
    return parser


def _run_command(name: str, words: list[str]) -> int:
    from opvary.data.store import check_run_folder

    module = import_module(f"opvary.cli.commands.{name}{'_' if keyword.iskeyword(name) else ''}")
    if name == "run" and not {"-h", "--help"} & set(words):  # pytest parses its options
        return module.run(argparse.Namespace(options=words))
    parser = argparse.ArgumentParser(
        prog=f"opvary {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.configure(parser)
    if (
        parser.get_default("command") is not None and "--" in words
    ):  # argparse would take a word of it as MODEL
        parser.set_defaults(command=words[words.index("--") + 1 :])
        words = words[: words.index("--")]
    args, unused = parser.parse_known_args(words)
    if flags := [word.partition("=")[0] for word in unused if word.startswith("-") and word != "--"]:
        raise UserError(f"`opvary {name}` has no option {', '.join(flags)}; see `opvary {name} --help`")
    if unused:
        parser.error(f"unrecognized arguments: {' '.join(unused)}")
    if hasattr(args, "no_reset"):
        from opvary.runner.options import refuse_card_options

        refuse_card_options(args)
    if folder := getattr(args, "report_dir", None):  # refuse a bad folder before any work is done
        check_run_folder(Path(folder))
    return module.run(args)


def main(argv: Sequence[str] | None = None) -> int:
    with termination_as_interrupt() as signals:
        status = _exit_status(list(sys.argv[1:] if argv is None else argv))
    return 128 + signals[0] if signals else status


def _exit_status(words: list[str]) -> int:
    """Run the command, and turn whatever ends it into an exit status."""
    try:
        return _run_command(_main_parser().parse_args(words[:1]).COMMAND, words[1:])
    except UserError as error:
        print(f"opvary: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:  # Python would exit with 1, which means findings
        if not isinstance(error, MemoryError | OSError):
            traceback.print_exc()
        cause = "out of memory" if isinstance(error, MemoryError) else f"{type(error).__name__}: {error}"
        print(f"opvary: error: opvary itself failed: {cause}", file=sys.stderr)
        return _SKIP_THIS_COMMIT if "--bisect" in words else _INTERNAL_ERROR

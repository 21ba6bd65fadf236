"""The `opvary` command.

Each module in `commands/` is one subcommand: its docstring is the help, `configure(parser)` adds its
arguments, and `run(args)` returns the exit status. Only the chosen one is imported.
"""

import argparse
import os
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from opvary import __version__
from opvary.cli import commands
from opvary.errors import UserError
from opvary.result.store import check_run_folder

_INTERNAL_ERROR, _SKIP_THIS_COMMIT = 3, 125  # as pytest and `git bisect run` have them


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opvary", description="Per-op tests for Tenstorrent hardware.")
    parser.add_argument("--version", action="version", version=f"opvary {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    # `import` is a keyword, so its module is `import_`.
    modules = {found.name.rstrip("_"): found.name for found in pkgutil.iter_modules(commands.__path__)}
    for name in [chosen] if chosen in modules else modules:
        module = import_module(f"{commands.__name__}.{modules[name]}")
        about = module.__doc__ or ""
        command = subparsers.add_parser(
            name,
            help=about.partition("\n")[0],
            description=about,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.configure(command)
        command.set_defaults(command=module)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["run"]:  # every option of `run` is pytest's to parse
            return import_module(f"{commands.__name__}.run").run(argparse.Namespace(options=words[1:]))
        args = _parser(words[0] if words else None).parse_args(words)
        if folder := getattr(args, "report_dir", None):  # before the work, and not when it is to be stored
            check_run_folder(Path(folder))
        return args.command.run(args)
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

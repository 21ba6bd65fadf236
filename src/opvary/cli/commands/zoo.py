"""Capture the bundled models again, with no weights and no network access."""

import argparse
import sys
from pathlib import Path

from opvary.errors import UserError
from opvary.files import Output
from opvary.inputs.variation_file import VARIATION_FILE


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="only these models (default: all)")
    add("-o", "--output", type=Path, metavar="DIR", help="the folder to write (default: variations/zoo)")
    add("--list", action="store_true", help="show the models, and capture nothing")


def run(args: argparse.Namespace) -> int:
    from opvary.capture.zoo import ENTRIES, capture_entry

    for name in args.names:
        if name not in ENTRIES:
            raise UserError(f"the zoo has no model {name!r}; --list shows them")
    names = args.names or list(ENTRIES)
    if args.list:
        if args.output:
            raise UserError("--output cannot be used with --list, which writes nothing")
        print("\n".join(f"{name:32} {ENTRIES[name]}" for name in names))
        return 0
    folder = args.output or Path("variations/zoo")
    outputs = {name: Output(folder / f"{name}.json", VARIATION_FILE) for name in names}
    ids, failed = set(), []
    for name in names:
        try:
            file = capture_entry(name)
        except UserError as error:  # one library's change must not stop the other models
            print(f"{name}: {error}", file=sys.stderr)
            failed.append(name)
            continue
        file.save(outputs[name])
        ids |= {variation.id for variation in file.variations}
        print(f"{name}: {len(file.variations):,} variations", flush=True)
    print(f"{folder}: {len(names) - len(failed)} models, {len(ids):,} distinct variations")
    if failed:
        raise UserError(f"not captured, and left as they were: {', '.join(failed)}")
    return 0

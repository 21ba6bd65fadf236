"""Record the ops that a model calls, as a variation file.

  opvary capture torchvision:ssd300_vgg16 --input 1x3x480x640 -o ssd.json
  opvary capture hf:llama --input 1x128 --decode -o llama.json
  opvary capture net.py:build --train -o net.json

Library models run on fake tensors by default, with no weights and no download.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from opvary.capture import add_capture_options, capture_model
from opvary.capture.options import DTYPES, MODEL_FORMS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_FORMS)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--dtype", choices=DTYPES, help="what floats are recorded as (default: bfloat16)")
    add_capture_options(parser)


def run(args: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # a model may print
        file = capture_model(args.model, args, args.dtype)
    if args.output is None:
        sys.stdout.write(file.text())
        return 0
    file.save(args.output)
    variations = file.variations
    incomplete = sum(bool(v.incomplete) for v in variations)
    print(
        f"{args.output}: {len(variations):,} variations of {len({v.op for v in variations})} ops, "
        f"{sum(v.calls for v in variations):,} calls, {incomplete} incomplete"
    )
    return 0

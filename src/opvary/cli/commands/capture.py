"""Record the ops that a model calls, as a variation file.

  opvary capture torchvision:ssd300_vgg16 --input 1x3x480x640 -o ssd.json
  opvary capture hf:llama --input 1x128 --decode -o llama.json
  opvary capture net.py:build --train -o net.json
  opvary capture ttnn:port.py:run -o port.json

Library models run on fake tensors by default, with no weights and no download.
A ttnn function is given the device, which is the mock unless --target says otherwise.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from opvary.capture import add_capture_options, capture_model
from opvary.capture.native.function import capture_function
from opvary.capture.options import DTYPES, MODEL_FORMS
from opvary.errors import UserError
from opvary.runner.options import RunOptions, add_device_options
from opvary.targets import TARGETS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_FORMS)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--dtype", choices=DTYPES, help="what floats are recorded as (default: bfloat16)")
    add_capture_options(parser)
    add = parser.add_argument_group("the device of a ttnn function").add_argument
    add("--target", choices=("auto", *TARGETS), dest="capture_target", help="default: dry")
    add_device_options(add)


def run(args: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # a model may print
        if args.model.startswith("ttnn:"):
            if args.dtype:
                raise UserError("a ttnn function's dtypes are recorded as they are; give --dtype to the run")
            save = args.output and (lambda file: file.save(args.output))
            file = capture_function(args.model, args, RunOptions.from_namespace(args).device_params, save)
        elif args.capture_target:
            raise UserError("--target is for a ttnn function, which is named as in ttnn:FILE.py:FUNCTION")
        else:
            file = capture_model(args.model, args, args.dtype)
    if args.output is None:
        sys.stdout.write(file.text())
        return 0
    file.save(args.output)
    print(f"{args.output}: {file.summary()}")
    return 0

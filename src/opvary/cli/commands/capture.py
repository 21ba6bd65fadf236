"""Record the ops that a model calls, as a variation file.

  opvary capture torchvision:ssd300_vgg16 --input 1x3x480x640 -o ssd.json
  opvary capture hf:llama --input 1x128 --decode -o llama.json
  opvary capture net.py:build --train -o net.json
  opvary capture ttnn:port.py:run -o port.json

Library models run on fake tensors by default, with no weights and no download.
A ttnn function is given the device, which is ttnn's mock device unless --target says otherwise.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from opvary.capture import add_capture_options, capture_model
from opvary.capture.options import DTYPES, MODEL_FORMS, model_file
from opvary.capture.ttnn_calls.function import capture_function
from opvary.errors import UserError
from opvary.files import Output
from opvary.inputs.variation_file import VARIATION_FILE
from opvary.runner.options import RunOptions, add_options, refuse_options
from opvary.targets import TARGETS

_DEVICE_OPTIONS = {"arch", "board", "mesh", "device_param"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_FORMS)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="the file to write (default: standard output)"
    )
    parser.add_argument("--dtype", choices=DTYPES, help="the dtype to record floats as (default: bfloat16)")
    add_capture_options(parser)
    parser.add_argument(
        "--target", choices=("auto", *TARGETS), help="where a ttnn function runs (default: dry)"
    )
    add_options(parser, _DEVICE_OPTIONS, "the device of a ttnn function")


def run(args: argparse.Namespace) -> int:
    output = args.output and Output(args.output, VARIATION_FILE, inputs=[model_file(args.model)])
    with redirect_stdout(sys.stderr):  # a model may print
        if args.model.startswith("ttnn:"):
            if args.dtype:
                raise UserError("a ttnn function's dtypes are recorded as they are; give --dtype to the run")
            save = (lambda file: file.save(output)) if output else None
            device_params = RunOptions.from_namespace(args).device_params
            file = capture_function(args.model, args, device_params, save, target=args.target or "dry")
        else:
            situation = "with a torch model; a ttnn function is named as in ttnn:FILE.py:FUNCTION"
            refuse_options(args, {"target", *_DEVICE_OPTIONS}, situation)
            file = capture_model(args.model, args, args.dtype)
    if output is None:
        sys.stdout.write(file.text())
    elif file.save(output):
        print(f"{output}: {file.summary()}")
    return 0

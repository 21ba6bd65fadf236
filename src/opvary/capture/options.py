"""The capture options of a command line. Nothing here imports torch."""

import argparse
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opvary.data.tensor import BLOCK_FLOATS, DTYPE_BYTES
from opvary.errors import UserError

DTYPES = ("bfloat16", "float32", "float16", "bfloat8_b", "bfloat4_b", "keep")
MODEL_FORMS = "torchvision:NAME, timm:NAME, hf:NAME, FILE.py:FUNCTION, ttnn:FILE.py:FUNCTION or a torch.export archive (.pt2)"
_SHAPE = re.compile(r"(\d{1,9}(?:[x×]\d{1,9}){0,15})(?::(\w+))?", re.IGNORECASE)


@dataclass(frozen=True)
class InputSize:
    """One size given with `--input`, such as `1x128:int64`."""

    shape: tuple[int, ...]
    dtype: str | None = None  # None leaves it to the model

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) + (f":{self.dtype}" if self.dtype else "")


def _parse_input_sizes(text: str) -> tuple[InputSize, ...]:
    inputs = []
    for part in text.replace(" ", "").split(","):
        match = _SHAPE.fullmatch(part)
        shape = tuple(map(int, re.findall(r"\d+", match[1]))) if match else (0,)
        if match is None or 0 in shape:
            raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1x3x224x224 or 1x128:int64")
        if match[2] and (match[2] not in DTYPE_BYTES or match[2] in BLOCK_FLOATS):
            raise argparse.ArgumentTypeError(f"{match[2]!r} is not a torch dtype")
        inputs.append(InputSize(shape, match[2]))
    return tuple(inputs)


def _parse_setting(text: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`. The value is read as JSON if it can be, and is otherwise a string."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    except (ValueError, RecursionError):
        return key, value


def add_model_options(add: Callable[..., Any]) -> None:
    """Add the options of every command that builds a model. `add` is a parser's `add_argument`."""
    add(
        "--input",
        type=_parse_input_sizes,
        action="append",
        default=[],
        metavar="SIZE",
        help="input size, such as 1x3x480x640, or 1x64,1x8:int64 for two arguments; repeat it for several sizes",
    )
    add(
        "--set",
        type=_parse_setting,
        action="append",
        default=[],
        dest="model_settings",
        metavar="KEY=VALUE",
        help="set a field of a Hugging Face config, or pass a keyword to the function that builds the model",
    )


def add_capture_options(parser: argparse.ArgumentParser) -> None:
    """Add every option of `opvary capture` except the model, `-o` and `--dtype`."""
    add = parser.add_argument_group("capture").add_argument
    add_model_options(add)
    add(
        "--weights",
        choices=("none", "random", "pretrained"),
        help="none uses shapes only; pretrained downloads weights (default: none, or the model's own for FILE.py)",
    )
    add("--train", action="store_true", help="record a training step: forward, backward and update")
    add("--optimizer", choices=("sgd", "adamw"), help="the optimizer for --train (default: sgd)")
    add("--decode", action="store_true", help="after the prompt, also record one step with the KV cache")
    add("--decompose", action="store_true", help="decompose ops into core ATen ops")
    add("--name", dest="model_name", metavar="NAME", help="the model's name in the variation file")


def refuse_capture_options(args: argparse.Namespace, situation: str, *, used: tuple[str, ...] = ()) -> None:
    """Refuse the capture options that were given, other than the flags in `used`."""
    names = {f"--{name}": name for name in ("input", "weights", "train", "optimizer", "decode", "decompose")}
    names |= {"--set": "model_settings", "--name": "model_name"}
    if given := [flag for flag, name in names.items() if flag not in used and getattr(args, name)]:
        raise UserError(f"{', '.join(given)} cannot be used {situation}")


def model_file(spec: str) -> Path:
    """Return the file that a MODEL argument names. For a library's model, no such file exists."""
    path = spec.removeprefix("ttnn:")
    file = path.rpartition(":")[0]
    return Path(file if file.endswith(".py") else path)

"""Shared by the tests that run kernels."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from fork_server import can_fork, run_module

from opvary.data.store import load_run
from opvary.data.variation import Variation
from opvary.inputs.variation_file import VariationFile
from opvary.ops import canonical
from opvary.targets.choice import unavailable_reason

ROOT = Path(__file__).parents[1]
SSD = ROOT / "variations" / "ssd300_vgg16.json"
OPVARY = [sys.executable, "-m", "opvary"]


def needs(target):
    problem = unavailable_reason(target)
    return pytest.mark.skipif(problem is not None, reason=f"no {target}: {problem}")


def tensor(*shape, dtype="bfloat16", **more):
    return {"shape": list(shape), "dtype": dtype, **more}


def call(op, *, extra=None, **args):
    if op.count(".") < 2:
        op = f"aten.{op}" if "." in op else f"aten.{op}.default"
    return canonical(Variation.from_json({"op": op, "args": args, **(extra or {})}))


def convolution(channels, size, out_channels, window=3, **more):
    args = {"stride": [1, 1], "padding": [window // 2] * 2, "dilation": [1, 1], "groups": 1, **more}
    return call(
        "convolution",
        input=tensor(1, channels, size, size),
        weight=tensor(out_channels, channels // args["groups"], window, window),
        bias=tensor(out_channels),
        transposed=False,
        output_padding=[0, 0],
        **args,
    )


def save_variations(path, variations, model="tiny"):
    VariationFile(model, list(variations)).save(path)
    return path


def save_kernels(folder, source, name="planted.py"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text("import ttnn\nfrom opvary import kernel\n" + dedent(source))
    return folder


def opvary(*words, cwd, env=None):
    """Run the command in a process of its own."""
    if can_fork(env or os.environ):
        return run_module("opvary", words, cwd=cwd, env=env or os.environ)
    return subprocess.run([*OPVARY, *map(str, words)], cwd=cwd, env=env, capture_output=True, text=True)


def results_in(folder):
    return {result.id: result for result in load_run(folder).results}


def essence(folder):
    """Return what must be equal between two runs of the same thing."""
    return {
        name: (
            result.outcome,
            result.pcc,
            result.gain,
            result.rel_l2,
            result.input_digest,
            result.output_digest,
        )
        for name, result in results_in(folder).items()
    }

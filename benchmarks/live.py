"""What a live check adds to a ttnn program on the simulator, in CPU time.

usage: opvary exec --target sim -- python benchmarks/live.py [LAYERS]

The program is a stack of small MLP layers with its torch reference. The default 200 layers make 2,000 tensors.
Its kernels are compiled beforehand, and its calls are small: both make the check's share as large as it gets.
"""

import sys
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.nn import functional

import opvary
from opvary.programs.live.listener import LiveListener, new_reference_recorder
from opvary.programs.live.matching import compare
from opvary.programs.live.threads import sparing_threads

ROWS, WIDTH, LAYERS = 64, 128, 200


def program(ttnn: Any, device: Any, layers: int) -> None:
    def upload(values: torch.Tensor) -> Any:
        return ttnn.from_torch(values, dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)

    torch.manual_seed(0)
    expected = torch.randn(ROWS, WIDTH)
    x = upload(expected)
    for _ in range(layers):
        first, second = (torch.randn(WIDTH, WIDTH) / WIDTH**0.5 for _ in range(2))
        gain, bias = 1 + torch.randn(1, WIDTH) / 10, torch.randn(1, WIDTH) / 10
        hidden = ttnn.multiply(ttnn.layer_norm(x, epsilon=1e-5), upload(gain))
        hidden = ttnn.gelu(ttnn.linear(hidden, upload(first), bias=upload(bias)))
        x = ttnn.add(x, ttnn.matmul(hidden, upload(second)))
        normed = functional.layer_norm(expected, [WIDTH]) * gain
        expected = expected + functional.gelu(normed @ first + bias) @ second
    ttnn.to_torch(x)


def cpu_seconds(work: Callable[[], object]) -> float:
    """Return the CPU time of this process and of the workers that the check starts for reruns."""

    def total() -> float:
        process = psutil.Process()
        return sum(sum(part.cpu_times()[:4]) for part in (process, *process.children(recursive=True)))

    started = total()
    work()
    return total() - started


def main(layers: int) -> None:
    ttnn = import_module("ttnn")
    device = ttnn.open_device(device_id=0)

    def checked(layers: int) -> None:
        with opvary.check() as report:
            program(ttnn, device, layers)
        if not report.answer["has_reference"]:
            sys.exit("the reference was not found")

    checked(1)  # compiles the kernels and imports the rest of opvary
    bare = cpu_seconds(lambda: program(ttnn, device, layers))
    whole = cpu_seconds(lambda: checked(layers))
    with tempfile.TemporaryDirectory() as folder:
        store, recorder = new_reference_recorder(Path(folder))
        with recorder, LiveListener(ttnn, Path(folder), reference=(store, recorder)) as listener:
            program(ttnn, device, layers)
        trace = listener.trace()
        with sparing_threads("sim"):  # as a check does
            matching = cpu_seconds(lambda: compare(trace, recorder.finish()))
    ttnn.close_device(device)

    tensors = sum(len(call.outputs) for call in trace.calls.values())
    print("| Measure | Ratio | From |\n|---|--:|---|")
    for name, seconds in (("In `with opvary.check()`", whole), (f"Matching {tensors:,} tensors", matching)):
        print(f"| {name}, against the bare program | {seconds / bare:.2f} | {seconds:.1f} s / {bare:.1f} s |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else LAYERS)

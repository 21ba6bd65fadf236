"""The baseline: the least that any script can do to run the same kernels and get a PCC.

One process with the device open, and a loop of torch.randn, the kernel, the float32 torch op and
torch.corrcoef. It prints the seconds of that loop; the caller times the whole process.

usage: bare.py TARGET VARIATIONS
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

from opvary.inputs.build import build_meta
from opvary.inputs.variation_file import load_variations
from opvary.kernel_api.loading import load_kernels
from opvary.kernel_api.registry import Meta
from opvary.ops import Call
from opvary.ops.call import flat_outputs
from opvary.runner.eager_meta import skip_dynamo_import
from opvary.runner.worker.failures import tolerating_missing_functions
from opvary.runner.worker.kernel_call import Invoker
from opvary.runner.worker.transfer import Transfer, Uploader
from opvary.targets import model
from opvary.targets.environment import CacheSlot, environment


def main(target: str, path: Path) -> None:
    os.environ.update(environment(target, "blackhole"))
    slot = CacheSlot(target)
    os.environ["TT_METAL_CACHE"] = str(slot.path)
    ttnn: Any = model.install() if target == "model" else __import__("ttnn")
    with tolerating_missing_functions(ttnn, is_model=target == "model"):
        kernels = load_kernels([])
    device = ttnn.open_device(device_id=0, l1_small_size=32768)
    no_tracer: Any = None
    transfer = Transfer(ttnn, device, no_tracer, block_floats=False)
    invoker = Invoker(kernels, transfer, None)

    skip_dynamo_import()
    started = time.perf_counter()
    for variation in load_variations([path]):
        if variation.incomplete:
            continue
        shapes: Call = build_meta(variation)
        call = shapes.with_tensors(lambda tensor: torch.randn(tensor.shape).to(tensor.dtype))
        if "device" in call.args:
            call.args["device"] = torch.device("cpu")
        expected = flat_outputs(call.with_tensors(torch.Tensor.float).run())
        declared = [
            output.to("meta", torch.bfloat16 if output.is_floating_point() else output.dtype)
            for output in expected
        ]
        kernel, specs = kernels[variation.op], call.schema.filled(variation.args)
        uploader = Uploader(transfer)
        placed = {
            name: uploader.place(name, value, specs[name], kernel.layout_of(name))
            for name, value in call.args.items()
        }
        outputs = invoker.invoke(
            kernel, placed, Meta(kernel.op, shapes.args, declared, transfer.device_dtype)
        )
        for got, wanted in zip(flat_outputs(outputs), expected, strict=True):
            if wanted.numel() > 1:
                torch.corrcoef(torch.stack([ttnn.to_torch(got).float().flatten(), wanted.float().flatten()]))
    print(time.perf_counter() - started, flush=True)
    os._exit(0)  # ttnn's own teardown is no part of the work


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

"""Recording the ATen calls that PyTorch's own `OpInfo` samples make, forward and backward.

It runs as `python -m opvary.capture.opinfo FILE [NAME...]`, in a process of its own, because importing torch's
test library changes torch's global state. The names are those of `OpInfo`s, and the default is all.
"""

import random
import sys
import warnings
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opvary.capture.dispatch import is_dense, tensors_of
from opvary.capture.recorder import CallRecorder, record_to_variation
from opvary.data.variation import merge
from opvary.files import write_atomically
from opvary.inputs.variation_file import VariationFile

# One for each dtype of the device that torch also has. int64 travels as int32.
_DTYPES = (torch.bfloat16, torch.float32, torch.int64, torch.uint8, torch.bool)


def record_samples(names: Collection[str] = ()) -> VariationFile:
    """Return the distinct calls of the samples. Each call's `modules` names the `OpInfo`s that made it."""
    from torch.testing._internal.common_methods_invocations import op_db

    recorder = CallRecorder(decompose=False, float_ranges=True)
    recorder.is_private, recorder.only_in_modules = False, True
    for info in op_db:
        if not names or info.full_name in names:
            for dtype in _DTYPES:
                if info.supports_dtype(dtype, "cpu"):
                    _record_op(recorder, info, dtype)
    recorded = (record_to_variation(record) for record in recorder.records.values() if record.modules)
    variations = merge(variation for variation in recorded if not variation.incomplete)
    return VariationFile("opinfo", variations, {"versions": {"torch": str(torch.__version__)}})


def _record_op(recorder: CallRecorder, info: Any, dtype: torch.dtype) -> None:
    """Run the samples of one `OpInfo` in one dtype. A call that torch refuses is not recorded."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    requires_grad = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    samples = []
    with suppress(Exception):  # some need a GPU, or a package such as SciPy
        samples += info.sample_inputs("cpu", dtype, requires_grad=requires_grad and dtype.is_floating_point)
    with ExitStack() as cleanup:
        recorder.install(cleanup)
        for sample in samples:
            with suppress(Exception):
                _record_sample(recorder, info, sample)


def _record_sample(recorder: CallRecorder, info: Any, sample: Any) -> None:
    with recorder.tracker.inside(info.full_name):
        result = info(sample.input, *sample.args, **sample.kwargs)
    outputs = [output for output in tensors_of(result) if output.requires_grad and is_dense(output)]
    inputs = [
        tensor for tensor in tensors_of((sample.input, sample.args, sample.kwargs)) if tensor.requires_grad
    ]
    if outputs and inputs:
        gradients = [torch.randn(output.shape, dtype=output.dtype) for output in outputs]
        with recorder.tracker.inside(info.full_name):
            torch.autograd.grad(outputs, inputs, gradients, allow_unused=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # the samples are tiny
    write_atomically(Path(sys.argv[1]), record_samples(sys.argv[2:]).text())

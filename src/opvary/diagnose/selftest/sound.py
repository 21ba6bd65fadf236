"""Outputs of sound ops, recorded from real ttnn. A detector that rejects one raises a false alarm."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opvary.data.reason import make_reason
from opvary.data.variation import Variation
from opvary.diagnose.selftest.detectors import device_executor, judge_replies
from opvary.errors import UserError
from opvary.files import FileKind, Output
from opvary.inputs.variation_file import read_variation_file
from opvary.runner.options import RunOptions
from opvary.runner.preparation import prepare
from opvary.runner.protocol import Job, KernelInfo, Reply
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial
from opvary.targets.stack import TtnnInstall
from opvary.verdict.observation import digest

RECORDING = Path(__file__).with_name("sound.npz")
RECORDING_FILE = FileKind.starting("a recording of the self-test", r"(?s)PK.{20,28}index\.npy")


def sound_cases() -> list[Variation]:
    return read_variation_file(RECORDING.with_suffix(".json")).variations


def record(runner: Runner, output: Output, report: Callable[[Trial], None]) -> int:
    """Run the sound cases, save their outputs whatever the verdict, and return how many were saved."""
    entries: list[dict[str, Any]] = []
    arrays: dict[str, Any] = {}
    runner.device.open()
    for variation in sound_cases():
        prepared, kernel = prepare(variation, runner.options), runner.kernel_for(variation.op)
        if kernel is None:
            raise UserError(f"there is no kernel for {variation.op}")
        replies: dict[str, list[Any]] = {}

        def execute(job: Job) -> Reply:
            reply = device_executor(runner.device, prepared)(job)  # noqa: B023
            if not reply.failure:
                replies[_settings_key(job)] = [_store_output(tensor, arrays) for tensor in reply.outputs]  # noqa: B023
            return reply

        report(judge_replies(prepared, kernel, runner.options, execute))
        if replies:
            inputs = digest(prepared.call.tensors())
            kernel_flags = [kernel.decomposed, kernel.takes_settings]
            entries.append(
                {"case": variation.to_json(), "inputs": inputs, "kernel": kernel_flags, "replies": replies}
            )
    ttnn = TtnnInstall.find()
    header = {"target": runner.options.target, "chip": runner.device.chip, "ttnn": ttnn and ttnn.version}
    index = json.dumps({**header, "seed": runner.options.seed, "entries": entries}).encode()
    packed = io.BytesIO()
    np.savez_compressed(packed, index=np.frombuffer(index, np.uint8), **arrays)
    output.write(packed.getvalue(), empty=not entries)
    return len(entries)


def _settings_key(job: Job) -> str:
    """Return the key under which a job's outputs are recorded. Recordings store it, so keep its format."""
    names = ("fidelity", "fp32_accumulate", "approximate", "packer_l1_accumulate")
    if job.compute is None:
        return "None"
    return f"Compute({', '.join(f'{name}={getattr(job.compute, name)!r}' for name in names)})"


def _store_output(output: torch.Tensor | None, arrays: dict[str, Any]) -> list[Any] | None:
    """Add the output to `arrays`, and return its name there, its dtype and its shape."""
    if output is None:
        return None
    name = str(len(arrays))
    # Grouping the bytes by their position in an element compresses better.
    arrays[name] = output.contiguous().reshape(-1, 1).view(torch.uint8).T.contiguous().numpy()
    return [name, str(output.dtype).removeprefix("torch."), list(output.shape)]


def replay_recording(path: Path = RECORDING) -> tuple[str, list[Trial]]:
    """Return where the recording was made, and the current verdict on each of its outputs."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            index = json.loads(arrays["index"].tobytes())
            options = RunOptions(target=index["target"], arch=index["chip"], seed=index["seed"])
            trials = [_replay(entry, arrays, options) for entry in index["entries"]]
        source = index["target"]
        if source != "model":
            source += f" ({index['chip']}, ttnn {index['ttnn']})"
    except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path}: not a usable recording ({error}); make one with selftest --record"
        ) from None
    return source, trials


def _replay(entry: dict[str, Any], arrays: Any, options: RunOptions) -> Trial:
    """Judge the recorded outputs of one case."""

    def load_output(name: str, dtype: str, shape: list[int]) -> torch.Tensor:
        return torch.from_numpy(arrays[name]).T.flatten().view(getattr(torch, dtype)).reshape(shape)

    def execute(job: Job) -> Reply:
        outputs = entry["replies"].get(_settings_key(job))
        if outputs is None:
            return Reply(
                "not_run", (make_reason("said", text="the recording has no output at these settings"),)
            )
        return Reply(outputs=[load_output(*stored) if stored else None for stored in outputs])

    prepared = prepare(Variation.from_json(entry["case"]), options)
    if digest(prepared.call.tensors()) != entry["inputs"]:
        raise ValueError("the inputs are no longer those that it was made with")
    decomposed, takes_settings = entry["kernel"]
    return judge_replies(prepared, KernelInfo(decomposed, takes_settings, ""), options, execute)

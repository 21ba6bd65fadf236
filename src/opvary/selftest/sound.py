"""Outputs of sound ops, recorded from real ttnn. A detector that rejects one raises a false alarm."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opvary.errors import UserError
from opvary.runner.messages import Job, KernelInfo, Reply
from opvary.runner.options import RunOptions
from opvary.runner.preparation import prepare
from opvary.runner.runner import Runner
from opvary.runner.trial import Trial, digest
from opvary.search.cases import case, convolution, layer_norm, softmax, tensor
from opvary.selftest.scripted import judged, on_device
from opvary.targets.stack import Ttnn
from opvary.variation import TensorSpec, Values, Variation

RECORDING = Path(__file__).with_name("sound.npz")
_PLAIN, _POSITIVE = Values("normal", (0, 1)), Values("uniform", (0, 1))
_MODERATE = (
    _PLAIN,
    _POSITIVE,
    Values("uniform", (-2, -1)),
    Values("normal", (0, 0.02)),
    Values("normal", (0, 3)),
    Values("uniform", (-1, 1)),
    Values("normal", (1, 0.5)),
)
_ANY = (*_MODERATE, Values("normal", (0, 1000)), Values("normal", (100, 1)))
_WHOLE = (Values("uniform", (1, 100)), Values("uniform", (1, 2**30)), Values("uniform", (-1000, -1)))


def sound_cases() -> Iterator[Variation]:
    """Common ops with no known fault on such values. New values cost no compilation, so each shape has several."""
    ragged, small = tensor(40, 70), (tensor(1, 1), tensor(1, 7), tensor(2, 33, 50))
    wide, whole = tensor(40, 70, dtype="float32"), tensor(1, 32, dtype="int32")
    families = [
        (_ANY, [case("relu", self=ragged), case("add.Tensor", self=wide, other=wide)]),
        (_ANY, [case(op, self=it, other=it) for op in ("add.Tensor", "mul.Tensor") for it in small]),
        (_MODERATE, [case(op, self=it) for op in ("exp", "tanh", "sigmoid") for it in small]),
        (_WHOLE, [case("add.Tensor", self=whole, other=whole)]),
        (
            _ANY,
            [
                case("sum.dim_IntList", self=tensor(32, 8192), dim=[-1]),
                case("amax", self=tensor(5, 33), dim=[-1]),
            ],
        ),
        (_ANY, [case("mm", self=tensor(40, 100), mat2=tensor(100, 70))]),
        (_MODERATE, [softmax(tensor(1, 1, 1, 64)), layer_norm(tensor(1, 768))]),
        (_ANY, [convolution(tensor(1, 32, 8, 8), 32, 3)]),
        (_ANY, [case("transpose.int", self=ragged, dim0=0, dim1=1)]),
        ((_POSITIVE,), [case("mm", self=tensor(256, 512), mat2=tensor(512, 256))]),
        (_ANY, [case("mm", self=tensor(32, 2048), mat2=tensor(2048, 32))]),
        (_ANY, [case("sum.dim_IntList", self=ragged, dim=[-1]), case("mean.dim", self=ragged, dim=[-1])]),
    ]
    for ranges, cases in families:
        yield from (_filled(base, values) for base in cases for values in ranges)


def _filled(base: Variation, values: Values) -> Variation:
    """A layer's own parameters keep their usual values."""
    names = [
        name
        for name, it in base.args.items()
        if isinstance(it, TensorSpec) and name not in ("weight", "bias")
    ]
    return replace(base, args=base.args | {name: replace(base.args[name], values=values) for name in names})


def record(runner: Runner, path: Path, report: Callable[[Trial], None]) -> int:
    """Run the sound cases and save their outputs, whatever the verdict. Returns how many there are."""
    entries: list[dict[str, Any]] = []
    arrays: dict[str, Any] = {}
    runner.device.open()
    for variation in sound_cases():
        prepared, kernel = prepare(variation, runner.options), runner.kernel_for(variation.op)
        if kernel is None:
            raise UserError(f"there is no kernel for {variation.op}")
        replies: dict[str, list[Any]] = {}

        def respond(job: Job) -> Reply:
            reply = on_device(runner.device, prepared)(job)  # noqa: B023
            if not reply.failure:
                replies[repr(job.compute)] = [_stored(output, arrays) for output in reply.outputs]  # noqa: B023
            return reply

        report(judged(prepared, kernel, runner.options, runner.device.chip, respond))
        if replies:
            inputs = digest(prepared.call.tensors())
            kind = [kernel.decomposed, kernel.takes_settings]
            entries.append(
                {"case": variation.to_json(), "inputs": inputs, "kernel": kind, "replies": replies}
            )
    ttnn = Ttnn.find()
    about = {"target": runner.options.target, "chip": runner.device.chip, "ttnn": ttnn and ttnn.version}
    index = json.dumps({**about, "seed": runner.options.seed, "entries": entries}).encode()
    packed = io.BytesIO()
    np.savez_compressed(packed, index=np.frombuffer(index, np.uint8), **arrays)
    try:
        path.write_bytes(packed.getvalue())
    except OSError as error:
        raise UserError(f"{path}: cannot be written: {error.strerror}") from None
    return len(entries)


def _stored(output: torch.Tensor | None, arrays: dict[str, Any]) -> list[Any] | None:
    if output is None:
        return None
    name = str(len(arrays))
    # Like bytes lie together, which compresses better.
    arrays[name] = output.contiguous().reshape(-1, 1).view(torch.uint8).T.contiguous().numpy()
    return [name, str(output.dtype).removeprefix("torch."), list(output.shape)]


def replayed(path: Path = RECORDING) -> tuple[str, list[Trial]]:
    """Where the recording was made, and today's verdict on each of its outputs."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            index = json.loads(arrays["index"].tobytes())
            options = RunOptions(target=index["target"], seed=index["seed"])
            trials = [_replay(entry, arrays, options, index["chip"]) for entry in index["entries"]]
        source = index["target"] + (
            f" ({index['chip']}, ttnn {index['ttnn']})" if index["target"] != "model" else ""
        )
    except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path}: not a usable recording ({error}); make one with selftest --record"
        ) from None
    return source, trials


def _replay(entry: dict[str, Any], arrays: Any, options: RunOptions, chip: str) -> Trial:
    def loaded(name: str, dtype: str, shape: list[int]) -> torch.Tensor:
        return torch.from_numpy(arrays[name]).T.flatten().view(getattr(torch, dtype)).reshape(shape)

    def respond(job: Job) -> Reply:
        outputs = entry["replies"].get(repr(job.compute))
        if outputs is None:
            return Reply("not_run", "the recording has no output at these settings")
        return Reply(outputs=[it and loaded(*it) for it in outputs])

    prepared = prepare(Variation.from_json(entry["case"]), options)
    if digest(prepared.call.tensors()) != entry["inputs"]:
        raise ValueError("the inputs are no longer those that it was made with")
    decomposed, takes_settings = entry["kernel"]
    return judged(prepared, KernelInfo(decomposed, takes_settings, ""), options, chip, respond)

"""The context manager behind `with opvary.capture() as c:`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from opvary.capture.narrowing import convert_float_dtypes
from opvary.capture.options import DTYPES
from opvary.capture.recorder import CallRecorder, describe_higher_order_op, record_to_variation
from opvary.capture.thinning import keep_representatives, without_long_loops
from opvary.capture.ttnn_calls.journal import CallCounter
from opvary.capture.ttnn_calls.recorder import TtnnRecorder
from opvary.data.variation import Variation
from opvary.errors import UserError
from opvary.files import Output
from opvary.inputs.variation_file import VARIATION_FILE, VariationFile
from opvary.ttnn_api.interceptor import when_imported

_LONGEST_LOOP = 32


class Capture:
    """Records the ops that the block calls, on any thread. It may be entered again, and the calls add up.

    Floats are recorded as `dtype`; "keep" leaves them as they are. `decompose` records core ATen ops.
    Turn `float_ranges` off when the weights are not real.

    ttnn's calls are recorded too. Once there are any, torch's calls count only inside a module, since the
    others just prepare inputs. `output` is a file that is rewritten before each new ttnn call, so that it
    survives a crash.
    """

    def __init__(
        self,
        model: str | None = None,
        *,
        dtype: str | torch.dtype = "bfloat16",
        decompose: bool = False,
        float_ranges: bool = True,
        output: str | os.PathLike[str] | None = None,
    ) -> None:
        self.model = model
        self._dtype = str(dtype).removeprefix("torch.")
        if self._dtype not in DTYPES:
            raise UserError(f"floats cannot be recorded as {dtype}; choose from {', '.join(DTYPES)}")
        self._recorder = CallRecorder(decompose=decompose, float_ranges=float_ranges)
        self._output = Output(Path(output), VARIATION_FILE) if output else None
        self._counter = CallCounter(self._save_ttnn_calls)
        self._ttnn = TtnnRecorder(self._counter, around_call=self._inside_ttnn)
        self._recorder.tracker.on_untracked = self._count_untracked_module
        self._cleanup: ExitStack | None = None
        self._variations: list[Variation] | None = None

    def __enter__(self) -> Capture:
        if self._cleanup is not None:
            raise UserError("this capture is already recording")
        self._variations = None
        with ExitStack() as cleanup:
            self._recorder.install(cleanup)
            self._ttnn.watch_exceptions(cleanup)
            cleanup_later = cleanup.enter_context(ExitStack())
            when_imported(lambda ttnn: self._ttnn.install(ttnn, cleanup_later), cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        if self._cleanup is not None:
            self._cleanup.close()
            self._cleanup = None
            if error_type:
                self._counter.record_stop(f"the block raised {error_type.__name__}")
            for message in self._counter.warnings(expects_ttnn=self._ttnn.saw_ttnn):
                warnings.warn(message, stacklevel=2)
            if self._output:
                self.save(self._output.path)

    def keep_exact_ranges(self) -> None:
        """Store the exact extremes of integer tensors from now on. Use it only for generated inputs."""
        self._recorder.is_private = False

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Count the torch calls in this block as decode calls. All others count as prefill."""
        self._recorder.is_decoding = True
        try:
            yield
        finally:
            self._recorder.is_decoding = False

    @property
    def variations(self) -> list[Variation]:
        """The distinct calls, in the order in which each was first made."""
        if self._cleanup is not None:
            raise UserError("a capture's variations are ready only after its `with` block")
        if self._variations is None:
            records = [record for record in self._recorder.records.values() if record.modules]
            if self._ttnn.saw_ttnn:
                records = [record for record in records if any(record.modules)]
            variations = convert_float_dtypes(
                [record_to_variation(record) for record in records], self._dtype
            )
            families = [
                (record.op, record.calling_line) if record.calling_line else None for record in records
            ]
            variations = keep_representatives(variations, families, "their sizes depend on the data")
            self._variations = without_long_loops(variations, _LONGEST_LOOP)
            self._variations += [
                describe_higher_order_op(*item) for item in self._recorder.higher_order_calls.items()
            ]
            self._variations += self._counter.variations()
        return list(self._variations)

    @property
    def header(self) -> dict[str, Any]:
        """The fields of the file's header that say how complete the capture is."""
        return self._counter.header(has_ended=self._cleanup is None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a variation file. The model's name defaults to the file's."""
        VariationFile(self.model or Path(path).stem, self.variations, self.header).save(Path(path))

    def _count_untracked_module(self, name: str) -> None:
        self._counter.record_unseen("torch modules on a thread that started before the capture", name)

    def _inside_ttnn(self) -> AbstractContextManager[Any]:
        """Return a context that hides ttnn's own use of torch, and stop recording torch outside modules."""
        self._recorder.only_in_modules = True
        return _disable_current_modes()

    def _save_ttnn_calls(self) -> None:
        if self._output:
            model = self.model or self._output.path.stem
            VariationFile(model, self._counter.variations(), self.header).save(self._output)

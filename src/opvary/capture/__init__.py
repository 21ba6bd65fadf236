"""Recording the ops that torch code calls.

`opvary.capture` names both this package and the context manager, so the package is callable.
Importing it loads no torch.
"""

from __future__ import annotations

import argparse
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from opvary.capture.options import DTYPES, add_capture_options

if TYPE_CHECKING:
    from opvary.inputs.variation_file import VariationFile

__all__ = ["add_capture_options", "capture_model"]


def capture_model(spec: str, options: argparse.Namespace, dtype: str | None = None) -> VariationFile:
    """Return the variations of the model that `spec` names, with floats as `dtype` (default bfloat16)."""
    from opvary.capture.model_capture import capture_spec

    return capture_spec(spec, options, dtype or DTYPES[0])


class _CallablePackage(ModuleType):
    """Makes `opvary.capture(...)` return a `Capture`."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        from opvary.capture.session import Capture

        return Capture(*args, **options)


sys.modules[__name__].__class__ = _CallablePackage

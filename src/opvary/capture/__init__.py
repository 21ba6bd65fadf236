"""Recording the ops that torch code calls.

`opvary.capture` names both this package and the context manager, so the package is callable.
Importing it loads no torch.
"""

import sys
from types import ModuleType
from typing import Any

from opvary.capture.options import add_capture_options, capture_model

__all__ = ["add_capture_options", "capture_model"]


class _CallablePackage(ModuleType):
    def __call__(self, *args: Any, **options: Any) -> Any:
        from opvary.capture.session import Capture

        return Capture(*args, **options)


sys.modules[__name__].__class__ = _CallablePackage

"""Python runs this as it starts, because `opvary exec` puts this folder first on PYTHONPATH."""

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path


def _start() -> None:
    """Install opvary's hooks, then run any `sitecustomize` that this one hides."""
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if entry != str(here)]
    if settings := os.environ.get("OPVARY_EXEC"):
        sys.path.insert(0, str(here.parents[3]))  # this may be another Python, without opvary
        try:
            from opvary.capture.ttnn_calls.child import start
        finally:
            del sys.path[0]
        start(**json.loads(settings))
    shadowed = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if shadowed and shadowed.loader:
        shadowed.loader.exec_module(importlib.util.module_from_spec(shadowed))


_start()

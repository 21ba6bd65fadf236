"""ttnn's calls as plain data, and back. Nothing here imports torch, and ttnn is always passed in."""

from opvary.native.arguments import canonical_call, filled, named, overload_for
from opvary.native.rebuild import call_source, source

__all__ = ["call_source", "canonical_call", "filled", "named", "overload_for", "source"]

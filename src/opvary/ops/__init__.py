"""What is known about each op: torch's schema, and the kind of arithmetic that it does."""

from opvary.ops import cpu_forms  # noqa: F401  (registers CPU forms of ops that torch has only for CUDA)
from opvary.ops.call import Call
from opvary.ops.schemas import Parameter, Schema, canonical, find_op, load_definitions, schema_of
from opvary.ops.spellings import functional_form

__all__ = [
    "Call",
    "Parameter",
    "Schema",
    "canonical",
    "find_op",
    "functional_form",
    "load_definitions",
    "schema_of",
]

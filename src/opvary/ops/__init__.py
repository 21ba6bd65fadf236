"""What is known about each op: torch's schema, and opvary's record."""

from opvary.ops import cpu_forms, families  # noqa: F401  (importing them declares them)
from opvary.ops.call import Call
from opvary.ops.native import Unjudged
from opvary.ops.record import Op
from opvary.ops.schemas import Parameter, Schema, canonical, find_op, load_definitions, schema_for, schema_of
from opvary.ops.spellings import functional_form
from opvary.ops.table import op, record_of

__all__ = [
    "Call",
    "Op",
    "Parameter",
    "Schema",
    "Unjudged",
    "canonical",
    "find_op",
    "functional_form",
    "load_definitions",
    "op",
    "record_of",
    "schema_for",
    "schema_of",
]

"""What is known about each op: torch's schema, and opvary's record."""

from opvary.ops import aten, ttnn  # noqa: F401  (importing them declares the ops; ttnn's build on ATen's)
from opvary.ops.call import Call, Unjudged
from opvary.ops.placement import OUTPUT_NAMES
from opvary.ops.prelude import canonical, differing_arguments
from opvary.ops.record import CustomProbe, Op
from opvary.ops.schemas import (
    Parameter,
    Schema,
    argument_names,
    find_op,
    functional_form,
    load_definitions,
    schema_for,
    schema_of,
)
from opvary.ops.table import is_defined, op, record_of, stem_of

__all__ = [
    "OUTPUT_NAMES",
    "Call",
    "CustomProbe",
    "Op",
    "Parameter",
    "Schema",
    "Unjudged",
    "argument_names",
    "canonical",
    "differing_arguments",
    "find_op",
    "functional_form",
    "is_defined",
    "load_definitions",
    "op",
    "record_of",
    "schema_for",
    "schema_of",
    "stem_of",
]

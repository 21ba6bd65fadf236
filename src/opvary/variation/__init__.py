"""A variation: one call of one op, as plain data. Nothing here imports torch."""

from opvary.variation.call import (
    Settings,
    Variation,
    args_from_json,
    args_to_json,
    dtypes_in,
    merge,
    tensors_in,
)
from opvary.variation.config import Config
from opvary.variation.origin import Origin
from opvary.variation.tensor import (
    DTYPE_BYTES,
    FLOAT_DTYPES,
    Invalid,
    TensorSpec,
    Values,
    from_number,
    to_number,
)

__all__ = [
    "DTYPE_BYTES",
    "FLOAT_DTYPES",
    "Config",
    "Invalid",
    "Origin",
    "Settings",
    "TensorSpec",
    "Values",
    "Variation",
    "args_from_json",
    "args_to_json",
    "dtypes_in",
    "from_number",
    "merge",
    "tensors_in",
    "to_number",
]

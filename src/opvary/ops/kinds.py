"""Short ways to ask an op's record."""

from opvary.ops.record import Args, Kind
from opvary.ops.spellings import functional_form
from opvary.ops.table import record_of
from opvary.variation import is_native


def stem_of(op: str) -> str:
    """`add` for `aten.add_.Tensor`."""
    if is_native(op):
        return op.rpartition(".")[2]
    return functional_form(op).split(".")[1].removesuffix("_functional")


def kind_of(op: str, args: Args) -> Kind:
    return record_of(op).kind_for(args)


def unspecified_outputs(op: str, args: Args) -> set[int]:
    return set(record_of(op).unspecified_for(args))

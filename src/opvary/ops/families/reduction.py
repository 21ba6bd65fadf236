"""Ops that sum, multiply, search or sort along dimensions."""

from opvary.ops.families.movement import within
from opvary.ops.record import Args, Indices
from opvary.ops.table import aten
from opvary.variation import Values

_NEAR_ONE = {"self": Values("uniform", (0.9, 1.1))}


def _length(args: Args) -> int:
    return int((args["self"].shape or (1,))[args["dim"]])


aten("sum nansum mean norm linalg_vector_norm logsumexp trace", "reduction")
aten("var std var_mean std_mean", "reduction", centres=True)
aten("prod", "reduction", values=_NEAR_ONE)
aten("cumsum", "reduction", terms=_length)
aten("cumprod", "reduction", terms=_length, values=_NEAR_ONE)
aten("_cdist_forward _pdist_forward", "compound")

aten("any all amax amin aminmax", "exact")
aten("argmax argmin", "exact", indices=Indices(output=0))
aten("max min kthvalue median cummax cummin", "exact", indices=Indices())
aten("argsort", "exact", indices=Indices(output=0, distinct=True))
aten("sort", "exact", indices=Indices(distinct=True))
aten("topk", "exact", indices=Indices(distinct=True, ordered_if="sorted"), follows=within("k", -1, 0))

"""Ops that sum, multiply, search or sort along dimensions."""

from math import nan

from opvary.data.tensor import Values
from opvary.ops.aten.movement import clamp_to_dim
from opvary.ops.probes import non_finite
from opvary.ops.record import Args, CustomProbe, Indices
from opvary.ops.table import aten

_NEAR_ONE = {"self": Values("uniform", (0.9, 1.1))}


def _dim_size(args: Args) -> int:
    return int((args["self"].shape or (1,))[args["dim"]])


def _with_signs_and_zero(args: Args) -> Args:
    """Negate every third factor, and zero the last one if there is more than one row."""
    factors = args["self"].flatten().clone()
    if factors.dtype.is_signed:
        factors[::3] *= -1
    if args.get("dim") is not None and len(factors) > _dim_size(args):
        factors[-1] = 0
    return {"self": factors}


aten("sum nansum mean norm linalg_vector_norm logsumexp trace", "reduction")
aten("var std var_mean std_mean", "reduction", centres=True)
aten("prod", "reduction", values=_NEAR_ONE)
aten("cumsum", "reduction", terms=_dim_size)
aten("cumprod", "reduction", terms=_dim_size, values=_NEAR_ONE)
aten("_cdist_forward _pdist_forward", "compound")

aten("any all amax amin aminmax", "exact")
aten("argmax argmin", "exact", indices=Indices(output=0))
aten("max min kthvalue median cummax cummin", "exact", indices=Indices())
aten("argsort", "exact", indices=Indices(output=0, distinct=True))
aten("sort", "exact", indices=Indices(distinct=True))
aten("topk", "exact", indices=Indices(distinct=True, ordered_if="sorted"), follows=clamp_to_dim("k", -1, 0))

aten("sum nansum cumsum", is_sum=True)
aten("nansum", custom_probes=non_finite(nan))
aten("logsumexp", exponentiates=True)
aten(
    "prod cumprod", custom_probes={"signs": CustomProbe("negative factors and a zero", _with_signs_and_zero)}
)
aten("amax argmax max cummax any", extreme_signs=(1,))
aten("amin argmin min cummin all", extreme_signs=(-1,))
aten("aminmax argsort sort topk", extreme_signs=(1, -1))
aten("argmax argmin max min kthvalue median cummax cummin argsort sort topk", compares=True)
aten("max.other min.other", pointwise=True, extreme_signs=(), indices=None)
aten("argmax argmin max.dim min.dim", first_index_wins=True)
aten("norm linalg_vector_norm", takes_root=True)

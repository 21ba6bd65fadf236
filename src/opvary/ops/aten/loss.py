"""Losses and their gradients."""

import torch

from opvary.data.tensor import FLOAT_DTYPES, Values
from opvary.ops.aten import saved
from opvary.ops.compute import approximate_defaults
from opvary.ops.probes import common_offset, sprinkled
from opvary.ops.record import PROBABILITY, SPREAD, Args, CustomProbe, ValueRule
from opvary.ops.table import aten


def _target_values(args: Args, _: int) -> Values | None:
    """Return valid targets: probabilities for a floating tensor, and otherwise class indices."""
    if args["target"].dtype in FLOAT_DTYPES:
        return PROBABILITY
    return Values("uniform", (0, args["self"].shape[min(1, len(args["self"].shape) - 1)]))


def _near_threshold(args: Args) -> Args:
    """Scale the inputs so that their differences fall on both sides of `beta` or `delta`."""
    threshold = args.get("beta", args.get("delta")) or 1
    return {"self": args["self"] * threshold, "target": args["target"] * threshold}


def _impossible_classes(args: Args) -> Args:
    """Give all classes but the target a log-probability of -inf. Multiplying by a one-hot mask gives NaN."""
    scores, dim = args["self"], min(1, args["self"].ndim - 1)
    classes = torch.arange(scores.shape[dim]).reshape(-1, *[1] * (scores.ndim - dim - 1))
    is_other = (classes != args["target"].unsqueeze(dim)).reshape(scores.shape)
    return {"self": scores.masked_fill(is_other, -torch.inf)}


_NEAR_THRESHOLD = CustomProbe("differences on both sides of beta or delta", _near_threshold)
_CLASSES: dict[str, ValueRule] = {"target": _target_values, "weight": SPREAD}
_PROBABILITIES = {"self": PROBABILITY, "target": PROBABILITY}

aten("mse_loss l1_loss smooth_l1_loss huber_loss", "reduction")
aten("mse_loss_backward smooth_l1_loss_backward huber_loss_backward", "compound")
aten("binary_cross_entropy", "reduction", values=_PROBABILITIES)
aten("binary_cross_entropy_backward", "compound", values=_PROBABILITIES)
aten("binary_cross_entropy_with_logits", "reduction", values={"target": PROBABILITY})
aten("nll_loss_forward nll_loss2d_forward", "reduction", values=_CLASSES, defaults=approximate_defaults)
aten("nll_loss_backward nll_loss2d_backward", "compound", values=_CLASSES, defaults=approximate_defaults)
aten("cross_entropy_loss", "compound", values=_CLASSES)

aten("smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits", pointwise=True)
aten(
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward binary_cross_entropy_backward",
    pointwise=True,
)
aten(
    "smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward",
    custom_probes={"near": _NEAR_THRESHOLD},
)
aten(
    "binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits",
    domain={"target": (0, 1)},
)
aten(
    "binary_cross_entropy",
    custom_probes=sprinkled("certain", "probabilities of exactly 0 and 1", "self", [0, 1]),
)
aten(
    "nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward cross_entropy_loss",
    special={"target": "ignore_index"},
)
aten("nll_loss_backward nll_loss2d_backward", related=saved.total_weight)
aten("cross_entropy_loss", exponentiates=True, along=lambda args: [min(1, args["self"].ndim - 1)])
aten("mse_loss", custom_probes=common_offset("self", "target"))
aten(
    "nll_loss_forward nll_loss2d_forward",
    custom_probes={
        "impossible": CustomProbe("-inf for every class but the target", _impossible_classes, is_finite=False)
    },
)

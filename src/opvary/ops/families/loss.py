"""Losses and their gradients."""

from opvary.ops.compute import approximate_defaults
from opvary.ops.record import PROBABILITY, SPREAD, Args, Rule
from opvary.ops.table import aten
from opvary.variation import FLOAT_DTYPES, Values


def _target(args: Args, _: int) -> Values | None:
    if args["target"].dtype in FLOAT_DTYPES:
        return PROBABILITY
    return Values("uniform", (0, args["self"].shape[min(1, len(args["self"].shape) - 1)]))


_CLASSES: dict[str, Rule] = {"target": _target, "weight": SPREAD}
_PROBABILITIES = {"self": PROBABILITY, "target": PROBABILITY}

aten("mse_loss l1_loss smooth_l1_loss huber_loss", "reduction")
aten("mse_loss_backward smooth_l1_loss_backward huber_loss_backward", "compound")
aten("binary_cross_entropy", "reduction", values=_PROBABILITIES)
aten("binary_cross_entropy_backward", "compound", values=_PROBABILITIES)
aten("binary_cross_entropy_with_logits", "reduction", values={"target": PROBABILITY})
aten("nll_loss_forward nll_loss2d_forward", "reduction", values=_CLASSES, defaults=approximate_defaults)
aten("nll_loss_backward nll_loss2d_backward", "compound", values=_CLASSES, defaults=approximate_defaults)
aten("cross_entropy_loss", "compound", values=_CLASSES)

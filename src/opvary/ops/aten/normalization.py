"""Batch, group, layer and RMS norm, and softmax."""

import math

from opvary.data.tensor import Values, reshaped
from opvary.data.variation import tensors_in
from opvary.ops.aten import saved
from opvary.ops.compute import approximate_defaults
from opvary.ops.record import PROBABILITY, Args, CustomProbe
from opvary.ops.table import aten


def _one_for_each_channel(args: Args) -> bool:
    vectors = [tensor for tensor in tensors_in(args) if len(tensor.shape) == 1]
    return all(tensor.numel in (0, args["input"].shape[1]) for tensor in vectors)


def _has_statistics(args: Args) -> bool:
    """Return whether batch norm's sizes fit and it has statistics. Without any, torch reads a null pointer."""
    return _one_for_each_channel(args) and bool(args.get("training") or args.get("running_mean"))


def _resized_group_norm(old: Args, new: Args) -> Args:
    """Return the size arguments and saved statistics that match the resized input."""
    batch, channels, *plane = new["input"].shape
    statistics: Args = {
        name: reshaped(new[name], (batch, new["group"])) for name in ("mean", "rstd") if name in new
    }
    return {"N": batch, "C": channels, "HxW": math.prod(plane), **statistics}


def _layer_fits(args: Args) -> bool:
    shape = tuple(args["normalized_shape"])
    affine = tensors_in([args.get("weight"), args.get("bias")])
    return args["input"].shape[-len(shape) :] == shape and all(tensor.shape == shape for tensor in affine)


def _with_masked_row(args: Args) -> Args:
    """Set every third logit, and the whole first row, to -inf."""
    logits = args["self"].movedim(args["dim"], -1).clone()
    logits[..., 1::3] = -math.inf
    logits[(0,) * (logits.ndim - 1)] = -math.inf
    return {"self": logits.movedim(-1, args["dim"])}


def _unused_statistics(args: Args) -> set[int]:
    """Return the positions of the batch statistics if they are not computed, as in inference."""
    return set() if args.get("training") else {1, 2}


aten(
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm
    _batch_norm_with_update _batch_norm_no_update""",
    "normalization",
    fits=_has_statistics,
    unspecified=_unused_statistics,
)
aten("cudnn_batch_norm", unspecified=lambda args: {3, *_unused_statistics(args)})
aten("_batch_norm_with_update", unspecified={3})
aten(
    "native_batch_norm cudnn_batch_norm",
    updates=lambda args: ("running_mean", "running_var") if args["training"] else (),
)
aten("native_batch_norm_backward cudnn_batch_norm_backward", "normalization", fits=_one_for_each_channel)
aten(
    "native_group_norm native_group_norm_backward",
    "normalization",
    fits=lambda args: _one_for_each_channel(args) and args["C"] % args["group"] == 0,
    follows=_resized_group_norm,
    defaults=approximate_defaults,
)
aten("native_layer_norm native_layer_norm_backward", "normalization", fits=_layer_fits)
aten("rms_norm _fused_rms_norm _weight_norm_interface", "normalization")
# torch decomposes these before a capture sees them, but a user may write a kernel for the whole.
aten("layer_norm", "normalization", fits=_layer_fits)
aten("group_norm", "normalization", along=lambda args: args["input"][0].numel() // args["num_groups"])
aten("native_layer_norm_backward rms_norm _fused_rms_norm", defaults=approximate_defaults)

aten("_softmax _safe_softmax softmax _log_softmax log_softmax", "softmax", defaults=approximate_defaults)
aten("_log_softmax", cancels=True)
aten("_softmax_backward_data _log_softmax_backward_data", "compound", defaults=approximate_defaults)
aten("_softmax_backward_data", values={"output": PROBABILITY})
aten("_log_softmax_backward_data", values={"output": Values("uniform", (-8, 0))})

aten(
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm
    _batch_norm_with_update _batch_norm_no_update native_batch_norm_backward cudnn_batch_norm_backward""",
    source="input",
    along=lambda args: [0, *range(2, args["input"].ndim)],
    statistic_powers={"running_mean": 1, "running_var": 2},
    is_often_folded=True,
)
aten("native_batch_norm_backward cudnn_batch_norm_backward", related=saved.channel_statistics)
aten(
    "native_group_norm native_group_norm_backward",
    along=lambda args: args["C"] // args["group"] * args["HxW"],
)
aten(
    "layer_norm native_layer_norm native_layer_norm_backward rms_norm _fused_rms_norm",
    along=lambda args: math.prod(args["normalized_shape"]),
)
aten(
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm
    _batch_norm_with_update _batch_norm_no_update native_group_norm native_layer_norm rms_norm _fused_rms_norm
    _weight_norm_interface layer_norm group_norm""",
    linear=("weight", "bias", "g"),
)
aten("native_group_norm_backward native_layer_norm_backward", source="input", related=saved.row_statistics)
aten(
    "_weight_norm_interface",
    along=lambda args: [dim for dim in range(args["v"].ndim) if dim != args["dim"] % args["v"].ndim],
)
aten("_softmax_backward_data", related=saved.softmax)
aten("_log_softmax_backward_data", related=saved.log_softmax)
aten(
    "_safe_softmax",
    custom_probes={
        "closed": CustomProbe("a row with every logit masked by -inf", _with_masked_row),
        "low": CustomProbe(
            "logits that are all very low, but finite", lambda args: {"self": args["self"] * 0 - 2.0**14}
        ),
    },
)

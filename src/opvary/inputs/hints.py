"""Values that suit an op, for tensors whose variation names none."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from opvary.variation import FLOAT_DTYPES, TensorSpec, Values

Args = dict[str, Any]
# A rule sees all the arguments and the tensor's place in its list.
Rule = Values | Callable[[Args, int], Values | None]

_NORMAL = Values("normal", (0, 1))
_POSITIVE = Values("uniform", (0.1, 4))
_PROBABILITY = Values("uniform", (0.02, 0.98))
_INSIDE_ONE = Values("uniform", (-0.98, 0.98))
_SPREAD = Values("uniform", (0.5, 2))


def _size(tensor: TensorSpec, dim: int) -> int:
    return tensor.shape[dim] if tensor.shape else 1


def _along_dim(kind: str) -> Rule:
    return lambda args, _: Values(kind, (0, _size(args["self"], args["dim"])))


def _rows_of(name: str) -> Rule:
    return lambda args, _: Values("uniform", (0, args[name].shape[0]))


def _list_index(kind: str) -> Rule:
    def rule(args: Args, place: int) -> Values | None:
        indices = args["indices"]
        if indices[place].dtype in ("bool", "uint8"):
            return Values("uniform", (0, 1 if indices[place].dtype == "bool" else 2))
        dim = sum(len(index.shape) if index and index.dtype == "bool" else 1 for index in indices[:place])
        # Values that are added may share a place.
        return Values("uniform" if args.get("accumulate") else kind, (0, args["self"].shape[dim]))

    return rule


def _plane_index(dims: int) -> Rule:
    return lambda args, _: Values("uniform", (0, math.prod(args["self"].shape[-dims:])))


def _class_index(args: Args, _: int) -> Values | None:
    if args["target"].dtype in FLOAT_DTYPES:
        return _PROBABILITY
    return Values("uniform", (0, args["self"].shape[min(1, len(args["self"].shape) - 1)]))


def _power_base(args: Args, _: int) -> Values | None:
    exponent = args["exponent"]
    if args["self"].dtype not in FLOAT_DTYPES:
        return Values("uniform", (-5, 6))
    return None if isinstance(exponent, int | float) and float(exponent).is_integer() else _POSITIVE


def _if_integer(name: str, low: int, high: int) -> Rule:
    return lambda args, _: None if args[name].dtype in FLOAT_DTYPES else Values("uniform", (low, high))


def _bag_offsets(args: Args, _: int) -> Values:
    bags, total = args["offsets"].numel, args["indices"].numel
    parts = max(bags - 1 if args.get("include_last_offset") else bags, 1)
    return Values("data", tuple(bag * total // parts for bag in range(bags)))


def _for(ops: str, **rules: Rule) -> dict[tuple[str, str], Rule]:
    return {(op, name): rule for op in ops.split() for name, rule in rules.items()}


_BY_OP: dict[tuple[str, str], Rule] = {
    **_for("log log2 log10 log1p sqrt rsqrt lgamma digamma polygamma", self=_POSITIVE),
    **_for("asin acos atanh erfinv", self=_INSIDE_ONE),
    **_for("acosh", self=Values("uniform", (1.05, 8))),
    **_for("tan", self=Values("uniform", (-1.4, 1.4))),
    **_for("logit bernoulli multinomial", self=_PROBABILITY, p=_PROBABILITY),
    **_for("normal", std=_SPREAD),
    **_for("xlogy", other=_POSITIVE),
    **_for("prod cumprod", self=Values("uniform", (0.9, 1.1))),
    **_for("pow", self=_power_base, exponent=_if_integer("exponent", 0, 4)),
    **_for("div floor_divide remainder fmod gcd lcm", other=_if_integer("other", 1, 20)),
    **_for("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__", other=Values("uniform", (0, 8))),
    **_for("binary_cross_entropy binary_cross_entropy_backward", self=_PROBABILITY, target=_PROBABILITY),
    **_for("binary_cross_entropy_with_logits", target=_PROBABILITY),
    **_for("_softmax_backward_data sigmoid_backward", output=_PROBABILITY),
    **_for("_log_softmax_backward_data", output=Values("uniform", (-8, 0))),
    **_for("tanh_backward", output=_INSIDE_ONE),
    **_for("grid_sampler_2d grid_sampler_2d_backward", grid=_INSIDE_ONE),
    **_for("embedding", indices=_rows_of("weight")),
    **_for("_embedding_bag _embedding_bag_forward_only", indices=_rows_of("weight"), offsets=_bag_offsets),
    **_for(
        "_embedding_bag_per_sample_weights_backward",
        indices=_rows_of("weight"),
        offsets=_bag_offsets,
        offset2bag=lambda args, _: Values("sorted", (0, args["grad"].shape[0])),
    ),
    **_for("embedding_dense_backward", indices=lambda args, _: Values("uniform", (0, args["num_weights"]))),
    **_for("gather index_select index_add scatter_add scatter_reduce", index=_along_dim("uniform")),
    # Writing twice to one place has no defined winner.
    **_for("scatter index_copy index_fill", index=_along_dim("distinct")),
    **_for("index_put _unsafe_index_put _index_put_impl", indices=_list_index("distinct")),
    **_for("index _unsafe_index", indices=_list_index("uniform")),
    **_for("take", index=lambda args, _: Values("uniform", (0, args["self"].numel))),
    **_for("max_pool2d_with_indices_backward adaptive_max_pool2d_backward", indices=_plane_index(2)),
    **_for("max_pool3d_with_indices_backward", indices=_plane_index(3)),
    **_for(
        "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward cross_entropy_loss",
        target=_class_index,
        weight=_SPREAD,
    ),
    **_for(
        "_sparse_coo_tensor_with_dims_and_tensors",
        indices=lambda args, _: Values("uniform", (0, min(args["size"][: args["sparse_dim"]], default=0))),
    ),
    **_for(
        "max_unpool2d max_unpool3d",
        indices=lambda args, _: Values("distinct", (0, math.prod(args["output_size"]))),
    ),
    **_for(
        "one_hot",
        self=lambda args, _: Values("uniform", (0, args["num_classes"] if args["num_classes"] > 0 else 16)),
    ),
    **_for("repeat_interleave", repeats=Values("uniform", (1, 4))),
    **_for("bincount", self=Values("uniform", (0, 16))),
    **_for("searchsorted", sorted_sequence=Values("sorted", (-3, 3))),
    **_for("bucketize", boundaries=Values("sorted", (-3, 3))),
}
_BY_NAME = dict.fromkeys(("running_var", "save_invstd", "save_var", "rstd", "total_weight"), _SPREAD)


def suitable_values(op_name: str, name: str, place: int, tensor: TensorSpec, args: Args) -> Values:
    """`args` has every argument, defaults included; `place` is the tensor's index in a list."""
    stem = op_name if op_name.endswith("__") else op_name.removesuffix("_")
    rule = _BY_OP.get((stem, name)) or _BY_NAME.get(name)
    try:
        values = rule(args, place) if callable(rule) else rule
    except (IndexError, KeyError, AttributeError):
        values = None  # the arguments do not fit together, and torch will say how
    if tensor.dtype == "bool":
        return Values("uniform", (0, 1))
    if tensor.dtype in FLOAT_DTYPES or tensor.dtype.startswith("complex"):
        return values or _NORMAL
    if values is not None and all(isinstance(param, int) for param in values.params):
        return values
    if values is not None:
        return Values("uniform", (1, 20))
    return Values("uniform", (0, 100) if tensor.dtype == "uint8" else (-100, 100))

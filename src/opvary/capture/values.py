"""What a variation stores about a tensor's values: those that the call requires, and those observed."""

import math
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from opvary.capture.dispatch import is_dense, is_mask
from opvary.capture.ranges import MAX_VOCABULARY, MIN_VOCABULARY, integer_range
from opvary.capture.shape_only import is_shape_only
from opvary.data.tensor import FLOAT_DTYPES, TensorSpec, Values
from opvary.inputs.build import default_values
from opvary.inputs.generator import QUANTILE_SCORES, interpolate_quantiles

TensorPosition = tuple[str, int]  # an argument's name, and the index in it if it is a list

# These must agree, element by element, with the other arguments.
_EXACT_NAMES = frozenset(
    {"offsets", "offs", "offset2bag", "bag_size", "repeats", "lengths", "batch_sizes", "pivots"}
    | {"input_lengths", "target_lengths", "sorter", "info"}
)
_INDEX_NAMES = frozenset({"index", "indices", "target", "targets", "maximum_indices", "argmax"})
_INDEX_PUT_OPS = ("index_put", "_index_put_impl", "_unsafe_index_put")
_OVERWRITING_OPS = ("copy", "fill", "zero", "bernoulli", "normal", "uniform", "random", "exponential")
_MASK_STEPS = 16
_QUANTILE_LEVELS = [NormalDist().cdf(score) for score in QUANTILE_SCORES]
_SAMPLE_SIZE = 2**13  # elements of each call
_MIN_QUANTILE_SAMPLES = 64  # with fewer elements, only the range is stored
_MAX_MIXED_CALLS = 32
_SAMPLE_STRIDE = 2_654_435_761  # a prime, so that the sample covers every channel


def has_values(tensor: torch.Tensor) -> bool:
    """Return whether the tensor has elements whose values can be read."""
    unknown = tensor.is_meta or isinstance(tensor, FakeTensor)
    return not unknown and is_dense(tensor) and tensor.numel() > 0 and not is_shape_only(tensor)


def is_read(op: Any, argument: Any) -> bool:
    """Return whether the op reads the argument's values. If it does not, they may be uninitialised."""
    name = op._opname
    if argument.is_out or op.is_view or name == "_unsafe_view":
        return False
    ignores_self = name.endswith("_like") or name.startswith("new_") or name[:-1] in _OVERWRITING_OPS
    return not (argument.name == "self" and ignores_self)


def exact_values(op: Any, name: str, tensor: torch.Tensor, args: dict[str, Any]) -> Values | None:
    """Return the tensor's elements if torch would refuse the call with any others, and otherwise None."""
    stem = op._opname.removesuffix("_")
    if name == "indices" and is_mask(tensor):
        # The number of true elements must match the other indices, and the values to be put.
        has_other_indices = sum(index is not None for index in args[name]) > 1
        values_shape = args["values"].shape if stem in _INDEX_PUT_OPS else ()
        unindexed_dims = args["self"].dim() - sum(
            index.dim() if is_mask(index) else 1 for index in args[name]
        )
        needed = has_other_indices or any(
            size != 1 for size in values_shape[: max(len(values_shape) - unindexed_dims, 0)]
        )
    elif stem in ("masked_scatter", "masked_scatter_backward"):
        needed = name == "mask"
    else:
        needed = name in _EXACT_NAMES and not tensor.is_floating_point()
    if not needed or not has_values(tensor):
        return None
    elements = tuple(tensor.flatten().tolist())
    return Values("fill", elements[:1]) if len(set(elements)) == 1 else Values("data", elements)


@dataclass
class ValueSummary:
    """The values of one argument over all the calls of a variation."""

    low: float = math.inf
    high: float = -math.inf
    true_count: int = 0
    bool_count: int = 0
    quantiles: list[np.ndarray] = field(default_factory=list)  # of each call, for floats
    fractions_above_min: list[float] = field(default_factory=list)  # of each call, for floats
    sampled: int = 0

    def add(self, tensor: torch.Tensor) -> None:
        """Add the values of one call. Infinities and NaN are ignored."""
        tensor = tensor.detach()
        if tensor.dtype == torch.bool:
            self.true_count += int(tensor.count_nonzero())
            self.bool_count += tensor.numel()
            return
        low, high = tensor.amin().item(), tensor.amax().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            finite = tensor[tensor.isfinite()]
            if not finite.numel():
                return
            low, high = finite.amin().item(), finite.amax().item()
        self.low, self.high = min(self.low, low), max(self.high, high)
        if tensor.is_floating_point():
            indices = torch.arange(min(tensor.numel(), _SAMPLE_SIZE)) * _SAMPLE_STRIDE % tensor.numel()
            sample = tensor.take(indices).double().numpy()
            sample = sample[np.isfinite(sample)]
            if len(sample):
                self.quantiles.append(np.quantile(sample, _QUANTILE_LEVELS, method="nearest"))
                self.fractions_above_min.append(float((sample > low).mean()))
                self.sampled += len(sample)

    def _holds_only_token_ids(self) -> bool:
        """Return whether these floats look like token ids that the program has converted."""
        is_in_range = self.low >= 0 and MIN_VOCABULARY <= self.high < MAX_VOCABULARY
        return is_in_range and not np.mod(self.quantiles, 1).any()

    def values(self, dtype: str, *, is_private: bool = True) -> Values | None:
        """Summarise the values. The extremes of integers that may be a user's data are rounded."""
        if self.bool_count:
            if self.true_count in (0, self.bool_count):
                return Values("fill", (self.true_count > 0,))
            return _two_valued(0, 1, self.true_count / self.bool_count)
        if self.low > self.high:
            return None
        if is_private and (dtype not in FLOAT_DTYPES or self._holds_only_token_ids()):
            return integer_range(int(self.low), int(self.high))
        if self.low == self.high:
            return Values("fill", (self.low,))
        if dtype not in FLOAT_DTYPES:
            return Values("uniform", (self.low, self.high + 1))
        low, high = _round_for_storage(self.low), _round_for_storage(self.high)
        if self.sampled < _MIN_QUANTILE_SAMPLES:
            return Values("uniform", (low, high))
        if (
            np.isin(self.quantiles, (self.low, self.high)).all()
            and 0.01 < np.mean(self.fractions_above_min) < 0.99
        ):
            return _two_valued(
                low, high, float(np.mean(self.fractions_above_min))
            )  # a mask, with nothing between its values
        calls = self.quantiles[:: len(self.quantiles) // _MAX_MIXED_CALLS + 1]
        mixed = calls[0]
        if len(calls) > 1:
            samples = [interpolate_quantiles(list(quantiles))[2::4] for quantiles in calls]
            mixed = np.quantile(samples, _QUANTILE_LEVELS)
        return Values("quantiles", (low, *map(_round_for_storage, mixed[1:-1]), high))


def _round_for_storage(number: float) -> float:
    """Round to four significant digits, because the later ones differ between CPUs."""
    return float(f"{number:.4g}")


def _two_valued(low: float, high: float, share: float) -> Values:
    """Return a choice between `low` and `high` in which about `share` of the elements are `high`."""
    highs = min(max(round(_MASK_STEPS * share), 1), _MASK_STEPS - 1)
    common = math.gcd(highs, _MASK_STEPS)
    return Values("choice", (low,) * ((_MASK_STEPS - highs) // common) + (high,) * (highs // common))


def needed_values(
    op: str, position: TensorPosition, spec: TensorSpec, observed: Values | None, args: dict[str, Any]
) -> Values | None:
    """Return the values that the tensor must have for the call to be valid, or None if any will do.

    They are derived from shapes where possible, so that the variation's id does not depend on the data.
    """
    namespace, stem, _ = op.split(".")
    name, index = position
    if spec.numel == 0:
        return None
    if name == "rois":  # the first column picks the image, and torchvision does not check it
        return Values("uniform", (0, 0.99))
    if stem in ("poisson", "_standard_gamma", "_sample_dirichlet"):
        return Values("uniform", (0.1, 4))
    if stem in ("_assert_async", "_functional_assert_async"):
        return Values("fill", (1,))
    if spec.dtype in FLOAT_DTYPES or spec.dtype == "bool" or spec.dtype.startswith("complex"):
        return None
    if namespace == "aten" and name not in _INDEX_NAMES and name not in _EXACT_NAMES:
        return None
    if stem.startswith("max_unpool"):
        return Values("distinct", (0, math.prod(args["output_size"])))
    op_specific = default_values(stem, name, index, spec, args)
    if op_specific != default_values("", "", index, spec, args):
        return op_specific
    return observed or Values("fill", (0,))

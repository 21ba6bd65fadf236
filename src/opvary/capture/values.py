"""What a variation keeps of a tensor's values: what validity needs, and what was seen."""

import math
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from opvary.capture.dispatch import is_mask, is_plain
from opvary.capture.ranges import integer_range
from opvary.capture.shape_only import is_shape_only
from opvary.data.tensor import FLOAT_DTYPES, TensorSpec, Values
from opvary.inputs.build import default_values
from opvary.inputs.generator import QUANTILE_SCORES, interpolate_quantiles

Place = tuple[str, int]  # an argument's name, and the index in it if it is a list

# These must agree, element by element, with the other arguments.
_EXACT_NAMES = frozenset(
    {"offsets", "offs", "offset2bag", "bag_size", "repeats", "lengths", "batch_sizes", "pivots"}
    | {"input_lengths", "target_lengths", "sorter", "info"}
)
_INDEX_NAMES = frozenset({"index", "indices", "target", "targets", "maximum_indices", "argmax"})
_PUTS = ("index_put", "_index_put_impl", "_unsafe_index_put")
_OVERWRITES = ("copy", "fill", "zero", "bernoulli", "normal", "uniform", "random", "exponential")
_MASK_STEPS = 16
_SHARES = [NormalDist().cdf(score) for score in QUANTILE_SCORES]
_SAMPLE, _FEW = 2**13, 64  # elements: of one call that are looked at, and too few to have a shape
_MIXED_CALLS = 32
_SCATTER = 2_654_435_761  # a prime, so that the sample keeps to no channel


def has_values(tensor: torch.Tensor) -> bool:
    unknown = tensor.is_meta or isinstance(tensor, FakeTensor)
    return not unknown and is_plain(tensor) and tensor.numel() > 0 and not is_shape_only(tensor)


def is_read(op: Any, argument: Any) -> bool:
    """False where the op ignores the values, which may then be uninitialised."""
    name = op._opname
    if argument.is_out or op.is_view or name == "_unsafe_view":
        return False
    ignores_self = name.endswith("_like") or name.startswith("new_") or name[:-1] in _OVERWRITES
    return not (argument.name == "self" and ignores_self)


def exact_values(op: Any, name: str, tensor: torch.Tensor, args: dict[str, Any]) -> Values | None:
    """The tensor's own elements, if torch would refuse the call with others."""
    stem = op._opname.removesuffix("_")
    if name == "indices" and is_mask(tensor):
        # The number of true elements must match the other indices, and the values to be put.
        others = sum(index is not None for index in args[name]) > 1
        put = args["values"].shape if stem in _PUTS else ()
        tail = args["self"].dim() - sum(index.dim() if is_mask(index) else 1 for index in args[name])
        needed = others or any(size != 1 for size in put[: max(len(put) - tail, 0)])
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
    true: int = 0
    count: int = 0
    quantiles: list[np.ndarray] = field(default_factory=list)  # of each call, for floats
    tops: list[float] = field(default_factory=list)  # of each call, the share of elements above the least
    sampled: int = 0

    def add(self, tensor: torch.Tensor) -> None:
        tensor = tensor.detach()
        if tensor.dtype == torch.bool:
            self.true += int(tensor.count_nonzero())
            self.count += tensor.numel()
            return
        low, high = tensor.amin().item(), tensor.amax().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            finite = tensor[tensor.isfinite()]
            if not finite.numel():
                return
            low, high = finite.amin().item(), finite.amax().item()
        self.low, self.high = min(self.low, low), max(self.high, high)
        if tensor.is_floating_point():
            places = torch.arange(min(tensor.numel(), _SAMPLE)) * _SCATTER % tensor.numel()
            sample = tensor.take(places).double().numpy()
            sample = sample[np.isfinite(sample)]
            if len(sample):
                self.quantiles.append(np.quantile(sample, _SHARES, method="nearest"))
                self.tops.append(float((sample > low).mean()))
                self.sampled += len(sample)

    def values(self, dtype: str, *, is_private: bool = True) -> Values | None:
        """Summarise the values. The extremes of integers that may be a user's data are rounded."""
        if self.count:
            is_constant = self.true in (0, self.count)
            return Values("fill", (self.true > 0,)) if is_constant else _either(0, 1, self.true / self.count)
        if self.low > self.high:
            return None
        if dtype not in FLOAT_DTYPES and is_private:
            return integer_range(int(self.low), int(self.high))
        if self.low == self.high:
            return Values("fill", (self.low,))
        if dtype not in FLOAT_DTYPES:
            return Values("uniform", (self.low, self.high + 1))
        low, high = _short(self.low), _short(self.high)
        if self.sampled < _FEW:
            return Values("uniform", (low, high))
        if np.isin(self.quantiles, (self.low, self.high)).all() and 0.01 < np.mean(self.tops) < 0.99:
            return _either(low, high, float(np.mean(self.tops)))  # a mask, with nothing between its values
        calls = self.quantiles[:: len(self.quantiles) // _MIXED_CALLS + 1]
        mixed = (
            np.quantile([interpolate_quantiles(list(it))[2::4] for it in calls], _SHARES)
            if calls[1:]
            else calls[0]
        )
        return Values("quantiles", (low, *map(_short, mixed[1:-1]), high))


def _short(number: float) -> float:
    """The last digits differ between CPUs."""
    return float(f"{number:.4g}")


def _either(low: float, high: float, share: float) -> Values:
    highs = min(max(round(_MASK_STEPS * share), 1), _MASK_STEPS - 1)
    common = math.gcd(highs, _MASK_STEPS)
    return Values("choice", (low,) * ((_MASK_STEPS - highs) // common) + (high,) * (highs // common))


def needed_values(
    op: str, place: Place, spec: TensorSpec, seen: Values | None, args: dict[str, Any]
) -> Values | None:
    """The range outside which the call is invalid. It comes from shapes where it can, to keep ids stable."""
    namespace, stem, _ = op.split(".")
    name, index = place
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
    suited = default_values(stem, name, index, spec, args)
    if suited != default_values("", "", index, spec, args):
        return suited
    return seen or Values("fill", (0,))

"""All that is particular to one op. Other code asks the record, and names no op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from opvary.data.tensor import FLOAT_DTYPES, TensorSpec, Values
from opvary.data.variation import tensors_in
from opvary.ops.compute import Compute, accurate_defaults, given_compute

Kind = Literal[
    "exact",  # moves, selects or compares values
    "fill",  # the same, but it may have to round a scalar or a wider dtype
    "basic",  # one correctly rounded operation
    "function",  # an approximated function of each element
    "activation",  # such a function with tails that vanish
    "compound",  # a few rounded steps in a row
    "reduction",
    "product",
    "normalization",
    "softmax",
    "attention",
    "random",
    "uninitialized",
]
Args = dict[str, Any]
# A function sees all the arguments and the tensor's place in its list.
ValueRule = Values | Callable[[Args, int], Values | None]
# What arguments that do not fit together raise in a record's functions. torch then says what is wrong.
ARGUMENT_ERRORS = (AttributeError, IndexError, KeyError, TypeError, ValueError, ZeroDivisionError)

SPREAD = Values("uniform", (0.5, 2))
POSITIVE = Values("uniform", (0.1, 4))
PROBABILITY = Values("uniform", (0.02, 0.98))
INSIDE_ONE = Values("uniform", (-0.98, 0.98))
# How far probes go where typical values are these: Adam's second moments reach 1e-12, and sigmoids saturate.
DOMAINS = {
    POSITIVE: (2.0**-40, 2.0**14),
    PROBABILITY: (2.0**-14, 1 - 2**-8),
    INSIDE_ONE: (2**-8 - 1, 1 - 2**-8),
}
_POSITIVE_IN_ANY_OP = ("running_var", "save_invstd", "save_var", "rstd", "total_weight")


@dataclass(frozen=True)
class Indices:
    """An output that holds places in an input. Ties are common, so it is judged by the values there."""

    output: int = 1
    source: str = "self"
    dim: int | str = "dim"  # or the argument that gives it
    distinct: bool = False
    plane: int = 0  # they count through this many last dimensions together
    windowed: bool = False  # each lies in its own pooling window
    ordered_if: str | None = None  # the argument without which outputs come in any order


@dataclass(frozen=True)
class Product:
    """The arguments that are multiplied and summed, and the one that is added."""

    left: str
    right: str
    bias: str | None = None
    channels_first: bool = False  # as in an image: the bias runs along dimension 1
    arithmetic: Literal["convolution", "matmul"] | None = None  # which model predicts its rounding
    summed: Callable[[Args], Sequence[int]] = lambda _: (-2,)  # the dimensions of `right` that are
    window: Callable[[Args], list[int]] = lambda _: []  # the extent of `left` that one output sees
    # From a ttnn call's arguments and specs, the operands of ATen's op, for that model. None if there are none.
    as_aten: Callable[[Args, Args], Args | None] | None = None


@dataclass(frozen=True)
class CustomProbe:
    """A probe of one op's own. `make` turns typical arguments into the tensors that replace some of them."""

    purpose: str
    make: Callable[[Args], Mapping[str, Tensor]]
    is_finite: bool = True


@dataclass(frozen=True)
class RandomOutput:
    """What a random op may give. Upper ends are included for floats, since rounding reaches them."""

    bounds: Callable[[Args], tuple[float, float]] = lambda _: (-float("inf"), float("inf"))
    whole: bool = False
    form: Literal["plain", "permutation", "choice", "mask"] = "plain"


@dataclass(frozen=True)
class Op:
    """An op that nobody has declared gets these defaults. Functions take every argument, by name."""

    kind: Kind = "compound"
    is_arithmetic: bool = False  # its steps are all basic ones, so float32 keeps its bits
    is_declared: bool = False

    # What differs between torch's ops and ttnn's. `table.py` sets these for the whole `ttnn` namespace.
    uses_kernel: bool = True  # a kernel implements it; otherwise the worker calls the op itself
    takes_placement: bool = False  # its tensors' layouts and memory, and its configs, are part of the call
    # Whether torch's op is the reference, so that an error from it makes the call invalid. Otherwise
    # `reference` is, and an error leaves the call unjudged.
    torch_is_reference: bool = True
    has_static_shapes: bool = False  # its outputs' shapes are known never to depend on values
    reference_rounds_operands: bool = False  # so a tiny change to an input can tip every tie
    output_arguments: Collection[str] = ()  # the names under which it may take a preallocated output
    may_hold_indices: Callable[[str], bool] = lambda _: False  # of an integer argument with no `values`
    # The arguments that ask for an approximation, with the values that turn it off.
    exact_arguments: Callable[[Args], Args] = lambda _: {}

    # Inputs
    values: Mapping[str, ValueRule] = field(default_factory=dict)  # valid values, by argument
    related: Callable[[Args], Mapping[str, Tensor]] | None = None  # tensors made from the drawn ones
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # the only scalars with a meaning
    divisor: str | None = None
    float32_arguments: Collection[str] = ()  # whatever dtype the others have

    # Probes
    pointwise: bool = False  # as the kinds basic, function and activation are without saying
    kinks: Callable[[Args], Sequence[float]] = lambda _: ()  # where it changes branch, beside its scalars
    limits: Collection[str] = ()  # the scalars that inputs are compared with
    domain: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # where `values` say too little
    max_input: float = 128  # the largest input that real models give it
    max_integer_input: Callable[[Args], int] = lambda _: 2**28
    source: str | None = None  # the operand that it reduces, searches or normalises, if not the first
    along: Callable[[Args], Sequence[int] | int] | None = None  # those dimensions, if `dim` does not say
    extreme_signs: Sequence[int] = ()  # 1 if it looks for the largest element, -1 for the smallest
    compares: bool = False  # elements with each other, so that ties matter
    exponentiates: bool = False
    is_sum: bool = False  # it only adds, so whole numbers give whole numbers
    linear: Collection[str] = ()  # operands of which each output is a weighted sum, if not just a gradient
    statistic_powers: Mapping[str, int] = field(
        default_factory=dict
    )  # statistics, by the power of the input's scale
    special: Mapping[str, str] = field(default_factory=dict)  # for an index tensor, the scalar that names one
    wraps: bool = False  # a negative index counts from the end
    attention_operands: Sequence[str] | None = (
        None  # query, key and mask, if not the first two tensors and none
    )
    custom_probes: Mapping[str, CustomProbe] = field(default_factory=dict)

    # Sizes
    tied: Sequence[Sequence[tuple[str, int]]] = ()  # groups of (argument, dimension) of one size
    fits: Callable[[Args], bool] | None = None  # what torch's meta function leaves unchecked
    follows: Callable[[Args, Args], Args] | None = None  # from old and resized arguments, those that follow
    counts: Collection[str] = ()  # integer arguments that are sizes
    trusts_sizes: bool = False  # torch reads out of bounds where they disagree
    reads_storage: bool = False
    pieces: Callable[[Args], int] | None = None  # how many tensors it returns, where that can be many

    # Outputs
    indices: Indices | None = None
    unspecified: Collection[int] | Callable[[Args], Collection[int]] = ()  # left to the back end
    random_output: RandomOutput = RandomOutput()
    is_cast: bool = False
    updates: Callable[[Args], Collection[str]] = (
        lambda _: ()
    )  # arguments that it writes, unmarked in its schema
    may_alias: bool = False  # an output may share an argument's memory, whatever its schema says
    is_pure: bool = True  # it touches no file and prints nothing

    # Arithmetic
    accumulates_if: str | None = None  # the argument that turns moving values into adding them
    product: Product | None = None
    terms: Callable[[Args], int] | None = None  # summed for each output, where not inputs per output
    work: Callable[[Args], int] | None = None  # multiply-adds
    centres: bool = False  # subtracting a common offset is its job, so that is no excuse for error
    cancels: bool = False  # its outputs are differences of large terms, whatever its kind
    defaults: Callable[[str], Compute] = accurate_defaults  # of the ttnn call that does most of its work
    fast_reference: Callable[[Args], Tensor | None] | None = None  # torch's output more cheaply, or None

    # ttnn calls
    reference: Callable[..., Any] | None = None  # the outputs, from the arguments that it names
    ignores: Collection[str] = ()  # arguments that change no value
    mutates: Collection[str] = ()  # arguments that it writes, where their names do not say so
    consumes: Callable[[Args], Collection[str]] = lambda _: ()  # arguments that it may free or spoil
    rounds_if: Callable[[Args], Any] | None = None  # it takes several rounded steps, as with an activation
    layout: str | None = None  # of the output, where no argument says
    places_shards: bool = False  # the output has the very shards that were asked for
    unspecified_elements: Callable[[Args], Tensor | None] | None = None  # a mask over the first output
    # From the arguments and specs, other values that an ambiguous argument may stand for.
    alternative_arguments: Callable[[Args, Args], Iterable[Args]] | None = None
    # From the specs and the output's shape, an argument that right values do not confirm, and the reason.
    unchecked: Callable[[Args, Sequence[int]], tuple[str, str] | None] | None = None
    adjusts_defaults: Callable[[Args, Compute], Compute] = lambda _, compute: compute

    @property
    def has_reference(self) -> bool:
        return self.torch_is_reference or self.reference is not None

    def sizes_fit(self, args: Args) -> bool:
        """Return False for sizes that the meta device accepts, but on which the CPU may read out of bounds."""
        try:
            for group in self.tied:
                if len({args[name].shape[dim] for name, dim in group if args.get(name)}) > 1:
                    return False
            return self.fits is None or self.fits(args)
        except ARGUMENT_ERRORS:
            return False

    def dependent_arguments(self, old: Args, resized: Args) -> Args:
        """Return the arguments that must change when a call's tensors are resized."""
        try:
            return self.follows(old, resized) if self.follows else {}
        except ARGUMENT_ERRORS:
            return {}

    def kind_for(self, args: Args) -> Kind:
        accumulates = self.accumulates_if and args.get(self.accumulates_if)
        return "compound" if accumulates or (self.rounds_if and self.rounds_if(args)) else self.kind

    def unspecified_for(self, args: Args) -> Collection[int]:
        return self.unspecified(args) if callable(self.unspecified) else self.unspecified

    def suitable_values(self, name: str, place: int, tensor: TensorSpec, args: Args) -> Values | None:
        """None where any values do. `place` is the tensor's index in a list."""
        rule = self.values.get(name) or (SPREAD if name in _POSITIVE_IN_ANY_OP else None)
        try:
            values = rule(args, place) if callable(rule) else rule
        except ARGUMENT_ERRORS:
            return None
        if values is None or tensor.dtype == "bool":
            return None
        is_integer = tensor.dtype not in FLOAT_DTYPES and not tensor.dtype.startswith("complex")
        if is_integer and not all(isinstance(param, int) for param in values.params):
            return Values("uniform", (1, 20))
        return values

    def default_compute(self, args: Args, chip: str = "blackhole") -> Compute:
        """ttnn changes its defaults for a dtype only when both operands have it. A bias is no operand."""
        if own := given_compute(args):
            return own.on_chip(chip)
        operands = [args.get(self.product.left), args.get(self.product.right)] if self.product else args
        floats = [spec.dtype for spec in tensors_in(operands) if spec.dtype in FLOAT_DTYPES]
        dtypes = set(floats[:2])
        defaults = self.defaults_on(chip, dtypes.pop() if len(dtypes) == 1 else "bfloat16")
        return self.adjusts_defaults(args, defaults).without_corruption()

    def defaults_on(self, chip: str, dtype: str) -> Compute:
        return self.defaults(dtype).on_chip(chip).without_corruption()

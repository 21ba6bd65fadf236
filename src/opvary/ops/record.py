"""The op record, which holds all that is specific to one op. Other code asks the record and names no op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from opvary.data.tensor import FLOAT_DTYPES, TensorSpec, Values, to_number
from opvary.data.variation import tensors_in
from opvary.ops.compute import Compute, accurate_defaults, given_compute

Kind = Literal[
    "exact",  # moves, selects or compares values
    "fill",  # like "exact", but it may have to round a scalar or a wider dtype
    "basic",  # one correctly rounded operation
    "function",  # an approximated function of each element
    "activation",  # like "function", with tails that approach zero
    "compound",  # a few rounded steps in a row
    "reduction",  # sums or multiplies many values for each output
    "product",  # a matmul or a convolution
    "normalization",  # layer norm and its relatives
    "softmax",  # softmax or log-softmax
    "attention",  # a softmax between two products
    "random",  # judged by its range and distribution
    "uninitialized",  # its values may be anything, as for `empty`
]
Args = dict[str, Any]
# A distribution, or a function of the arguments and the tensor's index in its list. None allows any values.
ValueRule = Values | Callable[[Args, int], Values | None]
# What a record's functions raise on inconsistent arguments. Callers ignore these, so that torch reports the cause.
ARGUMENT_ERRORS = (AttributeError, IndexError, KeyError, TypeError, ValueError, ZeroDivisionError)

SPREAD = Values("uniform", (0.5, 2))
POSITIVE = Values("uniform", (0.1, 4))
PROBABILITY = Values("uniform", (0.02, 0.98))
INSIDE_ONE = Values("uniform", (-0.98, 0.98))
# The range that probes cover for each typical distribution. It is wider because real values are: Adam's second
# moments reach 1e-12, and sigmoids saturate.
DOMAINS = {
    POSITIVE: (2.0**-40, 2.0**14),
    PROBABILITY: (2.0**-14, 1 - 2**-8),
    INSIDE_ONE: (2**-8 - 1, 1 - 2**-8),
}
_POSITIVE_IN_ANY_OP = ("running_var", "save_invstd", "save_var", "rstd", "total_weight")
_RANGES = ("uniform", "distinct", "sorted")


@dataclass(frozen=True)
class Indices:
    """Describes an output that holds indices into an input.

    Most ops let any of several equal elements win, so such an output is judged by the values that it points at.
    """

    output: int = 1  # the position of that output
    source: str = "self"  # the argument that it indexes
    dim: int | str = "dim"  # the indexed dimension, or the name of the argument that gives it
    distinct: bool = False  # no index may appear twice along that dimension, as in `sort`
    plane: int = 0  # if not 0, the indices run through this many last dimensions, flattened, as in pooling
    windowed: bool = False  # each index must lie in its own pooling window
    ordered_if: str | None = None  # a flag such as `sorted`; if it is false, any order of outputs is right


@dataclass(frozen=True)
class Product:
    """Describes the operands of a matmul or a convolution."""

    left: str  # the argument that holds the activations
    right: str  # the argument that holds the weights
    bias: str | None = None  # the argument that is added to the product
    channels_first: bool = False  # the output's channels, and so the bias, run along dimension 1
    arithmetic: Literal["convolution", "matmul"] | None = None  # the arithmetic model that predicts its error
    summed: Callable[[Args], Sequence[int]] = lambda _: (-2,)  # the dimensions of `right` that are summed
    window: Callable[[Args], list[int]] = lambda _: []  # the extent of `left` that one output reads
    # For a ttnn op: convert (arguments, specs) to the ATen arguments that the arithmetic model takes, with the
    # fused activation under the key "activation". Return None for a call that it cannot predict.
    as_aten: Callable[[Args, Args], Args | None] | None = None


@dataclass(frozen=True)
class CustomProbe:
    """An extra set of input values for one op."""

    purpose: str  # describes the values in a failure's message
    # From the typical arguments, return the tensors that replace some of them, or {} to skip the probe.
    make: Callable[[Args], Mapping[str, Tensor]]
    is_finite: bool = True  # set it to False if the values include NaN or an infinity


@dataclass(frozen=True)
class RandomOutput:
    """Describes the values that a random op may return."""

    # The lowest and the highest value. Both are included, since rounding can reach an open end.
    bounds: Callable[[Args], tuple[float, float]] = lambda _: (-float("inf"), float("inf"))
    whole: bool = False  # every value is a whole number
    # Selects further checks: "permutation" as for `randperm`, "choice" for `multinomial`, "mask" for dropout.
    form: Literal["plain", "permutation", "choice", "mask"] = "plain"


class InnerValue(NamedTuple):
    """An intermediate value of a fused op."""

    values: Tensor
    lacks: str | None = None  # the parameter that is still to be applied, if that is all that remains


@dataclass(frozen=True)
class Op:
    """Everything that opvary knows about one op. Set the fields with `opvary.op(name, kind, field=...)`.

    Most ops need only `kind`, and `values` if some inputs are invalid. A ttnn op also needs `reference`.
    An undeclared op gets the defaults below.

    A function in a field gets the call's arguments as a dict, by name. "Specs" are the arguments as the
    variation stores them, with a `TensorSpec` for each tensor. Functions that choose values or sizes, or
    estimate work, run before any tensor exists, and so get specs.
    """

    # Selects the accuracy budget and the standard probes. `Kind` describes the choices.
    kind: Kind = "compound"
    # Set it if a compound op only adds, multiplies and divides, as `lerp` does. That tightens its float32 budget.
    is_arithmetic: bool = False
    # Set by `op` when it is given a kind. Do not set it yourself.
    is_declared: bool = False

    # --- What differs between torch's ops and ttnn's. Leave these alone: `table.py` sets them for all ttnn ops.

    # A kernel implements the op. If False, the worker calls the op itself.
    uses_kernel: bool = True
    # The tensors' layouts and memory configs are part of the call, and the output's placement is checked.
    takes_placement: bool = False
    # torch's op is the reference, and an error from it makes the call invalid. If False, `reference` is used,
    # and an error from it leaves the call unjudged.
    torch_is_reference: bool = True
    # The outputs' shapes are known never to depend on the inputs' values, so probes can always run.
    has_static_shapes: bool = False
    # The reference may round its operands, so the verdict cannot estimate its slope from a tiny change alone.
    reference_rounds_operands: bool = False
    # The names under which the op may take a preallocated output.
    output_arguments: Collection[str] = ()
    # Given the name of an integer tensor with no entry in `values`, return whether it may hold indices.
    may_hold_indices: Callable[[str], bool] = lambda _: False
    # From the specs, return the arguments that ask for an approximation, with the values that turn it off.
    exact_arguments: Callable[[Args], Args] = lambda _: {}

    # --- Inputs

    # The distribution for each tensor that cannot hold just any values: `{"self": POSITIVE}` for `log`.
    values: Mapping[str, ValueRule] = field(default_factory=dict)
    # For tensors that must agree with each other, such as an input and its saved mean: from the drawn
    # arguments, return the tensors to replace. The key "specs" holds the specs.
    related: Callable[[Args], Mapping[str, Tensor]] | None = None
    # The only values that `explore` may try for a non-tensor argument. With `()`, it tries none.
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # The argument that the op divides by. Drawn values and probes keep it away from zero.
    divisor: str | None = None
    # The tensors that stay float32 when the others are converted to another dtype.
    float32_arguments: Collection[str] = ()

    # --- Probes

    # Set it if each output depends only on the inputs at the same index, to get the elementwise probes.
    # The kinds "basic", "function" and "activation" get them anyway.
    pointwise: bool = False
    # Return the inputs at which the function changes branch, such as 6 for `relu6`. Probes test at and around
    # them. 0, 1, -1 and the op's scalar arguments are always tested.
    kinks: Callable[[Args], Sequence[float]] = lambda _: ()
    # The scalar arguments that the input is compared with, such as `min` and `max` for `clamp`.
    limits: Collection[str] = ()
    # The lowest and highest value that probes may give a tensor. Set it where `values` implies another range.
    domain: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # The largest magnitude that elementwise probes use. Set it to the largest that real models give the op.
    max_input: float = 128
    # Return the largest integer that probes may use. Lower it if the result would overflow int32.
    max_integer_input: Callable[[Args], int] = lambda _: 2**28
    # The tensor that the op reduces, searches or normalises. Set it if that is not the first tensor.
    source: str | None = None
    # Return the dimensions of `source` that the op works along, or the number of consecutive elements in each
    # group. Set it if no `dim` argument gives them.
    along: Callable[[Args], Sequence[int] | int] | None = None
    # Include 1 if the op looks for the largest element, and -1 for the smallest. Probes then plant extremes.
    extreme_signs: Sequence[int] = ()
    # Set it if the op compares elements with each other, as `sort` does. Probes then include ties.
    compares: bool = False
    # Set it if the op exponentiates its input, as `logsumexp` does, to get the probes of a softmax.
    exponentiates: bool = False
    # Set it if a reduction ends in a root, as a vector norm does. A probe then has rows of zeros.
    takes_root: bool = False
    # Set it if the op only adds. Probes then use whole numbers, whose sums must be exact.
    is_sum: bool = False
    # The tensors of which each output is a weighted sum, such as attention's `value`. Probes rescale them.
    # The default is the incoming gradient, if the op has one.
    linear: Collection[str] = ()
    # For each tensor that holds a statistic of the input, the power by which it follows the input's scale:
    # `{"running_mean": 1, "running_var": 2}`. Probes that rescale the input rescale these to match.
    statistic_powers: Mapping[str, int] = field(default_factory=dict)
    # For an index tensor, the scalar argument that names a special index: `{"indices": "padding_idx"}`.
    # A probe includes that index.
    special: Mapping[str, str] = field(default_factory=dict)
    # For an op that combines the values at repeated indices, but not by adding: return the values to repeat.
    repeated_terms: Callable[[Args], Sequence[float]] = lambda _: ()
    # Set it if every output is an input, a scalar or a whole number, as for `clamp`, to get huge values too.
    # The kinds "exact" and "fill" get them anyway.
    selects: bool = False
    # Set it if a negative index counts from the end. A probe then uses negative indices.
    wraps: bool = False
    # For the kind "attention": the names of the query, the key and the mask. The default is the first two
    # tensors and no mask. `()` turns the attention probes off.
    attention_operands: Sequence[str] | None = None
    # Further probes, by name; `ops/probes.py` has ready-made ones. The name seeds the inputs, so never change it.
    custom_probes: Mapping[str, CustomProbe] = field(default_factory=dict)

    # --- Sizes. `explore` and `triage` use these to resize a call and keep it valid.

    # Groups of (argument, dimension) whose sizes must be equal: `[[("x", -1), ("cos", -1)]]`.
    tied: Sequence[Sequence[tuple[str, int]]] = ()
    # From the specs, return whether the sizes are valid. Set it if torch's meta function accepts invalid ones.
    fits: Callable[[Args], bool] | None = None
    # From the (old, resized) specs, return the other arguments that must change too, such as a view's `size`.
    follows: Callable[[Args, Args], Args] | None = None
    # The integer arguments that are sizes and may be resized, such as `end` for `arange`.
    counts: Collection[str] = ()
    # Set it if torch reads out of bounds when sizes disagree. Equal sizes are then resized together.
    # It is set for every backward op.
    trusts_sizes: bool = False
    # Set it if the op reads its input's storage and not its logical elements, as `as_strided` does.
    reads_storage: bool = False
    # For an op such as `split`: return the number of outputs, so that a call with too many is refused early.
    pieces: Callable[[Args], int] | None = None

    # --- Outputs

    # Set it if an output holds indices into an input, as for `topk`, so that ties may be broken either way.
    indices: Indices | None = None
    # Set it if the op's documentation says that the first of several equal extremes wins, as for `argmax`.
    first_index_wins: bool = False
    # The positions of the outputs that may hold anything, or a function that returns them. They are not judged.
    unspecified: Collection[int] | Callable[[Args], Collection[int]] = ()
    # For the kind "random": the range and the form of the values.
    random_output: RandomOutput = RandomOutput()
    # Set it if the op's job is to change the dtype. A wider float than was asked for is then wrong too.
    is_cast: bool = False
    # Set it if the op only converts values, so that each must become the nearest one. Casts do anyway.
    rounds_to_nearest: bool = False
    # Return the arguments that a torch op writes although its schema does not say so, such as running statistics.
    updates: Callable[[Args], Collection[str]] = lambda _: ()
    # Set it if an output may share memory with an argument although the schema does not say so.
    may_alias: bool = False
    # Set it to False if the op touches files or prints. Its variations are then refused.
    is_pure: bool = True

    # --- Arithmetic

    # A flag that makes the op add values instead of moving them. If it is true, the kind is "compound".
    accumulates_if: str | None = None
    # For a matmul or a convolution: its operands. They enable the probes and the checks for products.
    product: Product | None = None
    # Return how many values are summed for each output; the budget grows with it. The default is inputs per
    # output for a reduction, and the first tensor's last dimension for a product.
    terms: Callable[[Args], int] | None = None
    # From the specs, return the number of multiply-adds. Set it if they dominate the running time.
    work: Callable[[Args], int] | None = None
    # The argument with a convolution's weights. ttnn makes a matrix of them, so a window is not padded to a tile.
    filters: str | None = None
    # Set it if the op must subtract the mean, as `var` does. A large mean then does not excuse an error.
    centres: bool = False
    # Set it if outputs are differences of large terms, as in `log_softmax`, to allow those terms' rounding error.
    cancels: bool = False
    # From a dtype, return the compute config that ttnn uses by default for the call that does most of the work.
    defaults: Callable[[str], Compute] = accurate_defaults
    # From the specs and the result of `defaults`, return the config that ttnn uses for this particular call.
    adjusts_defaults: Callable[[Args, Compute], Compute] = lambda _, compute: compute
    # Return torch's float64 output by a cheaper method, or None to run the op itself.
    fast_reference: Callable[[Args], Tensor | None] | None = None

    # --- Comparing a port with its torch reference

    # From (arguments, first output), yield the values inside a fused op, which a port may compute in separate calls.
    inner_values: Callable[[Args, Tensor], Iterable[InnerValue]] | None = None
    # Set it if the output is the input, but for its dtype and memory, as for `clone`.
    only_copies: bool = False
    # Set it if the output is the input in another shape, as for `_unsafe_view`.
    only_reshapes: bool = False
    # Set it for a view that joins pairs of elements into one, or splits them, as `view_as_complex` does.
    pairs_elements: bool = False
    # Set it if the in-place variant does not read the tensor that it writes, as for `fill_`.
    overwrites: bool = False
    # Set it if the op has matrix products inside, although its kind is neither "product" nor "attention".
    hides_products: bool = False
    # Set it if layers often end in this op, as in a residual `add`, and code that displays a result does not use it.
    ends_layers: bool = False
    # Set it if ports fold the op into the weights of the call before it, as they do a batch norm.
    is_often_folded: bool = False
    # Set it if an elementwise op turns logits into probabilities, which a sound port may add to its reference.
    gives_probabilities: bool = False

    # --- ttnn ops only

    # A torch function that computes the documented outputs. Name its parameters after ttnn's arguments, and add
    # `specs` if it needs the specs. It is also called on meta tensors, for the shapes.
    reference: Callable[..., Any] | None = None
    # Set it if a chip's outputs depend on other chips' operands. The reference then takes `mesh`, a
    # `MeshOperands`, and returns the outputs of the chip `mesh.chip`.
    is_collective: bool = False
    # The arguments that do not affect the values. A call that sets one that neither this nor `reference` names
    # is unjudged.
    ignores: Collection[str] = ()
    # The tensors that the op writes. Outputs, updated caches and the first tensor of an in-place op are found
    # by their names, and need no entry.
    mutates: Collection[str] = ()
    # For an op with several optional outputs: the argument that may preallocate each one, in the order returned.
    # The reference returns one value for each, or None. Tensors that the op writes and does not return come last.
    results: Sequence[str] = ()
    # Return the tensors that the call may deallocate or overwrite. Doing so to any other is wrong.
    consumes: Callable[[Args], Collection[str]] = lambda _: ()
    # Return true if the call takes several rounded steps, as with a fused activation. Its kind is then "compound".
    rounds_if: Callable[[Args], Any] | None = None
    # The layout that the output must have if no argument asks for one: "tile" for `tilize`.
    layout: str | None = None
    # Set it if the output must have exactly the requested shards. Otherwise only the sharding scheme is checked.
    places_shards: bool = False
    # Return a mask of the elements of the first output that may hold anything, or None. The key "mesh" holds
    # the `MeshOperands`.
    unspecified_elements: Callable[[Args], Tensor | None] | None = None
    # For an argument that can be read in several ways: from (arguments, specs), yield it in each other reading.
    # The output is judged against the nearest reading.
    alternative_arguments: Callable[[Args, Args], Iterable[Args]] | None = None
    # From (specs, output shape), return (argument, why) if right values do not prove that the op honoured the
    # argument, as with a padding value that is never read back. Such a call is unjudged instead of passing.
    unchecked: Callable[[Args, Sequence[int]], tuple[str, str] | None] | None = None

    @property
    def has_reference(self) -> bool:
        return self.torch_is_reference or self.reference is not None

    @property
    def has_products(self) -> bool:
        return self.kind in ("product", "attention") or self.hides_products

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
        """Return the kind of a call with these arguments."""
        accumulates = self.accumulates_if and args.get(self.accumulates_if)
        return "compound" if accumulates or (self.rounds_if and self.rounds_if(args)) else self.kind

    def unspecified_for(self, args: Args) -> Collection[int]:
        """Return the positions of the outputs that are not judged in this call."""
        return self.unspecified(args) if callable(self.unspecified) else self.unspecified

    def suitable_values(self, name: str, place: int, tensor: TensorSpec, args: Args) -> Values | None:
        """Return the distribution for a tensor argument, or None if any values will do.

        `place` is the tensor's index, if the argument is a list. A tensor that is passed for several
        arguments gets values that suit them all.
        """
        values = self._values_for_argument(name, place, tensor, args)
        own_name = f"{name}[{place}]" if isinstance(args.get(name), list) else name
        for other, given in args.items():
            for other_place, spec in enumerate(given if isinstance(given, list) else [given]):
                if isinstance(spec, TensorSpec) and spec.same_as == own_name:
                    values = _common_values(values, self._values_for_argument(other, other_place, spec, args))
        return values

    def _values_for_argument(self, name: str, place: int, tensor: TensorSpec, args: Args) -> Values | None:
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
        if (
            tensor.dtype.startswith("uint")
            and values.kind == "uniform"
            and float(values.params[0]) < 0 < float(values.params[1])
        ):
            return Values("uniform", (0, values.params[1]))
        return values

    def default_compute(self, args: Args, chip: str = "blackhole") -> Compute:
        """Return the config that a call runs under: its own, or else ttnn's defaults for its operands.

        ttnn changes its defaults for a dtype only when both operands have it. A bias does not count.
        """
        if own := given_compute(args):
            return own.on_chip(chip)
        operands = [args.get(self.product.left), args.get(self.product.right)] if self.product else args
        floats = [spec.dtype for spec in tensors_in(operands) if spec.dtype in FLOAT_DTYPES]
        dtypes = set(floats[:2])
        defaults = self.defaults_on(chip, dtypes.pop() if len(dtypes) == 1 else "bfloat16")
        return self.adjusts_defaults(args, defaults).without_corruption()

    def defaults_on(self, chip: str, dtype: str) -> Compute:
        """Return ttnn's default config for this op on a chip."""
        return self.defaults(dtype).on_chip(chip).without_corruption()


def _common_values(first: Values | None, second: Values | None) -> Values | None:
    """Return a distribution that suits two uses of one tensor: where both are ranges, their overlap."""
    if first is None or second is None:
        return first or second
    if first.kind not in _RANGES or second.kind not in _RANGES:
        return second if first.kind in _RANGES else first
    low = max(to_number(values.params[0]) for values in (first, second))
    high = min(to_number(values.params[1]) for values in (first, second))
    kind = second.kind if first.kind == "uniform" else first.kind
    return Values(kind, (low, high)) if low < high else first

"""What to try for one overload, and in which order: many values for each form that must be compiled.

Single mutations come first. Hypothesis then draws combinations, and values that no table lists. Every choice
that it makes is among fewer than 100 things, because into a wider one it mixes the literals of whatever
modules are loaded, which would defeat the seed.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import torch
from hypothesis import Phase, Verbosity, find, settings
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import NoSuchExample

from opvary.cleanup import ScratchFolder
from opvary.data.tensor import FLOAT_DTYPES, Values
from opvary.data.variation import EarlierCall, Variation, aliases_in, tensors_in
from opvary.inputs import mutator
from opvary.inputs.build import build
from opvary.inputs.context import aliased_calls
from opvary.inputs.mutator import Mutant, Mutation
from opvary.inputs.resizing import has_fixed_sizes, small_copy, without_placement
from opvary.inputs.slots import Operand
from opvary.ops import functional_form, record_of, schema_of
from opvary.runner.selection import sample

_SWEEP_SHAPE = mutator.set_shape(256, 256)  # room for every bfloat16 value
_NARROW_SHAPE = mutator.set_shape(33, 7)
_MAX_BASES = 6
_FEW = 2
_DRAW_SETTINGS = settings(
    max_examples=8, database=None, deadline=None, phases=[Phase.generate], verbosity=Verbosity.quiet
)
_NUMBERS = st.builds(
    lambda digits, power: float(f"{digits}e{power}"), st.integers(-99, 99), st.integers(-6, 5)
)


@dataclass(frozen=True)
class Form:
    """A call that may need new device kernels. It runs on ordinary values first, and then on others."""

    case: Mutant
    thorough: bool = False  # try every distribution on it, not just a few
    drawn: Mutation | None = None  # values that no table lists
    bare: bool = False  # try only ordinary values


class Schedule:
    """The forms and values for one overload. They depend on the seed, and not on the device's speed."""

    def __init__(
        self, seeds: list[Variation], seed: int, *, settings: bool, dtype: str | None = None
    ) -> None:
        """Start a schedule.

        `settings` says that the kernel takes compute settings. `dtype` is the value of `--dtype`.
        """
        self._seeds, self._seed, self._settings, self._dtype = seeds, seed, settings, dtype
        self._bases = _diverse_seeds(seeds)
        self._mutations: dict[str, dict[str, list[Mutation]]] = {}
        self.elementwise = is_elementwise(self._bases[0])
        # The search fills these in as it goes.
        self.working: list[Variation] = []  # the bases that the kernel accepted
        self.sound: set[str] = set()  # the ids of the forms that are right on ordinary values

    def forms(self) -> Iterator[Form]:
        """Yield the forms that make one change at a time."""
        for base in self._starting_bases():
            yield Form(Mutant(base), bare=True)
            if self.working:
                break
        else:
            return
        first = self.working[0]
        yield from self._unaligned_forms(first)
        yield Form(Mutant(first), thorough=True)
        yield from self._opening_forms(Mutant(first))
        bases = [first]
        if has_fixed_sizes(first) and (resizable := small_copy(without_placement(first), aligned=True)):
            yield Form(Mutant(resizable))
            if resizable in self.working:
                yield from self._opening_forms(Mutant(resizable))
                bases.append(resizable)
        singles = [
            [Mutant(base).plus(mutation) for mutation in mutations if not mutation.changes_kernels]
            for base in bases
            for mutations in self._mutations_of(base).values()
        ]
        other_bases = [*filter(None, map(small_copy, self._bases)), *self._bases[:_FEW]]
        for case in mutator.interleave([*singles, [Mutant(base) for base in other_bases]]):
            yield Form(case, thorough=not case.mutations)

    def _starting_bases(self) -> Iterator[Variation]:
        """Yield whole tiles first, so that no fault at a tile's edge hides the others."""
        for base in self._bases:
            one_tile = Mutant(base).plus(mutator.set_shape(32, 32)).variation if self.elementwise else None
            if small := one_tile or small_copy(base, aligned=True):
                yield small
        yield from filter(None, map(small_copy, self._bases))

    def _unaligned_forms(self, first: Variation) -> Iterator[Form]:
        """Yield a form that has tile padding: with the sizes that were given, if those have any."""
        given = small_copy(self._bases[0]) if first.op == self._bases[0].op else None
        if given and mutator.padding_mutations(given) and given.id != first.id:
            restore = Mutation("shape", "the given sizes", lambda _: given)
            yield Form(Mutant(first).plus(restore))
        else:
            yield Form(Mutant(first).plus(_NARROW_SHAPE if self.elementwise else mutator.unalign(first)))

    def _opening_forms(self, first: Mutant) -> Iterator[Form]:
        """Yield each dtype and layout before anything else, since each has device kernels of its own."""
        if self.elementwise:
            yield Form(first.plus(_SWEEP_SHAPE), thorough=True)
        by_kind = self._mutations_of(first.base)
        dtypes = [mutation for mutation in by_kind.get("dtype", ()) if mutation.changes_kernels]
        layouts = [mutation for mutation in by_kind.get("layout", ()) if mutation.changes_kernels]
        unaligned = _NARROW_SHAPE if self.elementwise else mutator.unalign(first.base)
        for mutation in (*dtypes[:_FEW], *layouts, *dtypes[_FEW:]):
            case = first.plus(mutation)
            yield Form(case)
            if case.variation and case.variation.id in self.sound:
                followups = [unaligned, *by_kind.get("output", ())[:1]]
                if mutation.kind == "layout":
                    followups += by_kind.get("shards", [])[:1]
                yield from (Form(case.plus(followup), bare=True) for followup in followups)
        yield Form(first.plus(unaligned))
        if other_float := next((dtype for dtype in dtypes if dtype.subject in ("float32", "bfloat16")), None):
            case = first.plus(other_float)
            yield Form(case.plus(_SWEEP_SHAPE) if self.elementwise else case, thorough=True)

    def _mutations_of(self, base: Variation) -> dict[str, list[Mutation]]:
        if base.id not in self._mutations:
            self._mutations[base.id] = mutator.call_mutations(
                base, self._seeds, settings=self._settings, floats=not self._dtype
            )
        return self._mutations[base.id]

    def drawn_forms(self, round_number: int) -> list[Form]:
        """Return a few forms that make several changes at once, to any base that the kernel accepted."""

        def forms_of(base: Variation) -> st.SearchStrategy[Form]:
            cases = _combinations(self._mutations_of(base)).map(lambda drawn: Mutant(base).plus(*drawn))
            return st.builds(Form, cases, drawn=_normal_values(base, elementwise=self.elementwise))

        def collect(form: Form) -> bool:
            forms.append(form)
            return False

        forms: list[Form] = []
        strategy = st.sampled_from(list(self.working)).flatmap(forms_of)
        with ScratchFolder() as home, suppress(NoSuchExample):
            set_hypothesis_home_dir(home)  # not the user's folder
            try:
                find(
                    strategy, collect, settings=_DRAW_SETTINGS, random=Random(f"{self._seed}/{round_number}")
                )
            finally:
                set_hypothesis_home_dir(None)
        return forms

    def values_for(self, form: Form, variation: Variation) -> Iterator[Mutation]:
        """Yield the values to try on a form whose ordinary values were right."""
        random = Random(f"{self._seed}/{variation.id}")
        if self.elementwise:
            extra = [float(f"{random.uniform(-10, 10):.4}e{random.randint(-9, 9)}") for _ in range(24)]
            yield mutator.edge_values(variation, tuple(extra))
            if _SWEEP_SHAPE in form.case.mutations:
                yield from mutator.sweep_mutations(variation)
        elif by_operand := mutator.distribution_mutations(variation):
            if form.thorough:
                yield from by_operand[0]
                for mutations in by_operand[1:]:
                    yield from mutations[:5]
            else:
                yield by_operand[0][0]
                yield from (random.choice(random.choice(by_operand)) for _ in range(_FEW))
        if form.drawn:
            yield form.drawn

    def contexts_for(self, form: Form, variation: Variation) -> list[Mutation]:
        """Return what the device may hold before the call, in padding and program cache, and aliased operands."""
        if _SWEEP_SHAPE in form.case.mutations:
            return []
        earlier = mutator.differing_arguments(variation, form.case.base.args)  # already compiled
        aliases = [pair for call in aliased_calls(variation)[:_FEW] for pair in aliases_in(call.args).items()]
        return [
            *mutator.padding_mutations(variation),
            mutator.set_prelude(EarlierCall(earlier)),
            *(mutator.set_alias(*pair) for pair in aliases),
        ]


def _diverse_seeds(seeds: list[Variation]) -> list[Variation]:
    """Choose a few seeds that are unlike each other. Those with the most floating tensors come first."""

    def order(seed: Variation) -> tuple[int, bool]:
        floats = sum(tensor.dtype in FLOAT_DTYPES for tensor in tensors_in(seed.args))
        return -min(floats, 2), seed.op != functional_form(seed.op)

    chosen = {seed.id: seed for seed in sample(seeds, 3) + sample(seeds, _MAX_BASES)}
    return sorted(chosen.values(), key=order)


def _combinations(by_kind: Mapping[str, Sequence[Mutation]]) -> st.SearchStrategy[list[Mutation]]:
    """Draw two to four mutations. Only those of sizes and arguments may share a kind."""
    return st.lists(
        st.one_of([st.sampled_from(mutations[:99]) for mutations in by_kind.values()]),
        min_size=min(2, len(by_kind)),
        max_size=4,
        unique_by=lambda mutation: (
            mutation.label if mutation.kind in ("shape", "argument") else mutation.kind
        ),
    )


def _normal_values(variation: Variation, *, elementwise: bool) -> st.SearchStrategy[Mutation | None]:
    """Draw a mean and a standard deviation for some of the floating tensors, or nothing."""

    def mutation(values: dict[Operand, Values]) -> Mutation:
        labels = [
            f"{operand} around {normal.params[0]} ± {normal.params[1]}" for operand, normal in values.items()
        ]
        return mutator.set_values(" and ".join(labels), values)

    free = mutator.free_operands(variation, elementwise=elementwise)
    floats = [operand for operand, tensor in free.items() if tensor.dtype in FLOAT_DTYPES]
    if not floats:
        return st.none()
    normals = st.builds(lambda mean, spread: Values("normal", (mean, abs(spread) or 1)), _NUMBERS, _NUMBERS)
    return st.none() | st.dictionaries(st.sampled_from(floats), normals, min_size=1).map(mutation)


def is_elementwise(variation: Variation) -> bool:
    """Return whether the op gives the same outputs on a subset of its elements as on the whole.

    This is found by trying, so that it holds for custom ops too.
    """
    parameters = schema_of(variation.op, variation.schema).parameters.values()
    if any(param.kind == "int" and (param.is_list or param.name.startswith("dim")) for param in parameters):
        return False  # such as a slice that happens to take everything
    record = record_of(variation.op)
    if record.kind in ("random", "uninitialized"):
        return False
    small = mutator.set_shape(4, 8).apply(
        without_placement(variation) if record.takes_placement else variation
    )
    if small is None or not any(tensor.shape for tensor in tensors_in(small.args)):
        return False
    picks = torch.tensor([29, 3, 17, 8, 0, 22, 13, 30, 5, 11]).reshape(5, 2)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call = build(small)
            picked_call = call.with_tensors(lambda tensor: tensor.take(picks) if tensor.ndim else tensor)
            whole, part = call.outputs()[0], picked_call.outputs()[0]
        if whole is None or part is None or part.shape != picks.shape:
            return False
        return torch.allclose(part.double(), whole.take(picks).double(), 2**-6, equal_nan=True)
    except Exception:  # torch refuses the shapes
        return False

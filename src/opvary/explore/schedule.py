"""What to try for one overload, and in which order: many values for each form that must be compiled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from hypothesis import strategies as st

from opvary.explore import draws, edits, values
from opvary.explore.cases import Case, Edit
from opvary.search.arguments import other_arguments
from opvary.search.placement import is_rigid, loosened
from opvary.search.seeds import made_small, varied
from opvary.variation import Variation

_SWEPT = edits.same_shape(256, 256)
_NARROW = edits.same_shape(33, 7)
_FEW = 2


@dataclass(frozen=True)
class Form:
    """A call that may need new device kernels. Its ordinary values are tried first."""

    case: Case
    thorough: bool = False  # try every kind of values on it, not just a few
    drawn: Edit | None = None  # values that no table lists
    bare: bool = False  # try nothing more on it


class Schedule:
    """The same for the same seed, however fast the device is."""

    def __init__(
        self, seeds: list[Variation], seed: int, *, settings: bool, dtype: str | None = None
    ) -> None:
        """`dtype` is the one that the run gives every float, if it does."""
        self._seeds, self._seed, self._settings, self._dtype = seeds, seed, settings, dtype
        self._chosen = varied(seeds)
        self._edits: dict[str, dict[str, list[Edit]]] = {}
        self.working: list[Variation] = []  # the bases that the kernel took; the search fills it
        self.sound: set[str] = set()  # likewise, the ids of the forms that are right on ordinary values
        self.elementwise = values.is_elementwise(self._chosen[0])
        self._case = partial(Case, elementwise=self.elementwise)

    def forms(self) -> Iterator[Form]:
        """One change at a time."""
        for base in self._first_bases():
            yield Form(self._case(base), thorough=True)
            if self.working:
                break
        else:
            return
        first = self._case(self.working[0])
        yield from self._opening(first)
        bases = [first.base]
        if is_rigid(first.base) and (loose := made_small(loosened(first.base), aligned=True)):
            yield Form(self._case(loose))
            if loose in self.working:
                yield from self._opening(self._case(loose))
                bases.append(loose)
        singles = [
            [self._case(base).plus(edit) for edit in kind if not edit.is_early]
            for base in bases
            for kind in self._edits_of(base).values()
        ]
        others = [self._case(small) for seed in self._chosen if (small := made_small(seed))]
        real = [self._case(seed) for seed in self._chosen[:_FEW]]
        for case in edits.interleaved([*singles, others + real]):
            yield Form(case, thorough=not case.edits)

    def _opening(self, first: Case) -> Iterator[Form]:
        """Each dtype and layout has device kernels of its own, so each is tried before anything else is."""
        if self.elementwise:
            yield Form(first.plus(_SWEPT), thorough=True)
        kinds = self._edits_of(first.base)
        dtypes, layouts = ([it for it in kinds.get(kind, ()) if it.is_early] for kind in ("dtype", "layout"))
        ragged = _NARROW if self.elementwise else edits.ragged(first.base)
        cheap = [ragged, *kinds.get("output", ())[:1]]
        for edit in (*dtypes[:_FEW], *layouts, *dtypes[_FEW:]):
            yield Form(case := first.plus(edit))
            if (variation := case.variation()) and variation.id in self.sound:
                shards = kinds.get("shards", ())[:1] if edit.kind == "layout" else ()
                yield from (Form(case.plus(it), bare=True) for it in (*cheap, *shards))
        yield Form(first.plus(ragged))
        if not self._dtype and (retype := edits.other_float(first.base)):
            yield Form(first.plus(retype, *([_SWEPT] if self.elementwise else [])), thorough=True)

    def strategy(self) -> st.SearchStrategy[Form]:
        """Several changes at once, to any base that the kernel took."""

        def forms(base: Variation) -> st.SearchStrategy[Form]:
            cases = draws.combinations(self._edits_of(base)).map(lambda it: self._case(base).plus(*it))
            return st.builds(Form, cases, drawn=draws.value_edits(base, elementwise=self.elementwise))

        return st.sampled_from(list(self.working)).flatmap(forms)

    def _first_bases(self) -> Iterator[Variation]:
        for seed in self._chosen:
            tile = self._case(seed).plus(edits.same_shape(32, 32)).variation() if self.elementwise else None
            if base := tile or made_small(seed, aligned=True):
                yield base
        yield from filter(None, map(made_small, self._chosen))

    def _edits_of(self, base: Variation) -> dict[str, list[Edit]]:
        if base.id not in self._edits:
            self._edits[base.id] = edits.form_edits(
                base, self._seeds, settings=self._settings, retypes=not self._dtype
            )
        return self._edits[base.id]

    def values_for(self, form: Form, variation: Variation) -> Iterator[Edit]:
        chance = Random(f"{self._seed}/{variation.id}")
        if self.elementwise:
            more = (float(f"{chance.uniform(-10, 10):.4}e{chance.randint(-9, 9)}") for _ in range(24))
            yield values.notable(variation, tuple(more))
            yield from values.sweeps(variation) if _SWEPT in form.case.edits else ()
        elif regimes := values.regimes(variation):
            first, *rest = regimes
            if form.thorough:
                yield from (*first, *(edit for each in rest for edit in each[:5]))
            else:
                yield from (first[0], *(chance.choice(chance.choice(regimes)) for _ in range(_FEW)))
        yield from filter(None, [form.drawn])

    def states_for(self, form: Form, variation: Variation) -> Sequence[Edit]:
        """What the device holds before the call: in the padding, and in the program cache."""
        if _SWEPT in form.case.edits:
            return []
        earlier = other_arguments(variation, form.case.base.args)  # which have been compiled already
        return [*edits.paddings(variation), edits.after_call(earlier)]

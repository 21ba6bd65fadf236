"""What to try for one overload, and in which order: many values for each form that must be compiled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle

from opvary.explore import draws, edits, values
from opvary.explore.cases import Case, Edit
from opvary.explore.seeds import made_small, varied
from opvary.variation import Variation

_SWEPT = edits.same_shape(256, 256)
_SINGLES_PER_DRAW = 3
_FEW = 2


@dataclass(frozen=True)
class Form:
    """A call that may need new device kernels. Its ordinary values are tried first."""

    case: Case
    thorough: bool = False  # try every kind of values on it, not just a few


class Schedule:
    """The same for the same seed, however fast the device is."""

    def __init__(self, seeds: list[Variation], seed: int, *, settings: bool) -> None:
        self._seeds, self._seed, self._settings = seeds, seed, settings
        self._chosen = varied(seeds)
        self._edits: dict[str, dict[str, list[Edit]]] = {}
        self.working: list[Variation] = []  # the bases that the kernel took; the search fills it

    @cached_property
    def elementwise(self) -> bool:
        return values.is_elementwise(self._chosen[0])

    def forms(self) -> Iterator[Form]:
        """Endless, unless the kernel takes none of the bases, or there is nothing to vary."""
        for base in self._first_bases():
            yield Form(Case(base), thorough=True)
            if self.working:
                break
        else:
            return
        first = Case(self.working[0])
        retyped = [first.plus(edit) for edit in [edits.other_float(first.base)] if edit]
        if self.elementwise:
            yield from (Form(case.plus(_SWEPT), thorough=True) for case in (first, *retyped))
        else:
            yield from (Form(case, thorough=True) for case in retyped)
        singles = [[first.plus(edit) for edit in kind] for kind in self._edits_of(first.base).values()]
        others = [Case(small) for seed in self._chosen if (small := made_small(seed))]
        real = [Case(seed) for seed in self._chosen[:_FEW]]
        mixed = self._mixed()
        for number, case in enumerate(edits.interleaved([*singles, others + real]), 1):
            yield Form(case, thorough=not case.edits)
            if number % _SINGLES_PER_DRAW == 0 and number > len(singles) and (form := next(mixed, None)):
                yield form
        yield from mixed

    def _first_bases(self) -> Iterator[Variation]:
        for seed in self._chosen:
            tile = Case(seed).plus(edits.same_shape(32, 32)).variation() if self.elementwise else None
            if base := tile or made_small(seed, aligned=True):
                yield base
        yield from filter(None, map(made_small, self._chosen))

    def _edits_of(self, base: Variation) -> dict[str, list[Edit]]:
        if base.id not in self._edits:
            self._edits[base.id] = edits.form_edits(base, self._seeds, settings=self._settings)
        return self._edits[base.id]

    def _mixed(self) -> Iterator[Form]:
        streams: dict[str, Iterator[list[Edit]]] = {}
        for turn in cycle(range(720)):  # which every small number of bases divides
            base = self.working[turn % len(self.working)]
            if not self._edits_of(base):
                return
            if base.id not in streams:
                strategy = draws.combinations(self._edits_of(base))
                streams[base.id] = draws.endless(strategy, f"{self._seed}/{base.id}")
            yield Form(Case(base).plus(*next(streams[base.id])))

    def values_for(self, form: Form, variation: Variation) -> Iterator[Edit]:
        if self.elementwise:
            yield values.notable(variation)
            if _SWEPT in form.case.edits:
                yield from values.sweeps(variation)
                return
        else:
            first, *rest = values.regimes(variation) or [[]]
            yield from first if form.thorough else first[:1]
            yield from (edit for each in rest for edit in each[: 5 * form.thorough])
        if (strategy := draws.value_edits(variation, elementwise=self.elementwise)) is not None:
            yield from draws.drawn(strategy, f"{self._seed}/{variation.id}", _FEW * (1 + form.thorough))

    def states_for(self, form: Form, variation: Variation) -> Sequence[Edit]:
        """What the device holds before the call: in the padding, and in the program cache."""
        if _SWEPT in form.case.edits:
            return []
        return [*edits.paddings(variation), edits.earlier_call(variation, form.case.base)]

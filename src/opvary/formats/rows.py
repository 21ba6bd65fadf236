"""From the rows of another tool's file to variations, with an account of every row."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from opvary.formats.variation_file import VariationFile
from opvary.ops import canonical, is_defined, record_of
from opvary.variation import Invalid, Variation, merge

# Why torch refuses a complete variation, or None if it accepts it.
Check = Callable[[Variation], str | None]


@dataclass
class Table:
    """What a reader found: one variation for each row, twins and all."""

    rows: list[Variation] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Imported:
    """`rows` is always `complete + incomplete + merged`."""

    kind: str
    file: VariationFile
    rows: int
    warnings: list[str]
    bound: frozenset[str] = frozenset()  # the symbols of `--bind` that the file has

    @property
    def incomplete(self) -> int:
        return sum(1 for variation in self.file.variations if variation.incomplete)

    @property
    def complete(self) -> int:
        return len(self.file.variations) - self.incomplete

    @property
    def merged(self) -> int:
        return self.rows - len(self.file.variations)


def unreadable(op: str, text: str, reason: object, **fields: Any) -> Variation:
    """A row that is kept as its text alone."""
    return Variation(op, {"row": " ".join(text.split())}, incomplete=str(reason), **fields)


def settled(row: Variation) -> Variation:
    """The row in canonical form, or else marked with what is wrong with it."""
    if row.incomplete:
        return row
    if not is_defined(row.op):
        return replace(row, incomplete=f"this torch has no op {row.op}")
    try:
        return canonical(row)
    except Invalid as error:
        return replace(row, incomplete=str(error))


def distinct(rows: Iterable[Variation], model: str, check: Check | None) -> list[Variation]:
    variations = []
    for variation in merge(map(settled, rows)):
        refusal = None
        if check and not variation.incomplete and record_of(variation.op).torch_is_reference:
            refusal = check(variation)
        reason = variation.incomplete or (refusal and f"torch refuses it: {refusal}")
        variations.append(replace(variation, incomplete=reason, models={model: variation.calls}))
    return variations

"""Choose, from an imported trace, the calls that a simulator can finish.

python benchmarks/traces.py VARIATIONS DRY_RUN FILE
"""

import sys
from collections import defaultdict
from itertools import chain, zip_longest
from pathlib import Path

from opvary.formats.variation_file import VariationFile, load_variations
from opvary.ops.cost import cost
from opvary.result import load_run

WANTED = 160
# Beyond its cheapest call, an op gives only those of about two seconds on the simulator.
MOST_WORK = 140_000_000


def choose(variations: Path, dry_run: Path, into: Path) -> None:
    """The cheapest accepted call of each op, then the second cheapest of each, and so on."""
    accepted = {it.id for it in load_run(dry_run).results if it.outcome == "accepted"}
    by_op = defaultdict(list)
    for variation in sorted(load_variations([variations]), key=cost):
        if variation.id in accepted and (variation.op not in by_op or cost(variation) <= MOST_WORK):
            by_op[variation.op].append(variation)
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_op.values())))
    VariationFile("traces", list(in_turn)[:WANTED]).save(into)


if __name__ == "__main__":
    choose(*map(Path, sys.argv[1:]))

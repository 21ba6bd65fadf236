"""Choose, from an imported trace, the calls that a simulator can finish.

python benchmarks/traces.py VARIATIONS DRY_RUN FILE
"""

import sys
from collections import Counter
from pathlib import Path

from opvary.data.store import load_run
from opvary.inputs.variation_file import VariationFile, load_variations
from opvary.ops.cost import cost

WANTED = 155
MOST_OF_ONE_OP = 25


def choose(variations: Path, dry_run: Path, into: Path) -> None:
    """Save the cheapest accepted call of each op, then the cheapest of the rest."""
    accepted = {result.id for result in load_run(dry_run).results if result.outcome == "accepted"}
    taken, firsts, others = Counter(), [], []
    for variation in sorted(load_variations([variations]), key=cost):
        if variation.id in accepted and taken[variation.op] < MOST_OF_ONE_OP:
            (others if taken[variation.op] else firsts).append(variation)
            taken[variation.op] += 1
    VariationFile("traces", (firsts + others)[:WANTED]).save(into)


if __name__ == "__main__":
    choose(*map(Path, sys.argv[1:]))

"""The earlier call that brings back a failure which a fresh worker does not show."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from opvary.runner.trial import Trial
from opvary.search.arguments import alternatives, other_arguments
from opvary.search.bench import Bench
from opvary.search.mutation import checked
from opvary.search.slots import slots_of
from opvary.variation import Variation

_TRIES = 3  # of each source; every try costs a new worker


def with_earlier_call(
    bench: Bench, variation: Variation, is_alike: Callable[[Trial], bool], history: Sequence[Variation] = ()
) -> Trial | None:
    """Tries the arguments in `history`, the same shapes first; then other values; then only other buffers."""
    calls = [it for it in history if it.op == variation.op]
    calls.sort(key=lambda it: slots_of(it) != slots_of(variation))
    seen = [other_arguments(variation, it.args | more) for it in calls for more in (it.before or {}, {})]
    guessed = [{name: values[0]} for name, values in alternatives(variation).items()]
    pairs: dict[str, Variation] = {}
    sources: list[list[dict[str, object]]] = [[it for it in seen if it], guessed, [{}]]
    for source in sources:
        distinct = {repr(args): args for args in source}.values()
        valid = filter(None, (checked(replace(variation, before=args)) for args in distinct))
        pairs |= {pair.id: pair for pair, _ in zip(valid, range(_TRIES), strict=False)}
    return next(filter(is_alike, (bench.attempt(pair, fresh=True) for pair in pairs.values())), None)

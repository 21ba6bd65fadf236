"""The canonical form of a whole variation: its own call, and the calls of its prelude."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from opvary.data.tensor import InvalidVariation
from opvary.data.variation import MAX_PRELUDE, TTNN, EarlierCall, Variation, changed_arguments, namespace_of
from opvary.ops import schemas
from opvary.ops.table import record_of
from opvary.ttnn_api.arguments import overload_for


def canonical(variation: Variation) -> Variation:
    """Validate a variation, and return it with its arguments in schema order, without defaults and devices.

    An incomplete variation is returned as it is. Raises `InvalidVariation`.
    """
    if variation.incomplete or not variation.prelude:
        return schemas.canonical(variation)
    if len(variation.prelude) > MAX_PRELUDE:
        raise InvalidVariation(f"the prelude has {len(variation.prelude)} calls; the limit is {MAX_PRELUDE}")
    alone = schemas.canonical(replace(variation, prelude=()))
    if alone.incomplete:
        return replace(variation, incomplete=alone.incomplete)
    prelude = []
    for number, call in enumerate(variation.prelude, 1):
        try:
            earlier = _canonical_in_full(alone, call)
            if earlier.incomplete:
                return replace(variation, incomplete=f"call {number} of its prelude: {earlier.incomplete}")
            prelude.append(_canonical_earlier_call(alone, call, earlier))
        except InvalidVariation as error:
            place = "the earlier call" if len(variation.prelude) == 1 else f"call {number} of the prelude"
            raise InvalidVariation(f"{place}: {error}") from None
    return replace(alone, prelude=tuple(prelude))


def _canonical_in_full(variation: Variation, call: EarlierCall) -> Variation:
    for name in call.shares.keys() & call.args.keys():
        raise InvalidVariation(f"argument {name!r:.60} is in both 'args' and 'shares'")
    return schemas.canonical(variation.in_full(call))


def _canonical_earlier_call(variation: Variation, call: EarlierCall, earlier: Variation) -> EarlierCall:
    parameters = schemas.schema_for(earlier).parameters
    for name in call.shares:
        if name not in earlier.args:
            raise InvalidVariation(f"argument {name!r:.60} takes no tensor")
        if parameters[name].mutated or name in record_of(earlier.op).mutates:
            raise InvalidVariation(
                f"{earlier.op} writes {name!r}, so it cannot be shared: the reference needs its values"
            )
    args = earlier.args if call.op else differing_arguments(earlier, variation)
    return replace(
        call,
        op=call.op and earlier.op,
        schema=call.op and earlier.schema,
        args={name: value for name, value in args.items() if name not in call.shares},
    )


def differing_arguments(earlier: Variation, later: Variation) -> dict[str, Any]:
    """Return the arguments of `earlier`, defaults included, that differ from those of `later`, a call of its op."""
    if namespace_of(later.op) == TTNN:
        overload = overload_for(earlier.op, earlier.args, earlier.schema)
        defaults = {name: parameter.default for name, parameter in overload.items()}
        first = earlier.args | {name: defaults.get(name) for name in later.args if name not in earlier.args}
        second = later.args
    else:
        schema = schemas.schema_of(later.op, later.schema)
        first, second = schema.filled(earlier.args), schema.filled(later.args)
    return changed_arguments(first, second)

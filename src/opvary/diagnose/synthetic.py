"""Replace a failing case's real tensors by synthetic ones, so that the case can be shared."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from opvary.data.tensor import FLOAT_DTYPES, TensorSpec, Values
from opvary.data.variation import Variation, tensors_in
from opvary.inputs.generator import stored_values
from opvary.runner.trial import Trial

_MIN_SUMMARISED = 32  # the mean and spread of fewer elements would give them away


def real_arguments(variation: Variation) -> list[str]:
    """Return the names of the arguments whose values may be a user's own, such as weights or token ids."""
    calls = (variation.args, *(call.args for call in variation.prelude))
    names = (name for args in calls for name, value in args.items() if any(map(_is_real, tensors_in(value))))
    return list(dict.fromkeys(names))


def with_synthetic_values(
    trial: Trial, attempt: Callable[[Variation], Trial], is_alike: Callable[[Trial], bool]
) -> Trial:
    """Return a trial that fails alike, and has real values only in the arguments that need them."""
    names = real_arguments(trial.result.variation())
    tried = {trial.result.id}
    for replaced in (names, *([name] for name in names)):
        for candidate in _candidates(trial.result.variation(), replaced):
            if candidate.id in tried:
                continue
            tried.add(candidate.id)
            if is_alike(other := attempt(candidate)):
                trial = other
                break
    return trial


def real_values_warning(names: list[str]) -> str:
    """Return the notice for the top of a file that holds the real values of these arguments."""
    return (
        f"The values of {', '.join(names)} are real, because synthetic ones did not reproduce the "
        "fault. They may be a model's weights or a user's input: check before you share it."
    )


def _is_real(tensor: TensorSpec) -> bool:
    """Return whether the tensor's values may come from a user's model or input."""
    if tensor.values is None:
        return False
    # A capture stores the single token of a decoding step as a fill.
    is_token = tensor.values.kind == "fill" and "int" in tensor.dtype and tensor.values.params != (0,)
    return is_token or tensor.values.kind in ("stored", "data")


def _candidates(variation: Variation, names: list[str]) -> Iterator[Variation]:
    """Yield the case with the op's default values in these arguments, then with values of the real scale."""

    def converted(value: Any, values_for: Callable[[TensorSpec], Values | None]) -> Any:
        if isinstance(value, list):
            return [converted(item, values_for) for item in value]
        if isinstance(value, TensorSpec) and _is_real(value):
            return replace(value, values=values_for(value), observed=None)
        return value

    def converted_args(
        values_for: Callable[[TensorSpec], Values | None], args: dict[str, Any]
    ) -> dict[str, Any]:
        return {
            name: converted(value, values_for) if name in names else value for name, value in args.items()
        }

    for values_for in (lambda tensor: None, _normal_like):
        yield variation.map_arguments(partial(converted_args, values_for))


def _normal_like(tensor: TensorSpec) -> Values | None:
    """Return a normal distribution with a stored float tensor's mean and spread, to two digits."""
    source = tensor.values.source if tensor.values else None
    if source is None or tensor.dtype not in FLOAT_DTYPES:
        return None
    values = stored_values(source, tensor.shape).double()
    values = values[values.isfinite()]
    if values.numel() < _MIN_SUMMARISED:
        return None
    return Values("normal", (float(f"{values.mean():.2g}"), float(f"{values.std():.2g}")))

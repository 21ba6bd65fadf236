"""The arguments by which a ttnn call trades accuracy for speed, beside its compute config."""

from __future__ import annotations

from typing import Any

from opvary.ops.record import Args
from opvary.variation import Config

# The place of the parameter that chooses a cruder fused function. Sigmoid's first says which faces to work on.
FAST_FLAG = {
    **dict.fromkeys(("gelu", "exp", "erf", "erfc", "tanh", "mish", "sqrt", "rsqrt", "hardmish"), 0),
    **dict.fromkeys(("log", "log2", "log10", "log1p"), 0),
    "sigmoid": 1,
}
_EXACT_VALUES: dict[tuple[str, Any], Any] = {
    ("fast_and_approximate_mode", True): False,
    ("numeric_stable", False): True,
    ("variant", "FastLut"): "Accurate",
    ("mode", "AccurateWithFastExp"): "Accurate",
    ("mode", "FastApproximate"): "Accurate",
    ("activation", "gelu_approx"): "gelu",
    ("activation", "sigmoid_approx"): "sigmoid",
    ("legacy_reduction", True): False,
    ("legacy_rsqrt", True): False,
}


def exact_arguments(specs: Args) -> Args:
    """Those that ask for an approximation, as they would be without it."""
    exact = {name: _exact(name, value) for name, value in specs.items()}
    return {name: value for name, value in exact.items() if value != specs[name]}


def _exact(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_exact(name, item) for item in value]
    if not isinstance(value, Config):
        return _EXACT_VALUES.get((name, value), value) if isinstance(value, bool | str) else value
    if value.type == "SDPAProgramConfig":  # it approximates unless it is told not to
        return value.changed(exp_approx_mode=False)
    if (flag := FAST_FLAG.get(value.get("op_type", "").lower())) is not None and "params" in value:
        return value.changed(
            params=[type(it)(0) if at == flag else it for at, it in enumerate(value["params"])]
        )
    return value.changed(**{field: _exact(field, item) for field, item in value.items()})

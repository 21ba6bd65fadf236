"""Reading the signatures of the installed ttnn."""

from __future__ import annotations

import keyword
import re
import struct
import sys
from enum import Enum
from functools import cache
from importlib import metadata
from typing import Any

from opvary.data.tensor import Config, InvalidVariation
from opvary.ttnn_api.convert import encode, member_name
from opvary.ttnn_api.signatures import TRANSFERS

# All that a variation can have built, beside the enums that these and the operations name.
CONFIG_CLASSES = """CoreGrid WormholeComputeKernelConfig MatmulMultiCoreReuseProgramConfig
MatmulMultiCoreReuseMultiCastProgramConfig MatmulMultiCoreReuseMultiCast1DProgramConfig
MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig MatmulMultiCoreReuseMultiCastBatchedDRAMShardedProgramConfig
MinimalMatmulConfig Conv2dConfig Conv3dConfig Op2DSliceConfig SoftmaxDefaultProgramConfig
SoftmaxShardedMultiCoreProgramConfig LayerNormDefaultProgramConfig LayerNormShardedMultiCoreProgramConfig
SDPAProgramConfig PagedCacheGeometryOverride IndexerScoreProgramConfig""".split()  # noqa: SIM905
_INNER_ENUMS = "UnaryOpType ShardOrientation ShardDistributionStrategy TensorMemoryLayout BufferType"
_UNSET_MEMBERS = ("INVALID", "Invalid", "FP8_E4M3")


@cache
def registered_operations(ttnn: Any) -> dict[str, Any]:
    """The operations that compute, by name."""
    operations = {it.python_fully_qualified_name: it for it in ttnn.decorators.REGISTERED_OPERATIONS}
    return {
        name: it for name, it in operations.items() if name not in TRANSFERS and signatures_of(it.function)
    }


def signatures_of(function: Any) -> list[str]:
    """Those of a native function, with short names for types, and defaults as a variation has them."""
    bound = getattr(function, "__nb_signature__", None) or getattr(function.__call__, "__nb_signature__", ())
    return list(dict.fromkeys(_signature(text, defaults) for text, _, defaults in bound))


def _signature(text: str, defaults: Any) -> str:
    text = text[text.index("(") : text.rindex(") -> ") + 1]
    text = re.sub(r"self(, )?|, /", "", re.sub(r'"[^"]*"', "Unbound", text), count=2)
    text = re.sub(r"(\w+\.)+(?=[A-Za-z])", "", text)
    text = re.sub(r"\b(Sequence|Set|set|Iterable)\[", "list[", text)
    text = re.sub(r"tuple\[([^][]*)\]", lambda it: f"list[{it[1].replace(',', ' |')}]", text)
    text = re.sub(r"\b([\w\[\]]+)( \| \1(?![\w\[]))+", r"\1", text)
    text = re.sub(r"\b(\w+):", lambda it: f"{it[1]}_:" if keyword.iskeyword(it[1]) else it[0], text)
    return re.sub(r"\\=?(\d+)", lambda it: repr(_default(defaults[int(it[1])])), text)


def _default(value: Any) -> Any:
    """None stands for a default that is no plain value. Such an argument is never dropped from a call."""
    try:
        plain = encode(value)
    except InvalidVariation:
        return None
    if isinstance(plain, float):  # the shortest number that gives the same float32
        spellings = (float(f"{plain:.{digits}g}") for digits in range(1, 18))
        return next(it for it in spellings if struct.pack("f", it) == struct.pack("f", plain))
    return None if isinstance(plain, Config) else plain


def survey(ttnn: Any) -> dict[str, Any]:
    operations = registered_operations(ttnn)
    aliases = {
        f"ttnn.{name}": it.python_fully_qualified_name
        for name, it in vars(ttnn).items()
        if isinstance(it, ttnn.decorators.FastOperation) and it.python_fully_qualified_name != f"ttnn.{name}"
    }
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in sorted(operations.keys() - aliases):
        if ".quasar." not in name:  # another chip's, with config classes of the same names
            signatures = tuple(signatures_of(operations[name].function))
            groups.setdefault(signatures, []).append(name.removeprefix("ttnn."))
    classes = {name: {"path": name, "takes": _constructor(getattr(ttnn, name))} for name in CONFIG_CLASSES}
    used = set(re.findall(r"\w+", f"{list(groups)} {classes} {_INNER_ENUMS}"))
    return {
        "ttnn": metadata.version("ttnn"),
        "aliases": dict(sorted(aliases.items())),
        "enums": {name: it for name, it in sorted(_enums(ttnn).items()) if name in used},
        "classes": classes,
        "ops": [{"names": " ".join(names), "takes": list(takes)} for takes, names in groups.items()],
    }


def _constructor(config: type) -> str:
    """Its fullest form. A field that a shorter one leaves out is 0 there."""
    forms = sorted(signatures_of(config.__init__), key=len)  # type: ignore[misc]
    return forms[-1].replace("num_slices: int", "num_slices: int = 0")


def _enums(ttnn: Any) -> dict[str, dict[str, str]]:
    """Each under its shortest path."""
    homes = {"": ttnn, "Op2DSliceConfig.": ttnn.Op2DSliceConfig}
    for name in sorted(sys.modules, key=lambda it: (len(it), it)):
        if name.startswith("ttnn._ttnn.") and "quasar" not in name:
            homes[f"{name.removeprefix('ttnn.')}."] = sys.modules[name]
    enums: dict[str, dict[str, str]] = {}
    for prefix, home in homes.items():
        for name, value in sorted(vars(home).items()):
            if isinstance(value, type) and issubclass(value, Enum):
                members = [member_name(it) for it in value if it.name not in _UNSET_MEMBERS]
                enums.setdefault(value.__name__, {"path": prefix + name, "members": " ".join(members)})
    return enums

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

# The config classes that a variation can hold. The enums are found from these and from the operations.
_CONFIG_CLASSES = """CoreGrid WormholeComputeKernelConfig MatmulMultiCoreReuseProgramConfig
MatmulMultiCoreReuseMultiCastProgramConfig MatmulMultiCoreReuseMultiCast1DProgramConfig
MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig MatmulMultiCoreReuseMultiCastBatchedDRAMShardedProgramConfig
MinimalMatmulConfig Conv2dConfig Conv3dConfig Op2DSliceConfig SoftmaxDefaultProgramConfig
SoftmaxShardedMultiCoreProgramConfig LayerNormDefaultProgramConfig LayerNormShardedMultiCoreProgramConfig
SDPAProgramConfig PagedCacheGeometryOverride IndexerScoreProgramConfig""".split()  # noqa: SIM905
_INNER_ENUMS = "UnaryOpType ShardOrientation ShardDistributionStrategy TensorMemoryLayout BufferType"
_UNSET_MEMBERS = ("INVALID", "Invalid", "FP8_E4M3")


@cache
def registered_operations(ttnn: Any) -> dict[str, Any]:
    """Return ttnn's registered operations by name, leaving out transfers and those with no signature."""
    operations = {
        operation.python_fully_qualified_name: operation
        for operation in ttnn.decorators.REGISTERED_OPERATIONS
    }
    return {
        name: operation
        for name, operation in operations.items()
        if name not in TRANSFERS and signatures_of(operation.function)
    }


def signatures_of(function: Any) -> list[str]:
    """Return the signatures of a C++ function, in the notation of the bundled table."""
    if function is None:
        return []
    bound = getattr(function, "__nb_signature__", None) or getattr(function.__call__, "__nb_signature__", ())
    return list(dict.fromkeys(_simplify_signature(text, defaults) for text, _, defaults in bound))


def _simplify_signature(text: str, defaults: Any) -> str:
    """Rewrite a nanobind signature with short type names, and with defaults as a variation holds them."""
    text = text[text.index("(") : text.rindex(") -> ") + 1]
    text = re.sub(r"self(, )?|, /", "", re.sub(r'"[^"]*"', "Unbound", text), count=2)
    text = re.sub(r"(\w+\.)+(?=[A-Za-z])", "", text)
    text = re.sub(r"\b(Sequence|Set|set|Iterable)\[", "list[", text)
    text = re.sub(r"tuple\[([^][]*)\]", lambda match: f"list[{match[1].replace(',', ' |')}]", text)
    text = re.sub(r"\b([\w\[\]]+)( \| \1(?![\w\[]))+", r"\1", text)
    text = re.sub(
        r"\b(\w+):", lambda match: f"{match[1]}_:" if keyword.iskeyword(match[1]) else match[0], text
    )
    return re.sub(r"\\=?(\d+)", lambda match: repr(_encode_default(defaults[int(match[1])])), text)


def _encode_default(value: Any) -> Any:
    """Return a default as plain data, or None if it is an object, so that calls always keep the argument."""
    try:
        plain = encode(value)
    except InvalidVariation:
        return None
    if isinstance(plain, float):  # the shortest number that gives the same float32
        candidates = (float(f"{plain:.{digits}g}") for digits in range(1, 18))
        return next(number for number in candidates if struct.pack("f", number) == struct.pack("f", plain))
    return None if isinstance(plain, Config) else plain


def survey(ttnn: Any) -> dict[str, Any]:
    """Return the contents of `signatures.json` for the installed ttnn."""
    operations = registered_operations(ttnn)
    aliases = {
        f"ttnn.{name}": value.python_fully_qualified_name
        for name, value in vars(ttnn).items()
        if isinstance(value, ttnn.decorators.FastOperation)
        and value.python_fully_qualified_name != f"ttnn.{name}"
    }
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in sorted(operations.keys() - aliases):
        if ".quasar." not in name:  # another chip's, with config classes of the same names
            signatures = tuple(signatures_of(operations[name].function))
            groups.setdefault(signatures, []).append(name.removeprefix("ttnn."))
    classes = {
        name: {"path": name, "takes": _constructor_signature(getattr(ttnn, name))} for name in _CONFIG_CLASSES
    }
    used = set(re.findall(r"\w+", f"{list(groups)} {classes} {_INNER_ENUMS}"))
    return {
        "ttnn": metadata.version("ttnn"),
        "aliases": dict(sorted(aliases.items())),
        "enums": {name: enum for name, enum in sorted(_find_enums(ttnn).items()) if name in used},
        "classes": classes,
        "ops": [{"names": " ".join(names), "takes": list(takes)} for takes, names in groups.items()],
    }


def _constructor_signature(config: type) -> str:
    """Return the class's longest constructor signature. `num_slices` is 0 in the shorter ones."""
    signatures = sorted(signatures_of(config.__init__), key=len)  # type: ignore[misc]
    return signatures[-1].replace("num_slices: int", "num_slices: int = 0")


def _find_enums(ttnn: Any) -> dict[str, dict[str, str]]:
    """Return the members of each of ttnn's enums, and the shortest path to it."""
    namespaces = {"": ttnn, "Op2DSliceConfig.": ttnn.Op2DSliceConfig}
    for name in sorted(sys.modules, key=lambda name: (len(name), name)):
        if name.startswith("ttnn._ttnn.") and "quasar" not in name:
            namespaces[f"{name.removeprefix('ttnn.')}."] = sys.modules[name]
    enums: dict[str, dict[str, str]] = {}
    for prefix, namespace in namespaces.items():
        for name, value in sorted(vars(namespace).items()):
            if isinstance(value, type) and issubclass(value, Enum):
                members = [member_name(member) for member in value if member.name not in _UNSET_MEMBERS]
                enums.setdefault(value.__name__, {"path": prefix + name, "members": " ".join(members)})
    return enums

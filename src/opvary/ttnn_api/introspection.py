"""Reading the signatures of the installed ttnn."""

from __future__ import annotations

import keyword
import re
import struct
import sys
from contextlib import suppress
from enum import Enum
from functools import cache
from importlib import metadata
from typing import Any

from opvary.data.tensor import Config, InvalidVariation
from opvary.ttnn_api.convert import encode, member_name
from opvary.ttnn_api.signatures import RESHAPED_CLASSES, TRANSFERS, parse_signature, use_survey
from opvary.ttnn_api.surveys import Survey, bundled_surveys

# The enums inside the classes that a variation reshapes. The others are found from the signatures.
_INNER_NAMES = "UnaryOpType ShardOrientation ShardDistributionStrategy TensorMemoryLayout BufferType"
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


def takes_argument(operation: Any, name: str) -> bool:
    """Return whether one of real ttnn's operations has this parameter in the installed release."""
    return any(name in parse_signature(text) for text in signatures_of(getattr(operation, "function", None)))


@cache
def read_signatures(ttnn: Any) -> None:
    """Make this process use the signatures of the ttnn that it has imported. Call it before ttnn is patched."""
    if "_ttnn" in vars(ttnn):  # the `model` target has no bindings
        survey(ttnn)


def survey(ttnn: Any) -> Survey:
    """Return the operations, config classes and enums of an imported ttnn, and use them from now on."""
    use_survey(None)  # encoding a default looks at the known signatures, which must not start another survey
    operations = registered_operations(ttnn)
    aliases = {
        f"ttnn.{name}": value.python_fully_qualified_name
        for name, value in vars(ttnn).items()
        if isinstance(value, ttnn.decorators.FastOperation)
        and value.python_fully_qualified_name != f"ttnn.{name}"
    }
    ops = {
        name: _readable(signatures_of(operations[name].function))
        for name in sorted(operations.keys() - aliases)
        if ".quasar." not in name  # another chip's, with config classes of the same names
    }
    used = set(re.findall(r"\w+", f"{list(ops.values())} {_INNER_NAMES}"))
    classes = _find_config_classes(ttnn, used)
    used.update(re.findall(r"\w+", str(classes)))
    found = {
        "ttnn": next((wheel.version for wheel in metadata.distributions(name="ttnn")), "of unknown version"),
        "aliases": dict(sorted(aliases.items())),
        "enums": {name: enum for name, enum in sorted(_find_enums(ttnn).items()) if name in used},
        "classes": classes,
        "ops": {name: signatures for name, signatures in ops.items() if signatures},
    }
    use_survey(found)
    return found


def _readable(signatures: list[str]) -> list[str]:
    """Leave out the signatures in a notation that opvary cannot read. A call of one is captured as incomplete."""
    readable = []
    for text in signatures:
        with suppress(InvalidVariation):
            parse_signature(text)
            readable.append(text)
    return readable


def _find_config_classes(ttnn: Any, used: set[str]) -> dict[str, dict[str, str]]:
    """Return the classes that a variation can hold: the bundled ones, and any whose arguments can be read back."""
    bundled = {name for release in bundled_surveys() for name in release["classes"]}
    names = {name for name in used if name.endswith("Config")} | bundled
    classes = {}
    for name in sorted(names - RESHAPED_CLASSES.keys()):
        config = vars(ttnn).get(name)
        if isinstance(config, type) and (signatures := _readable(signatures_of(config.__init__))):  # type: ignore[misc]
            # `num_slices` is 0 in the shorter constructors.
            longest = sorted(signatures, key=len)[-1].replace("num_slices: int", "num_slices: int = 0")
            if name in bundled or all(hasattr(config, field) for field in parse_signature(longest)):
                classes[name] = {"path": name, "takes": longest}
    return classes


def _find_enums(ttnn: Any) -> dict[str, dict[str, str]]:
    """Return the members of each of ttnn's enums, and the shortest path to it."""
    namespaces = {"": ttnn, "Op2DSliceConfig.": vars(ttnn).get("Op2DSliceConfig", object)}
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

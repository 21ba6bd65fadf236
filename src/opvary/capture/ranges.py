"""What a capture stores in place of integers that may be a user's data, such as token ids."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opvary.data.tensor import Config, Values

# Arguments whose number becomes an element of a tensor, or is compared with one.
_ELEMENT_NAMES = ("fill_value", "value", "s", "true_value", "false_value")
_COMPARED_NAMES = ("other", "input_tensor_b", "input_b")
MAX_VOCABULARY = 2**20
MIN_VOCABULARY = 256
_MAX_SEQUENCE = 2**14  # above rank 2, a shorter dimension is taken to hold positions


def integer_range(low: int, high: int) -> Values:
    """Return a range that gives the magnitude of these extremes without revealing their values.

    The extremes of a prompt are two of its tokens, and a decode step has only one, so each is rounded to a
    power of two. Rounding toward zero keeps an index valid and a divisor nonzero.
    """
    low, high = _round_to_power_of_two(low), _round_to_power_of_two(high)
    return Values("fill", (low,)) if low == high else Values("uniform", (low, high + 1))


def _round_to_power_of_two(number: int) -> int:
    magnitude = (1 << abs(number).bit_length()) >> 1
    return magnitude if number > 0 else -magnitude


def without_token_ids(op: str, args: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments, with a stand-in for each Python number that may be a token id.

    `op` is the bare name of an ATen or a ttnn op. Tensors need only a `shape` and a `dtype`.
    """
    names = _COMPARED_NAMES if op.rstrip("_") in ("eq", "ne") else _ELEMENT_NAMES
    elements = {
        name: _stand_in(args[name]) for name in names if name in args and _is_integer_data(args[name], args)
    }
    return {**args, **elements, **_lookup_without_token(op, args)}


def _stand_in(number: Any) -> Any:
    """Return a number that is no larger, and shows the same faults.

    It needs as many bits, so a narrow float rounds it too, and it starts a tile only if `number` does.
    """
    if not 4 < number < MAX_VOCABULARY or int(number) & (int(number) + 1) == 0:  # or the limit of a dtype
        return number
    power = _round_to_power_of_two(int(number))
    return type(number)(power + (number != power and number % 32 != 0))


def _is_integer_data(number: Any, args: Mapping[str, Any]) -> bool:
    """Return whether this argument is a whole number among a tensor's integers."""
    if type(number) not in (int, float) or number % 1:
        return False
    tensors = [value for name, value in args.items() if hasattr(value, "dtype") and name != "index"]
    dtypes = [args["dtype"]] if args.get("dtype") else [tensor.dtype for tensor in tensors]
    return any("int" in str(dtype) for dtype in dtypes) if dtypes else type(number) is int


def _lookup_without_token(op: str, args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the changed arguments of a call that picks one entry of a vocabulary, as `table[token]` does."""
    if not op.startswith(("select", "slice", "narrow", "__getitem__")):
        return {}
    shape = args.get("input_sizes") or getattr(args.get("self", args.get("input_tensor")), "shape", None)
    if not shape:
        return {}
    if op == "__getitem__":
        return {"slices": _index_without_token(args["slices"], shape)}
    for first, last in (("starts", "ends"), ("slice_start", "slice_end")):
        if isinstance(args.get(first), list) and len(args[first]) == len(args[last]) <= len(shape):
            bounds = enumerate(zip(args[first], args[last], strict=True))
            moved = [_moved(shape, dim, start, end) for dim, (start, end) in bounds]
            return {first: [start for start, _ in moved], last: [end for _, end in moved]}
    dim = args.get("dim", 0)
    if type(args.get("index")) is int:
        return {"index": _moved(shape, dim, args["index"], args["index"] + 1)[0]}
    if args.get("length") == 1 and type(args.get("start")) is int:
        return {"start": _moved(shape, dim, args["start"], args["start"] + 1)[0]}
    if "start" in args and "end" in args:
        return dict(zip(("start", "end"), _moved(shape, dim, args["start"], args["end"]), strict=True))
    return {}


def _index_without_token(index: Any, shape: Sequence[int], dim: int = 0) -> Any:
    """Return what stands between the brackets of a ttnn tensor, with stand-ins for token ids."""
    if isinstance(index, list):
        ellipsis = index.index("...") if "..." in index else math.inf
        return [
            _index_without_token(item, shape, place if place < ellipsis else place - len(index))
            for place, item in enumerate(index)
        ]
    if type(index) is int:
        return _moved(shape, dim, index, index + 1)[0]
    if isinstance(index, Config) and index.keys() >= {"start", "stop"}:
        start, stop = _moved(shape, dim, index["start"], index["stop"])
        return Config(index.type, **{**index, "start": start, "stop": stop})
    return index


def _moved(shape: Sequence[int], dim: int, start: Any, end: Any) -> tuple[Any, Any]:
    """Return a slice's bounds, moved to a stand-in if it takes one inner entry of a vocabulary."""
    if type(start) is not int or end != start + 1 or not -len(shape) <= dim < len(shape):
        return start, end
    is_vocabulary = shape[dim] > _MAX_SEQUENCE or (len(shape) <= 2 and shape[dim] >= MIN_VOCABULARY)
    if not is_vocabulary or end >= shape[dim]:
        return start, end
    return _stand_in(start), _stand_in(start) + 1

"""What a ttnn call asks of its output, beyond the values: a dtype, a layout and a place in memory."""

from __future__ import annotations

from typing import Any

from opvary.data.tensor import FLOAT_DTYPES, Config, TensorSpec
from opvary.data.variation import tensors_in
from opvary.ops.record import Args

OUTPUT_NAMES = frozenset(
    """output_tensor output_tensors optional_output_tensor optional_output_tensors optional_tensor out output
    preallocated_output""".split()  # noqa: SIM905
)
DTYPE_NAMES = ("dtype", "output_dtype")
LAYOUT_NAMES = ("layout", "output_layout")
MEMORY_NAMES = ("memory_config", "sharded_memory_config", "output_memory_config")


def _first_given(args: Args, names: tuple[str, ...]) -> Any:
    return next((args[name] for name in names if args.get(name) is not None), None)


def given_output(args: Args) -> TensorSpec | None:
    """Return the call's preallocated output, if it has one."""
    return next((args[name] for name in OUTPUT_NAMES if isinstance(args.get(name), TensorSpec)), None)


def requested_dtype(args: Args) -> str | None:
    output = given_output(args)
    return output.dtype if output else _first_given(args, DTYPE_NAMES)


def expected_float_dtype(args: Args) -> str | None:
    """Return the dtype of a floating output: the requested one, or else the first floating operand's."""
    return requested_dtype(args) or next(
        (spec.dtype for spec in tensors_in(args) if spec.dtype in FLOAT_DTYPES), None
    )


def requested_layout(args: Args) -> str | None:
    return _first_given(args, LAYOUT_NAMES) or _first_given(args.get("conv_config") or {}, LAYOUT_NAMES)


def requested_tile(args: Args) -> tuple[int, ...] | None:
    tile = _first_given(args, ("tile", "output_tile"))
    return tuple(tile["tile_shape"]) if tile else None


def requested_memory(args: Args) -> Any:
    """Return the output's memory config, which `interleaved_to_sharded` also takes as four arguments."""
    if args.get("shard_scheme") is None:
        return _first_given(args, MEMORY_NAMES)
    # Given only the size of a grid, the op takes as many of its cores as there are shards.
    cores = {"grid": args["grid"]} if isinstance(args["grid"][0], list) else {}
    return Config(
        "MemoryConfig",
        memory_layout=args["shard_scheme"],
        buffer_type="L1",
        shard_shape=args["shard_shape"],
        orientation=args["shard_orientation"],
        **cores,
    )

"""The `Probe` class, and what probes are built from: a call's operands and a seeded generator."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opvary.data.tensor import DTYPE_BYTES, TensorSpec, Values
from opvary.inputs.build import round_to_spec, with_related
from opvary.inputs.generator import drawn_from, generate
from opvary.ops import Call, Unjudged

Shape = Sequence[int]
# A tensor too small for all of a probe's values is run again with the rest, up to this many runs in all.
MAX_ROUNDS = 6
_GRADIENTS = ("grad", "grad_out", "grad_output", "grad_tensor")


@dataclass(frozen=True, eq=False)
class ProbeOperand:
    """One input tensor of the probed call, with its typical values."""

    name: str
    place: int  # in its list
    spec: TensorSpec
    typical: Tensor
    rule: Values | None  # the values that the op's record allows, or None if it allows any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.typical.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_integer(self) -> bool:
        return not (self.is_float or self.dtype.is_complex or self.dtype == torch.bool)

    @property
    def unsigned_limit(self) -> int | None:
        """The largest value of an unsigned dtype, which torch may hold in a wider, signed one."""
        return 256 ** DTYPE_BYTES[self.spec.dtype] - 1 if self.spec.dtype.startswith("uint") else None

    @property
    def is_free(self) -> bool:
        """Whether any value of its dtype is valid, and the variation gives it none."""
        return self.rule is None and self.spec.values is None


ProbeTensors = dict[ProbeOperand, Tensor]


class SeededRandom:
    """Random tensors that depend only on the key and on the order of the calls."""

    def __init__(self, key: str) -> None:
        self._key, self._draws = key, 0

    def _next_key(self) -> str:
        self._draws += 1
        return f"{self._key}/{self._draws}"

    def normal(self, shape: Shape) -> Tensor:
        return generate(Values("normal", (0, 1)), tuple(shape), torch.float32, self._next_key())

    def uniform(self, low: float, high: float, shape: Shape) -> Tensor:
        unit = generate(Values("uniform", (0, 1)), tuple(shape), torch.float32, self._next_key())
        return unit * (high - low) + low

    def below(self, bound: int, shape: Shape) -> Tensor:
        """Return integers from 0 up to, but not including, `bound`."""
        return generate(Values("uniform", (0, bound)), tuple(shape), torch.int64, self._next_key())

    def pick(self, pool: Tensor | Sequence[float], shape: Shape) -> Tensor:
        return drawn_from(torch.as_tensor(pool), tuple(shape), self._next_key())

    def signs(self, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.pick(torch.tensor([-1, 1], dtype=dtype), shape)

    def magnitudes(self, low: float, high: float, shape: Shape) -> Tensor:
        """Return positive values spread about evenly over the powers of two from `low` to `high`."""
        exponents = range(math.floor(math.log2(low)), max(math.ceil(math.log2(high)), -126))
        powers = [2.0**exponent for exponent in exponents]
        return (self.pick(powers or [low], shape) * self.uniform(1, 2, shape)).clamp(low, high)


@dataclass(frozen=True)
class Probe:
    """One set of input values for a variation, designed to show one kind of fault.

    `fill` returns values for some of the operands, and the others keep their typical ones. If it returns
    none, the probe is skipped.
    """

    name: str
    purpose: str
    fill: Callable[[SeededRandom], ProbeTensors]
    is_exact: bool = False  # nothing rounds, so the outputs must be torch's, bit for bit
    is_finite: bool = True  # skip the probe where torch's answer is not finite
    needs_all_bits: bool = False  # skip the probe at a fidelity or an accumulator that drops bits
    may_be_invalid: bool = False  # skip the probe if the reference refuses its values
    # Given the call and the index of the worst output element, returns what the probe tested there.
    purpose_at: Callable[[Call, Sequence[int]], str | None] | None = None


def rounds(name: str, needed: int, room: int) -> Iterator[tuple[str, int]]:
    """Yield a probe name for each run needed to fit `needed` values into `room` places.

    Each name comes with the index of the first value of that run.
    """
    for number in range(min(math.ceil(needed / max(room, 1)), MAX_ROUNDS)):
        yield f"{name}-{number + 1}" if number else name, number * room


def nearest_power_of_two(number: float) -> float:
    return float(2.0 ** round(math.log2(abs(number))))


class ProbeInputs:
    """A call with its typical values, from which its probes are derived.

    `specs` are its arguments as the variation has them, with the defaults filled in.
    """

    def __init__(self, call: Call, specs: dict[str, Any], outputs: Sequence[Tensor | None], key: str) -> None:
        self.call, self.specs, self.key = call, specs, key
        self.record, self.kind = call.record, call.record.kind_for(call.args)
        self.output = next((output for output in outputs if output is not None), torch.empty(0))

    @cached_property
    def operands(self) -> list[ProbeOperand]:
        """The tensors that the op reads."""
        operands = []
        for name, given in self.specs.items():
            parameter = self.call.schema.parameters[name]
            if parameter.keyword_only and parameter.mutated:
                continue
            for place, spec in enumerate(given if isinstance(given, list) else [given]):
                if isinstance(spec, TensorSpec) and spec.numel:
                    typical = self.call.args[name][place] if isinstance(given, list) else self.call.args[name]
                    rule = self.record.suitable_values(name, place, spec, self.specs)
                    operands.append(ProbeOperand(name, place, spec, typical, rule))
        return operands

    @property
    def is_written_out(self) -> bool:
        """Whether the variation gives a floating operand anything but a distribution, so that no probe may run."""
        given = (operand.spec.values for operand in self.operands if operand.is_float)
        return any(values and values.kind not in ("uniform", "normal") for values in given)

    @property
    def has_all_floats_given(self) -> bool:
        """Whether there are floating operands, and the variation gives values for each."""
        given = [operand.spec.values for operand in self.operands if operand.is_float]
        return bool(given) and all(given)

    @property
    def floats(self) -> list[ProbeOperand]:
        """The floating operands that may hold any values."""
        return [operand for operand in self.operands if operand.is_float and operand.is_free]

    @property
    def linear(self) -> list[ProbeOperand]:
        """The operands that, scaled together, scale the result by the same factor."""
        return [operand for operand in self.floats if operand.name in (self.record.linear or _GRADIENTS)]

    @property
    def has_block_floats(self) -> bool:
        return any(operand.spec.dtype.endswith("_b") for operand in self.operands)

    @property
    def source(self) -> ProbeOperand | None:
        """The operand that is reduced, searched or normalised, if it may hold any values."""
        operand = self.named(self.record.source) if self.record.source else next(iter(self.operands), None)
        return operand if operand and operand.is_free else None

    def named(self, name: str | None) -> ProbeOperand | None:
        return next((operand for operand in self.operands if operand.name == name), None)

    @property
    def scalars(self) -> dict[str, float]:
        """The call's finite numeric arguments, by name."""
        return {
            name: value
            for name, value in self.call.args.items()
            if type(value) in (int, float) and math.isfinite(value)
        }

    def filled(self, probe: Probe) -> Call | None:
        """Return the call with the probe's values, or None if the probe changes no operand or is invalid."""
        proposed = probe.fill(SeededRandom(f"{self.key}/{probe.name}"))
        tensors = {
            operand: values
            for operand, values in proposed.items()
            if not (operand.is_float and operand.spec.values)
        }
        args = {
            name: list(value) if isinstance(value, list) else value for name, value in self.call.args.items()
        }
        for operand, values in tensors.items():
            limit = operand.unsigned_limit
            held = values.long() % (limit + 1) if limit else values
            tensor = round_to_spec(operand.spec, held.reshape(operand.shape))
            if isinstance(args[operand.name], list):
                args[operand.name][operand.place] = tensor
            else:
                args[operand.name] = tensor
        if not tensors:
            return None
        call = with_related(Call(self.call.schema, args), self.specs)
        return None if probe.may_be_invalid and _is_refused(call) else call


def _is_refused(call: Call) -> bool:
    """Return whether the reference refuses the call, as it does a mask that selects too many elements."""
    try:
        call.outputs()
    except (RuntimeError, IndexError, ValueError, Unjudged):
        return True
    return False

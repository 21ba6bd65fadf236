"""What probes are made from, and what one is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opvary.data.tensor import DTYPE_BYTES, TensorSpec, Values
from opvary.inputs.build import stored, with_related
from opvary.inputs.generator import drawn_from, generate
from opvary.ops import Call

Shape = Sequence[int]
# A tensor too small to hold all that a probe has to show is run again with the rest, at most so often.
MAX_ROUNDS = 6
_GRADIENTS = ("grad", "grad_out", "grad_output", "grad_tensor")


@dataclass(frozen=True, eq=False)
class ProbeOperand:
    name: str
    place: int  # in its list
    spec: TensorSpec
    typical: Tensor
    rule: Values | None  # the record's valid values, where not all are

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
        """Any value of its dtype will do."""
        return self.rule is None and self.spec.values is None


ProbeTensors = dict[ProbeOperand, Tensor]


class SeededRandom:
    """Random tensors that depend only on the key and on the order of the calls."""

    def __init__(self, key: str) -> None:
        self._key, self._draws = key, 0

    def _next(self) -> str:
        self._draws += 1
        return f"{self._key}/{self._draws}"

    def normal(self, shape: Shape) -> Tensor:
        return generate(Values("normal", (0, 1)), tuple(shape), torch.float32, self._next())

    def uniform(self, low: float, high: float, shape: Shape) -> Tensor:
        return (
            generate(Values("uniform", (0, 1)), tuple(shape), torch.float32, self._next()) * (high - low)
            + low
        )

    def below(self, bound: int, shape: Shape) -> Tensor:
        return generate(Values("uniform", (0, bound)), tuple(shape), torch.int64, self._next())

    def pick(self, pool: Tensor | Sequence[float], shape: Shape) -> Tensor:
        return drawn_from(torch.as_tensor(pool), tuple(shape), self._next())

    def signs(self, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.pick(torch.tensor([-1, 1], dtype=dtype), shape)

    def magnitudes(self, low: float, high: float, shape: Shape) -> Tensor:
        """About evenly spread over the powers of two between the ends."""
        powers = [2.0**it for it in range(math.floor(math.log2(low)), max(math.ceil(math.log2(high)), -126))]
        return (self.pick(powers or [low], shape) * self.uniform(1, 2, shape)).clamp(low, high)


@dataclass(frozen=True)
class Probe:
    """`fill` gives values for some of the operands, and the others keep their typical ones. None: no probe."""

    name: str
    purpose: str
    fill: Callable[[SeededRandom], ProbeTensors]
    is_exact: bool = False  # nothing rounds, so the outputs must be torch's, bit for bit
    is_finite: bool = True  # it is left out where torch's answer is not
    needs_all_bits: bool = False  # it is left out at a fidelity or an accumulator that drops some
    # From the call and the index of the worst output, what the probe was for at that place.
    purpose_at: Callable[[Call, Sequence[int]], str | None] | None = None


def rounds(name: str, needed: int, room: int) -> Iterator[tuple[str, int]]:
    """A name for each run that it takes to fit `needed` things, with the number of the first in that run."""
    for number in range(min(math.ceil(needed / max(room, 1)), MAX_ROUNDS)):
        yield f"{name}-{number + 1}" if number else name, number * room


def nearest_power_of_two(number: float) -> float:
    return float(2.0 ** round(math.log2(abs(number))))


class ProbeInputs:
    """One call on its typical values. `specs` are its arguments as the variation has them, defaults filled in."""

    def __init__(self, call: Call, specs: dict[str, Any], outputs: Sequence[Tensor | None], key: str) -> None:
        self.call, self.specs, self.key = call, specs, key
        self.record, self.kind = call.record, call.record.kind_for(call.args)
        self.output = next((it for it in outputs if it is not None), torch.empty(0))

    @cached_property
    def operands(self) -> list[ProbeOperand]:
        """The tensors that the op reads."""
        found = []
        for name, given in self.specs.items():
            parameter = self.call.schema.parameters[name]
            if parameter.keyword_only and parameter.mutated:
                continue
            for place, spec in enumerate(given if isinstance(given, list) else [given]):
                if isinstance(spec, TensorSpec) and spec.numel:
                    typical = self.call.args[name][place] if isinstance(given, list) else self.call.args[name]
                    rule = self.record.suitable_values(name, place, spec, self.specs)
                    found.append(ProbeOperand(name, place, spec, typical, rule))
        return found

    @property
    def is_written_out(self) -> bool:
        """A range for one operand leaves the others free. Chosen values are chosen for the whole call."""
        given = [it.spec.values for it in self.operands if it.is_float]
        return any(it and (all(given) or it.kind not in ("uniform", "normal")) for it in given)

    @property
    def floats(self) -> list[ProbeOperand]:
        return [it for it in self.operands if it.is_float and it.is_free]

    @property
    def linear(self) -> list[ProbeOperand]:
        """Scaling these together scales the result."""
        return [it for it in self.floats if it.name in (self.record.linear or _GRADIENTS)]

    @property
    def has_block_floats(self) -> bool:
        return any(it.spec.dtype.endswith("_b") for it in self.operands)

    @property
    def source(self) -> ProbeOperand | None:
        """The operand that is reduced, searched or normalised, if it may hold any values."""
        found = self.named(self.record.source) if self.record.source else next(iter(self.operands), None)
        return found if found and found.is_free else None

    def named(self, name: str | None) -> ProbeOperand | None:
        return next((it for it in self.operands if it.name == name), None)

    @property
    def scalars(self) -> dict[str, float]:
        return {
            name: value
            for name, value in self.call.args.items()
            if type(value) in (int, float) and math.isfinite(value)
        }

    def filled(self, probe: Probe) -> Call | None:
        """The call on the probe's values."""
        made = probe.fill(SeededRandom(f"{self.key}/{probe.name}"))
        tensors = {it: values for it, values in made.items() if not (it.is_float and it.spec.values)}
        args = {name: list(it) if isinstance(it, list) else it for name, it in self.call.args.items()}
        for operand, values in tensors.items():
            held = values.long() % (limit + 1) if (limit := operand.unsigned_limit) else values
            tensor = stored(operand.spec, held.reshape(operand.shape))
            if isinstance(args[operand.name], list):
                args[operand.name][operand.place] = tensor
            else:
                args[operand.name] = tensor
        return with_related(Call(self.call.schema, args), self.specs) if tensors else None

"""The rungs that a new chip or build climbs, from opening the device to a convolution."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from opvary.reports import wording
from opvary.result import FAILING, Result
from opvary.runner.device import DeviceLost
from opvary.runner.runner import DEVICE_LOST, Runner
from opvary.runner.trial import Trial
from opvary.search.cases import case, convolution, softmax, tensor
from opvary.search.patterns import pattern_of
from opvary.search.signature import UNNAMED
from opvary.variation import Values, Variation

OPEN = "open the device"


@dataclass(frozen=True)
class Rung:
    name: str
    needs: tuple[str, ...]
    cases: list[Variation]


@dataclass
class Step:
    """`state` is ok, broken, skipped (it needs a broken rung), or untested (none of its cases could run)."""

    rung: str
    state: str
    notes: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)


def _round_trips(dtype: str, layouts: tuple[str, ...] = ("row_major", "tile")) -> Rung:
    """`alias` runs no device op: its tensor only goes to the device and comes back."""
    shapes = ((32, 32), (2, 40, 70))
    cases = [case("alias", self=tensor(*shape, dtype=dtype, layout=it)) for it in layouts for shape in shapes]
    return Rung(f"{dtype} round trips", (OPEN,), cases)


def rungs() -> list[Rung]:
    """Each needs only what its own cases use, so that one fault hides as little as it can."""
    ragged, tile, base = tensor(40, 70), tensor(32, 32), ("bfloat16 round trips",)
    wide, whole = tensor(40, 70, dtype="float32"), tensor(1, 32, dtype="int32")
    negative = tensor(5, 33, values=Values("uniform", (-2, -1)))
    memories = [case("alias", self=tensor(128, 128, memory=it)) for it in ("l1", "height_sharded")]
    movement = [
        case("clone", self=ragged),
        case("transpose.int", self=ragged, dim0=0, dim1=1),
        case("permute", self=tensor(2, 32, 64), dims=[0, 2, 1]),
        case("view", self=ragged, size=[70, 40]),
        case("slice.Tensor", self=tensor(64, 64), dim=1, start=32, end=64),
        case("cat", tensors=[tile, tile], dim=1),
    ]
    elementwise = [
        *(case(op, self=it) for op in ("relu", "exp") for it in (tile, ragged)),
        *(case(op, self=it, other=it) for op in ("add.Tensor", "mul.Tensor") for it in (tile, ragged)),
    ]
    reductions = [
        *(case(op, self=ragged, dim=[-1]) for op in ("sum.dim_IntList", "mean.dim")),
        case("amax", self=negative, dim=[-1]),
    ]
    products = [
        case("mm", self=tensor(40, 100), mat2=tensor(100, 70)),
        case("mm", self=tensor(32, 2048), mat2=tensor(2048, 32)),
    ]
    return [
        *map(_round_trips, ("bfloat16", "float32", "int32", "uint8")),
        _round_trips("bfloat8_b", ("tile",)),
        Rung("L1 and sharded round trips", base, memories),
        Rung("data movement", base, movement),
        Rung("elementwise", base, elementwise),
        Rung(
            "elementwise in float32",
            ("elementwise", "float32 round trips"),
            [case("add.Tensor", self=wide, other=wide)],
        ),
        Rung(
            "elementwise in int32",
            ("elementwise", "int32 round trips"),
            [case("add.Tensor", self=whole, other=whole)],
        ),
        Rung("reductions", base, reductions),
        Rung("softmax", ("elementwise", "reductions"), [softmax(tensor(1, 1, 1, 64))]),
        Rung("products", base, products),
        Rung("convolution", ("data movement", "products"), [convolution(tensor(1, 32, 8, 8), 32, 3)]),
    ]


def climb(runner: Runner, *, keep_going: bool, on_result: Callable[[Result], None]) -> Iterator[Step]:
    """A step for every rung, in order."""
    try:
        runner.device.open()
    except DeviceLost as error:
        step = Step(OPEN, "broken", [str(error)])
    else:
        step = Step(OPEN, "ok")
    yield step
    blockers = {OPEN: OPEN} if step.state == "broken" else {}  # by rung: the broken one that it waits for
    for rung in rungs():
        needed = next((blockers[name] for name in rung.needs if name in blockers), None)
        if needed:
            blockers[rung.name] = needed
            yield Step(rung.name, "skipped", [f"it needs: {needed}"])
        elif blockers and not keep_going:
            yield Step(rung.name, "skipped")
        else:
            yield (step := _tried(rung, runner, on_result))
            if step.state == "broken":
                blockers[rung.name] = rung.name


def _tried(rung: Rung, runner: Runner, on_result: Callable[[Result], None]) -> Step:
    step = Step(rung.name, "untested")
    for variation in rung.cases:
        trial = runner.run(variation)
        result = trial.result
        on_result(result)
        step.results.append(result)
        is_fine = result.outcome in ("pass", "accepted")
        if not is_fine:
            step.notes.append(_described(trial))
        if (
            result.outcome in FAILING
            or DEVICE_LOST in result.message
            or (runner.options.strict and not is_fine)
        ):
            step.state = "broken"
        elif step.state == "untested" and (is_fine or result.outcome == "imprecise"):
            step.state = "ok"
        if result.outcome in ("crash", "hang"):  # each more would cost a timeout or a reset
            break
    return step


def _described(trial: Trial) -> str:
    result, pattern = trial.result, pattern_of(trial)
    named = f" ({pattern.name}: {pattern.detail})" if pattern and pattern.name != UNNAMED else ""
    return f"{result.op}({wording.arguments_text(result)}) is {result.outcome}{named}: {result.message}"

"""Which of the ops that someone needs are covered: by kernels, by another list, or by a run."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opvary.data.result import FAILING, RIGHT, Result
from opvary.data.store import Run
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import Variation
from opvary.groups import group_by
from opvary.inputs.build import on_device_dtypes
from opvary.interop.importing import calls_by_op
from opvary.interop.op_list import OpList
from opvary.interop.op_names import is_tensor_op, kernel_key, spellings
from opvary.ops import functional_form

# `error` is opvary's fault and the other skips say nothing of the kernel, so they count neither way.
_AGAINST = (FAILING - {"error"}) | {"fallback"}


@dataclass(frozen=True)
class Need:
    op: str
    weight: int
    tensor_op: bool
    missing: str | None  # why it is not covered
    decomposed: bool = False


@dataclass(frozen=True)
class Coverage:
    listed: OpList
    against: str  # kernels, list or run
    needs: list[Need]  # those that the percentages count, the heaviest first
    apart: list[Need]  # not tensor ops
    variations: dict[str, int] | None = None  # how many are needed, and how many of those a run got right
    predicted: bool = False
    quick: bool = False

    @property
    def covered(self) -> list[Need]:
        return [need for need in self.needs if need.missing is None]

    @property
    def missing(self) -> list[Need]:
        return [need for need in self.needs if need.missing is not None]

    def _name(self, need: Need) -> str:
        return self.listed.written.get(need.op, need.op)

    def to_json(self) -> dict[str, Any]:
        weight, covered_weight = (sum(need.weight for need in needs) for needs in (self.needs, self.covered))
        return {
            "needed": len(self.needs),
            "covered": len(self.covered),
            "coverage": _percent(len(self.covered), len(self.needs)),
            "weighted_coverage": _percent(covered_weight, weight),
            "weighted_by": self.listed.unit,
            "needed_weight": weight,
            "covered_weight": covered_weight,
            "format": self.listed.kind,
            "listed": len(self.listed.weights),
            "against": self.against,
            "predicted": self.predicted,
            "quick": self.quick,
            "variations": self.variations,
            "missing": [{"op": self._name(n), "weight": n.weight, "reason": n.missing} for n in self.missing],
            "covered_ops": [self._name(need) for need in self.covered],
            "decomposed": [self._name(need) for need in self.covered if need.decomposed],
            "not_tensor_ops": [self._name(need) for need in self.apart],
        }


def _percent(part: int, whole: int) -> float | None:
    """Two places, as in mobile's report; but only all is 100."""
    if not whole:
        return None
    return 100.0 if part == whole else min(round(100 * part / whole, 2), 99.99)


def as_list(found: OpList | list[Variation]) -> OpList:
    return found if isinstance(found, OpList) else OpList("variations", calls_by_op(found), "calls")


def by_name(listed: OpList, have: OpList) -> Coverage:
    """As mobile's report counts: exact names, overload and all, with nothing left out."""
    offered = have.weights if have.offered is None else have.offered
    needs = _ranked(
        Need(op, weight, is_tensor_op(op), None if op in offered else "not in the other list")
        for op, weight in listed.weights.items()
    )
    return Coverage(listed, "list", needs, [need for need in needs if not need.tensor_op])


def by_kernels(listed: OpList, kernels: Mapping[str, bool]) -> Coverage:
    """`kernels` maps each overload that has one to whether it is decomposed."""
    decomposed: dict[str, bool] = {}
    for op, is_decomposed in kernels.items():
        decomposed[functional_form(op)] = decomposed.get(functional_form(op), True) and is_decomposed

    def judge(need: Need, forms: list[str]) -> Need:
        served = [decomposed[form] for form in forms if form in decomposed]
        return replace(need, decomposed=all(served)) if served else replace(need, missing="no kernel")

    return _across_spellings(listed, "kernels", judge)


def by_run(listed: OpList, run: Run, variations: Collection[Variation] = ()) -> Coverage:
    """An op is covered if a case of it was right and none failed."""
    by_op = group_by(run.results, lambda result: functional_form(result.op))

    def judge(need: Need, forms: list[str]) -> Need:
        results = [result for form in forms for result in by_op.get(form, [])]
        keys = listed.kernel_keys.get(need.op, [])
        missing = _why_not_right(results) or _untried_keys(keys, results, run)
        return replace(need, missing=missing, decomposed=all(result.decomposed for result in results))

    right = {result.id for result in run.results if result.outcome in RIGHT}
    counts = {"needed": len(variations), "right": sum(variation.id in right for variation in variations)}
    coverage = _across_spellings(listed, "run", judge)
    predicted, quick = run.info.target == "model", bool(run.info.options.get("quick"))
    return replace(coverage, variations=counts if variations else None, predicted=predicted, quick=quick)


def _across_spellings(listed: OpList, against: str, judge: Callable[[Need, list[str]], Need]) -> Coverage:
    needs, apart = [], []
    for op, weight in listed.weights.items():
        forms = spellings(op, op in listed.any_overload)
        if any(map(is_tensor_op, forms)):
            needs.append(judge(Need(op, weight, True, None), forms))
        else:
            apart.append(Need(op, weight, False, None))
    return Coverage(listed, against, _ranked(needs), _ranked(apart))


def _ranked(needs: Iterable[Need]) -> list[Need]:
    return sorted(needs, key=lambda need: (-need.weight, need.op))


def _why_not_right(results: list[Result]) -> str | None:
    outcomes = Counter(result.outcome for result in results)
    if not results:
        return "not in the run"
    if outcomes.keys() & RIGHT and not outcomes.keys() & _AGAINST:
        return None
    others = ", ".join(
        f"{count} {outcome}" for outcome, count in outcomes.most_common() if outcome not in RIGHT
    )
    return f"{others}, of {len(results)}"


def as_run(result: Result, run: Run) -> Variation:
    """The result's variation, in the dtypes that the run gave it."""
    variation, dtype = result.variation(), run.info.options.get("dtype")
    try:
        return variation if variation.incomplete else on_device_dtypes(variation, dtype)
    except (InvalidVariation, KeyError):  # an op that this torch lacks, or defines otherwise
        return variation


def _untried_keys(keys: list[str], results: list[Result], run: Run) -> str | None:
    right = (result for result in results if result.outcome in RIGHT)
    while keys and (result := next(right, None)) is not None:
        if tried := kernel_key(as_run(result, run)):
            keys = [key for key in keys if not tried.serves(key)]
    return f"no right case has the dtypes and dim orders {' or '.join(keys)}" if keys else None

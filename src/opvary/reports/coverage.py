"""Which of the ops that someone needs are covered: by kernels, by another list, or by a run."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opvary.data.result import FAILING, RIGHT, Result
from opvary.data.store import Run
from opvary.data.tensor import InvalidVariation
from opvary.data.variation import TTNN, Variation, namespace_of
from opvary.groups import group_by
from opvary.inputs.build import on_device_dtypes
from opvary.interop.importing import calls_by_op
from opvary.interop.op_list import OpList
from opvary.interop.op_names import is_tensor_op, kernel_key, serving_overloads
from opvary.ops import functional_form

# `error` is opvary's fault and the other skips say nothing of the kernel, so they count neither way.
_NOT_COVERING = (FAILING - {"error"}) | {"fallback"}


@dataclass(frozen=True)
class Need:
    """An op that is needed, with its weight, such as its number of calls, and whether it is covered."""

    op: str
    weight: int
    tensor_op: bool
    missing: str | None  # why it is not covered
    decomposed: bool = False


@dataclass(frozen=True)
class Coverage:
    """How much of a list of needed ops is covered."""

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
        """Return the op's name as the user's list wrote it."""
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
            "missing": [
                {"op": self._name(need), "weight": need.weight, "reason": need.missing}
                for need in self.missing
            ],
            "covered_ops": [self._name(need) for need in self.covered],
            "decomposed": [self._name(need) for need in self.covered if need.decomposed],
            "not_tensor_ops": [self._name(need) for need in self.apart],
        }


def _percent(part: int, whole: int) -> float | None:
    """Return a percentage to two places, as PyTorch mobile's report does, but never rounded up to 100."""
    if not whole:
        return None
    return 100.0 if part == whole else min(round(100 * part / whole, 2), 99.99)


def as_list(needed: OpList | list[Variation]) -> OpList:
    """Return an op list as it is, or the ops of some variations weighted by their calls."""
    return needed if isinstance(needed, OpList) else OpList("variations", calls_by_op(needed), "calls")


def by_name(listed: OpList, have: OpList) -> Coverage:
    """Compute coverage by another list as PyTorch mobile does: by exact overload name, counting every op."""
    offered = have.weights if have.offered is None else have.offered
    needs = _heaviest_first(
        Need(op, weight, is_tensor_op(op), None if op in offered else "not in the other list")
        for op, weight in listed.weights.items()
    )
    return Coverage(listed, "list", needs, [need for need in needs if not need.tensor_op])


def by_kernels(listed: OpList, kernels: Mapping[str, bool]) -> Coverage:
    """Compute coverage by kernels. `kernels` maps each overload that has one to whether it is decomposed."""
    decomposed: dict[str, bool] = {}
    for op, is_decomposed in kernels.items():
        decomposed[functional_form(op)] = decomposed.get(functional_form(op), True) and is_decomposed

    def assess(need: Need, forms: list[str]) -> Need:
        if namespace_of(need.op) == TTNN:  # it is called directly
            return need
        served = [decomposed[form] for form in forms if form in decomposed]
        return replace(need, decomposed=all(served)) if served else replace(need, missing="no kernel")

    return _coverage_of_variants(listed, "kernels", assess)


def by_run(listed: OpList, run: Run, variations: Collection[Variation] = ()) -> Coverage:
    """Compute coverage by a run. An op is covered if one of its cases was right and none failed."""
    by_op = group_by(run.results, lambda result: functional_form(result.op))

    def assess(need: Need, forms: list[str]) -> Need:
        results = [result for form in forms for result in by_op.get(form, [])]
        keys = listed.kernel_keys.get(need.op, [])
        missing = _why_not_covered(results) or _untried_keys(keys, results, run)
        return replace(need, missing=missing, decomposed=all(result.decomposed for result in results))

    right = {result.id for result in run.results if result.outcome in RIGHT}
    counts = {"needed": len(variations), "right": sum(variation.id in right for variation in variations)}
    coverage = _coverage_of_variants(listed, "run", assess)
    predicted, quick = run.info.target == "model", bool(run.info.options.get("quick"))
    return replace(coverage, variations=counts if variations else None, predicted=predicted, quick=quick)


def _coverage_of_variants(
    listed: OpList, against: str, assess: Callable[[Need, list[str]], Need]
) -> Coverage:
    """Compute coverage by calling `assess` with each tensor op and the names of its variants."""
    needs, apart = [], []
    for op, weight in listed.weights.items():
        forms = serving_overloads(op, op in listed.any_overload)
        if any(map(is_tensor_op, forms)):
            needs.append(assess(Need(op, weight, True, None), forms))
        else:
            apart.append(Need(op, weight, False, None))
    return Coverage(listed, against, _heaviest_first(needs), _heaviest_first(apart))


def _heaviest_first(needs: Iterable[Need]) -> list[Need]:
    return sorted(needs, key=lambda need: (-need.weight, need.op))


def _why_not_covered(results: list[Result]) -> str | None:
    """Return why these results do not cover their op, or None if they do."""
    outcomes = Counter(result.outcome for result in results)
    if not results:
        return "not in the run"
    if outcomes.keys() & RIGHT and not outcomes.keys() & _NOT_COVERING:
        return None
    others = ", ".join(
        f"{count} {outcome}" for outcome, count in outcomes.most_common() if outcome not in RIGHT
    )
    return f"{others}, of {len(results)}"


def variation_as_run(result: Result, run: Run) -> Variation:
    """Return the result's variation with the dtypes that the run gave it."""
    variation, dtype = result.variation(), run.info.options.get("dtype")
    try:
        return variation if variation.incomplete else on_device_dtypes(variation, dtype)
    except (InvalidVariation, KeyError):  # an op that this torch lacks, or defines otherwise
        return variation


def _untried_keys(keys: list[str], results: list[Result], run: Run) -> str | None:
    """Return a message that names the ExecuTorch kernel keys that no right case covers, if any."""
    right = (result for result in results if result.outcome in RIGHT)
    while keys and (result := next(right, None)) is not None:
        if tried := kernel_key(variation_as_run(result, run)):
            keys = [key for key in keys if not tried.serves(key)]
    return f"no right case has the dtypes and dim orders {' or '.join(keys)}" if keys else None

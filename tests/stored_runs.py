"""Runs made by hand, for the tests of whatever works on stored runs."""

from itertools import product

from opvary.data.result import Result
from opvary.data.store import Run, RunInfo, RunWriter
from opvary.data.tensor import TensorSpec
from opvary.data.variation import Variation

VERSIONS = {"opvary": "0.1.0", "torch": "2.14.0", "ttnn": "0.76.0"}


def case(number, outcome="pass", message="", *, op="aten.relu.default", models=("net",), **fields):
    """Return a result for the variation that `number` and `op` identify."""
    variation = Variation(
        op,
        {"self": TensorSpec((number, 32), "bfloat16")},
        models=dict.fromkeys(models, 1),
        baseline=fields.pop("baseline", {}),
    )
    if outcome in ("pass", "imprecise", "wrong"):
        fields = {"pcc": 0.99999, "gain": 1.0, "rel_l2": 0.002, "input_digest": "in", **fields}
    if outcome in ("pass", "imprecise", "wrong", "accepted"):
        fields = {"device_ops": ["Unary"], **fields}
    return Result.of(variation, fields.pop("target", "sim"), outcome, message, **fields)


def grid(outcome_at, **axes):
    """Return the results of a sweep. `outcome_at` gives the outcome and the error at each point."""
    results = []
    for number, pairs in enumerate(product(*map(enumerate, axes.values()))):
        place, values = zip(*pairs, strict=True)
        at = dict(zip(axes, values, strict=True))
        outcome, error = outcome_at(*values)
        source = {"point": {"grid": "the op", "at": at, "place": list(place)}}
        results.append(case(number, outcome).changed(rel_l2=error, source=source))
    return results


def run_of(results, target="sim", **info):
    info = {"chip": "blackhole", "versions": VERSIONS, "finished": True, "planned": len(results), **info}
    return Run(RunInfo(target=target, **info), [result.changed(target=target) for result in results])


def stored(folder, results, target="sim", **info):
    """Write a run, and return its folder as a command-line argument."""
    run = run_of(results, target, **info)
    writer = RunWriter(folder, run.info)
    for result in run.results:
        writer.append(result)
    writer.close()
    return str(folder)

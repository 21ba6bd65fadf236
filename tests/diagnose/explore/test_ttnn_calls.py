"""The search from a ttnn call."""

from itertools import islice

import pytest
from harness import tensor

from opvary.data.variation import Variation, tensors_in
from opvary.diagnose.explore.explorer import explore
from opvary.diagnose.explore.schedule import Schedule
from opvary.diagnose.explore.seeds import seeds_for
from opvary.errors import UserError
from opvary.inputs.mutator import call_mutations
from opvary.ops import canonical
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

X = tensor(64, 128)


def ttnn_call(op, **args):
    return canonical(Variation.from_json({"op": f"ttnn.{op}", "args": args}))


ADD = ttnn_call("add", input_tensor_a=X, input_tensor_b=X)
MATMUL = ttnn_call("matmul", input_tensor_a=X, input_tensor_b=tensor(128, 64))


def forms_of(seed):
    """Yield the scheduled variations, as if ttnn accepted every one and got it right."""
    schedule = Schedule([seed], 0, settings=False)
    for form in schedule.forms():
        if not form.case.mutations:
            schedule.working.append(form.case.base)
        if variation := form.case.variation:
            schedule.sound.add(variation.id)
            yield variation


def test_each_dtype_and_layout_comes_early_and_with_a_narrow_shape():
    early = [next(tensors_in(case.args)) for case in islice(forms_of(ttnn_call("rsqrt", input_tensor=X)), 16)]
    assert {spec.dtype for spec in early} == {"bfloat16", "float32", "bfloat8_b", "bfloat4_b"}
    assert any(spec.layout == "row_major" for spec in early)
    assert any(spec.dtype == "bfloat8_b" and spec.shape[-1] < 16 for spec in early)


@pytest.mark.parametrize(
    ("seed", "kind", "argument"),
    [
        (ADD, "shards", "input_tensor_a"),
        (ADD, "output", "output_tensor"),
        (ADD, "activation", "activations"),
        (MATMUL, "grid", "core_grid"),
        (MATMUL, "activation", "activation"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_what_only_ttnn_has_is_varied(seed, kind, argument):
    edited = [mutation.apply(seed) for mutation in call_mutations(seed)[kind]]
    assert any(case and case.args.get(argument) != seed.args.get(argument) for case in edited)


def test_a_sound_call_shows_only_known_kinds():
    with Runner(RunOptions(target="model")) as runner:
        exploration = explore(runner, [ADD], 3600, cases=30)
    assert [finding.title for finding in exploration.findings if not finding.is_known] == []
    assert exploration.outcomes["pass"] and exploration.varied["dtype"] and not exploration.outcomes["error"]


def test_an_op_with_no_reference_is_refused():
    with pytest.raises(UserError, match="no reference"):
        seeds_for("ttnn.moe")

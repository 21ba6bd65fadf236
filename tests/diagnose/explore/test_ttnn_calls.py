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


def native(op, **args):
    return canonical(Variation.from_json({"op": f"ttnn.{op}", "args": args}))


ADD = native("add", input_tensor_a=X, input_tensor_b=X)
MATMUL = native("matmul", input_tensor_a=X, input_tensor_b=tensor(128, 64))


def forms_of(seed):
    """As if ttnn took every form and got it right."""
    schedule = Schedule([seed], 0, settings=False)
    for form in schedule.forms():
        if not form.case.mutations:
            schedule.working.append(form.case.base)
        if variation := form.case.variation:
            schedule.sound.add(variation.id)
            yield variation


def test_each_dtype_and_layout_comes_early_and_with_a_narrow_shape():
    early = [next(tensors_in(it.args)) for it in islice(forms_of(native("rsqrt", input_tensor=X)), 16)]
    assert {it.dtype for it in early} == {"bfloat16", "float32", "bfloat8_b", "bfloat4_b"}
    assert any(it.layout == "row_major" for it in early)
    assert any(it.dtype == "bfloat8_b" and it.shape[-1] < 16 for it in early)


@pytest.mark.parametrize(
    ("seed", "kind", "argument"),
    [
        (ADD, "shards", "input_tensor_a"),
        (ADD, "output", "output_tensor"),
        (ADD, "activation", "activations"),
        (MATMUL, "grid", "core_grid"),
        (MATMUL, "activation", "activation"),
    ],
    ids=lambda it: getattr(it, "name", it),
)
def test_what_only_ttnn_has_is_varied(seed, kind, argument):
    edited = [it.apply(seed) for it in call_mutations(seed)[kind]]
    assert any(it and it.args.get(argument) != seed.args.get(argument) for it in edited)


def test_a_sound_call_shows_only_known_kinds():
    with Runner(RunOptions(target="model")) as runner:
        done = explore(runner, [ADD], 3600, cases=30)
    assert [it.title for it in done.findings if not it.is_known] == []
    assert done.outcomes["pass"] and done.varied["dtype"] and not done.outcomes["error"]


def test_an_op_with_no_reference_is_refused():
    with pytest.raises(UserError, match="no reference"):
        seeds_for("ttnn.moreh_adam")

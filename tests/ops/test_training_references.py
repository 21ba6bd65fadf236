"""The references of ttnn's training ops agree with torch's own gradients and optimizers."""

import pytest
import torch
from torch.nn import functional
from ttnn_calls import CALLS, G, X, t

from opvary.data.variation import Variation
from opvary.inputs.build import build
from opvary.ops import Unjudged, canonical, record_of
from opvary.ops.call import judged_outputs


def built(op, **args):
    """Return a call with these arguments, or else the op's last sample, with float64 tensors."""
    name = f"ttnn.{op}"
    raw = {"op": name, "args": args} if args else [entry for entry in CALLS if entry["op"] == name][-1]
    call = build(canonical(Variation.from_json(raw)))
    return call.with_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)


def assert_close(outputs, expected, tolerance=1e-9):
    for output, value in zip(outputs, expected, strict=True):
        assert (output - value.reshape(output.shape)).norm() <= tolerance * value.norm()


def test_the_gradient_of_a_repeat_sums_whole_copies():
    call = built("repeat_bw", **{G: t(1, 6, 4, 4), X: t(1, 2, 4, 4)}, shape=[1, 3, 1, 1])
    (gradient,) = call.outputs()
    assert torch.equal(gradient, call.args[G].unflatten(1, (3, 2)).sum(1))


def test_a_gradient_is_computed_where_the_program_has_turned_autograd_off():
    with torch.inference_mode():
        call = built("sin_bw")
        assert_close(call.outputs(), [call.args[G] * call.args[X].cos()])


def test_the_gradient_of_a_clamp_passes_at_its_limits_with_any_torch():
    call = built("clamp_bw", **{G: t(4, values={"fill": 1}), X: t(4)}, min=-1.0, max=2.0)
    call.args[X] = torch.tensor([-1.5, -1, 2, 2.5])
    assert call.outputs()[0].tolist() == [0, 1, 1, 0]


def test_an_incoming_gradient_of_another_shape_is_unjudged():
    with pytest.raises(Unjudged, match=G):
        built("sin_bw", **{G: t(4, 8), X: t(4, 4)}).outputs()


def test_a_preallocated_second_gradient_is_judged_first():
    call = built("mul_bw", **dict.fromkeys((G, X, "other_tensor", "other_grad"), t(4, 4)))
    assert_close(call.outputs(), [call.args[G] * call.args[name] for name in (X, "other_tensor")])
    first, second, given = torch.zeros(3)
    outputs = judged_outputs(record_of("ttnn.mul_bw"), {"other_grad": given}, [first, second])
    assert list(map(id, outputs)) == [id(given), id(first)]


@pytest.mark.parametrize(("op", "optimizer"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW)])
def test_an_adam_step_is_torchs(op, optimizer):
    call = built(f"moreh_{op}")
    call.args["weight_decay"] = 0.5
    args, moments = call.args, ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    parameter = args["param_in"].clone()
    parameter.grad = args["grad"]
    stepper = optimizer([parameter], args["lr"], (args["beta1"], args["beta2"]), args["eps"], 0.5, True)
    state = {name: args[f"{name}_in"].clone() for name in moments}
    stepper.state[parameter] = state | {"step": torch.tensor(args["step"] - 1.0)}
    stepper.step()
    assert_close(call.outputs(), [parameter, *state.values()])


@pytest.mark.parametrize(
    ("op", "forward"),
    [
        ("layer_norm", lambda x, gamma, beta: functional.layer_norm(x, [40], gamma, beta)),
        ("group_norm", lambda x, gamma, beta: functional.group_norm(x, 2, gamma, beta)),
    ],
)
def test_a_norms_gradients_are_autograds(op, forward):
    call = built(f"moreh_{op}_backward")
    gamma = call.args["gamma"].flatten()
    leaves = [tensor.clone().requires_grad_() for tensor in (call.args["input"], gamma, gamma)]
    expected = torch.autograd.grad(forward(*leaves), leaves, call.args["output_grad"])
    assert_close(call.outputs(), expected, tolerance=0.01)  # the saved statistics are rounded to bfloat16


@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm"])
def test_the_two_steps_of_a_split_norm_normalise_the_whole_row(norm):
    first, second = built(f"{norm}_pre_all_gather"), built(f"{norm}_post_all_gather")
    parts = [first.args[X], first.args[X] * 3 + 1]
    sums = []
    for part in parts:
        first.args[X] = part
        sums += first.outputs()
    second.args.update({X: parts[0], "stats": torch.cat(sums, -1), "weight": None, "bias": None})
    whole = getattr(functional, norm)(torch.cat(parts, -1), [128], eps=1e-12)
    assert_close(second.outputs(), [whole[..., :64]])

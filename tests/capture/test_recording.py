import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import opvary
from opvary.capture.shape_only import is_shape_only, weightless
from opvary.data.tensor import TensorSpec, Values
from opvary.data.variation import tensors_in
from opvary.errors import UserError
from opvary.inputs.build import build
from opvary.inputs.variation_file import read_variation_file


@torch.library.custom_op("capture_test::pick", mutates_args=())
def pick(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return table[rows]


def captured(code, *args, **options):
    with opvary.capture(**options) as capture:
        code(*args)
    return capture.variations


def only(variations, name):
    (found,) = [variation for variation in variations if variation.name == name]
    return found


def small_net():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.ReLU(True), nn.Flatten(), nn.Linear(144, 5)
    )


def test_a_call_keeps_its_shapes_scalars_count_and_modules():
    variations = captured(small_net().eval(), torch.randn(1, 3, 8, 8))
    convolution = only(variations, "convolution")
    assert convolution.args["weight"].shape == (4, 3, 3, 3)
    assert convolution.args["weight"].dtype == "bfloat16"
    assert convolution.args["stride"] == [1, 1]
    assert (only(variations, "relu_").calls, only(variations, "relu_").modules) == (2, {"2": 1, "3": 1})
    assert only(variations, "addmm").args["mat2"].stride == (1, 144)


def test_backward_ops_are_credited_to_the_module_of_the_forward_op():
    net = small_net()
    del net[3]
    variations = captured(lambda x: net(x).sum().backward(), torch.randn(2, 3, 8, 8))
    assert only(variations, "convolution_backward").modules == {"0": 1}
    assert only(variations, "native_batch_norm_backward").modules == {"1": 1}


def test_the_models_result_is_unchanged():
    net, image = small_net().eval(), torch.randn(1, 3, 8, 8)
    for decompose in (False, True):
        with opvary.capture(decompose=decompose):
            recorded = net(image)
        assert torch.equal(recorded, net(image))


def test_inference_mode_gives_the_same_ops():
    net, image = small_net().eval(), torch.randn(1, 3, 8, 8)
    plain, inferred = (captured(mode()(net.forward), image) for mode in (torch.no_grad, torch.inference_mode))
    assert {variation.id for variation in plain} == {variation.id for variation in inferred}


def test_ranges_that_were_seen_stay_out_of_the_id():
    table = torch.linspace(-2, 3, 40).view(10, 4)
    low, high = (
        only(captured(functional.embedding, torch.tensor(i), table), "embedding") for i in ([1, 2], [5, 8])
    )
    assert low.id == high.id
    assert high.args["indices"].values == Values("uniform", (0, 10))
    assert high.args["indices"].observed == Values("uniform", (4, 9))
    assert high.args["weight"].observed == Values("uniform", (-2, 3))


def test_a_mask_keeps_its_share_of_true_elements():
    variation = only(captured(torch.masked_fill, torch.ones(8), torch.arange(8) < 2, 0.0), "masked_fill")
    assert variation.args["mask"].observed == Values("choice", (0, 0, 0, 1))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_scalar_beyond_the_dtype_is_clamped_and_marked(dtype):
    arguments = torch.ones(4), torch.ones(4, dtype=torch.bool)
    finite = only(captured(torch.masked_fill, *arguments, torch.finfo().min, dtype=dtype), "masked_fill")
    assert finite.args["value"] == torch.finfo(getattr(torch, dtype)).min
    assert "clamped" in finite.notes[0]
    build(finite).run()
    infinite = only(captured(torch.masked_fill, *arguments, -torch.inf, dtype=dtype), "masked_fill")
    assert (infinite.args["value"], infinite.notes) == ("-inf", ())


def test_keep_leaves_each_dtype():
    variation = only(captured(torch.add, torch.ones(2).half(), torch.ones(2).double(), dtype="keep"), "add")
    assert [tensor.dtype for tensor in tensors_in(variation.args)] == ["float16", "float64"]


MASK = torch.arange(12).view(3, 4) % 5 == 0
ROWS = torch.tensor([2, 0, 1])
AWKWARD = {
    "put by mask": lambda x: x.index_put((MASK,), torch.ones(3)),
    "put rows by mask": lambda x: x.index_put((ROWS > 0,), torch.ones(2, 4)),
    "mask and index": lambda x: x[ROWS > 0, ROWS[:2]],
    "masked_scatter": lambda x: x.masked_scatter(MASK, torch.ones(3)),
    "repeat_interleave": lambda x: x.repeat_interleave(ROWS + 1, 0, output_size=6),
    "embedding_bag": lambda x: functional.embedding_bag(ROWS, x, torch.tensor([0, 2])),
    "one_hot": lambda x: functional.one_hot(ROWS),
    "cross_entropy": lambda x: functional.cross_entropy(x, torch.tensor([1, -100, 3])),
    "unpool": lambda x: functional.max_unpool1d(*functional.max_pool1d(x, 2, return_indices=True), 2),
    "as_strided": lambda x: x[1:, :1].as_strided((2, 4), (4, 1)),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x)),
    "complex": lambda x: torch.view_as_complex(x.view(3, 2, 2)) * torch.polar(x[:, :2], x[:, 2:]),
    "linalg": lambda x: torch.linalg.inv(x[:, :3]),
    "cdist": lambda x: torch.cdist(x, x),
    "bit cast": lambda x: x.view(torch.int32),
    "full": lambda x: torch.full((2,), torch.finfo().max),
    "out": lambda x: torch.add(x, 1, out=torch.empty(3, 4)),
    "in-place view": lambda x: x.clone().unsqueeze_(0).transpose_(1, 2).sum(1),
    "multinomial": lambda x: x.softmax(1).multinomial(2),
    "lstm": lambda x: nn.LSTM(4, 2)(x)[0].sum().backward(),
    "encoder": lambda x: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()(x[None]),
    "poisson": lambda x: torch.poisson(x.abs()),
    "custom": lambda x: pick(x, ROWS),
}


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("name", AWKWARD)
def test_torch_accepts_every_variation(name, decompose):
    variations = captured(AWKWARD[name], torch.randn(3, 4), decompose=decompose)
    assert variations
    for variation in variations:
        assert not variation.incomplete
        for seed, observed in ((0, False), (1, False), (0, True)):
            build(variation, seed, observed=observed).run()


@pytest.mark.parametrize("name", AWKWARD)
def test_shape_only_tensors_give_the_same_variations_as_real_ones(name):
    real = captured(AWKWARD[name], torch.randn(3, 4))
    with weightless():
        tensor = torch.randn(3, 4)
        assert is_shape_only(tensor)
        with opvary.capture() as shape_only:
            AWKWARD[name](tensor)
    # Building a module inside the capture detaches each shape-only parameter once more.
    first, second = (
        {v.id: v.calls for v in found if v.name != "detach"} for found in (shape_only.variations, real)
    )
    assert first == second


def test_a_real_tensor_that_takes_shape_only_values_is_shape_only():
    with weightless():
        total = torch.zeros(4)
        part = total[:2]
        assert not is_shape_only(part)
        total += torch.randn(4)
        assert is_shape_only(part * 2)


def test_an_op_without_bfloat16_keeps_its_dtype_and_says_so():
    variation = only(captured(torch.fft.rfft, torch.randn(8)), "_fft_r2c")
    assert variation.args["self"].dtype == "float32"
    assert "does not take" in variation.notes[0]


def test_a_custom_op_carries_its_schema_and_index_range():
    variation = only(captured(pick, torch.ones(3, 4), ROWS), "pick")
    assert variation.schema.startswith("capture_test::pick(Tensor table, Tensor rows)")
    assert variation.args["rows"] == TensorSpec((3,), "int64", values=Values("uniform", (0, 3)))


def test_a_call_that_the_format_cannot_hold_is_kept_as_incomplete(tmp_path):
    sparse = torch.eye(3).to_sparse()
    with opvary.capture() as capture:
        torch.mm(sparse, torch.ones(3, 3))
        torch.ones(2) * 1j
    capture.save(tmp_path / "odd.json")
    variations = read_variation_file(tmp_path / "odd.json").variations
    assert "sparse" in only(variations, "mm").incomplete
    assert "complex" in only(variations, "mul").incomplete


def test_sizes_that_data_decides_are_thinned_and_no_call_is_lost():
    def code(x):
        for count in range(1, 41):
            x[x < count].sqrt()
            torch.ones(count).exp()

    variations = captured(code, torch.arange(50.0))
    roots = [variation for variation in variations if variation.name == "sqrt"]
    assert [variation.args["self"].shape for variation in roots] == [(1,), (21,), (40,)]
    assert sum(variation.calls for variation in roots) == 40
    assert sum(variation.name == "exp" for variation in variations) == 40


@pytest.mark.parametrize("train", [False, True])
def test_decomposition_leaves_only_core_ops(train):
    net = nn.Sequential(small_net(), nn.SiLU(True), nn.Hardswish()).train(train)
    variations = captured(torch.no_grad()(net.forward), torch.randn(2, 3, 8, 8), decompose=True)
    assert only(variations, "relu").calls == 2
    for variation in variations:
        _, name, overload = variation.op.split(".")
        assert torch.Tag.core in getattr(getattr(torch.ops.aten, name), overload).tags, variation.op


def test_a_failure_ends_the_recording_and_keeps_the_calls_before_it():
    with pytest.raises(RuntimeError), opvary.capture() as capture:
        nn.Linear(2, 2, device="meta")(torch.ones(3, 3).relu())
    torch.ones(2).exp()
    names = {variation.name for variation in capture.variations}
    assert "relu" in names and not names & {"addmm", "exp"}
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_long_loop_over_positions_is_thinned_and_a_short_one_is_not():
    for length, kept in ((32, 32), (33, 3)):
        rows = captured(lambda x: [x[row] for row in range(len(x))], torch.ones(length, 2))
        assert (len(rows), sum(row.calls for row in rows)) == (kept, length)


def test_cond_is_opened_and_other_higher_order_ops_are_kept_as_incomplete():
    x, hidden = torch.ones(2), torch.ops.higher_order
    assert [v.name for v in captured(hidden.cond, torch.tensor(False), torch.sin, torch.cos, (x,))] == ["cos"]
    loop = captured(hidden.while_loop, lambda x: x.sum() < 5, lambda x: (x * 2,), (x,), ())
    assert "higher-order" in only(loop, "while_loop").incomplete


def test_an_unknown_dtype_is_refused():
    with pytest.raises(UserError, match="choose from"):
        opvary.capture(dtype="int8")


def test_capture_can_be_called_in_any_import_order():
    code = "import sys, opvary; a = opvary.capture; import opvary.capture.options; from opvary import capture"
    check = (
        "assert callable(a) and callable(capture) and callable(opvary.capture) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", f"{code}; {check}"], check=True)


def test_no_token_of_a_prompt_is_stored(tmp_path):
    embedding = torch.nn.Embedding(32000, 2)
    with opvary.capture(output=tmp_path / "calls.json"):
        for tokens in ([[31337, 20011, 25000]], [[12345]]):
            embedding(torch.tensor(tokens).view(-1))
    text = (tmp_path / "calls.json").read_text()
    assert not [token for token in ("31337", "31338", "20011", "12345") if token in text]


def test_no_token_that_is_a_python_number_is_stored(tmp_path):
    table, cache = torch.ones(32000, 2, requires_grad=True), torch.ones(1, 2, 2048, 2)
    with opvary.capture(output=tmp_path / "calls.json") as captured:
        for token in (31337, 20011):
            ids = torch.full((1, 2), token)
            ids[0, 1] = token
            torch.where(ids == token, ids, token).masked_fill(ids != token, token).fill_(token)
            torch.nn.functional.pad(ids.new_full((2,), token), (0, 1), value=token)
            (table[token] + table[token : token + 1] + table.t()[None][..., token]).sum().backward()
            ids.float().neg()
        cache[:, :, 1234], cache[:, :, 77:1300], cache * 1001, table[31999], torch.full((1,), 10000.0)
    text = (tmp_path / "calls.json").read_text()
    assert not re.search(r"\b(3133|2001|3134)\d\b", text)
    assert all(re.search(rf"\b{kept}\b", text) for kept in (1234, 77, 1300, 1001, 31999, 10000, 16385))
    assert not any(variation.incomplete for variation in captured.variations)


def test_calls_on_other_threads_are_recorded_or_counted(tmp_path):
    x, go = torch.ones(2), threading.Event()
    earlier = threading.Thread(target=lambda: go.wait() and torch.nn.Tanh()(x))
    earlier.start()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with pytest.warns(UserWarning, match="not recorded: 1 call"), opvary.capture() as capture:
            pool.submit(torch.nn.ReLU(), x).result()
            started = threading.Thread(target=x.sin)
            started.start()
            go.set()
            started.join()
            earlier.join()
        pool.submit(x.cos).result()
    assert [(variation.name, variation.modules) for variation in capture.variations] == [
        ("relu", {"ReLU": 1}),
        ("sin", {}),
    ]

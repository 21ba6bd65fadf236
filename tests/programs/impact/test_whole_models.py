"""`opvary impact` without a goal."""

import runpy
from pathlib import Path

import pytest
import torch
from harness import needs, save_kernels

import opvary
from opvary.arithmetic.matmul import matmul
from opvary.arithmetic.rounding import round_half_away
from opvary.capture.seeding import seeded
from opvary.cli import main
from opvary.ops.table import default_compute
from opvary.programs.impact.measurement import random_projection

NETS = Path(__file__).with_name("nets.py")


def by_name(answer):
    return {item["name"]: item for item in answer["layers"]}


def test_each_op_is_fed_the_devices_own_outputs(impact):
    with seeded():
        model, x = runpy.run_path(NETS)["rectifier"]()

    def layer(values, weight):
        return round_half_away(
            matmul(values.bfloat16(), weight.T.bfloat16(), default_compute("mm", "bfloat16"))
        )

    with torch.no_grad():
        expected, got = model(x), layer(layer(x, model[0].weight).relu(), model[2].weight)
    status, answer = impact("rectifier")
    assert (status, answer["host_calls"], answer["verified"]) == (0, [], False)
    assert answer["rel_l2"] == pytest.approx(float((got - expected).norm() / expected.norm()), rel=1e-4)
    assert answer["layers"][-1]["accumulated"] == pytest.approx(answer["rel_l2"], rel=1e-4)
    assert 0 < answer["inputs"][0]["bfloat16"]["rel_l2"] < answer["rel_l2"]
    assert sum(item["share"] or 0 for item in answer["layers"]) == pytest.approx(1, abs=0.15)
    assert {item.outcome for item in opvary.load_run("run").results} == {"pass"}


def test_views_and_writes_keep_their_meaning(impact):
    status, answer = impact("aliasing")
    assert (status, answer["host_calls"], answer["rel_l2"]) == (0, [], 0)
    assert answer["inputs"][0]["bfloat16"]["rel_l2"] == 0


def test_a_wrong_write_through_a_view_reaches_the_output(impact, tmp_path):
    kernels = save_kernels(
        tmp_path / "kernels",
        """
        @kernel("aten.mul_.Tensor")
        def times(x, other):
            return ttnn.multiply(x, 3, output_tensor=x)
        """,
    )
    status, answer = impact("aliasing", "--kernels", kernels)
    assert (status, answer["first_failing"], answer["ranking"][:1]) == (1, "Aliasing:mul_", [])
    assert answer["rel_l2"] > 0.1


def test_a_planted_fault_is_traced_and_fails_by_itself(impact, tmp_path):
    kernels = save_kernels(
        tmp_path / "kernels",
        """
        @kernel("aten.tanh.default")
        def tanh(x):
            return ttnn.multiply(ttnn.tanh(x), ttnn.le(ttnn.abs(x), 20))
        """,
    )
    status, answer = impact("loud_middle", "--kernels", kernels)
    assert (status, answer["first_failing"], answer["ranking"][0]) == (1, "3:tanh", "3:tanh")
    assert "3:tanh (wrong)" in answer["summary"]
    layers = by_name(answer)
    assert [name for name, item in layers.items() if item["outcome"] != "pass"] == ["3:tanh"]
    assert layers["2:mul"]["accumulated"] < 0.02 < 0.5 < layers["3:tanh"]["accumulated"]

    Path("run/saved").rename("kept")
    saved = Path("kept", Path(layers["3:tanh"]["saved"]).name)
    assert sorted(item.suffix for item in saved.parent.iterdir()) == [".json", ".safetensors"]
    (result,) = opvary.run(saved, target="model", kernels=[kernels], no_retry=True).results
    assert (result.id, result.outcome) == (layers["3:tanh"]["id"], "wrong")
    assert result.rel_l2 == pytest.approx(layers["3:tanh"]["rel_l2"])


def test_a_call_on_the_host_is_listed(impact):
    status, answer = impact("inverting")
    assert [(item["layer"], item["outcome"]) for item in answer["host_calls"]] == [
        ("1:linalg_matrix_exp", "no_kernel")
    ]
    assert status == 0
    assert "not verified, since 1 call ran on the host" in answer["summary"]
    assert impact("inverting", "--strict")[0] == impact("only_on_host")[0] == 1


def test_features_have_no_top_class_and_random_values_are_named(impact):
    _, answer = impact("noisy_features")
    assert answer["top1_agrees"] is None
    assert answer["rel_l2"] < 0.01
    assert "Lambda:rand_like" in answer["caveats"][0]


def test_a_prompt_is_prefilled_and_decoded(impact, tmp_path):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = ["<b>", *(f"w{item}" for item in range(95))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({item: n for n, item in enumerate(words)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "tiny")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    with seeded():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, **sizes))
    model.save_pretrained(tmp_path / "tiny")
    greedy = torch.tensor([[0, 8, 3]])
    for _ in range(3):
        greedy = torch.cat([greedy, model(greedy).logits[:, -1:].argmax(-1)], 1)

    def first_input(*more):
        status, answer = impact("hf:./tiny", "--prompt", "<b> w7 w2", "--tokens=3", *more)
        assert (status, answer["host_calls"]) == (0, [])
        head = {item["phase"]: item["calls"] for item in answer["layers"] if item["name"] == "lm_head:mm"}
        assert head == {"prefill": 1, "decode": 2}
        return answer["inputs"][0]

    close, far = first_input("--dtype=float32"), first_input("--dtype=bfloat4_b")
    assert (close["first_different_token"], close["top"]["expected"]) == (None, greedy[0, 3])
    assert far["top"]["expected_name"] == words[greedy[0, 3 + far["first_different_token"]]]
    assert close["text"] == close["expected_text"] == " ".join(words[token] for token in greedy[0, 3:])
    assert far["text"].split()[far["first_different_token"]] == far["top"]["got_name"]
    assert 0 < 100 * close["divergence"] < far["divergence"]
    page = Path("run/impact.html").read_text()
    assert "&lt;b&gt; w7" in page
    assert f"token {far['first_different_token'] + 1} is " in page.partition("The generated tokens")[2]
    assert "<b> w7" not in page
    assert page.count("<figure") == 2


def test_images_go_through_the_models_own_preprocessing(impact):
    pytest.importorskip("timm")
    images = pytest.importorskip("PIL.Image")
    images.radial_gradient("L").save("grey.png")
    images.linear_gradient("L").resize((40, 90)).convert("RGBA").save("small.png")
    status, answer = impact("timm:test_resnet", "--weights=random", "--image", "grey.png", "small.png")
    assert (status, answer["host_calls"], answer["caveats"]) == (0, [], ["The weights are random."])
    assert [item["name"] for item in answer["inputs"]] == ["grey.png", "small.png"]
    assert answer["pcc"] == min(item["pcc"] for item in answer["inputs"]) > 0.99


def test_calls_that_only_allocate_are_no_layers(impact):
    _, answer = impact("preallocating")
    assert (answer["calls"], [layer["op"] for layer in answer["layers"]]) == (2, ["aten.copy_.default"])


def test_the_answer_comes_first(impact, capsys):
    _, answer = impact("perceptron")
    assert main(["impact", f"{NETS}:perceptron", "--target=model"]) == 0
    assert " ".join(capsys.readouterr().out.split()).startswith(answer["summary"])
    assert Path("reports/latest/impact.html").is_file()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["timm:resnet18"], "needs an input"),
        (["what:ever"], "not a model that can be run"),
        (["perceptron", "--image=missing.png"], "missing.png: cannot be read as an image"),
        (["perceptron", f"--image={NETS}"], "nets.py: cannot be read as an image"),
        (["perceptron", "--prompt=hello"], "has no tokenizer"),
        (["perceptron", "--inputs-from=nets"], "name a function"),
        (["perceptron", f"--inputs-from={NETS}:images"], "cannot be multiplied"),
        (["silent"], "returns no tensor"),
    ],
)
def test_bad_input_is_named(impact, words, message):
    status, error = impact(*words)
    assert status == 2
    assert message in error


@pytest.mark.parametrize("spoiled", [slice(None), slice(0, None, 1024), slice(5, 6)])
def test_a_random_projection_keeps_distances(spoiled):
    values, error = torch.randn(2, 300_000, generator=torch.Generator().manual_seed(0))
    other = values.clone()
    other[spoiled] += error[spoiled]
    distance = (random_projection(other) - random_projection(values)).norm() / (other - values).norm()
    assert distance == pytest.approx(1, abs=0.07)


@needs("sim")
@pytest.mark.parametrize("net", ["convnet", "transformer"])
def test_the_model_predicts_the_final_error_on_the_simulator(impact, net):
    (_, predicted), (status, real) = impact(net), impact(net, "--target=sim")
    assert (status, real["verified"], predicted["verified"]) == (0, True, False)
    assert 1 / 1.5 < predicted["rel_l2"] / real["rel_l2"] < 1.5


@needs("sim")
def test_a_run_with_a_call_on_the_host_is_not_verified(impact):
    assert impact("inverting", "--target=sim")[1]["verified"] is False

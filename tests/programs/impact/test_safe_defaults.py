"""`opvary impact` earns its exit status, prints commands that work, and loses or leaks nothing."""

import html
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
from harness import opvary, save_kernels

from opvary import load_run
from opvary.cli import main

NETS = Path(__file__).with_name("nets.py")
FAULTY = """
@kernel("aten.tanh.default")
def tanh(x):
    return ttnn.multiply(ttnn.tanh(x), 1.2)
"""
LOADING = """
import torch
from torch import nn

def build():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    state = {{name: value + 1 for name, value in model.state_dict().items()}}
    def without(prefix):
        return {{name: value for name, value in state.items() if not name.startswith(prefix)}}
    {load}
    return model, torch.linspace(-1, 1, 32).view(4, 8)
"""


@pytest.mark.parametrize(
    ("load", "named"),
    [
        ("model.load_state_dict({'module.' + k: v for k, v in state.items()}, strict=False)", "8 weights"),
        ("model.load_state_dict(without('2.bias'), strict=False)", "2.bias"),
        ("model.load_state_dict(without('1.running_var'), strict=False); model.half()", "1.running_var"),
        (
            "try: model.load_state_dict(state | {'0.bias': torch.ones(3)})\n    except Exception: pass",
            "0.bias",
        ),
    ],
)
def test_weights_that_failed_to_load_are_an_error(impact, load, named):
    Path("net.py").write_text(LOADING.format(load=load))
    status, error = impact("net.py:build")
    assert status == 2
    assert "failed to load" in error and named in error
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "load",
    [
        "model.load_state_dict(without('2.'), strict=False); model.load_state_dict(without('0.'), strict=False)",
        "model[2].weight = model[0].weight; model.load_state_dict(without('2.weight'), strict=False)",
        "model.load_state_dict(without('2.bias'), strict=False); model[2].bias.data.fill_(2)",
        "model.only_for_training = nn.Parameter(torch.ones(2)); model.load_state_dict(state, strict=False)",
    ],
)
def test_weights_that_come_from_elsewhere_or_are_never_read_are_no_error(impact, load):
    Path("net.py").write_text(LOADING.format(load=load))
    assert impact("net.py:build")[0] == 0


def test_nan_in_torch_is_no_agreement(impact):
    Path("net.py").write_text(LOADING.format(load="model[0].weight.data[0, 0] = torch.nan"))
    status, error = impact("net.py:build", "--strict")
    assert status == 2 and "all NaN" in error

    Path("net.py").write_text(LOADING.format(load="model[2].bias.data[:2] = torch.tensor([torch.nan, 100])"))
    assert impact("net.py:build")[1]["inputs"][0]["top"]["expected"] == 1


def test_a_transformers_checkpoint_that_lacks_a_weight_is_an_error(impact):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained("tiny")
    weights = safetensors.torch.load(Path("tiny/model.safetensors").read_bytes())
    del weights["lm_head.weight"]
    safetensors.torch.save_file(weights, "tiny/model.safetensors", {"format": "pt"})
    status, error = impact("hf:./tiny", "--input=1x4:int64")
    assert status == 2
    assert "1 weight failed to load: lm_head.weight" in error

    # In a new process, the user's own file is what imports transformers.
    Path("net.py").write_text(
        "from transformers import AutoModelForCausalLM\n"
        "model = AutoModelForCausalLM.from_pretrained('tiny')\n"
    )
    command = [
        sys.executable,
        "-m",
        "opvary",
        "impact",
        "net.py:model",
        "--input=1x4:int64",
        "--target=model",
    ]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 2
    assert "1 weight failed to load: lm_head.weight" in ended.stderr


def test_a_timm_head_that_the_checkpoint_lacks_is_an_error(impact):
    timm = pytest.importorskip("timm")
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), "resnet.safetensors")
    checkpoint = '--set=pretrained_cfg_overlay={"file": "resnet.safetensors"}'
    status, error = impact("timm:test_resnet", "--input=1x3x32x32", checkpoint, "--set=num_classes=7")
    assert status == 2
    assert "2 weights failed to load: fc.weight" in error


@pytest.mark.parametrize("net", ["near_tie", "near_tie_label"])
def test_strict_fails_when_the_answer_changes(impact, net):
    status, answer = impact(net, "--strict")
    assert {layer["outcome"] for layer in answer["layers"]} == {"pass"}
    assert (status, answer["top1_agrees"]) == (1, False)
    assert impact(net, "--strict", "--dtype=float32")[0] == 0


@pytest.mark.parametrize(
    "option",
    [
        "--variations=zoo",
        "--seed=1",
        "--observed",
        "--quick",
        "--sample=1",
        "--no-retry",
        "--compile",
        "--cards=0",
        "--tokens=2",
        "--weights=random",
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(impact, option):
    status, error = impact("perceptron", option)
    assert status == 2
    assert option.partition("=")[0] in error


def test_every_printed_command_reproduces_its_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "60")
    save_kernels(Path("my kernels"), FAULTY)
    options = ["--target=model", "--kernels=my kernels", "--dtype=float32", "--report-dir=<a> run"]
    assert main(["impact", f"{NETS}:perceptron", *options]) == 1
    printed = re.findall(r"opvary run .*", capsys.readouterr().out)
    page = Path("<a> run/impact.html").read_text()
    assert {html.unescape(command) for command in re.findall(r"opvary run [^<]*", page)} == set(printed)
    layers = json.loads(Path("<a> run/impact.json").read_text())["layers"]
    failing = [layer for layer in layers if layer["outcome"] == "wrong"]
    assert len(failing) == 2

    Path("elsewhere").mkdir()
    for layer, command in zip(failing, printed, strict=True):
        words = shlex.split(command)[1:]
        assert opvary(*words, "--report-dir=again", cwd=tmp_path / "elsewhere").returncode == 1
        (result,) = load_run("elsewhere/again").results
        assert (result.id, result.outcome, result.rel_l2) == (layer["id"], "wrong", layer["rel_l2"])


def test_an_edited_plan_is_never_lost(impact):
    for _ in range(2):  # its own plan may be replaced
        assert impact("perceptron", "--goal-pcc=0.99")[0] == 0
    plan = Path("run/plan.json")
    edited = plan.read_text().replace('"goal_pcc":0.99', '"goal_pcc":0.9')
    plan.write_text(edited)
    assert impact("perceptron", "--plan", plan)[1]["goal_pcc"] == 0.9
    status, error = impact("perceptron", "--goal-pcc=0.99")
    assert (status, "plan.json" in error) == (2, True)
    assert impact("rectifier")[0] == 0
    assert plan.read_text() == edited


def test_a_reused_folder_keeps_nothing_of_the_other_model(impact):
    kernels = save_kernels(Path("kernels"), FAULTY)
    impact("perceptron", "--kernels", kernels, "--goal-pcc=0.5")
    assert Path("run/plan.json").exists() and list(Path("run/saved").glob("*.safetensors"))
    Path("run/saved/notes.txt").write_text("mine")
    assert impact("rectifier")[0] == 0
    assert not Path("run/plan.json").exists()
    assert [path.name for path in Path("run/saved").iterdir()] == ["notes.txt"]


def test_token_ids_stay_out_of_the_stored_run(impact):
    assert impact("token_ids")[0] == 0
    for name in ("results.jsonl", "run.json", "score.md", "index.html"):
        assert not re.search(r"(?<![\w.])4096[1-4](\.0)?(?![\w.])", Path("run", name).read_text()), name

import json
import pickle
import sys
import zipfile

import pytest
import torch
from torch import nn

import opvary
from opvary.cli import main
from opvary.files import bundled_folder
from opvary.inputs.build import build, build_meta
from opvary.inputs.variation_file import read_variation_file

NETS = """
import torch
from torch import nn

def model(width=4):
    return nn.Sequential(nn.Linear(8, width), nn.Dropout(), nn.GELU())

def with_inputs():
    return model(), (torch.randn(3, 8),)

def with_keywords():
    return model(), {"input": torch.randn(3, 8)}

def forward(x, rows):
    return x[rows].tanh()

def script():
    print("working")
    model()(torch.randn(3, 8)).sum().backward()

def broken():
    return 1 / 0
"""
TINY = [
    "--set=hidden_size=32",
    "--set=intermediate_size=48",
    "--set=num_hidden_layers=2",
    "--set=vocab_size=99",
]
TINY += ["--set=num_attention_heads=4", "--set=num_key_value_heads=2"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text(NETS)
    return tmp_path


@pytest.fixture
def capture(folder):
    def run(*words):
        assert main(["capture", *words, "-o", "out.json"]) == 0
        return read_variation_file(folder / "out.json").variations

    return run


def named(variations, name):
    return [variation for variation in variations if variation.name == name]


def calls(variations):
    return {variation.id: variation.calls for variation in variations}


def test_ssd_gives_the_bundled_convolutions_and_does_not_flood(capture):
    pytest.importorskip("torchvision")
    variations = capture("torchvision:ssd300_vgg16", "--input", "1x3x480x640")
    expected = named(
        read_variation_file(bundled_folder("variations") / "ssd300_vgg16.json").variations, "convolution"
    )
    assert len(expected) == 31
    assert calls(named(variations, "convolution")).keys() == calls(expected).keys()
    assert sum(calls(named(variations, "convolution")).values()) == 35
    assert named(variations, "nms") and len(variations) < 300
    for variation in variations:
        if variation.name != "convolution":
            build(variation).run()
    for variation in expected:
        build_meta(variation).run()


@pytest.mark.parametrize("function", ["with_inputs", "with_keywords", "script"])
def test_a_function_may_bring_its_inputs_or_be_the_code(capture, function):
    assert named(capture(f"nets.py:{function}"), "gelu")[0].args["self"].shape == (3, 4)


def test_a_function_may_take_the_inputs(capture):
    variations = capture("nets.py:forward", "--input", "5x6,7:int64")
    assert named(variations, "tanh")[0].args["self"].shape == (7, 6)


def test_several_sizes_a_setting_and_a_dtype(capture):
    variations = capture("nets.py:model", "--input=1x8", "--input=2x8", "--set=width=6", "--dtype=float32")
    assert [str(v.args["self"]) for v in named(variations, "gelu")] == ["float32[1, 6]", "float32[2, 6]"]


def test_text_among_a_function_s_keywords_is_not_stored(folder):
    (folder / "chat.py").write_text("import torch\ndef ask(prompt, rows):\n    torch.ones(rows).neg()\n")
    assert main(["capture", "chat.py:ask", "--set=prompt=my secret", "--set=rows=3", "-o", "chat.json"]) == 0
    text = (folder / "chat.json").read_text()
    assert "secret" not in text and '"rows": 3' in text


def test_a_training_step_is_the_same_with_and_without_weights(capture):
    words = ["nets.py:with_inputs", "--train", "--optimizer=adamw"]
    real = capture(*words)
    assert {"bernoulli_", "gelu_backward", "addcdiv_"} <= {variation.name for variation in real}
    assert calls(capture(*words, "--weights=none")) == calls(real)


def test_the_same_capture_twice_gives_the_same_bytes(capsys):
    texts = []
    for _ in range(2):
        torch.randn(1)
        assert main(["capture", "nets.py:script"]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]
    assert json.loads(texts[0])["model"] == "nets_script"


def test_timm(capture):
    pytest.importorskip("timm")
    words = ["timm:test_vit", "--input", "3x160x160"]
    assert calls(capture(*words)) == calls(capture(*words, "--weights=random"))


def test_a_language_model_decodes_the_same_with_and_without_weights(capture):
    pytest.importorskip("transformers")
    words = ["hf:llama", *TINY, "--input=1x5", "--decode"]
    variations = capture(*words)
    attention = named(variations, "_scaled_dot_product_flash_attention_for_cpu")
    assert [(v.args["query"].shape[2], v.args["key"].shape[2], v.calls) for v in attention] == [
        (5, 5, 2),
        (1, 6, 2),
    ]
    assert calls(variations) == calls(capture(*words, "--weights=random"))


def test_experts_are_routed_without_weights(capture):
    pytest.importorskip("transformers")
    variations = capture("hf:mixtral", *TINY)
    assert named(variations, "topk") and named(variations, "index_add_")
    for variation in variations:
        build(variation).run()


def test_a_folder_needs_only_its_config_and_its_code_is_never_run(capture, folder, capsys):
    transformers = pytest.importorskip("transformers")
    transformers.GPT2Config(n_embd=24, n_layer=1, n_head=2).save_pretrained(folder / "mine")
    assert named(capture("hf:./mine"), "embedding")[0].args["weight"].shape == (50257, 24)
    (folder / "mine/own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "mine/config.json").write_text(json.dumps(config))
    assert main(["capture", "hf:./mine"]) == 2
    assert "custom code" in capsys.readouterr().err
    assert not (folder / "ran").exists()


class Exported(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 8), nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6))

    def forward(self, ids):
        with torch.no_grad():
            rows = self.table(ids).clamp(min=-torch.inf)
        first, second = self.head(rows).chunk(2, -1)
        return (first * second).view(ids.shape[0] * 4, 3).max(1).values


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "net.pt2"
    dynamic = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(Exported(), (torch.ones(2, 4).long(),), dynamic_shapes=dynamic), path
    )
    return path


def edited(archive, old, new):
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile("edited.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return "edited.pt2"


@pytest.mark.parametrize("batch", [None, 5])
def test_an_archive_gives_the_calls_of_the_model_and_is_not_unpickled(capture, archive, monkeypatch, batch):
    model, ids = Exported(), torch.ones(batch or 2, 4).long()
    with torch.no_grad(), opvary.capture() as eager:
        model(ids)
    for owner, name in ((torch, "load"), (pickle, "load"), (pickle, "loads"), (pickle, "Unpickler")):
        monkeypatch.setattr(owner, name, None)
    variations = capture(str(archive), *([f"--input={batch}x4"] if batch else []))
    assert calls(variations) == calls(eager.variations)
    assert named(variations, "addmm")[0].modules == {"head.0": 1}


def test_an_archive_may_call_a_custom_op_that_is_not_defined(capture, archive):
    variations = capture(edited(archive, b"aten.mul.Tensor", b"elsewhere.gate.default"))
    assert named(variations, "gate")[0].schema == "elsewhere::gate(Tensor self, Tensor other) -> Tensor"
    assert named(variations, "max")


@pytest.mark.parametrize("target", [b"builtins.print", b"torch.ops.aten.save.default", b"torch.nn.Identity"])
def test_an_archive_may_call_only_tensor_ops(archive, target, capsys):
    assert main(["capture", edited(archive, b"torch.ops.aten.mul.Tensor", target)]) == 2
    assert "cannot be replayed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("{", "truncated"),
        ("[" * 100_000, "nested too deeply"),
        ('{"graph_module": {}}', "cannot be replayed"),
    ],
    ids=["cut", "deep", "empty"],
)
def test_a_damaged_archive_is_refused(graph, message, capsys):
    with zipfile.ZipFile("damaged.pt2", "w") as damaged:
        damaged.writestr("net/models/model.json", graph)
    assert main(["capture", "damaged.pt2"]) == 2
    assert message in capsys.readouterr().err


def test_an_archive_refuses_a_size_that_it_was_not_exported_for(archive, capsys):
    assert main(["capture", str(archive), "--input=2x5"]) == 2
    assert "Nx4, not 2x5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("resnet18", "no such file or kind of model"),
        ("nets.py", "name the function"),
        ("absent.py:model", "no such file"),
        ("nets.py:absent", "it defines model, with_inputs"),
        ("nets.py:model", "needs inputs"),
        ("nets.py:broken", "ZeroDivisionError: division by zero (nets.py, line 22)"),
        ("nets.py:model --input 1x7", "cannot be multiplied"),
        ("nets.py:with_inputs --decode", "generates text"),
        ("notes.txt", "not a torch.export archive"),
        ("weights.pt", "holds no torch.export graph"),
        ("torchvision:resnet19", "did you mean resnet18"),
        ("timm:resnet19", "did you mean"),
        ("hf:lama", "did you mean llama"),
        ("hf:./absent", "no such folder"),
        ("hf:llama --set hiden_size=8", "no such field"),
    ],
)
def test_bad_input_is_one_message_and_leaves_the_output(words, message, folder, capsys):
    if library := {"torchvision": "torchvision", "timm": "timm", "hf": "transformers"}.get(
        words.split(":")[0]
    ):
        pytest.importorskip(library)
    (folder / "notes.txt").write_text("kept")
    (folder / "earlier.json").write_text(earlier := '{"format": 1, "variations": []}')
    torch.save({}, folder / "weights.pt")
    assert main(["capture", *words.split(), "-o", "earlier.json"]) == 2
    assert message in capsys.readouterr().err
    assert (folder / "earlier.json").read_text() == earlier


def test_a_missing_library_is_installed_by_this_python(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert main(["capture", "timm:resnet18"]) == 2
    assert f"{sys.executable} -m pip install timm" in capsys.readouterr().err


@pytest.mark.parametrize("size", ["", "1x", "0x3", "-1x3", "1x3:float7"])
def test_a_bad_size_is_a_usage_error(size):
    with pytest.raises(SystemExit, match="2"):
        main(["capture", "nets.py:model", f"--input={size}"])

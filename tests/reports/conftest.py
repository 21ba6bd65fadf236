"""Pages of several kinds of run, and a real browser to open them in."""

import itertools
import json
import shutil

import msgspec
import pytest
from harness import ROOT, call, opvary, save_kernels, save_variations, tensor
from stored_runs import case, grid, run_of, stored

from opvary.cli import main
from opvary.data.reason import make_reason
from opvary.data.result import Result
from opvary.programs.impact.answer import Agreement, Answer, InputComparison, Layer
from opvary.programs.impact.page import impact_html
from opvary.programs.impact.plans import Cost
from opvary.programs.impact.report import PAGE_FILE
from opvary.programs.live.answer import live_answer
from opvary.programs.live.conclusion import CheckedCalls, Conclusion
from opvary.programs.live.page import write_check_page
from opvary.programs.live.suspects import Finding
from opvary.programs.live.trace import Comparison, Culprit, LiveCall, LiveTensor, Producer, Trace

_VISITS = itertools.count()
# Without an emulated GPU, and without a new frame host for each document, a visit costs less CPU time.
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-features=RenderDocument,PaintHolding",
]
SETUP = {"started": "2026-03-02T02:00:00+00:00", "options": {"seed": 7, "dtype": "bfloat16"}}
PORT = """\
def block(x, weights):
    token = "a secret"
    hidden = ttnn.matmul(
        x, weights["<b>up</b>"]
    )
    return ttnn.gelu(hidden)  # </pre><img src=x>

out = block(x, weights)
"""
PLANTED = """
import os

@kernel("aten.sigmoid.default")
def sigmoid(x):
    return ttnn.multiply(ttnn.sigmoid(x), 1.03)

@kernel("aten.neg.default")
def neg(x):
    return ttnn.multiply(x, 0.0)

@kernel("aten.hardtanh.default")
def relu6(x, low, high):
    return ttnn.relu(x)

@kernel("aten.abs.default")
def dies(x):
    os._exit(7)

@kernel("aten.exp.default")
def refuses(x):
    raise RuntimeError(f"TT_FATAL @ unary.cpp:41: width {x.shape[-1]} is not a multiple of 64")
"""


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """A real run on the `model` target, in a folder whose name a shell would split, with its triage."""
    folder = tmp_path_factory.mktemp("planted")
    variations = [call(op, self=tensor(32, 32)) for op in ("sigmoid", "neg", "abs", "exp", "relu")]
    variations += [call("exp", self=tensor(32, 96))]
    variations += [call("hardtanh", self=tensor(32, 32), min_val=0.0, max_val=6.0)]
    home = folder / "o'clock run"
    home.mkdir()
    save_variations(home / "calls.json", variations)
    save_kernels(home / "kernels", PLANTED)
    words = ["--target", "model", "--variations", "calls.json", "--kernels", "kernels", "--report-dir", "run"]
    done = opvary("run", *words, "--seed", 5, "--dtype", "float32", "--no-retry", cwd=home)
    assert done.returncode == 1, done.stdout + done.stderr
    (home / "terminal.txt").write_text(done.stdout)
    (home / "calls.json").unlink()  # a case must run again from the run alone
    assert main(["triage", str(home / "run"), "--no-device"]) == 1
    return home / "run"


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """SSD300 as it was recorded on the simulator."""
    folder = tmp_path_factory.mktemp("recorded")
    lines = (ROOT / "tests" / "recorded" / "ssd300.jsonl").read_text().splitlines()
    assert main(["report", stored(folder, [msgspec.json.decode(line, type=Result) for line in lines])]) == 0
    return folder


@pytest.fixture(scope="session")
def odd():
    return "</script><img src=x onerror=\"document.title='ran'\"> a|b&c #x"


@pytest.fixture(scope="session")
def night(tmp_path_factory, odd):
    """A bad night on sim, after a good one: 20 failures, some of them crashes, and cases that went missing."""
    folder = tmp_path_factory.mktemp("nights")
    models = [f"model_with_a_long_name_{number:02}" for number in range(18)]
    long_op = "aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
    fatal = "TT_FATAL @ /build/ttnn/device/matmul_op.cpp:88: " + "a_very_long_name." * 8 + "\ninfo:\nwidth {}"
    gain = [make_reason("gain", gain=1.03, budget=0.01)]
    failures = [
        *(case(200 + n, "wrong", reasons=gain, gain=1.03, rel_l2=0.03, models=models) for n in range(10)),
        *(
            case(210 + n, "wrong", reasons=gain, rel_l2=0.3 * (n + 1), pcc=0.8, reduction=64)
            for n in range(3)
        ),
        case(213, "wrong", reasons=gain, op="aten.neg.default", pcc=None, gain=0.0, rel_l2=1.0),
        *(case(214 + n, "rejected", fatal.format(33 + n), op=long_op, models=models) for n in range(3)),
        *(case(217 + n, "crash", "the worker died of SIGSEGV", op="aten.mm.default") for n in range(2)),
    ]
    standing = case(7, "crash", odd, op="aten.mm.default", models=[odd])
    rest = [case(n, reduction=n, rel_l2=n * 2e-5 * (n > 9)) for n in range(1, 120)]
    rest.append(case(500, "imprecise", pcc=0.9, rel_l2=0.1, reduction=4096, mend="--fp32-accumulate"))
    sound = {"pcc": 1.0, "gain": 1.0, "rel_l2": 0.001, "message": ""}
    before = [result.changed(outcome="pass", **sound) for result in failures]
    gone = [case(600 + n, models=["gone"]) for n in range(5)]
    info = {"started": "2026-03-01T02:00:00+00:00", "kernel_files": {"product.py": "a"}}
    old = stored(folder / "old", [*rest, standing, *before, *gone], **info)
    info = {**SETUP, "kernel_files": {"product.py": "b"}}
    new = stored(folder / "new", [*rest, standing, *failures], **info)
    ids = [result.id for result in failures[:10]]
    heat = {"caption": odd, "tiles": [[0.1, None, 100]], "case": ids[3]}
    groups = [{"title": "relu: gain 1.03", "outcome": "wrong", "ids": ids, "models": models, "heat": heat}]
    groups.append({"title": odd, "outcome": "crash", "ids": [standing.id]})
    (folder / "new" / "triage.json").write_text(json.dumps({"groups": groups}))
    assert main(["report", new, "--against", old]) == 0
    return folder / "new"


@pytest.fixture(scope="session")
def swept(tmp_path_factory, odd):
    """A grid with one wrong corner."""
    folder = tmp_path_factory.mktemp("swept")
    results = grid(
        lambda k, name: ("wrong" if name == odd and k > 1 else "pass", k / 100), K=[1, 2], name=["a", odd]
    )
    assert main(["report", stored(folder, results)]) == 0
    return folder


@pytest.fixture(scope="session")
def large_sweep(tmp_path_factory):
    """A grid that needs scrolling both ways, with every kind of cell at every depth."""
    folder = tmp_path_factory.mktemp("large_sweep")
    outcomes = ("pass", "imprecise", "wrong", "no_kernel")
    results = grid(lambda m, k, n: (outcomes[k // 5], 1e-5 * m**3 * n), M=range(1, 13), K=range(16), N=[1, 2])
    run = stored(folder, results, **SETUP)
    assert main(["sweep", run, "--rows", "N,M", "--columns", "K"]) == 1
    return folder


@pytest.fixture(scope="session")
def troubled(tmp_path_factory):
    """A run with a huge error and two faults that need a context, after one whose kernels were elsewhere."""
    folder = tmp_path_factory.mktemp("troubled")
    element = {"index": [0, 0], "got": 3e36, "expected": 1.0, "error": 3e36}
    huge = [make_reason("worst", budget=0.05, **element), make_reason("gain", gain=2e33, budget=0.01)]
    padding = [make_reason("dirty_padding", name="self", value="nan"), make_reason("gross")]
    earlier = [make_reason("earlier_call", call="ttnn.exp"), make_reason("gross")]
    results = [
        case(1, "wrong", reasons=huge, worst=element, gain=2e33, rel_l2=2e33),
        *(case(2 + n, "wrong", reasons=padding, op="aten.sum.default") for n in range(3)),
        case(5, "wrong", reasons=earlier, op="aten.add.Tensor"),
        case(6, op="aten.neg.default").changed(args={"self": {"shape": [1, 32, 128], "dtype": "bfloat16"}}),
    ]

    def setup(checkout, version):
        files = {"kernel.py": version, "folder 2/kernel.py": version}
        kernels = [f"/src/{checkout}/kernels", "/src/shared/kernels"]
        return {"kernel_files": files, "options": {"kernels": kernels}}

    old = stored(folder / "old", results, **setup("main", "a"))
    new = stored(folder / "new", results, **setup("branch", "b"))
    assert main(["report", new, "--against", old]) == 0
    return folder / "new"


@pytest.fixture(scope="session")
def studied(tmp_path_factory, odd):
    """The page of `opvary impact` for 12 layers in two phases. In prefill, the eighth and tenth are wrong."""

    def layer(number, phase):
        is_wrong = phase == "prefill" and number in (7, 9)
        return Layer(
            name=f"model.layers.{number}.self_attn.q_proj:mm" + (odd if number == 11 else ""),
            op="aten.mm.default",
            phase=phase,
            calls=1,
            outcome="wrong" if is_wrong else "pass",
            message="gain 1.3" if is_wrong else "",
            command="opvary run --variations run -k mm-1" if is_wrong else None,
            rel_l2=2.1 / number if is_wrong else 0.002,
            gain=1.3 if is_wrong else 1.0,
            accumulated=0.002 * (number + 1) + 0.3 * (phase == "prefill" and number >= 7),
            accumulated_in_bfloat16=0.001 * (number + 1),
            share=4.2 / number - 0.09 if is_wrong else 0.005,
        )

    layers = [layer(number, phase) for phase in ("prefill", "decode") for number in range(12)]
    metrics = {"pcc": 0.95, "rel_l2": 0.32, "top1_agrees": False}
    texts = {"expected_text": " Paris, on the Seine.", "text": f" Paris, {odd}", "tokens": 6}
    bfloat16 = Agreement(pcc=0.9999, rel_l2=0.012)
    answer = Answer(
        summary="net on sim: the answer changes, with a PCC of 0.950000.",
        model="net",
        target="sim",
        verified=True,
        **metrics,
        inputs=[InputComparison(name="The capital of France is", **metrics, **texts, bfloat16=bfloat16)],
        calls=24,
        host_calls=[],
        first_failing=layers[7].name,
        ranking=[],
        cost=Cost(1, 1, 0.5),
        caveats=[],
        run="run",
        layers=layers,
    )
    folder = tmp_path_factory.mktemp("studied")
    (folder / PAGE_FILE).write_text(impact_html(answer, run_of([], **SETUP).info))
    return folder


def write_checked(folder, length, blamed=None):
    """Write the page of a program that calls matmul and gelu in turn, and departs at the call `blamed`."""
    file = str(folder / "port.py")
    (folder / "port.py").write_text(PORT)

    def live_call(index):
        op, line = ("ttnn.gelu", 6) if index % 2 else ("ttnn.matmul", 3)
        source = LiveTensor("input_tensor", (32, 64), "bfloat16", producer=Producer(index - 1, 0))
        verdict = {"outcome": "pass", "rel_l2": 0.001 * (index % 5), "callers": ((file, 8),)}
        output = LiveTensor("output 0", (32, 64), "bfloat16")
        return LiveCall(index, op, file, line, "compute", (source,), (output,), **verdict)

    calls = {index: live_call(index) for index in range(length)}
    origin = {"module": "mlp.act", "reference_op": "aten.silu", "explained": 0.004}
    errors = [
        {"call": index, "error": 0.35 if index == blamed else 0.004, "matches": index != blamed, **origin}
        for index in range(1, blamed + 1 if blamed else length, 2)
    ]
    fields, culprit = {"errors": errors}, None
    if blamed:
        culprit = Culprit("diverges", calls[blamed], "its output departs. Likely cause: gelu, not silu")
    else:
        line = {"file": file, "line": 3, "op": "ttnn.matmul", "calls": 6}
        fields["accuracy"] = [line | {"share": 0.8, "advice": "passes with --fp32-accumulate"}]
    conclusion = Conclusion(
        Trace(folder, calls, True),
        Comparison(culprit, True, [], fields),
        culprit and Finding(None, culprit),
        [CheckedCalls(calls[0], length - 1, case(1)), CheckedCalls(calls[1], 1, None, "inside a trace")],
    )
    stored(folder, [case(1)], command="check", **SETUP)
    write_check_page(live_answer("port", conclusion, "sim"), conclusion, folder)
    return folder


@pytest.fixture(scope="session")
def checked(tmp_path_factory):
    return write_checked(tmp_path_factory.mktemp("checked"), 12, blamed=7)


@pytest.fixture(scope="session")
def checked_and_sound(tmp_path_factory):
    return write_checked(tmp_path_factory.mktemp("checked_and_sound"), 12)


@pytest.fixture
def checked_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr("opvary.programs.live.page._MAX_CALLS", 10)
    return write_checked(tmp_path, 100, blamed=55)


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("chromium is not on PATH")
    with (
        pytest.importorskip("playwright.sync_api").sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS) as browser,
    ):
        yield browser


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def visit(tab):
    """Return a function that opens a folder's page. An error in its script fails the test."""
    errors = []

    def note(error):
        errors.append(error)

    def visit(folder, fragment="", width=1280):
        name = next(name for name in ("check.html", "impact.html", "index.html") if (folder / name).exists())
        if tab.viewport_size != {"width": width, "height": 800}:
            tab.set_viewport_size({"width": width, "height": 800})
        # A new query string loads a fresh document, which is cheaper than a new tab.
        tab.goto(f"{(folder / name).as_uri()}?{next(_VISITS)}#{fragment}")
        return tab

    tab.on("pageerror", note)
    yield visit
    tab.remove_listener("pageerror", note)
    assert errors == []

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
from opvary.programs.impact.plans import Cost
from opvary.programs.impact.report import PAGE_FILE, impact_html

_VISITS = itertools.count()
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
    info = {"started": "2026-03-02T02:00:00+00:00", "kernel_files": {"product.py": "b"}}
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
def studied(tmp_path_factory):
    """The page of `opvary impact` for 12 layers, of which the eighth is wrong."""
    layers = [
        Layer(
            name=f"model.layers.{n}.self_attn.q_proj:mm",
            op="aten.mm.default",
            phase=None,
            calls=1,
            outcome="wrong" if n == 7 else "pass",
            message="gain 1.3" if n == 7 else "",
            saved="run/saved/mm.json" if n == 7 else None,
            rel_l2=0.3 if n == 7 else 0.002,
            accumulated=0.002 * (n + 1) + 0.3 * (n >= 7),
            accumulated_in_bfloat16=0.001 * (n + 1),
        )
        for n in range(12)
    ]
    metrics = {"pcc": 0.95, "rel_l2": 0.32, "top1_agrees": False}
    answer = Answer(
        model="net",
        target="sim",
        verified=True,
        **metrics,
        inputs=[InputComparison(name="cat.png", **metrics, bfloat16=Agreement(pcc=0.9999, rel_l2=0.012))],
        calls=12,
        host_calls=[],
        first_failing=layers[7].name,
        ranking=[],
        cost=Cost(1, 1, 0.5),
        caveats=[],
        run="run",
        layers=layers,
    )
    folder = tmp_path_factory.mktemp("studied")
    (folder / PAGE_FILE).write_text(impact_html(answer, run_of([])))
    return folder


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("chromium is not on PATH")
    with (
        pytest.importorskip("playwright.sync_api").sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path) as browser,
    ):
        yield browser


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def visit(tab):
    """Return a function that opens a run's page. An error in its script fails the test."""
    errors = []

    def note(error):
        errors.append(error)

    def visit(folder, fragment="", width=1280, name="index.html"):
        tab.set_viewport_size({"width": width, "height": 800})
        # A new query string loads a fresh document, which is cheaper than a new tab.
        tab.goto(f"{(folder / name).as_uri()}?{next(_VISITS)}#{fragment}")
        return tab

    tab.on("pageerror", note)
    yield visit
    tab.remove_listener("pageerror", note)
    assert errors == []

"""What an install takes: ttnn only where it has a wheel, the one that matches, and torch's CPU build on request."""

import functools
import http.server
import os
import platform
import shutil
import subprocess
import sys
import threading
import zipfile

import pytest
import yaml
from harness import ROOT

from opvary.targets.stack import MATCHING_TTNN


@pytest.mark.parametrize(
    ("libc", "has_ttnn"),
    [(("glibc", "2.34"), True), (("glibc", "2.31"), False), (("glibc", "2.9"), False), (("", ""), False)],
)
def test_ttnn_is_required_only_where_its_wheel_installs(monkeypatch, libc, has_ttnn):
    core = pytest.importorskip("hatchling.metadata.core")
    plugins = pytest.importorskip("hatchling.plugin.manager")
    monkeypatch.setattr(platform, "libc_ver", lambda: libc)
    required = core.ProjectMetadata(str(ROOT), plugins.PluginManager()).core.dependencies
    assert [any(requirement.startswith(name) for requirement in required) for name in ("torch", "ttnn")] == [
        True,
        has_ttnn,
    ]


def test_the_nightly_workflow_installs_the_ttnn_that_matches_the_simulator():
    jobs = yaml.safe_load((ROOT / ".github/workflows/nightly.yml").read_text())["jobs"].values()
    installs = [step["run"] for job in jobs for step in job["steps"] if "pip install" in step.get("run", "")]
    assert installs and all(command.endswith("--constraint constraints.txt .") for command in installs)
    assert f"ttnn=={MATCHING_TTNN}" in (ROOT / "constraints.txt").read_text().split()


@pytest.mark.skipif(not shutil.which("make"), reason="no make")
def test_torchs_cpu_build_comes_from_its_own_index_before_the_rest(tmp_path):
    (tmp_path / "index/torch").mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / "index/torch/torch-2.9.0+cpu-py3-none-any.whl", "w") as wheel:
        about = "torch-2.9.0+cpu.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 2.9.0+cpu\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "index")
    variables = {
        "PATH": os.environ["PATH"],
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        index = f"TORCH_INDEX=http://127.0.0.1:{server.server_port}"
        make = ["make", "-C", ROOT, f"VENV={tmp_path}/venv", f"PYTHON={sys.executable}", "TORCH=cpu", index]
        subprocess.run([*make, "cpu-torch"], env=variables, check=True)
        server.shutdown()
    assert list(tmp_path.glob("venv/lib/*/site-packages/torch-2.9.0+cpu.dist-info"))
    planned = subprocess.check_output([*make, "--dry-run", "run"], env=variables, text=True)
    assert planned.index("--index-url") < planned.index("--editable") < planned.index("-m pytest")

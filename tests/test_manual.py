"""The commands on the job pages of the manual run as they are written, in a folder with only the examples."""

import re
import shlex
import shutil

import pytest
from harness import ROOT, needs

from opvary.cli import main


def commands_of(page):
    """Each command's words, and the exit status that its comment gives."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)
    lines = [line for block in blocks for line in block.splitlines()]
    return [(shlex.split(line, comments=True), int("# exit 1" in line)) for line in lines]


@pytest.mark.parametrize(
    ("page", "part"),
    [
        *((page, slice(None)) for page in ("running", "check", "sweep", "nightly", "triage", "repro")),
        ("kernels", slice(1)),
        pytest.param("kernels", slice(1, None), marks=needs("sim")),
        pytest.param("explore", slice(None), marks=needs("sim")),
    ],
)
def test_the_commands_of_a_page(page, part, tmp_path, monkeypatch):
    commands = commands_of(page)[part]
    assert commands
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for (program, *words), status in commands:
        if any(word.startswith("torchvision:") for word in words):
            pytest.importorskip("torchvision")
        assert (program, main(words)) == ("opvary", status), words


def test_every_link_between_pages_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []

"""The commands on the job pages of the manual run as they are written, in an empty folder."""

import re
import shlex

import pytest
from harness import ROOT

from opvary.cli import main


@pytest.mark.parametrize("page", ["running", "check", "nightly", "triage"])
def test_the_commands_of_a_page(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)
    commands = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    assert commands
    monkeypatch.chdir(tmp_path)
    for program, *words in commands:
        if any(word.startswith("torchvision:") for word in words):
            pytest.importorskip("torchvision")
        assert (program, main(words)) == ("opvary", 0), words


def test_every_link_between_pages_leads_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []

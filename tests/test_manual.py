"""The manual's commands run as written, in a folder with only the examples, and its links and paths exist."""

import re
import shlex
import shutil

import pytest
from harness import ROOT, needs

from opvary.cli import main

MANUAL = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
ALL_DOCS = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
CODE_BLOCK = re.compile(r"```.*?```", re.DOTALL)
PAGES_WITHOUT_TTNN = (
    "test-a-kernel",
    "set-up-a-nightly-run",
    "running",
    "check",
    "sweep",
    "nightly",
    "triage",
    "repro",
)


def commands_of(page):
    """Return the words of each command on a page, with the exit status that its comment gives."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)
    lines = [line for block in blocks for line in block.splitlines()]
    return [(shlex.split(line, comments=True), int("# exit 1" in line)) for line in lines]


def prose_of(path):
    return CODE_BLOCK.sub("", path.read_text())


def anchors_of(path):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [
        *PAGES_WITHOUT_TTNN,
        *(pytest.param(page, marks=needs("sim")) for page in ("debug-a-port", "kernels", "explore")),
    ],
)
def test_the_commands_of_a_page(page, tmp_path, monkeypatch):
    commands = commands_of(page)
    assert commands
    assert not [words for words, _ in commands if "--tx" in words], "show other hosts in a `console` block"
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for (program, *words), status in commands:
        if any(word.startswith("torchvision:") for word in words):
            pytest.importorskip("torchvision")
        assert (program, main(words)) == ("opvary", status), words


def test_the_readme_shows_what_its_command_prints(tmp_path, monkeypatch, capfd):
    block = re.search(r"```console\n\$ (.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    command, *shown = block.splitlines()
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(command)[1:]) == 0

    def normalized(text):  # the last digits may differ between processors
        return " ".join(re.sub(r"(\d\.\d\d)\d+", r"\1", text).split())

    printed = normalized(capfd.readouterr().out)
    assert [line for line in shown if line != "…" and normalized(line) not in printed] == []


def test_every_link_leads_to_a_file_and_a_heading():
    links = [
        (page, link) for page in ALL_DOCS for link in re.findall(r"\]\((?!http)([^)\s]+)\)", prose_of(page))
    ]
    assert links
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append((page.name, link))
    assert broken == []


def test_every_source_path_in_the_manual_exists():
    package = ROOT / "src" / "opvary"
    folders = ["src", "tests", "tools", "benchmarks", "examples", "optests", "variations"]
    folders += [path.parent.name for path in package.glob("*/__init__.py") if path.parent.name != "reports"]
    pattern = re.compile(rf"`(?:python |pytest )?((?:{'|'.join(folders)})/[\w./-]*)")
    paths = {path for page in MANUAL for path in pattern.findall(prose_of(page))}
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not (package / path).exists()] == []

"""Files as people save and paste them, and files that are damaged or of another kind."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opvary.errors import UserError
from opvary.inputs.variation_file import parse_variation_file
from opvary.interop import importing
from opvary.interop.importing import import_file, read_ops
from opvary.interop.op_list import OpList

# The folders hold traces that only ttnn writes, and the program makes one of them.
FIXTURES = sorted(
    path for path in (Path(__file__).parent / "fixtures").iterdir() if path.is_file() and path.suffix != ".py"
)


def rendered(text):
    """Return the text that copying the page from a browser gives."""
    text = re.sub(r"(?m)^\|[-:| ]+\|\n|^#+ |^\*\*\*\n", "", text)
    return text.replace("<br>", "\n").replace("|", "\t") if "<br>" in text else text


CHANGES = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "title": lambda text: ("Our model, v2.1 (draft)\n2026 edition\nnotes.txt\n\n" + text).encode(),
    "footer": lambda text: (text + "\nFooter\n© 2026 Example, Inc.\n").encode(),
    "fence": lambda text: f"```text\n{text}```\n".encode(),
    "wide spacing": lambda text: text.replace(" ", " \t\u00a0").replace("\n", "  \n   ").encode(),
    "no indentation": lambda text: re.sub(r"(?m)^ +", "", text).encode(),
    "tight commas": lambda text: text.replace(", ", ",").encode(),
    "loose commas": lambda text: re.sub(
        r"(?m)^(?!.*v1/).*", lambda line: line[0].replace(",", " , "), text
    ).encode(),
    "rendered": lambda text: rendered(text).encode(),
}


def read(path):
    found = read_ops(path)
    return replace(found, warnings=[]) if isinstance(found, OpList) else found


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("clean", FIXTURES, ids=lambda path: path.name)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, clean, change):
    changed = tmp_path / clean.name
    changed.write_bytes(CHANGES[change](clean.read_text(encoding="utf-8")))
    assert read(changed) == read(clean)


@pytest.mark.parametrize("clean", FIXTURES, ids=lambda path: path.name)
def test_a_file_flattened_to_one_line_reads_the_same(tmp_path, clean):
    flat = tmp_path / clean.name
    flat.write_text(" ".join(clean.read_text(encoding="utf-8").split()), encoding="utf-8")
    assert read(flat) == read(clean)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (b"import os.path\nprint(os.path.sep)\n", "not recognised"),
        (b"Rows such as `Tensor self = ?` or `cnt: 1, ((), {})` go under `covered_ops:`.", "not recognised"),
        (b"name,age\nAda,36\n", "not recognised"),
        (b'{"name": "x", "version": "1.0.0"}', "not recognised"),
        (b"[" * 100_000, "nested too deeply"),
        (b"root_operators: " + b"{a: " * 100_000, "nested too deeply"),
        (b"Operator: aten.relu.default\ncnt: 1, ((" + b"[1, " * 5000, "nested too deeply"),
        (
            b"### aten.relu.default\n|0|Tensor<[1]> self = ?, List[int] x = " + b"[1, " * 99 + b"|Done|",
            "nested too",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    for reader in (read_ops, import_file):
        with pytest.raises(UserError, match=f"file: .*{cause}"):
            reader(tmp_path / "file")


def test_an_absurd_size_is_refused_unread(tmp_path):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(importing.MAX_BYTES + 1)
    with pytest.raises(UserError, match="too large"):
        read_ops(tmp_path / "huge")


SCRAPS = [
    "",
    *"[](){}<>,|=:?-'\"\\\n ²٣*&#",
    "<br>",
    "9" * 30,
    "9" * 5000,
    "1e999",
    "nan",
    "None",
    "s0",
    "T(",
    "::",
    "### ",
]


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.sampled_from(FIXTURES),
    st.lists(
        st.tuples(st.integers(0, 9999), st.integers(0, 12), st.sampled_from(SCRAPS) | st.text(max_size=3)),
        max_size=8,
    ),
)
def test_damage_gives_a_refusal_or_a_file_that_reads_back(tmp_path_factory, clean, edits):
    text = clean.read_text(encoding="utf-8")
    for place, length, scrap in edits:
        place %= len(text)
        text = text[:place] + scrap + text[place + length :]
    path = tmp_path_factory.getbasetemp() / "damaged.txt"
    path.write_text(text, encoding="utf-8", errors="replace")
    with suppress(UserError):
        read_ops(path)
    try:
        file = import_file(path).file
    except UserError:
        return
    assert [v.id for v in parse_variation_file(file.text(), path).variations] == [
        v.id for v in file.variations
    ]

"""Real files of other tools, where they lie beside the checkout."""

import json
import re
from pathlib import Path

import pytest

from opvary.cli import main
from opvary.inputs.validation import TorchValidator
from opvary.interop.importing import import_file, read_ops

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT.parent / "shared" / "samples"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are not beside this checkout")


def test_the_bundled_ssd_file_is_what_the_reader_gives(tmp_path):
    page = tmp_path / "ssd300_vgg16.txt"
    page.write_bytes((SAMPLES / "pasted/ssd300-input-variations.txt").read_bytes())
    imported = import_file(page, check=TorchValidator())
    assert imported.file.text() == (ROOT / "variations/ssd300_vgg16.json").read_text()
    assert (imported.rows, imported.merged, imported.incomplete) == (232, 0, 17)
    assert sum(variation.name == "convolution" for variation in imported.file.variations) == 31


def test_the_pasted_coverage_report(capsys):
    report = str(SAMPLES / "pasted/mobile-coverage.txt")
    assert main(["coverage", "--needs", report, "--have", report, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["needed"], found["covered"], found["coverage"]) == (393, 344, 87.53)


def test_the_pasted_census_and_the_manifests():
    census = read_ops(SAMPLES / "pasted/op-census.txt").weights
    assert (len(census), sum(census.values())) == (165, 80_712)
    pasted = read_ops(SAMPLES / "pasted/selected-operators.txt")
    assert (len(pasted.weights), len(pasted.kernel_keys["aten.add.out"])) == (75, 2)
    assert len(read_ops(SAMPLES / "executorch/selected_operators.yaml").weights) == 199


def test_the_pasted_stage_table_reads_as_the_clean_one():
    pasted = import_file(SAMPLES / "pasted/stablehlo-convert.txt")
    clean = import_file(SAMPLES / "stablehlo-tables/stablehlo.convert.md")
    assert (pasted.rows, pasted.complete) == (566, 566)
    assert sum(variation.baseline["stage"] == 4 for variation in pasted.file.variations) == 275
    assert [v.id for v in pasted.file.variations] == [v.id for v in clean.file.variations]


@pytest.mark.parametrize(
    ("folder", "row"),
    [("model-pages", r"\| +\d+ \| (?!aten\.)"), ("operator-logs", "cnt:"), ("stablehlo-tables", r"\|\d+\|")],
)
def test_no_row_is_lost(folder, row):
    for path in sorted((SAMPLES / folder).iterdir())[::12]:
        imported = import_file(path)
        assert imported.rows == len(re.findall(f"(?m)^{row}", path.read_text(encoding="utf-8")))
        assert not any("cannot be read" in (v.incomplete or "") for v in imported.file.variations)

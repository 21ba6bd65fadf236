"""Real files of other tools, where they lie beside the checkout."""

from pathlib import Path

import pytest

from opvary.files import read_text
from opvary.formats.page import read_page
from opvary.formats.rows import distinct
from opvary.formats.variation_file import read_variation_file

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = ROOT.parent / "shared" / "samples"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are not beside this checkout")


def test_the_bundled_ssd_file_is_what_the_reader_gives():
    rows = read_page(read_text(SAMPLES / "pasted/ssd300-input-variations.txt"), {}).rows
    bundled = read_variation_file(ROOT / "variations/ssd300_vgg16.json")
    assert bundled.variations == distinct(rows, "ssd300_vgg16", None)

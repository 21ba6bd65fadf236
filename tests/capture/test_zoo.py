from importlib import import_module

import pytest

from opvary.capture.thinning import count_elements
from opvary.capture.zoo import ENTRIES
from opvary.cli import main
from opvary.files import bundled_folder
from opvary.inputs.build import build, build_meta
from opvary.inputs.variation_file import load_variations, read_variation_file

ZOO = bundled_folder("variations") / "zoo"
FILES = sorted(ZOO.glob("*.json"))


@pytest.fixture(scope="module")
def variations():
    return load_variations(FILES)


def test_the_zoo_is_wide_complete_and_small(variations):
    assert {file.stem for file in FILES} == set(ENTRIES)
    assert len(FILES) >= 100
    assert len(variations) >= 13_000
    assert not [variation.id for variation in variations if variation.incomplete]
    assert sum(file.stat().st_size for file in FILES) < 15 * 10**6


def test_torch_accepts_the_smallest_variation_of_each_op(variations):
    pytest.importorskip("torchvision")
    smallest = {variation.op: variation for variation in sorted(variations, key=count_elements, reverse=True)}
    for variation in smallest.values():
        (build if count_elements(variation) < 2**20 else build_meta)(variation).run()


@pytest.mark.parametrize("name", ["squeezenet1_1", "gan_train", "recommender"])
def test_the_command_remakes_the_committed_bytes(name, tmp_path):
    committed = ZOO / f"{name}.json"
    for library, version in read_variation_file(committed).about["versions"].items():
        pytest.importorskip(library)
        if import_module(library).__version__.partition("+")[0] != version:
            pytest.skip(f"the zoo was made with {library} {version}")
    assert main(["zoo", name, "-o", str(tmp_path)]) == 0
    assert (tmp_path / committed.name).read_bytes() == committed.read_bytes()


def test_an_unknown_model_is_refused(capsys):
    assert main(["zoo", "absent"]) == 2
    assert "no model 'absent'" in capsys.readouterr().err

"""The worked examples of docs/kernels.md."""

import shutil

import pytest
from harness import ROOT, needs

from opvary.inputs.variation_file import find_variation_files, load_variations
from opvary.runner.options import RunOptions
from opvary.runner.runner import Runner

EXAMPLES = ROOT / "examples"


def results_of(folder, target):
    with Runner(RunOptions(target=target, no_retry=True, kernels=(str(folder),))) as runner:
        variations = load_variations(find_variation_files([str(folder / "variations.json")]))
        return [runner.run(variation).result for variation in variations]


def test_the_guide_shows_the_whole_ten_line_kernel():
    source = (EXAMPLES / "xlog1py" / "xlog1py.py").read_text()
    assert len(source.splitlines()) == 10
    assert source in (ROOT / "docs" / "test-a-kernel.md").read_text()


@pytest.mark.parametrize("target", ["model", pytest.param("sim", marks=needs("sim"))])
def test_the_ten_line_kernel_is_right(target):
    results = results_of(EXAMPLES / "xlog1py", target)
    assert [(result.outcome, result.message) for result in results] == [("pass", "")] * 2


def test_a_mistake_in_the_ten_line_kernel_is_found(tmp_path):
    folder = shutil.copytree(EXAMPLES / "xlog1py", tmp_path / "slip")
    file = folder / "xlog1py.py"
    file.write_text(file.read_text().replace("ttnn.log1p", "ttnn.log"))
    assert [result.outcome for result in results_of(folder, "model")] == ["wrong"] * 2


@needs("sim")
def test_the_metalium_kernel_is_right_on_the_simulator():
    results = results_of(EXAMPLES / "add_3", "sim")
    assert [(result.outcome, result.message) for result in results] == [("pass", "")] * 3
    assert all("ttnn.generic_op" in result.ttnn_calls for result in results)


def test_the_model_target_says_that_it_cannot_run_metalium():
    assert [result.outcome for result in results_of(EXAMPLES / "add_3", "model")] == ["sim_limit"] * 3

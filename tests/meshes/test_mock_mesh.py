"""Capturing and validating calls on meshes that only ttnn's mock device has."""

import pytest
from harness import needs, results_in, save_variations

from opvary.cli import main
from opvary.data.variation import Variation
from opvary.inputs.variation_file import read_variation_file

pytestmark = needs("dry")
PROGRAM = """
import torch, ttnn

def run(device):
    def put(mapper):
        return ttnn.from_torch(torch.ones(1, 1, 64, 256).bfloat16(), layout=ttnn.TILE_LAYOUT, device=device, mesh_mapper=mapper)

    x = put(ttnn.ShardTensor2dMesh(device, tuple(device.shape), (None, 3)))
    topology = ttnn.Topology.Ring if device.shape[0] == 1 else ttnn.Topology.Linear
    whole = ttnn.all_gather(x, dim=3, cluster_axis=1)
    ttnn.reduce_scatter(whole, dim=3, cluster_axis=1, topology=topology)
    ttnn.exp(put(ttnn.ShardTensorToMesh(device, dim=3)))
    ttnn.neg(ttnn.get_device_tensors(whole)[1])
"""


@pytest.mark.parametrize(
    ("device", "on_all_chips"), [(["--mesh=1x8"], (None, 3)), (["--mesh=2x4", "--arch=blackhole"], (3, 3))]
)
def test_a_mesh_that_cannot_be_simulated_is_captured_and_validated(tmp_path, device, on_all_chips):
    (tmp_path / "port.py").write_text(PROGRAM)
    file, run = tmp_path / "calls.json", tmp_path / "run"
    assert main(["capture", f"ttnn:{tmp_path}/port.py:run", "-o", str(file), *device]) == 0
    variations = read_variation_file(file).variations
    placements = {variation.name: variation.args["input_tensor"].placement for variation in variations}
    assert placements == {"all_gather": (None, 3), "reduce_scatter": None, "exp": on_all_chips, "neg": None}
    assert [variation.device.mesh is None for variation in variations] == [False, False, False, True]

    gather = variations[0]
    past_the_rank = Variation(gather.op, gather.args | {"dim": 7}, device=gather.device)
    save_variations(file, [*variations, past_the_rank])
    assert main(["run", "--target=dry", f"--variations={file}", f"--report-dir={run}", *device]) == 1
    outcomes = {name: result.outcome for name, result in results_in(run).items()}
    assert outcomes == {variation.id: "accepted" for variation in variations} | {past_the_rank.id: "rejected"}

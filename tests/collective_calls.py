"""Small calls of each collective that has a reference, on two chips.

`python tests/collective_calls.py FILE` writes them as a variation file, to run with `--mesh 1x2`.
"""

import json
import sys
from pathlib import Path

from ttnn_calls import config, ints, rows, sharded, t

COLLECTIVE_CALLS = []
SEMAPHORE = config("global_semaphore")
SHARD = t(1, 1, 64, 64, placement=["replicate", 3])
GATHERED, SCATTERED = t(1, 1, 64, 128), t(1, 1, 64, 32)
LINEAR = {"topology": "Linear"}


def call(op, input_tensor=SHARD, **args):
    args = {"input_tensor": input_tensor, **args}
    COLLECTIVE_CALLS.append({"op": f"ttnn.{op}", "args": args, "device": {"mesh": [1, 2]}})


call("all_gather", dim=3)
call("all_gather", dim=3, cluster_axis=1, output_tensor=GATHERED)
call("all_gather", rows(1, 1, 5, 32), dim=2)
call("all_broadcast")
call("mesh_partition", dim=3)
call("broadcast", sender_coord=[0, 1])
call("point_to_point", sender_coord=[0, 1], receiver_coord=[0, 0])
call("point_to_point", sender_coord=[0, 0], receiver_coord=[0, 1], output_tensor=SHARD)
for dtype in ("bfloat16", "bfloat8_b", "float32"):
    call("reduce_scatter", SHARD | {"dtype": dtype}, dim=3)
call("reduce_scatter", dim=3, cluster_axis=1, output_tensor=SCATTERED)
call("all_reduce")
call("all_reduce", t(1, 1, 17, 40), cluster_axis=1)

GATHER = {"dim": 3, "multi_device_global_semaphore": [SEMAPHORE] * 2, **LINEAR}
call(
    "experimental.all_gather_async", **GATHER, barrier_semaphore=SEMAPHORE, subdevice_id=config("SubDeviceId")
)
call("experimental.all_gather_async", **GATHER, persistent_output_buffer=GATHERED)
call("experimental.all_gather_async", **GATHER, cluster_axis=1, persistent_output_tensor=GATHERED)
call("experimental.all_gather_async_reversed", **GATHER)

SCATTER = {"dim": 3, "multi_device_global_semaphore": [SEMAPHORE] * 3, **LINEAR}
call("experimental.reduce_scatter_minimal_async", **SCATTER, barrier_semaphore=SEMAPHORE)
call(
    "experimental.reduce_scatter_minimal_async",
    **SCATTER,
    persistent_output_buffers=[t(2, 1, 64, 64), SCATTERED],
)

REDUCE = {
    "barrier_semaphores": [SEMAPHORE] * 2,
    "rs_global_semaphores": [SEMAPHORE] * 3,
    "ag_global_semaphores": [SEMAPHORE] * 2,
    "math_op": "Sum",
}
call("experimental.all_reduce_async", **REDUCE, num_devices=2)
call("experimental.all_reduce_async", **REDUCE, cluster_axis=1)
call(
    "experimental.all_reduce_async",
    t(1, 1, 32, 64, memory=sharded("WIDTH", 2, 32, 32)),
    buffer_tensor=t(1, 1, 32, 128, memory=sharded("WIDTH", 2, 32, 64)),
    cluster_axis=1,
    multi_device_global_semaphore=SEMAPHORE,
    memory_config=sharded("WIDTH", 2, 32, 32),
)

call("experimental.all_to_all_async_generic", in_dim=2, out_dim=3, cluster_axis=1, **LINEAR)
call(  # ttnn refuses it on two chips, which make no ring
    "experimental.all_to_all_async",
    **dict.fromkeys(("persistent_intermediate_buffer", "persistent_output_buffer"), t(1, 1, 128, 32)),
    in_dim=2,
    out_dim=3,
    multi_device_global_semaphore=SEMAPHORE,
)

# Four experts, two for each token.
EXPERTS = {"expert_mapping_tensor": ints(1, 1, 4, 2, dtype="uint16"), "cluster_axis": 1}
call(
    "all_to_all_dispatch",
    rows(4, 1, 2, 32),
    expert_indices_tensor=ints(4, 1, 2, 2, dtype="uint16"),
    **EXPERTS,
)
call(
    "all_to_all_combine",
    rows(2, 8, 2, 32),
    expert_metadata_tensor=ints(1, 8, 2, 2, dtype="uint16"),
    **EXPERTS,
)


if __name__ == "__main__":
    lines = ",\n".join(map(json.dumps, COLLECTIVE_CALLS))
    Path(sys.argv[1]).write_text(f'{{"format": 1, "model": "collectives", "variations": [\n{lines}\n]}}\n')

"""Collectives, which move and combine values between the chips of a mesh."""

from __future__ import annotations

import torch
from torch import Tensor

from opvary.ops.mesh import MeshOperands
from opvary.ops.ttnn.declare import X, ttnn

# These choose the route and the cores that carry the values.
_TRANSPORT = """subdevice_id num_links topology chunks_per_sync num_workers_per_link num_buffers_per_channel
use_l1_small_for_semaphores"""


def _all_gather(mesh: MeshOperands, dim: int, cluster_axis: int | None) -> Tensor:
    return torch.cat(mesh.along(X, cluster_axis), dim)


ttnn("all_gather", _all_gather, kind="exact", is_collective=True, ignores=_TRANSPORT)

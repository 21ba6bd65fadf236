"""The collectives of a mixture of experts, which send each token to its experts' chips and back."""

from __future__ import annotations

import torch
from torch import Tensor

from opvary.data.tensor import Values
from opvary.ops.call import Unjudged
from opvary.ops.mesh import MeshOperands
from opvary.ops.record import Args
from opvary.ops.ttnn.collectives import collective, own_part
from opvary.ops.ttnn.declare import X

_MAPPING = "expert_mapping_tensor"  # [1, 1, experts, chips], with a 1 for the chip that holds each expert
_INDICES, _METADATA = "expert_indices_tensor", "expert_metadata_tensor"


def _token_dim(dim: int | None, argument: str) -> int:
    if dim not in (None, 1, 2):
        raise Unjudged(argument, "it is neither the batch nor the sequence")
    return dim or 1


def _all_tokens(mesh: MeshOperands, name: str, cluster_axis: int | None, concat_dim: int | None) -> Tensor:
    """Join the group's tokens into [1, batch, sequence, width].

    The documentation has them as [batch, sequence, 1, width], and ttnn takes [batch, 1, sequence, width].
    """
    shards = [shard.flatten(1, 2)[None] for shard in mesh.along(name, cluster_axis)]
    return torch.cat(shards, _token_dim(concat_dim, "output_concat_dim"))


def _dispatch(mesh: MeshOperands, cluster_axis: int | None, output_concat_dim: int | None) -> list[Tensor]:
    return [_all_tokens(mesh, name, cluster_axis, output_concat_dim) for name in (X, _INDICES)]


def _not_dispatched_here(args: Args) -> Tensor:
    """Return a mask of the tokens that chose none of this chip's experts."""
    chosen = _all_tokens(args["mesh"], _INDICES, args["cluster_axis"], args["output_concat_dim"])
    return ~args[_MAPPING][0, 0, :, args["mesh"].chip].bool()[chosen.long()].any(-1, keepdim=True)


def _combine(
    mesh: MeshOperands,
    expert_metadata_tensor: Tensor,
    expert_mapping_tensor: Tensor,
    cluster_axis: int | None,
    output_shard_dim: int | None,
) -> Tensor:
    """Return [choices, batch, sequence, width] from each chip's [its experts, batch, sequence, width]."""
    mapping, chosen = expert_mapping_tensor[0, 0].long(), expert_metadata_tensor[0].long().movedim(2, 0)
    chips, places = mapping.argmax(1), (mapping.cumsum(0) * mapping).sum(1) - 1
    batch, sequence = (torch.arange(size, device=chosen.device) for size in chosen.shape[1:])
    tokens = torch.stack(mesh.along(X))[chips[chosen], places[chosen], batch[:, None], sequence]
    return own_part(tokens, _token_dim(output_shard_dim, "output_shard_dim"), mesh, cluster_axis)


def _expert_outside_group(args: Args) -> Tensor:
    mesh, axis = args["mesh"], args["cluster_axis"]
    is_in_group = args[_MAPPING][0, 0][:, mesh.group(axis)].bool().any(1)
    mask = ~is_in_group[args[_METADATA].long().transpose(0, 3)]
    return own_part(mask, _token_dim(args["output_shard_dim"], "output_shard_dim"), mesh, axis)


def _even_mapping(args: Args) -> dict[str, Tensor]:
    """Give each chip an equal run of the experts. Every chip must have the same mapping."""
    experts, chips = args[_MAPPING].shape[-2:]
    mapping = (torch.arange(experts) * chips // experts)[:, None] == torch.arange(chips)
    return {_MAPPING: mapping.expand(args[_MAPPING].shape).int()}


def _common_choices(args: Args) -> dict[str, Tensor]:
    """Choose distinct experts for each token, and the same on every chip, as a dispatch leaves them."""
    shape, experts = args[_METADATA].shape, args[_MAPPING].shape[-2]
    scores = torch.rand(*shape[:-1], experts, generator=torch.Generator().manual_seed(0))
    return _even_mapping(args) | {_METADATA: scores.argsort()[..., : shape[-1]]}


collective(
    "all_to_all_dispatch",
    _dispatch,
    "exact",
    ignores=[
        _INDICES,
        _MAPPING,
    ],  # the reference reads the first from `mesh`, and only the mask needs the second
    values={_INDICES: lambda specs, _: Values("uniform", (0, specs[_MAPPING].shape[-2] - 1))},
    related=_even_mapping,
    unspecified_elements=_not_dispatched_here,
)
collective(
    "all_to_all_combine",
    _combine,
    "exact",
    related=_common_choices,
    unspecified_elements=_expert_outside_group,
)

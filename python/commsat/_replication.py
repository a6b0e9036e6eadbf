"""Which ranks hold the same value of a tensor. No graph records this, and rules depend on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.nn import Module

Marked = TypeVar("Marked", bound="Tensor | Module")

_MARK = "_commsat_replicas"


def replicated(value: Marked, group: ProcessGroup | None = None) -> Marked:
    """Promises that all ranks of `group` hold the same `value`, now and at every later step.

    For a module, this is promised of its parameters. Returns `value`. DTensors need no mark.
    """
    import torch
    import torch.distributed as dist

    members = sorted(dist.get_process_group_ranks(group or dist.group.WORLD))
    for tensor in value.parameters() if isinstance(value, torch.nn.Module) else [value]:
        setattr(tensor, _MARK, members)
    return value


def marked(tensor: object) -> list[int] | None:
    """The ranks that `replicated` was told of."""
    return getattr(tensor, _MARK, None)


def replicas(tensor: Any) -> list[int] | None:
    """The ranks, this one among them, that are known to hold the same local tensor."""
    from torch.distributed.tensor import DTensor

    if not isinstance(tensor, DTensor):
        return marked(tensor)
    mesh, position = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    if position is None or not any(placement.is_replicate() for placement in tensor.placements):
        return None
    axes = zip(tensor.placements, position, strict=True)
    equals = mesh.mesh[tuple(slice(None) if p.is_replicate() else index for p, index in axes)]
    return sorted(equals.flatten().tolist())


def replica_sets(claims: Mapping[int, Mapping[str, Sequence[int]]]) -> dict[str, list[list[int]]]:
    """`replicated` of a job.json, from each rank's claims. A set counts unless a member objects."""
    found = {}
    for name in sorted({name for own in claims.values() for name in own}):
        said = {rank: tuple(own.get(name, ())) for rank, own in claims.items()}
        sets = {members for rank, members in said.items() if rank in members and len(members) > 1}
        agreed = [list(s) for s in sorted(sets) if all(said.get(rank, s) == s for rank in s)]
        if agreed:
            found[name] = agreed
    return found

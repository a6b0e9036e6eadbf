"""The process groups of a graph, and the copies of them on which plans communicate.

A plan's collectives are not the original's. On the user's group they could be matched with those
of a rank that runs the original, and give a wrong number. On a copy they can only time out. A plan
may also need groups that the user has not made, such as the ranks of each node.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d
from torch.fx import Graph, GraphModule, Node

from commsat._store import digest, store

from . import declared, nodes
from .messages import collectives

MOST_COPIES = 4
"""Each copy of an NCCL group takes GPU memory."""


def used_by(module: GraphModule) -> set[ProcessGroup]:
    return set(map(_group_of, collectives(module)))


def first_used_by(module: GraphModule) -> tuple[ProcessGroup, torch.device]:
    """The group and the device of the first collective that has a tensor."""
    exchanged = ((node, x) for node in collectives(module) for x in nodes.tensors_of(node))
    found = ((_group_of(node), x.device) for node, x in exchanged)
    return next(found, (dist.group.WORLD, torch.device("cpu")))


def _group_of(node: Node) -> ProcessGroup:
    """A collective whose group is not given by name counts as one on all ranks."""
    return nodes.process_group(node) if isinstance(nodes.group_of(node), str) else dist.group.WORLD


def scope(groups: Iterable[ProcessGroup]) -> list[int]:
    """The ranks that must agree on a graph with these groups.

    The ranks of a tensor-parallel group, say, recompile without the other groups.
    """
    members = [set(dist.get_process_group_ranks(group)) for group in groups]
    union = set[int]().union(*members)
    return sorted(union) if union in members else list(range(dist.get_world_size()))


def timeout(group: ProcessGroup) -> timedelta:
    """How long a collective waits for a peer."""
    limits = [getattr(options, "_timeout", None) for options in _options(group)]
    longest: timedelta = max(filter(None, limits), default=store().timeout)
    return longest


@dataclass(frozen=True, eq=False)
class _StandIn:
    """Names a group that does not exist yet. It cannot communicate."""

    group_name: str


_MEMBERS: dict[str, list[int]] = {}
"""The ranks behind the name of each stand-in."""


@contextlib.contextmanager
def standing_in(needed: Iterable[list[int]], module: GraphModule) -> Iterator[list[Any]]:
    """Groups to trace a plan with: the module's own, and stand-ins for the others that it needs.

    Making a group waits for its ranks, so that has to wait until all have adopted the plan.
    """
    backend = dist.get_backend(first_used_by(module)[0])
    used = [group for group in used_by(module) if dist.get_backend(group) == backend]
    used.sort(key=lambda group: group.group_name)
    stand_ins = {}
    for members in (members for members in needed if dist.get_rank() in members):
        name = f"ranks_{digest([members, backend])[:16]}"
        _MEMBERS[name], stand_ins[_StandIn(name)] = members, _places(members)
    c10d._world.pg_group_ranks.update(stand_ins)
    try:
        yield [*used, *stand_ins]
    finally:
        for stand_in in stand_ins:
            del c10d._world.pg_group_ranks[stand_in]


def move_to_copies(graphs: Sequence[Graph], copy: int, key: str, like: ProcessGroup) -> None:
    """Puts the graphs' collectives on the copies with that number. All their ranks must call this.

    `key` is a prefix in the store that is new to this attempt. A stand-in becomes a group `like`.
    """
    launches = [node for graph in graphs for node in graph.nodes if nodes.is_collective(node)]
    kernels = [node for graph in graphs for node in graph.nodes if declared.groups_of(node)]
    passed = {name for node in kernels for name in declared.groups_of(node).values()}
    # Making a group waits for its ranks, so all must make theirs in one order.
    names = sorted({node.args[-1] for node in launches} | passed)
    copies = {name: _copy(name, copy, key, like) for name in names}
    for node in launches:
        node.args = (*node.args[:-1], copies[node.args[-1]])
    for node in kernels:
        declared.rename_groups(node, copies)


def _copy(original: str, copy: int, key: str, like: ProcessGroup) -> str:
    # Inductor's cache holds the name, so it must be the same in every run.
    name = f"commsat_{original}_{copy}"
    if name not in c10d._world.pg_names.values():
        if original not in _MEMBERS:
            like = c10d._resolve_process_group(original)
        members = _MEMBERS.get(original) or dist.get_process_group_ranks(like)
        create(members, like, name, key, timeout(like))
    return name


def create(
    members: Sequence[int], like: ProcessGroup, name: str, key: str, limit: timedelta
) -> ProcessGroup:
    """A new group with the backend and the options of `like`. Only its members call this."""
    world = c10d._get_default_group()
    # With a bound device PyTorch splits the world's communicator, for which all ranks must come.
    device, world.bound_device_id = world.bound_device_id, None
    try:
        made, _ = c10d._new_process_group_helper(
            len(members),
            members.index(dist.get_rank()),
            list(members),
            dist.get_backend(like),
            dist.PrefixStore(key, store()),
            name,
            backend_options=_nccl_options(like, limit),
            timeout=limit,
            pg_tag=name,
            group_desc=f"commsat's group like {like.group_desc}",
        )
    finally:
        world.bound_device_id = device
    c10d._world.pg_group_ranks[made] = _places(members)
    return made


def _places(members: Sequence[int]) -> dict[int, int]:
    return {rank: place for place, rank in enumerate(members)}


def _options(group: ProcessGroup) -> list[Any]:
    return [getattr(group._get_backend(device), "options", None) for device in group._device_types]


def _nccl_options(group: ProcessGroup, limit: timedelta) -> Any:
    """New options with the group's stream priority and NCCL configuration, if it has those."""
    for theirs in _options(group):
        if hasattr(theirs, "is_high_priority_stream"):
            options = type(theirs)()
            options.is_high_priority_stream = theirs.is_high_priority_stream
            options.config, options._timeout = theirs.config, limit
            return options
    return None

"""The process groups of a graph, and the copies of them on which plans communicate.

A plan's collectives are not the original's. On the user's group they could be matched with those
of a rank that runs the original, and give a wrong number. On a copy they can only time out.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d
from torch.fx import Graph, GraphModule

from commsat._store import store

from . import nodes
from .messages import collectives

MOST_COPIES = 4
"""Each copy of an NCCL group takes GPU memory."""


def used_by(module: GraphModule) -> set[ProcessGroup]:
    """A collective whose group is not given by name counts as one on all ranks."""
    return {
        nodes.process_group(node) if isinstance(nodes.group_of(node), str) else dist.group.WORLD
        for node in collectives(module)
    }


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


def move_to_copies(graphs: Sequence[Graph], copy: int, key: str) -> None:
    """Puts the graphs' collectives on the copies with that number. All their ranks must call this.

    `key` is a prefix in the store that is new to this attempt.
    """
    launches = [node for graph in graphs for node in graph.nodes if nodes.is_collective(node)]
    # Making a group waits for its ranks, so all must make theirs in one order.
    names = sorted({node.args[-1] for node in launches})
    copies = {name: _copy(c10d._resolve_process_group(name), copy, key) for name in names}
    for node in launches:
        node.args = (*node.args[:-1], copies[node.args[-1]])


def _copy(group: ProcessGroup, copy: int, key: str) -> str:
    # Inductor's cache holds the name, so it must be the same in every run.
    name = f"commsat_{group.group_name}_{copy}"
    if name in c10d._world.pg_names.values():
        return name
    members, world = dist.get_process_group_ranks(group), c10d._get_default_group()
    # With a bound device PyTorch splits the world's communicator, for which all ranks must come.
    device, world.bound_device_id = world.bound_device_id, None
    try:
        made, _ = c10d._new_process_group_helper(
            len(members),
            group.rank(),
            members,
            dist.get_backend(group),
            dist.PrefixStore(key, store()),
            name,
            backend_options=_nccl_options(group),
            timeout=timeout(group),
            pg_tag=name,
            group_desc=f"commsat's copy of {group.group_desc}",
        )
    finally:
        world.bound_device_id = device
    c10d._world.pg_group_ranks[made] = {rank: place for place, rank in enumerate(members)}
    return name


def _options(group: ProcessGroup) -> list[Any]:
    return [getattr(group._get_backend(device), "options", None) for device in group._device_types]


def _nccl_options(group: ProcessGroup) -> Any:
    """New options with the group's stream priority and NCCL configuration, if it has those."""
    for theirs in _options(group):
        if hasattr(theirs, "is_high_priority_stream"):
            options = type(theirs)()
            options.is_high_priority_stream = theirs.is_high_priority_stream
            options.config, options._timeout = theirs.config, timeout(group)
            return options
    return None

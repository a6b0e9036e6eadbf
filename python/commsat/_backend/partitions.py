"""Cuts a post-grad graph into the partitions that commsat plans.

What lies between two stays as Inductor has it: mutations, random numbers, reads on the host, moves
between devices and custom operators. commsat would move nothing across most of them anyway.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch.distributed import get_process_group_ranks
from torch.fx import Graph, Node

from . import nodes


@dataclass
class Partition:
    members: list[Node]
    outputs: list[Node]
    """The members whose values the plan must give."""
    views: list[Node]
    """The members that are taken anew after the plan, so that they share memory as before."""
    last: Node
    """The node that its plan will follow."""

    def collectives(self) -> list[Node]:
        return [node for node in self.members if nodes.is_collective(node)]


def find(graph: Graph) -> list[Partition]:
    """The partitions that communicate, in order."""
    exchanged = (
        x for node in graph.nodes if nodes.is_collective(node) for x in nodes.tensors_of(node)
    )
    first = next(exchanged, None)
    if first is None:
        return []
    strided = [node for node in graph.nodes if "as_strided" in nodes.name_of(node)]
    exposed = {nodes.base_of(node.args[0]) for node in strided}

    partitions, taken = [], set()
    members: dict[Node, None] = {}
    for node in graph.nodes:
        if node in taken:
            continue
        if nodes.can_plan(node, first.device):
            if nodes.is_collective(node) and _has_twin_group(node, members):
                partitions.append(_close(members, node, exposed))
                members = {}
            whole = [node, *_followers(node)]
            members.update(dict.fromkeys(whole))
            taken.update(whole)
        elif not nodes.has_no_effect(node) or any(x in members for x in node.all_input_nodes):
            partitions.append(_close(members, node, exposed))
            members = {}
    return [
        partition for partition in partitions if partition.collectives() and _is_whole(partition)
    ]


def _has_twin_group(collective: Node, members: Iterable[Node]) -> bool:
    """Whether a member uses another process group of the same ranks.

    A plan knows a group only by its ranks, but each has its own stream, priority and time-out.
    """
    own = nodes.process_group(collective)
    others = {nodes.process_group(node) for node in members if nodes.is_collective(node)} - {own}
    return any({*get_process_group_ranks(own)} == {*get_process_group_ranks(x)} for x in others)


def _followers(node: Node) -> Iterator[Node]:
    """The waits and the picks of results, which belong to the node wherever they stand."""
    for user in node.users:
        if nodes.is_item(user) or nodes.name_of(user) == "wait_tensor":
            yield user
            yield from _followers(user)


def _close(members: dict[Node, None], end: Node, exposed: set[Node]) -> Partition:
    """`exposed` are the tensors whose memory is read by its strides."""
    outputs = {node for node in members if any(user not in members for user in node.users)}
    sharers = Counter(map(nodes.base_of, outputs))
    views = []
    for node in reversed(members):
        if node not in outputs or not nodes.is_view(node):
            continue
        base, parent = nodes.base_of(node), node.args[0]
        is_dense = (
            not isinstance(node.meta["val"], list | tuple) and nodes.name_of(node) != "expand"
        )
        if is_dense and base in members and base not in exposed and sharers[base] == 1:
            continue
        views.append(node)
        outputs.remove(node)
        if parent in members and parent not in outputs:
            outputs.add(parent)
        else:
            sharers[base] -= 1
    return Partition(
        list(members), [node for node in members if node in outputs], views[::-1], end.prev
    )


def _is_whole(partition: Partition) -> bool:
    """Whether only finished tensors leave the partition."""

    def is_in_flight(node: Node) -> bool:
        launch = node.args[0] if nodes.is_item(node) else node
        return nodes.is_collective(launch) and nodes.name_of(launch) != "shard_dim_alltoall"

    return not any(
        is_in_flight(node) or isinstance(node.meta.get("val"), list | tuple | None)
        for node in partition.outputs
    )

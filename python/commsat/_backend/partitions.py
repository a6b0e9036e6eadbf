"""Finds the partitions of a post-grad graph that commsat plans. Most graphs are one.

A partition ends only at a node that a plan can neither keep nor put off: a collective that must
stay on the user's group, a change of stream, or a use of memory that has been written in place.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import SymInt
from torch.distributed import get_process_group_ranks
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from commsat._declared import Declarations

from . import calls, declared, nodes
from .calls import Call, Purity


@dataclass
class Partition:
    members: list[Node]
    calls: dict[Node, Call]
    """The members that the plan keeps as they are."""
    host: list[Node]
    """The members that compute or check sizes. The plan sees only the sizes."""
    symbols: set[sympy.Symbol]
    """Those that its calls yield."""
    inputs: list[Node]
    outputs: list[Node]
    """The members whose tensors the plan must give."""
    host_outputs: list[Node]
    views: list[Node]
    """The members that are taken anew after the plan, so that they share memory as before."""
    strided: set[Node]
    """The members whose memory is read by an offset and strides."""
    writes: list[Node]
    """The copies into inputs that stand among the members, and are put off until after the plan."""
    last: Node
    """The node that its plan will follow."""
    declarations: Declarations
    """The operators that the rules declare, which its plan may call."""

    def collectives(self) -> list[Node]:
        return [node for node in self.members if nodes.is_collective(node)]


def find(graph: Graph, declarations: Declarations | None = None) -> list[Partition]:
    """The partitions that communicate, in order."""
    exchanged = (
        x for node in graph.nodes if nodes.is_collective(node) for x in nodes.tensors_of(node)
    )
    first = next(exchanged, None)
    if first is None:
        return []
    whole = _Whole(graph, first.device, declarations or {})
    partitions, taken, draft = [], set(), _Draft(whole)
    for node in graph.nodes:
        if node in taken or node in draft.members:
            continue
        if draft.conflicts_with(node) or not draft.add(node):
            if any(map(nodes.is_collective, draft.members)):
                partitions.append(draft.close(node))
            taken.update(draft.members)
            draft = _Draft(whole)
            draft.add(node)
    return list(filter(_is_whole, partitions))


class _Whole:
    """What is known of the graph as a whole."""

    def __init__(self, graph: Graph, device: torch.device, declarations: Declarations) -> None:
        self.device, self.declarations = device, declarations
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.strided = {
            nodes.base_of(x) for node in graph.nodes for x in nodes.read_by_strides(node)
        }
        self.new_symbols: dict[Node, set[sympy.Symbol]] = {}
        self.holders: dict[sympy.Expr, Node] = {}
        """For a symbol, the first node that has it as its value."""
        seen: set[sympy.Symbol] = set()
        for node in graph.nodes:
            value = node.meta.get("val")
            if new := nodes.symbols_in(value) - seen:
                self.new_symbols[node] = new
                seen |= new
            if isinstance(value, SymInt) and value.node.expr.is_Symbol:
                self.holders.setdefault(value.node.expr, node)
        self._copies_out = any(
            self._is_elsewhere(node) and not all(map(self._is_elsewhere, operands))
            for node in graph.nodes
            if (operands := list(filter(nodes.tensors_of, node.all_input_nodes)))
        )

    def can_plan(self, node: Node) -> bool:
        device = self.device
        return nodes.can_plan(node, device) or declared.can_plan(node, device, self.declarations)

    def may_race(self, node: Node) -> bool:
        """Whether the node makes, or may read, a copy to the host that nothing waits for.

        Only the order of the program says that such a copy has arrived.
        """
        return self._copies_out and any(map(self._is_elsewhere, (node, *node.all_input_nodes)))

    def _is_elsewhere(self, node: Node) -> bool:
        return any(x.device != self.device for x in nodes.tensors_of(node))


@dataclass
class _Draft:
    """A partition that may still grow."""

    whole: _Whole
    members: set[Node] = field(default_factory=set)
    calls: dict[Node, Call] = field(default_factory=dict)
    host: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)
    written: set[StorageWeakRef | None] = field(default_factory=set)
    groups: dict[frozenset[int], Any] = field(default_factory=dict)

    def conflicts_with(self, node: Node) -> bool:
        """Whether the node can only be in the next partition."""
        if nodes.is_collective(node) and nodes.can_plan(node, self.whole.device):
            # A plan knows a group only by its ranks, but each has its own stream and time-out.
            group = nodes.process_group(node)
            if self.groups.get(frozenset(get_process_group_ranks(group)), group) is not group:
                return True
        if not self.writes or self._is_write(node):
            return False
        read = (x for operand in node.all_input_nodes for x in nodes.tensors_of(operand))
        reads_written = any(nodes.storage(x) in self.written for x in read)
        return reads_written or calls.purity_of(node) is Purity.EFFECTFUL

    def add(self, node: Node) -> bool:
        """Returns false if the node ends the partition."""
        symbols = self.whole.new_symbols.get(node, set())
        if self._is_write(node):
            self.writes.append(node)
            self.written.update(map(nodes.storage, nodes.tensors_of(node.args[0])))
        elif self.whole.can_plan(node) and not symbols:
            self.members.update((node, *_followers(node)))
            if nodes.is_collective(node):
                group = nodes.process_group(node)
                self.groups[frozenset(get_process_group_ranks(group))] = group
        elif node.op in ("placeholder", "get_attr") or nodes.is_item(node) or _is_on_host(node):
            # Any other stays where it is, ahead of the plan.
            if not self.members.isdisjoint(node.all_input_nodes):
                self.members.add(node)
                self.host.append(node)
        elif (purity := calls.purity_of(node)) is not None:
            purity = max(purity, Purity.ORDERED) if self.whole.may_race(node) else purity
            call = calls.keep(node, purity, self.members, self.whole.strided, symbols)
            self.calls[node] = call
            self.members.update((node, *call.picks))
        else:
            return False
        return True

    def _is_write(self, node: Node) -> bool:
        is_copy = node.target is torch.ops.aten.copy_.default
        return is_copy and nodes.base_of(node.args[0]) not in self.members

    def close(self, end: Node) -> Partition:
        whole, inside = self.whole, self.members
        members = sorted(inside, key=whole.position.__getitem__)
        used = {node for node in members if not inside.issuperset(node.users)}
        outputs, views = _without_views(set(filter(nodes.tensors_of, used)), members, whole.strided)
        # A later partition may need a symbol that no node takes from this one.
        used.update(whole.holders.values() if end.op != "output" else ())
        used.update(x for view in views for x in view.all_input_nodes)

        inputs = {x for node in members for x in node.all_input_nodes}
        symbols = {
            x for node in (*members, *inputs) for x in nodes.symbols_in(node.meta.get("val"))
        }
        holders = (whole.holders[symbol] for symbol in symbols & whole.holders.keys())
        inputs.update(x for x in holders if whole.position[x] < whole.position[end])
        return Partition(
            members=members,
            calls=self.calls,
            host=self.host,
            symbols={x for node in members for x in whole.new_symbols.get(node, ())},
            inputs=sorted(inputs - inside, key=whole.position.__getitem__),
            outputs=[node for node in members if node in outputs],
            host_outputs=[node for node in members if node in used and not nodes.tensors_of(node)],
            views=views,
            strided=whole.strided & inside,
            writes=self.writes,
            last=end.prev,
            declarations=whole.declarations,
        )


def _is_on_host(node: Node) -> bool:
    """Whether the node computes a size or looks up an object, and reads no tensor's elements."""
    if nodes.tensors_of(node) or node.meta.get("unbacked_bindings"):
        return False
    if any(map(nodes.tensors_of, node.all_input_nodes)):
        return nodes.is_size_of_tensor(node)
    is_lookup = nodes.namespace_of(node) in ("_dtensor", "device_mesh", "coor")
    return is_lookup or nodes.has_no_effect(node)


def _followers(node: Node) -> Iterator[Node]:
    """The waits and the picks of results, which belong to the node wherever they stand."""
    is_sent = nodes.is_collective(node) or nodes.is_wait(node)
    for result in (node, *nodes.picks_of(node)):
        yield result
        for user in result.users:
            if is_sent and nodes.name_of(user) == "wait_tensor":
                yield from _followers(user)


def _without_views(
    used: set[Node], members: list[Node], strided: set[Node]
) -> tuple[set[Node], list[Node]]:
    """The outputs that the `used` tensors come from, and the views in between."""
    outputs, inside, views = set(used), set(members), []
    sharers = Counter(map(nodes.base_of, outputs))
    for node in reversed(members):
        if node not in outputs or not nodes.is_view(node):
            continue
        base, parent = nodes.base_of(node), node.args[0]
        is_dense = (
            not isinstance(node.meta["val"], list | tuple) and nodes.name_of(node) != "expand"
        )
        if is_dense and base in inside and base not in strided and sharers[base] == 1:
            continue
        views.append(node)
        outputs.remove(node)
        if parent in inside and parent not in outputs:
            outputs.add(parent)
        else:
            sharers[base] -= 1
    return outputs, views[::-1]


def _is_whole(partition: Partition) -> bool:
    """Whether only single tensors leave the partition."""
    return all(isinstance(node.meta["val"], torch.Tensor) for node in partition.outputs)

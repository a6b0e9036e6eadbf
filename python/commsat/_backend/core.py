"""Finds the core of a plan, which is the part that a rank's peers depend on.

The core is the plan's collectives, and the work around them as far as the first values that the
original graph has too. Any graph that contains the original's counterpart of that part can run it,
whatever it computes elsewhere and on whichever sizes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch.fx import Graph, Node

from . import nodes
from .dump import Dump

if TYPE_CHECKING:
    from .splice import Replacement


@dataclass(frozen=True)
class Rewrite:
    """A partition beside its traced plan, copied so that they outlast the compilation."""

    inputs: dict[str, Node]
    members: list[Node]
    replicated: set[str]
    """The inputs that the plan takes for equal on some ranks."""
    plan: Graph
    equals: dict[Node, Node]
    """For an input or a member, the node of the plan that has its value, if there is one."""

    @staticmethod
    def of(replacement: Replacement, dump: Dump, text: str) -> Rewrite:
        original, plan = Graph(), Graph()
        copies = {node: original.placeholder(name) for name, node in dump.inputs.items()}
        for node, copy in copies.items():
            copy.meta["val"] = node.meta["val"]
        for node in replacement.partition.members:
            copies[node] = original.node_copy(node, copies.__getitem__)
        plan.graph_copy(replacement.graph, copies)
        given = zip(replacement.inputs, replacement.graph.find_nodes(op="placeholder"), strict=True)
        return Rewrite(
            inputs={name: copies[node] for name, node in dump.inputs.items()},
            members=[copies[node] for node in replacement.partition.members],
            replicated=set(re.findall(r"^input (\w+):.* replicated", text, re.MULTILINE)),
            plan=plan,
            equals={copies[a]: copies[b] for a, b in (*replacement.equals.items(), *given)},
        )


@dataclass(frozen=True)
class Core:
    steps: list[Node]
    """The nodes of the plan, in its order."""
    operands: dict[Node, Node]
    """For each node of the plan that the steps read, the original node with its value."""
    results: dict[Node, Node]
    """For an original node, the step that gives its value."""
    shared: set[Node]
    """The original nodes whose values the peers may count on being the same as their own."""


def find(rewrite: Rewrite, keeps_replicas: bool) -> Core:
    """With `keeps_replicas`, the core also has all replicated work that follows a collective.

    The plan may round that work otherwise than the original, and replicas should keep equal bits.
    """
    shared = _perhaps_replicated(rewrite)
    launches = [node for node in rewrite.members if nodes.is_collective(node)]

    def changed_users(node: Node) -> Iterable[Node]:
        if node not in rewrite.equals:
            return list(node.users)
        return [user for user in node.users if keeps_replicas and user in shared]

    changed = closure(launches, changed_users)
    results = {old: new for old, new in rewrite.equals.items() if old in changed}
    fixed = {rewrite.equals[old] for old in changed | shared if old in rewrite.equals}
    given = {
        new: old
        for old, new in rewrite.equals.items()
        if old.op == "placeholder" or not (new in fixed or new.op == "placeholder")
    }
    sent = [nodes.awaited(node) for node in rewrite.plan.nodes if nodes.is_collective(node)]
    needed = closure([*sent, *results.values()], lambda x: () if x in given else x.all_input_nodes)
    return Core(
        steps=[node for node in rewrite.plan.nodes if node in needed and node not in given],
        operands={new: old for new, old in given.items() if new in needed},
        results=results,
        shared=shared,
    )


def closure(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set[Node](), list(start)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending.extend(neighbours(node))
    return found


def _perhaps_replicated(rewrite: Rewrite) -> set[Node]:
    found = {rewrite.inputs[name] for name in rewrite.replicated}
    for node in rewrite.members:
        if nodes.is_collective(node):
            is_replicated = nodes.is_equalizing(node)
        else:
            is_replicated = all(operand in found for operand in node.all_input_nodes)
        if is_replicated:
            found.add(node)
    return found

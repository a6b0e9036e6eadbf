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

from . import declared, nodes
from .calls import Call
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
    kept: set[Node]
    """The members that the plan keeps as they are: calls, and the picks of their results."""
    opaque: set[Node]
    """Those of them that the plan knows nothing of, since it has not merged them with another."""
    foreign: dict[Node, str]
    """The plan's calls that may hide a collective, with their targets."""

    @staticmethod
    def of(replacement: Replacement, dump: Dump, text: str) -> Rewrite:
        partition, equals = replacement.partition, replacement.equals
        original, plan = Graph(), Graph()
        copies = {node: original.placeholder(node.name) for node in partition.inputs}
        for node, copy in copies.items():
            copy.meta["val"] = node.meta.get("val")
        for node in partition.members:
            copies[node] = original.node_copy(node, copies.__getitem__)
            if nodes.is_collective(node):
                copies[node].update_arg(len(node.args) - 1, nodes.group_of(node))
        plan.graph_copy(replacement.graph, copies)
        made = {call.node for call in replacement.calls}
        unmerged = (alike for alike in dump.calls.values() if all(x.node in made for x in alike))
        foreign = [call for call in replacement.calls if call.purity and call.is_foreign]

        def with_picks(calls: Iterable[Call]) -> set[Node]:
            return {copies[x] for call in calls for x in (call.node, *call.picks)}

        return Rewrite(
            inputs={name: copies[node] for name, node in dump.inputs.items()},
            members=[copies[node] for node in partition.members],
            replicated=set(re.findall(r"^input (\w+):.* replicated", text, re.MULTILINE)),
            plan=plan,
            equals={copies[old]: copies[new] for old, new in equals.items()},
            kept=with_picks(replacement.calls),
            opaque=with_picks(call for alike in unmerged for call in alike),
            foreign={
                copies[equals[call.node]]: call.target for call in foreign if call.node in equals
            },
        )


@dataclass(frozen=True)
class Core:
    steps: list[Node]
    """The nodes of the plan in its order, and among them its calls that may hide a collective."""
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
        users = [user for user in node.users if nodes.tensors_of(user) and user not in rewrite.kept]
        if node not in rewrite.equals:
            return users
        return [user for user in users if keeps_replicas and user in shared]

    # A kernel may go on past a value that it gives, and need more operands for that.
    kernels = filter(declared.communicates, rewrite.plan.nodes)
    fused = {pick for kernel in kernels for pick in nodes.picks_of(kernel)}
    launches += [old for old, new in rewrite.equals.items() if new in fused]
    changed = closure(launches, changed_users)
    results = {old: new for old, new in rewrite.equals.items() if old in changed}
    fixed = {rewrite.equals[old] for old in changed | shared if old in rewrite.equals}
    given = {new: old for old, new in rewrite.equals.items() if new not in fixed}
    for old, new in rewrite.equals.items():
        if old.op == "placeholder" or old in rewrite.kept:
            given[new] = old
    ends = [*arrivals(rewrite.plan.nodes), *results.values()]
    needed = closure(ends, lambda x: () if x in given else operands_of(x))
    steps = (needed - given.keys()) | rewrite.foreign.keys()
    return Core(
        steps=[node for node in rewrite.plan.nodes if node in steps],
        operands={new: old for new, old in given.items() if new in needed},
        results=results,
        shared=shared,
    )


def arrivals(steps: Iterable[Node]) -> list[Node]:
    """The nodes of a plan that complete its collectives, those in declared kernels too."""
    launches = (x for x in steps if nodes.is_collective(x) or declared.communicates(x))
    return list(map(nodes.awaited, launches))


def operands_of(node: Node) -> list[Node]:
    """Those that hold tensors. A graph gets any size from its formula."""
    return [operand for operand in node.all_input_nodes if nodes.tensors_of(operand)]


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
            is_replicated = node not in rewrite.kept and found.issuperset(node.all_input_nodes)
        if is_replicated:
            found.add(node)
    return found

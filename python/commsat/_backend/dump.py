"""Writes a partition as an FX dump whose text depends on nothing outside the partition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Node

from . import nodes
from .partitions import Partition


@dataclass
class Dump:
    text: str
    inputs: dict[str, Node]
    members: dict[str, Node]


def write(
    partition: Partition, known: Mapping[Node, str], group_name: Callable[[Node], str]
) -> Dump:
    """`known` has the names of the values that are the same variable on every rank."""
    members, counts = set(partition.members), Counter[str]()
    names: dict[Node, str] = {}

    def fresh(stem: str) -> str:
        counts[stem] += 1
        # A plan names new values like `add_1`, and must not come upon one of these names.
        return f"{stem}_n{counts[stem]}"

    inputs = _symbols(partition)
    for node in (x for member in partition.members for x in member.all_input_nodes):
        if node not in members and node not in names:
            value = node.meta["val"]
            size = str(value.node.expr) if isinstance(value, SymInt) else None
            names[node] = size if size in inputs else known.get(node) or fresh("value")
            inputs.setdefault(names[node], node)

    def spell(argument: Any) -> str:
        if isinstance(argument, Node):
            return names[argument]
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(spell, argument))}]"
        return repr(torch.device(argument.type) if isinstance(argument, torch.device) else argument)

    parameters = "".join(f", {name}{_annotation(node)}" for name, node in inputs.items())
    lines = [f"def forward(self{parameters}):"]
    for node in partition.members:
        arguments = [spell(argument) for argument in node.args]
        if nodes.is_item(node):
            value = f"{arguments[0]}[{arguments[1]}]"
        else:
            if nodes.is_collective(node):
                arguments[-1] = repr(group_name(node))
            arguments += [f"{name} = {spell(value)}" for name, value in node.kwargs.items()]
            value = f"torch.ops.{node.target}({', '.join(arguments)})"
        names[node] = fresh(nodes.name_of(node).strip("_") or "getitem")
        lines.append(f"    {names[node]}{_annotation(node)} = {value}")
    lines.append(f"    return {spell(partition.outputs)}")
    return Dump("\n".join(lines) + "\n", inputs, {names[node]: node for node in partition.members})


def _annotation(node: Node) -> str:
    def size(value: int | SymInt) -> str:
        return str(value.node.expr if isinstance(value, SymInt) else value)

    value = node.meta.get("val")
    if isinstance(value, Tensor):
        return f': "{nodes.DTYPES[value.dtype]}[{", ".join(map(size, value.shape))}]"'
    return f': "Sym({size(value)})"' if isinstance(value, int | SymInt) else ""


def _symbols(partition: Partition) -> dict[str, Node]:
    """For each symbol in the partition's sizes, an earlier node that holds its value."""
    around = {x for node in partition.members for x in (node, *node.all_input_nodes)}
    sizes = [size for node in around for x in nodes.tensors_of(node) for size in x.shape]
    sizes += [node.meta.get("val") for node in around]
    wanted = {s for size in sizes if isinstance(size, SymInt) for s in size.node.expr.free_symbols}
    found: dict[str, Node] = {}
    for node in partition.last.graph.nodes if wanted else ():
        if node is partition.last.next:
            break
        if isinstance(value := node.meta.get("val"), SymInt) and value.node.expr in wanted:
            found.setdefault(str(value.node.expr), node)
    return dict(sorted(found.items()))

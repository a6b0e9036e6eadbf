"""Finds where the inputs that a forward graph overwrites are still replicated in the next call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.fx import GraphModule, Node, map_arg

from commsat._store import digest

from . import nodes

Claims = Mapping[Node, tuple[str, list[int] | None]]
"""For a placeholder, its name and the ranks that hold the same value."""


def lasting(module: GraphModule, claims: Claims) -> dict[Node, tuple[list[int] | None, str]]:
    """For each replicated placeholder that is written, its lasting replicas and a digest.

    The replicas hold if those ranks compute the update alike, which their digests must confirm.
    """
    equal = {node: set(ranks or ()) for node, (_, ranks) in claims.items()}
    writes = {node: values for node, values in writes_of(module).items() if equal.get(node)}
    if not writes:
        return {}
    is_stable = False
    # One input's update may read another input, which may turn out to drift.
    while not is_stable:
        facts = _facts(module, claims, equal)
        kept = {
            node: equal[node].intersection(*(facts[value][0] for value in values))
            for node, values in writes.items()
        }
        is_stable = all(kept[node] == equal[node] for node in writes)
        equal |= kept
    return {
        node: (sorted(equal[node]) or None, digest([facts[value][1] for value in values]))
        for node, values in writes.items()
    }


def writes_of(module: GraphModule) -> dict[Node, list[Node]]:
    """The nodes whose values each placeholder takes, in the graph or in AOTAutograd's epilogue."""
    found: dict[Node, list[Node]] = {}
    for node in module.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        for argument, given in zip(schema.arguments if schema else (), node.args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                map_arg(given, lambda x, by=node: found.setdefault(nodes.base_of(x), []).append(by))
    output = module.graph.output_node()
    for value, origin in zip(output.args[0], output.meta.get("desc", ()), strict=False):
        while hasattr(origin, "base"):
            origin = origin.base
        if isinstance(origin, InputMutationAOTOutput):
            for node in module.graph.find_nodes(op="placeholder"):
                held = node.meta.get("desc")
                if origin.mutated_input in (held, getattr(held, "base", None)):
                    found.setdefault(node, []).append(value)
    return found


def _facts(
    module: GraphModule, claims: Claims, equal: Mapping[Node, set[int]]
) -> dict[Node, tuple[set[int], str]]:
    """For each node, the ranks that hold its value and a digest of how it is computed."""
    facts: dict[Node, tuple[set[int], str]] = {}
    world = set(range(dist.get_world_size()))
    for node in module.graph.nodes:
        if node in claims:
            facts[node] = equal[node], claims[node][0]
        elif nodes.is_equalizing(node):
            # The result is equal whatever each rank has put in.
            members = dist.get_process_group_ranks(nodes.process_group(node))
            facts[node] = set(members), digest([node.name, members])
        elif _is_deterministic(node):
            arguments = map_arg((node.args, node.kwargs), lambda x: facts[x][1])
            ranks = world.intersection(*(facts[x][0] for x in node.all_input_nodes))
            facts[node] = ranks, digest([str(node.target), _without_device_indices(arguments)])
        else:
            facts[node] = set(), ""
    return facts


def _is_deterministic(node: Node) -> bool:
    if nodes.is_item(node) or nodes.is_wait(node):
        return True
    is_builtin = getattr(node.target, "namespace", "") in ("aten", "prims")
    is_random = is_builtin and torch.Tag.nondeterministic_seeded in node.target.tags
    return (
        is_builtin and not is_random and not nodes.name_of(node).startswith(("inductor_", "empty"))
    )


def _without_device_indices(arguments: Any) -> str:
    plain = torch.fx.node.map_aggregate(
        arguments, lambda x: x.type if isinstance(x, torch.device) else x
    )
    return repr(plain)

"""Gives each node of a traced plan the metadata of the node that it stands for.

Inductor names its kernels by that metadata, and profilers and users' passes read it. A value keeps
its name from the dump to the plan's Python, and one that a rule adds is named after an old one.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping

from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from . import nodes

# These describe a node's value and arguments, which tracing has found anew.
_TRACED = {"val", "tensor_meta", "example_value", "eager_input_vals", "unbacked_bindings"}
_STATEMENT = "commsat_statement"
_VALUES = "commsat_values"


def marked(source: str) -> str:
    """A plan's Python, in which each statement of the step marks the nodes that it has made."""
    module = ast.parse(source)
    build = next(node for node in module.body if isinstance(node, ast.FunctionDef))
    *_, step = (node for node in build.body if isinstance(node, ast.FunctionDef))
    statements, step.body = step.body, []
    for statement in statements:
        step.body.append(statement)
        if isinstance(statement, ast.Assign):
            variable = ast.unparse(statement.targets[0])
            step.body += ast.parse(f"_mark({variable!r}, ({variable}))").body
    return f"{ast.unparse(module)}\nfrom {__name__} import mark as _mark\n"


def mark(variable: str, value: object) -> None:
    """Says that the nodes which were traced since the last mark compute `variable`."""
    tracer = get_proxy_mode().tracer
    for node in reversed(tracer.graph.nodes):
        if _STATEMENT in node.meta:
            break
        node.meta[_STATEMENT] = variable
    if isinstance(value, Tensor):
        holder = get_proxy_slot(value, tracer).proxy.node
        holder.meta.setdefault(_VALUES, []).append(variable.removesuffix("_done"))


def values_of(traced: Node, originals: Mapping[str, Node]) -> list[Node]:
    """The nodes of the partition that have the very same value as `traced`."""
    named = (originals[name] for name in traced.meta.pop(_VALUES, ()) if name in originals)
    # Import joins a collective with the copies that turn it to another dimension, under its name.
    return [nodes.awaited(x) for x in named if nodes.type_of(x) == nodes.type_of(traced)]


def inherit(traced: Node, originals: Mapping[str, Node]) -> None:
    """`originals` has the nodes of the partition by their names in the dump."""
    name = traced.meta.pop(_STATEMENT, "")
    while name and name not in originals:
        name = name.rpartition("_")[0]
    if not name:
        return
    original = originals[name]
    # A value takes the name of a later node that only passes it on.
    while _passes_on(original) and not _passes_on(traced) and original.args[0].op != "placeholder":
        original = original.args[0]
    traced.meta |= {key: value for key, value in original.meta.items() if key not in _TRACED}
    if nodes.is_collective(traced) or nodes.is_wait(traced):
        traced.meta["original_aten"] = traced.target


def _passes_on(node: Node) -> bool:
    return nodes.is_item(node) or nodes.is_view(node) or nodes.name_of(node) == "clone"

"""The nodes that a plan keeps as they are, and what they may do besides computing their results.

To commsat each is an opaque call. It is priced and moved, but no rule looks into it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Container
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import nodes


class Purity(IntEnum):
    """As in a graph. No kept call is `pure`, so none is trusted to give all ranks the same bits."""

    NONDETERMINISTIC = 0
    ORDERED = 1
    EFFECTFUL = 2


# What each higher-order operator does besides running the operator or subgraphs that it is given.
_WRAPPERS = {
    **dict.fromkeys(("cond", "while_loop", "scan", "associative_scan"), Purity.NONDETERMINISTIC),
    **dict.fromkeys(("map_impl", "invoke_subgraph", "out_dtype"), Purity.NONDETERMINISTIC),
    **dict.fromkeys(("flex_attention", "flex_attention_backward"), Purity.NONDETERMINISTIC),
    **dict.fromkeys(nodes.CUSTOM_WRITES, Purity.NONDETERMINISTIC),
    **dict.fromkeys(("run_and_save_rng_state", "run_with_rng_state"), Purity.ORDERED),
    **dict.fromkeys(("graphsafe_run_with_rng_state", "with_effects"), Purity.ORDERED),
}
# These act on all the work around them, or leave work in flight.
_NAMESPACES_THAT_CUT = re.compile("c10d|^streams$|^profiler$|^mempool$")
_NAMES_THAT_COMMUNICATE = re.compile(
    "all_?(reduce|gather|to_?all)|reduce_?scatter|a2a|broadcast|barrier|send|recv|p2p|ring|"
    "dispatch|combine|moe|comm|dist|parallel|nccl|shmem|symm|deep_?ep"
)
_PARAMETERS_THAT_COMMUNICATE = re.compile("group(_name)?$|^pg$|comm|mesh|rank|world|peer|handle")


@dataclass(frozen=True)
class Call:
    node: Node
    purity: Purity
    operands: list[Node]
    """The tensors that the plan hands to it."""
    views: set[Node]
    """The views between those and its arguments, which are taken anew for it."""
    picks: list[Node]
    results: list[Node]
    """Those of it and its picks that the plan sees: tensors, and sizes that depend on data."""

    @property
    def target(self) -> str:
        """The name of its operator, or of the one that it wraps."""
        target = next(iter(_wrapped(self.node)), self.node.target)
        return str(target) if isinstance(target, OpOverload) else f"higher_order.{target.name()}"

    @property
    def is_foreign(self) -> bool:
        """Whether it may run code that is not PyTorch's own."""
        return not self.target.startswith(("aten.", "prims."))

    def description(self) -> str:
        """Equal for calls that do the same to equal operands, so that one can serve for both."""

        def describe(node: Node) -> Any:
            if node in self.operands:
                value = node.meta["val"]
                layout = value.shape, value.stride(), value.storage_offset(), value.device
                return self.operands.index(node), *layout
            if node is self.node or node in self.views:
                return str(node.target), map_arg((node.args, node.kwargs), describe)
            inner = _subgraph(node)
            return inner.code if inner and not inner.graph.find_nodes(op="get_attr") else node.name

        paths = [(pick.args[1], pick in self.results) for pick in self.picks]
        return self.node.name if self.purity else repr((describe(self.node), paths))


def sees_memory(node: Node) -> bool:
    """Whether more than the values and the strides of its operands may matter to the node."""
    return not nodes.is_builtin(node) or nodes.is_view(node) or bool(nodes.read_by_strides(node))


def keep(
    node: Node,
    purity: Purity,
    members: Container[Node],
    strided: Container[Node],
    new_symbols: Collection[sympy.Symbol],
) -> Call:
    """`strided` are the tensors that are read by strides, and `new_symbols` are the node's."""
    given: list[Node] = []
    map_arg((node.args, node.kwargs), lambda x: given.append(x) if nodes.tensors_of(x) else None)
    sharers, operands, views = Counter(map(nodes.base_of, set(given))), [], set()
    for operand in given:
        base = nodes.base_of(operand)
        is_alone = base in members and base not in strided and sharers[base] == 1
        if sees_memory(node) and not (is_alone and _is_dense(operand.meta["val"])):
            while operand in members and nodes.is_view(operand):
                views.add(operand)
                operand = operand.args[0]
        # A graph has no type for any other input, and needs none to order the call.
        if operand in members or operand.meta["val"].dtype in nodes.DTYPES:
            operands.append(operand)

    picks = list(nodes.picks_of(node))
    in_shapes = {size for x in nodes.tensors_of(node) for size in nodes.symbols_in(x)}
    unseen, results = set(new_symbols) - in_shapes, []
    for result in (node, *picks):
        value = result.meta.get("val")
        if isinstance(value, SymInt) and value.node.expr in unseen:
            unseen.remove(value.node.expr)
            results.append(result)
        elif isinstance(value, Tensor):
            results.append(result)

    # The plan does not see the other values on the host. Their order is that of the effects.
    on_host = [x for user in (node, *views) for x in user.all_input_nodes if x in members]
    on_host += [x for x in (node, *picks) if x.users]
    if new_symbols or node.meta.get("unbacked_bindings") or not all(map(nodes.tensors_of, on_host)):
        purity = max(purity, Purity.ORDERED)
    return Call(node, purity, operands, views, picks, results)


def purity_of(node: Node) -> Purity | None:
    """`None` if a plan cannot keep the node, so that it must stand between two partitions."""
    operands = [x for operand in node.all_input_nodes for x in nodes.tensors_of(operand)]
    results = nodes.tensors_of(node)
    containers = (isinstance(x.meta.get("val"), list | tuple | dict) for x in node.all_input_nodes)
    if any(containers) or any(x.layout != torch.strided for x in (*operands, *results)):
        return None
    if nodes.is_view(node):
        # Taking it anew would make up new symbols.
        return None if node.meta.get("unbacked_bindings") else Purity.NONDETERMINISTIC
    is_alias = not set(map(nodes.storage, operands)).isdisjoint(map(nodes.storage, results))
    return None if is_alias or not callable(node.target) else _effect_of(node)


def _effect_of(node: Node) -> Purity | None:
    if isinstance(node.target, OpOverload):
        return None if node.target._schema.is_mutable else _effect_of_operator(node.target, node)
    if not isinstance(node.target, HigherOrderOperator):
        return None
    effects = [_WRAPPERS.get(node.target.name())]
    effects += (_effect_of_operator(inner, node) for inner in _wrapped(node))
    for module in filter(None, map(_subgraph, node.all_input_nodes)):
        for inner in module.graph.nodes:
            if nodes.is_collective(inner) or nodes.is_wait(inner):
                effects.append(Purity.EFFECTFUL)
            elif nodes.name_of(inner) or not (inner.op == "output" or nodes.has_no_effect(inner)):
                effects.append(_effect_of(inner))
    known = [effect for effect in effects if effect is not None]
    return max(known) if len(known) == len(effects) else None


def _effect_of_operator(operator: OpOverload, node: Node) -> Purity | None:
    """`node` calls the operator, or wraps it."""
    if _NAMESPACES_THAT_CUT.search(operator.namespace):
        return None
    if operator.namespace in ("aten", "prims"):
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if node.target is operator and "attention" in operator._opname:
            is_random = bool(nodes.argument(node, "dropout_p"))
        # Two empty tensors must not become one, and Inductor's random calls may ignore their seed.
        is_unique = operator._opname.startswith(("empty", "inductor_", "_make_token"))
        has_effect = is_random or is_unique or not nodes.tensors_of(node)
        return Purity.ORDERED if has_effect else Purity.NONDETERMINISTIC
    # Any custom operator may draw random numbers.
    return Purity.EFFECTFUL if _may_communicate(operator) else Purity.ORDERED


def _may_communicate(operator: OpOverload) -> bool:
    """A collective that this misses still meets its peers, since all ranks keep one order."""
    schema = operator._schema
    return operator.namespace != "device_mesh" and bool(
        _NAMES_THAT_COMMUNICATE.search(schema.name.lower())
        or any(_PARAMETERS_THAT_COMMUNICATE.search(x.name) for x in schema.arguments)
        or not (schema.returns or schema.is_mutable)
    )


def _wrapped(node: Node) -> list[OpOverload]:
    return [argument for argument in node.args if isinstance(argument, OpOverload)]


def _subgraph(node: Node) -> GraphModule | None:
    value = nodes.attribute(node) if node.op == "get_attr" else None
    return value if isinstance(value, GraphModule) else None


def _is_dense(x: Tensor) -> bool:
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return bool(statically_known_true(reach + 1 == x.numel()))

"""Guards a traced plan against the ways in which Inductor's later passes share memory wrongly.

Each would give a wrong number on a graph that plans often have and users seldom write.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch
from torch._inductor.fx_passes import reinplace
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from . import nodes
from .core import closure
from .partitions import Partition

aten = torch.ops.aten

_MADE_IN_PLACE = {
    *reinplace.inplaceable_ops,
    *reinplace.inplaceable_foreach_ops,
    *reinplace._SCATTER_OP_TO_VIEW,
}


def guard(plan: Graph, partition: Partition) -> None:
    """Must be called in the fake mode of the plan's values."""
    _keep_clones(plan, partition)
    _copy_into_buckets(plan)
    _wait_before_writes(plan)


def separate_written(calls: Iterable[Node]) -> None:
    """Inductor drops the clone that a call is to write, even if the call also gets the original."""
    for call in calls:
        sharers = Counter(map(_without_no_ops, filter(nodes.tensors_of, call.all_input_nodes)))
        for written in call.kwargs.get("_all_bases", ()):
            if sharers[_without_no_ops(written)] > 1:
                _copy_for(call, written)


def realize_before_writes(graph: Graph) -> None:
    """Inductor computes a value lazily, even after a custom operator has overwritten its operand.

    Its own reordering usually hides that, but plans keep their order.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    for write in list(filter(_is_custom_write, graph.nodes)):
        written = set(map(nodes.base_of, write.all_input_nodes))

        def earlier_users(node: Node, limit: int = position[write]) -> list[Node]:
            return [user for user in node.users if position[user] < limit]

        for node in sorted(closure(written, earlier_users), key=position.__getitem__):
            later = [user for user in node.users if position[user] > position[write]]
            is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
            is_lazy = is_tensor and not (nodes.is_collective(node) or nodes.is_wait(node))
            if later and is_lazy and nodes.base_of(node) not in written:
                with graph.inserting_after(node):
                    realized = graph.call_function(
                        torch.ops._inductor_test.realize.default, (node,)
                    )
                realized.meta["val"], position[realized] = node.meta["val"], position[node]
                for user in later:
                    user.replace_input_with(node, realized)


def copy_written_inputs(graph: Graph) -> None:
    """Inductor reduces in an input's memory if the graph overwrites that input later.

    It does not notice when a second in-place operator then makes that memory a result.
    """
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {nodes.base_of(write.args[0]) for write in writes}
    for node in [x for x in graph.nodes if nodes.is_collective(x) and x.target in _MADE_IN_PLACE]:
        aliases = closure([node], lambda x: filter(_passes_memory_on, x.users))
        users = (user for alias in aliases for user in alias.users)
        if any(user.target in _MADE_IN_PLACE or _is_custom_write(user) for user in users):
            for operand in node.all_input_nodes:
                if _without_no_ops(operand) in written:
                    _copy_for(node, operand)


def _passes_memory_on(node: Node) -> bool:
    return _is_no_op(node) or nodes.is_wait(node) or nodes.is_item(node)


def _keep_clones(plan: Graph, partition: Partition) -> None:
    """Inductor drops a clone, even if a result then shares its memory or a write reaches it."""
    graph = partition.last.graph
    returned = set(map(nodes.base_of, graph.output_node().all_input_nodes))
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = set().union(*map(_memory, writes))
    results = plan.output_node().args[0][: len(partition.outputs)]
    sharers = Counter(map(_without_no_ops, results))
    for result, original in zip(results, partition.outputs, strict=True):
        clone, source = nodes.base_of(result), _without_no_ops(result)
        is_shared = source.op == "placeholder" or sharers[source] > 1
        is_seen = (
            nodes.base_of(original) in returned or nodes.storage(source.meta["val"]) in written
        )
        if clone is not source and is_shared and is_seen:
            _copy_for(clone, clone.args[0])


def _copy_into_buckets(plan: Graph) -> None:
    """Inductor computes a tensor inside its concatenation, which an all_reduce then overwrites."""
    reductions = (x for x in plan.nodes if nodes.is_collective(x) and x.target in _MADE_IN_PLACE)
    buckets = [_without_no_ops(x) for node in reductions for x in node.all_input_nodes]
    for bucket in (x for x in buckets if x.target is aten.cat.default):
        for part in bucket.all_input_nodes:
            chain = [part]
            while _is_no_op(chain[-1]):
                chain.append(chain[-1].args[0])
            if any(len(node.users) > 1 or node.op == "placeholder" for node in chain):
                _copy_for(bucket, part)


def _wait_before_writes(plan: Graph) -> None:
    """Inductor updates a tensor in place although a collective is still reading it."""
    in_flight: dict[Node, set[StorageWeakRef | None]] = {}
    for node in list(plan.nodes):
        in_flight.pop(node, None)
        if node.target in _MADE_IN_PLACE or _is_custom_write(node):
            written = _memory(node)
            for wait in [wait for wait, read in in_flight.items() if read & written]:
                node.prepend(wait)
                del in_flight[wait]
        if nodes.is_collective(node) and (wait := nodes.awaited(node)) is not node:
            in_flight[wait] = _memory(node)


def _memory(node: Node) -> set[StorageWeakRef | None]:
    """The storages of the node's first argument, or of all that a custom operator is given."""
    if _is_custom_write(node):
        operands = node.all_input_nodes
    else:
        operands = node.args[0] if isinstance(node.args[0], list | tuple) else node.args[:1]
    tensors = (x for operand in operands for x in nodes.tensors_of(_without_no_ops(operand)))
    return set(map(nodes.storage, tensors))


def _is_custom_write(node: Node) -> bool:
    return getattr(node.target, "__name__", "") in nodes.CUSTOM_WRITES


def _is_no_op(node: Node) -> bool:
    return nodes.is_view(node) or node.target is aten.clone.default


def _without_no_ops(node: Node) -> Node:
    while _is_no_op(node):
        node = node.args[0]
    return node


def _copy_for(user: Node, value: Node) -> None:
    """Reversing no dimensions is a copy that Inductor keeps, unlike a clone."""
    with user.graph.inserting_before(user):
        copy = user.graph.call_function(torch.ops.prims.rev.default, (value, []))
    copy.meta["val"] = copy.target(value.meta["val"], [])
    user.replace_input_with(value, copy)

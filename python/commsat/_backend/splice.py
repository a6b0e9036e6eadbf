"""Traces a plan's Python to Inductor's operators, and puts it in the place of its partition."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.multiprocessing.reductions import StorageWeakRef

from commsat._native import Error, Program
from commsat._plan import builder

from . import hazards, nodes, provenance
from .dump import Dump
from .partitions import Partition


@dataclass
class Replacement:
    """A traced plan. Making one may fail, but changes nothing; applying it cannot fail."""

    partition: Partition
    inputs: list[Node]
    graph: Graph
    equals: dict[Node, Node]
    """For a member of the partition whose value the plan still computes, the node that does."""

    def apply(self) -> None:
        """Partitions must be replaced from the last, since its inputs are the earlier's outputs."""
        partition, graph = self.partition, self.partition.last.graph
        copies = dict(zip(self.graph.find_nodes(op="placeholder"), self.inputs, strict=True))
        with graph.inserting_before(partition.last.next):
            new = dict(zip(partition.outputs, graph.graph_copy(self.graph, copies), strict=True))
            for view in partition.views:
                new[view] = graph.node_copy(view, lambda x: new.get(x, x))
        for old, replacement in new.items():
            old.replace_all_uses_with(replacement)
        for node in reversed(partition.members):
            graph.erase_node(node)


def trace(
    plan: str, partition: Partition, dump: Dump, ranks: Sequence[int], groups: Sequence[object] = ()
) -> Replacement:
    source = provenance.marked(Program.parse(plan).python(None))
    groups = [*(nodes.process_group(node) for node in partition.collectives()), *groups]
    device = nodes.tensors_of(partition.collectives()[0])[0].device
    step = builder(source, "<commsat plan>")(device, ranks=ranks, groups=groups)
    return trace_step(step, partition, dump)


def trace_step(
    step: Callable[..., Sequence[Tensor]], partition: Partition, dump: Dump
) -> Replacement:
    """`step` takes the dump's inputs by name, and returns the partition's outputs."""

    def run(*values: Tensor) -> list[Tensor]:
        outputs = step(**dict(zip(dump.inputs, values, strict=True)))
        held = {_storage(value) for value in values if isinstance(value, Tensor)}
        pairs = zip(outputs, partition.outputs, strict=True)
        return [_laid_out(output, original.meta["val"], held) for output, original in pairs]

    values = [node.meta["val"] for node in dump.inputs.values()]
    mode = detect_fake_mode(nodes.tensors_of(partition.collectives()[0]))
    with mode, enable_python_dispatcher():
        graph = make_fx(run, select_decomp_table())(*values).graph
    graph.eliminate_dead_code()
    if graph.find_nodes(op="get_attr"):
        raise Error("the plan needs a constant tensor")
    with mode:
        hazards.guard(graph, partition)
    equals = {x: node for node in graph.nodes for x in provenance.values_of(node, dump.members)}
    equals = dict(zip(partition.outputs, graph.output_node().args[0], strict=True)) | equals
    given = zip(dump.inputs.values(), graph.find_nodes(op="placeholder"), strict=True)
    equals |= _repeated_calls(partition.members, equals | dict(given))
    for node in graph.nodes:
        provenance.inherit(node, dump.members)
    return Replacement(partition, list(dump.inputs.values()), graph, equals)


def _repeated_calls(members: Sequence[Node], equals: dict[Node, Node]) -> dict[Node, Node]:
    """The other members that the plan computes by the same call on the same values."""
    found: dict[Node, Node] = {}
    known = ChainMap(found, equals)
    for old in members:
        operands = old.all_input_nodes
        is_local = not (nodes.is_collective(old) or nodes.is_wait(old))
        if is_local and old not in known and operands and all(x in known for x in operands):
            call = old.target, *map_arg((old.args, old.kwargs), known.__getitem__)
            same = [x for x in known[operands[0]].users if (x.target, x.args, x.kwargs) == call]
            found.update((old, new) for new in same if nodes.type_of(new) == nodes.type_of(old))
    return found


def _storage(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def _laid_out(x: Tensor, original: Tensor, held: set[StorageWeakRef]) -> Tensor:
    """`x` with the strides of `original`, in memory that is all its own and none of `held`."""
    fills_memory = sym_eq(x.untyped_storage().nbytes(), x.numel() * x.element_size())
    x = with_strides(x, original, _storage(x) in held or not statically_known_true(fills_memory))
    held.add(_storage(x))
    return x


def with_strides(x: Tensor, original: Tensor, must_copy: bool = False) -> Tensor:
    if x.dtype != original.dtype or not bool(sym_eq(tuple(x.shape), tuple(original.shape))):
        raise Error(f"the plan gives {x.dtype} {x.shape}, not {original.dtype} {original.shape}")
    if must_copy or not statically_known_true(sym_eq(x.stride(), original.stride())):
        order = original.dim_order()
        x = x.permute(order).clone(memory_format=torch.contiguous_format)
        x = x.permute([order.index(dim) for dim in range(x.ndim)])
    return x

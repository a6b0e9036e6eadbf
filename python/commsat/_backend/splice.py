"""Traces a plan's Python to Inductor's operators, and puts it in the place of its partition."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from commsat._native import Error, Program
from commsat._plan import builder

from . import declared, hazards, layout, nodes, provenance
from .calls import Call
from .dump import Dump
from .offer import WITH_KERNELS
from .partitions import Partition
from .replay import Replay


@dataclass
class Replacement:
    """A traced plan. Making one may fail, but changes nothing; applying it cannot fail."""

    partition: Partition
    graph: Graph
    """It takes the partition's inputs, and returns its outputs and then those of the host."""
    equals: dict[Node, Node]
    """For an input, or a member whose value the plan still computes, the plan's node for it."""
    calls: list[Call]
    """The kept calls that the plan makes."""

    def apply(self) -> None:
        """Partitions must be replaced from the last, since its inputs are the earlier's outputs."""
        partition, graph = self.partition, self.partition.last.graph
        copies = dict(zip(self.graph.find_nodes(op="placeholder"), partition.inputs, strict=True))
        end, outputs = partition.last.next, [*partition.outputs, *partition.host_outputs]
        with graph.inserting_before(end):
            new = dict(zip(outputs, graph.graph_copy(self.graph, copies), strict=True))
            for view in partition.views:
                new[view] = graph.node_copy(view, lambda x: new.get(x, x))
        for write in partition.writes:
            end.prepend(write)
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
    build = builder(source, "<commsat plan>")
    step = build(device, ranks=ranks, groups=groups, kernels=plan.endswith(WITH_KERNELS))

    def run(replay: Replay) -> Sequence[Tensor]:
        # A kept call that reads an integer from a tensor returns the integer itself.
        build.__globals__.update(_kept=replay.kept, _item=lambda size: size)
        sizes = {
            name: replay.size(x) if replay.knows(x) else None for name, x in dump.sizes.items()
        }
        tensors = {name: replay.inputs[node] for name, node in dump.inputs.items()}
        with declared.functionalized(partition.declarations):
            return step(**sizes, **tensors)

    return trace_step(run, partition, dump)


def trace_step(
    step: Callable[[Replay], Sequence[Tensor]], partition: Partition, dump: Dump
) -> Replacement:
    """`step` returns the partition's outputs."""
    mode = detect_fake_mode(nodes.tensors_of(partition.collectives()[0]))
    with mode, enable_python_dispatcher():
        graph, replay = _traced(step, partition, dump)
    if graph.find_nodes(op="get_attr"):
        raise Error("the plan needs a constant tensor")
    calls = declared.mark(graph, set(replay.copies.values()), partition.declarations)
    with mode:
        hazards.separate_written(calls)
        hazards.guard(graph, partition)

    live, outputs = set(graph.nodes), graph.output_node().args[0]
    equals = replay.handed | dict(zip(partition.outputs, outputs, strict=False))
    equals |= {x: node for node in graph.nodes for x in provenance.values_of(node, dump.members)}
    kept = (x for call in replay.made.values() for x in (call.node, *call.picks))
    equals |= {x: replay.copies[x] for x in (*partition.inputs, *kept) if x in replay.copies}
    equals = {old: new for old, new in equals.items() if new in live}
    equals |= _repeated_calls(partition.members, equals)
    for node in graph.nodes:
        provenance.inherit(node, dump.members)
    return Replacement(partition, graph, equals, list(replay.made.values()))


def _traced(
    step: Callable[[Replay], Sequence[Tensor]], partition: Partition, dump: Dump
) -> tuple[Graph, Replay]:
    replays = []

    def run(*values: Any) -> list[Any]:
        replays.append(Replay(partition, dump, values))
        held, outputs = {nodes.storage(x) for x in values if isinstance(x, Tensor)}, []
        for x, node in zip(step(replays[0]), partition.outputs, strict=True):
            original = node.meta["val"]
            # With a capacity, rows that return to their sender get back their static number.
            is_static = all(type(size) is int for size in x.shape)
            if is_static and nodes.symbols_in(original) & partition.symbols:
                x = x.clone(memory_format=torch.contiguous_format)
            elif node in partition.strided:
                x = layout.stored(layout.own(x, original, held))
            else:
                x = layout.with_strides(x, original, not layout.is_apart(x, original, held))
            held.add(nodes.storage(x))
            outputs.append(x)
        return [*outputs, *replays[0].finish()]

    # Any other input is only passed on to kept calls, and needs no more than a placeholder.
    values = [
        x if isinstance(x, Tensor | SymInt) else 0 for x in map(nodes.value_of, partition.inputs)
    ]
    graph, (replay,) = make_fx(run, select_decomp_table())(*values).graph, replays
    effects = {replay.copies.get(node) for node, call in replay.made.items() if call.purity}
    graph.eliminate_dead_code(lambda node: node in effects or node.is_impure())
    return graph, replay


def _repeated_calls(members: Sequence[Node], equals: dict[Node, Node]) -> dict[Node, Node]:
    """The other members that the plan computes by the same call on the same values."""
    found: dict[Node, Node] = {}
    known = ChainMap(found, equals)
    for old in members:
        operands = old.all_input_nodes
        is_local = nodes.tensors_of(old) and not (nodes.is_collective(old) or nodes.is_wait(old))
        if is_local and old not in known and operands and all(x in known for x in operands):
            call = old.target, *map_arg((old.args, old.kwargs), known.__getitem__)
            same = [x for x in known[operands[0]].users if (x.target, x.args, x.kwargs) == call]
            found.update((old, new) for new in same if nodes.type_of(new) == nodes.type_of(old))
    return found

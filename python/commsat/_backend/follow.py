"""Lets a rank that has recompiled alone run the core of its peers' plan inside its new graph."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from difflib import SequenceMatcher
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Node, map_arg

from commsat._native import Error

from . import core, layout, matching, nodes, provenance, splice
from .core import Rewrite
from .dump import Dump
from .partitions import Partition
from .replay import Replay


def trace(
    rewrite: Rewrite, partition: Partition, dump: Dump, unchanged: Collection[str]
) -> splice.Replacement:
    """`unchanged` names the inputs that are still replicated."""
    try:
        return _Weaver(rewrite, partition, dump, unchanged, keeps_replicas=True).trace()
    except (Error, RuntimeError):
        return _Weaver(rewrite, partition, dump, unchanged, keeps_replicas=False).trace()


class _Weaver:
    """Runs the core's steps in the plan's order, between the new graph's other nodes in theirs."""

    def __init__(
        self,
        rewrite: Rewrite,
        partition: Partition,
        dump: Dump,
        unchanged: Collection[str],
        keeps_replicas: bool,
    ) -> None:
        self.partition, self.dump, self.inputs = partition, dump, set(partition.inputs)
        self.names = {node: name for name, node in dump.members.items()}
        found = core.find(rewrite, keeps_replicas)
        new = matching.match(rewrite, found, dump, unchanged)
        self.sources = {
            **{node: new[old] for node, old in found.operands.items() if old in new},
            **{new[old]: step for old, step in found.results.items() if old in new},
        }
        """For a node that is not run, the node of the other graph that gives its value."""
        self.effects = deque(node for node, call in partition.calls.items() if call.purity)
        self.counterparts = _counterparts(rewrite, partition)
        self.bound = set(self.counterparts.values())
        """The calls that run only when the core has come to their counterparts."""
        sent = core.arrivals(found.steps)
        needed = core.closure([*sent, *partition.outputs, *self.effects], self._reads)
        self.steps = deque(
            step
            for step in found.steps
            if (step in self.counterparts if step in rewrite.foreign else step in needed)
        )
        done = {*self.sources, *(x for call in partition.calls.values() for x in call.picks)}
        self.rest = [x for x in partition.members if x in needed and x not in done]
        if lost := [x for x in self.rest if nodes.is_collective(x)]:
            raise Error(f"the plan has merged `{lost[0].name}` with work that has changed")
        if needed & (found.operands.keys() - self.sources.keys()):
            raise Error("the plan sends a value that the new graph does not have")
        self.unsent = {self.sources[x] for x in found.operands if x in needed} & {*self.rest}
        self.values: dict[Node, Any] = {}

    def trace(self) -> splice.Replacement:
        return splice.trace_step(self._step, self.partition, self.dump)

    def _step(self, replay: Replay) -> list[Tensor]:
        self.replay, self.values = replay, dict(replay.inputs)
        while self.steps or self.rest:
            if self.steps and self.counterparts.get(self.steps[0]) in self.values:
                self.steps.popleft()
            elif self.steps and self._is_due(self.steps[0]):
                self._run_step(self.steps.popleft())
            elif node := next(filter(self._can_run, self.rest), None):
                self.rest.remove(node)
                self._run(node)
            else:
                raise Error("its collectives depend on each other in another order")
        return [self._value(node) for node in self.partition.outputs]

    def _is_due(self, step: Node) -> bool:
        """A wait is put off until other work needs it, or holds memory for a later collective."""
        if step in self.counterparts or not self._is_ready(step):
            return False
        can_go_on = self.rest and self._can_run(self.rest[0])
        return not (
            nodes.is_wait(step) and can_go_on and self.values.keys().isdisjoint(self.unsent)
        )

    def _can_run(self, node: Node) -> bool:
        call = self.partition.calls.get(node)
        if call and call.purity and node is not self.effects[0]:
            return False
        is_early = node in self.bound and self.counterparts.get(self.steps[0]) is not node
        return not is_early and self._is_ready(node)

    def _run(self, node: Node) -> None:
        call = self.partition.calls.get(node)
        if call is None:
            self.values[node] = self._call(node, node.target)
            provenance.mark(self.names[node], None)
            return
        results = self.replay.call(call, list(map(self._value, call.operands)))
        self.values |= dict.fromkeys((node, *call.picks))
        self.values.update(zip(call.results, results, strict=True))
        if call.purity:
            self.effects.popleft()

    def _run_step(self, step: Node) -> None:
        for operand in step.all_input_nodes:
            self.unsent.discard(self.sources.get(operand, operand))
            if not _allows(step, operand.meta["val"], self._value(operand)):
                raise Error(f"the plan's `{nodes.name_of(step)}` holds only for the old sizes")
        # The new graph's values may have other strides, which a view would not survive.
        is_view = nodes.name_of(step) in ("view", "_unsafe_view")
        self.values[step] = self._call(step, torch.ops.aten.reshape if is_view else step.target)
        provenance.mark("", None)

    def _call(self, node: Node, target: Any) -> Any:
        return target(*map_arg(node.args, self._value), **map_arg(node.kwargs, self._value))

    def _reads(self, node: Node) -> list[Node]:
        if node in self.sources:
            return [self.sources[node]]
        call = self.partition.calls.get(node)
        return call.operands if call else [] if node in self.inputs else core.operands_of(node)

    def _is_ready(self, node: Node) -> bool:
        sizes = () if node in self.sources else map(nodes.value_of, node.all_input_nodes)
        return all(self.replay.knows(n.node.expr) for n in sizes if isinstance(n, SymInt)) and all(
            x in self.values or (x in self.sources and self._is_ready(x)) for x in self._reads(node)
        )

    def _value(self, node: Node) -> Any:
        if not nodes.tensors_of(node):
            return self.replay.constant(node)
        if node not in self.values:
            value = self._value(self.sources[node])
            # The new graph takes views of the core's results by the strides that it knew.
            if node in self.names:
                value = layout.with_strides(value, node.meta["val"])
            self.values[node] = value
        return self.values[node]


def _counterparts(rewrite: Rewrite, partition: Partition) -> dict[Node, Node]:
    """For a call of the plan that may hide a collective, the same call in the new graph.

    It must have the same place among the plan's collectives as on the peers.
    """
    old = [node for node in rewrite.plan.nodes if node in rewrite.foreign]
    new = [call for call in partition.calls.values() if call.purity and call.is_foreign]
    targets = [rewrite.foreign[node] for node in old], [call.target for call in new]
    runs = SequenceMatcher(None, *targets, autojunk=False).get_matching_blocks()
    return {old[a + i]: new[b + i].node for a, b, length in runs for i in range(length)}


def _allows(step: Node, old: Any, new: Any) -> bool:
    """Whether the step does to its new operand what it did to the old."""
    if nodes.name_of(step) == "slice":
        dim = step.args[1]
        return matching.fits(old, new, True) and matching.fits(
            old.shape[dim], new.shape[dim], False
        )
    return matching.fits(old, new, matching.takes_any_size(step))

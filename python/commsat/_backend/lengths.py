"""Judges whether one rank could give a graph new sizes while its peers keep theirs.

Such a rank must still send what its peers expect. So its plan may not gather what the original
only sums over, such as the tokens of a weight's gradient.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import SymInt, Tensor
from torch.fx import GraphModule, Node

from . import nodes, updates
from .baseline import Baseline
from .core import closure, operands_of
from .inputs import Inputs, is_local_tensor

Shapes = Mapping[str, Sequence[Any]]
"""The shapes of a function's inputs, by name."""


def may_change(baseline: Baseline, inputs: Inputs) -> bool:
    """State keeps its shape, as does a tensor of that shape, which is taken for its gradient."""
    if not baseline.flags.get("is_inference"):
        return True
    placeholders = baseline.module.graph.find_nodes(op="placeholder")
    static = {placeholders[index] for index in baseline.flags.get("static_input_idxs", ())}
    state = static | updates.writes_of(baseline.module).keys()
    tensors = {node: x for node in placeholders if isinstance(x := nodes.value_of(node), Tensor)}
    shapes = {str(x.shape) for node, x in tensors.items() if node in state}

    def is_steady(node: Node, x: Tensor) -> bool:
        known = inputs.behind(node)
        is_shared = is_local_tensor(node.meta.get("desc")) or bool(known and known.replicas)
        return x.ndim == 0 or is_shared or str(x.shape) in shapes

    return not all(is_steady(node, x) for node, x in tensors.items())


@dataclass
class Traffic:
    """The original collectives of a forward graph and its backward."""

    sequence: list[tuple[str, list[str]]] = field(default_factory=list)
    """Each one's operator, and the parameters that it sends, if it sends nothing else."""
    is_data_parallel: bool = False
    """Whether some group exchanges only weights or gradients, so its ranks' batches may differ."""
    _with_activations: set[str] = field(default_factory=set)

    @property
    def sends_weights(self) -> bool:
        return self.is_data_parallel and any(weights for _, weights in self.sequence)

    def note(self, baseline: Baseline, inputs: Inputs) -> None:
        graph, is_backward = baseline.module.graph, baseline.flags.get("is_backward")
        known = {node: inputs.behind(node) for node in graph.find_nodes(op="placeholder")}
        parameters = {node: x.name for node, x in known.items() if x and x.is_parameter}
        data = (node for node in known if node not in parameters and nodes.tensors_of(node))
        activations = closure(data, lambda node: node.users)
        has_own_lengths = may_change(baseline, inputs)
        for node in filter(nodes.is_collective, graph.nodes):
            group = nodes.group_of(node)
            behind = () if node in activations else closure([node], operands_of)
            weights = sorted(parameters[x] for x in behind if x in parameters)
            self.sequence.append((nodes.name_of(node), weights))
            if is_backward:
                self.is_data_parallel |= group not in self._with_activations
            elif weights:
                self.is_data_parallel |= has_own_lengths
            elif any(x.ndim > 1 for x in nodes.tensors_of(node)):
                self._with_activations.add(group)


def of_inputs(module: GraphModule) -> Shapes:
    """`module` is Dynamo's graph."""
    placeholders = module.graph.find_nodes(op="placeholder")
    values = {node.name: node.meta.get("example_value") for node in placeholders}
    return {name: tuple(x.shape) for name, x in values.items() if isinstance(x, Tensor)}


def guard_against(shapes: Shapes, earlier: Shapes) -> None:
    """Makes Dynamo pass over the graph being compiled for inputs of the `earlier` shapes."""
    pairs = (
        pair for name in shapes for pair in zip(shapes[name], earlier.get(name, ()), strict=False)
    )
    freed = [(new, old) for new, old in pairs if isinstance(new, SymInt) and isinstance(old, int)]
    if any(new.node.hint != old for new, old in freed):
        # Asking for the truth of a symbolic condition makes it a guard.
        bool(functools.reduce(operator.or_, (new != old for new, old in freed)))

"""What is known of a compiled function's inputs: their names, and where they are replicated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from commsat._replication import marked, replicas
from commsat._sample import sample

from . import nodes, updates


@dataclass(frozen=True)
class Input:
    name: str
    replicas: list[int] | None
    sample: str
    """For a replicated tensor, a digest of some of its elements."""
    is_parameter: bool
    update: str = ""
    """For a replicated tensor that the function overwrites, a digest of how it does."""


class Inputs:
    def __init__(self, module: GraphModule, values: Sequence[Any]) -> None:
        self._inputs: dict[int, Input] = {}
        self._marks: dict[int, list[int]] = {}
        groups = ((index, nodes.as_group(value)) for index, value in enumerate(values))
        self._groups = {index: group.group_name for index, group in groups if group is not None}
        # Inductor would flatten a container, and number the inputs anew.
        if any(isinstance(value, list | tuple | dict) for value in values):
            return
        placeholders = module.graph.find_nodes(op="placeholder")
        for index, (node, value) in enumerate(zip(placeholders, values, strict=False)):
            if isinstance(value, Tensor):
                name = node.name if node.name.isascii() else f"input{index}"
                equal = replicas(value)
                drawn = sample(value) if equal else ""
                self._inputs[index] = Input(name, equal, drawn, isinstance(value, Parameter))
                if equal and not isinstance(value, DTensor):
                    self._marks[index] = equal

    def behind(self, placeholder: Node) -> Input | None:
        """The input that a placeholder of the forward or the backward graph holds."""
        index = _index(placeholder.meta.get("desc"))
        return None if index is None else self._inputs.get(index)

    def note_updates(self, module: GraphModule) -> None:
        """Keeps an input replicated only where the forward graph's update of it is too."""
        placeholders = module.graph.find_nodes(op="placeholder")
        held = {node: known for node in placeholders if (known := self.behind(node))}
        claims = {node: (known.name, known.replicas) for node, known in held.items()}
        for node, (equal, update) in updates.lasting(module, claims).items():
            index = _index(node.meta["desc"])
            assert index is not None
            self._inputs[index] = replace(held[node], replicas=equal, update=update)

    def lost_mark(self, values: Sequence[Any]) -> str | None:
        """Dynamo guards a DTensor's placements, but knows nothing of marks or process groups."""
        for index, name in self._groups.items():
            if values[index].group_name != name:
                return "it is given another process group than the one that was planned for"
        for index, ranks in self._marks.items():
            if marked(values[index]) != ranks:
                name = self._inputs[index].name
                return f"`{name}` was marked with `commsat.replicated`, but is not marked so now"
        return None


def is_local_tensor(origin: Any) -> bool:
    """Whether AOTAutograd describes a placeholder as this rank's part of a DTensor."""
    return isinstance(origin, SubclassGetAttrAOTInput) and origin.attr == "_local_tensor"


def _index(origin: Any) -> int | None:
    if is_local_tensor(origin):
        origin = origin.base
    return origin.idx if isinstance(origin, PlainAOTInput) else None

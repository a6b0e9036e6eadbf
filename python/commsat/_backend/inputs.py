"""What is known of a compiled function's inputs: their names, and where they are replicated."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch.fx import GraphModule, Node

from commsat._native import Error
from commsat._replication import marked, replicas

_SAMPLED_ELEMENTS = 4096


@dataclass(frozen=True)
class Input:
    name: str
    replicas: list[int] | None
    sample: str | None
    """For a tensor that the user has marked, a digest of some of its elements."""


class Inputs:
    def __init__(self, module: GraphModule, values: Sequence[Any]) -> None:
        self._inputs: dict[int, Input] = {}
        # Inductor would flatten a container, and number the inputs anew.
        if any(isinstance(value, list | tuple | dict) for value in values):
            return
        placeholders = module.graph.find_nodes(op="placeholder")
        for index, (node, value) in enumerate(zip(placeholders, values, strict=False)):
            if isinstance(value, Tensor):
                name = node.name if node.name.isascii() else f"input{index}"
                is_marked = marked(value) is not None and marked(value) == replicas(value)
                self._inputs[index] = Input(
                    name, replicas(value), _sample(value) if is_marked else None
                )

    def behind(self, placeholder: Node) -> Input | None:
        """The input that a placeholder of the forward or the backward graph holds."""
        origin = placeholder.meta.get("desc")
        if isinstance(origin, SubclassGetAttrAOTInput) and origin.attr == "_local_tensor":
            origin = origin.base
        return self._inputs.get(origin.idx) if isinstance(origin, PlainAOTInput) else None

    def marks(self) -> list[tuple[int, Input]]:
        """The inputs that the user has marked, by position."""
        return [(index, known) for index, known in self._inputs.items() if known.sample]


def check_marks(marks: Sequence[tuple[int, Input]], values: Sequence[Any]) -> None:
    """Dynamo guards a DTensor's placements, but knows nothing of marks."""
    for index, known in marks:
        if marked(values[index]) != known.replicas:
            raise Error(
                f"`{known.name}` was marked with `commsat.replicated` when its graph was planned, "
                "but is not marked so now"
            )


def _sample(x: Tensor) -> str:
    flat = x.detach().reshape(-1)
    some = flat[:: max(1, len(flat) // _SAMPLED_ELEMENTS)].cpu()
    some = some.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return hashlib.sha256(bytes(some.tolist())).hexdigest()

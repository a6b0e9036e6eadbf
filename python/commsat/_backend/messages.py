"""What a graph sends, as far as NCCL and gloo can tell collectives apart."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch.fx import GraphModule, Node

from . import nodes


class Message(NamedTuple):
    kind: str
    dtype: str
    elements: int | None
    """`None` if the number may vary from call to call."""


def collectives(module: GraphModule) -> Iterator[Node]:
    """The collectives of the graph and of its subgraphs."""
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, GraphModule)]
    return (node for graph in graphs for node in graph.nodes if nodes.is_collective(node))


def sent_by(module: GraphModule) -> set[Message]:
    found = set()
    for node in collectives(module):
        kind = re.sub(r"(_coalesced|_out)?_?$", "", nodes.name_of(node))
        results = nodes.tensors_of(node)
        for x in results:
            is_fixed = kind != "all_to_all_single" and all(isinstance(n, int) for n in x.shape)
            found.add(Message(kind, str(x.dtype), math.prod(x.shape) if is_fixed else None))
        if not results:
            found.add(Message(kind, "", None))
    return found


def may_match(ours: Iterable[Message], theirs: set[Message]) -> bool:
    """Whether two ranks that send these could be running the same original collective."""
    return any(
        (a.kind, a.dtype) == (b.kind, b.dtype)
        and (a.elements == b.elements or None in (a.elements, b.elements))
        for a in ours
        for b in theirs
    )

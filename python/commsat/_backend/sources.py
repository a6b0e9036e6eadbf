"""Where the nodes of a graph come from in the user's program."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from commsat._report import Launch

from . import messages, nodes

_TORCH = os.path.dirname(torch.__file__) + os.sep
_COMMSAT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUMBING = _COMMSAT, *(_TORCH + part for part in ("_", "distributed", "utils", "autograd"))
_KINDS = {
    "all_gather": "all_gather",
    "all_reduce": "all_reduce",
    "reduce_scatter": "reduce_scatter",
    "all_to_all": "all_to_all",
    "alltoall": "all_to_all",
}


def of(node: Node) -> str:
    return _source(node.meta.get("stack_trace") or "")


def launches(module: GraphModule, without: Collection[Node] = ()) -> list[Launch]:
    collectives = (node for node in messages.collectives(module) if node not in without)
    return [Launch(_kind(nodes.name_of(node)), of(node)) for node in collectives]


def _kind(operator: str) -> str:
    return next((kind for word, kind in _KINDS.items() if word in operator), operator.strip("_"))


@functools.lru_cache(maxsize=4096)
def _source(trace: str) -> str:
    """The innermost line, its caller, since it is often a helper's, and the outermost line."""
    frames = re.findall(r'File "(.*)", line (\d+)', trace)[::-1]
    # A step that is all PyTorch's, such as an optimizer's, is located there.
    for skipped in ((_TORCH, _COMMSAT), _PLUMBING, _COMMSAT):
        own = [
            f"{os.path.basename(file)}:{n}" for file, n in frames if not file.startswith(skipped)
        ]
        if own:
            return " < ".join(dict.fromkeys([*own[:2], own[-1]]))
    return ""

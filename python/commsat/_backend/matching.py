"""Finds the original's counterpart of a plan's core in a rank's new graph."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, MutableMapping
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Node
from torch.utils._pytree import tree_flatten

from commsat._native import Error

from . import nodes
from .core import Core, Rewrite, closure, operands_of
from .dump import Dump

# These take no size as an argument, and no rule about them reads one into a constant.
_OF_ANY_SIZE = {
    *("addmm", "baddbmm", "bmm", "mm"),
    *("amax", "amin", "sum"),
    *("cat", "clone", "convert_element_type", "permute"),
}

Matches = MutableMapping[Node, Node]


def match(rewrite: Rewrite, core: Core, dump: Dump, unchanged: Collection[str]) -> dict[Node, Node]:
    """For original nodes, the new ones. `unchanged` names the inputs that are still replicated."""
    old, new = (
        [node for node in members if nodes.is_collective(node)]
        for members in (rewrite.members, dump.members.values())
    )
    if len(old) != len(new):
        raise Error(f"it has {len(new)} collectives in the place of {len(old)}")
    matcher, found = _Matcher(rewrite, core, dump, unchanged), dict[Node, Node]()
    for ours, theirs in zip(old, new, strict=True):
        if not matcher.pair(ours, theirs, found):
            raise Error(f"the plan has changed how the operand of `{theirs.name}` is computed")
    behind = closure(core.results, lambda x: () if x in matcher.free else operands_of(x))
    for node in (x for x in rewrite.members if x in behind and x not in found):
        users = (user for x in node.all_input_nodes if x in found for user in found[x].users)
        any(matcher.pair(node, user, found) for user in users)
    return found


def takes_any_size(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or nodes.name_of(node) in _OF_ANY_SIZE


def fits(old: Any, new: Any, may_differ: bool) -> bool:
    """Whether a new value can stand for an old one. A symbol that must be a number gets a guard."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        sizes = zip(old.shape, new.shape, strict=False)
        # A size of 1 may have been broadcast, and one of 0 dropped.
        are_alike = (
            (may_differ and str(a) not in ("0", "1")) or fits(a, b, False) for a, b in sizes
        )
        return (old.dtype, old.ndim) == (new.dtype, new.ndim) and all(are_alike)
    if isinstance(old, SymInt):
        return str(old) == str(new)
    if isinstance(new, SymInt):
        return type(old) is int and bool(new == old)
    return type(old) is type(new) and (isinstance(old, list | tuple) or repr(old) == repr(new))


class _Matcher:
    def __init__(
        self, rewrite: Rewrite, core: Core, dump: Dump, unchanged: Collection[str]
    ) -> None:
        self.members = set(dump.members.values())
        # The plan may rest on how one operand follows from another, so that must stay as it is.
        operands = {*core.operands.values()}
        opaque, ends = rewrite.opaque, operands | rewrite.opaque
        behind = closure(core.results, lambda x: () if x in ends else operands_of(x))
        # The plan also relies on an input that it has proved equal to another, and never reads.
        sources = operands | {x for x in behind if x.op == "placeholder" and nodes.tensors_of(x)}

        def users(node: Node) -> list[Node]:
            return [user for user in node.users if nodes.tensors_of(user) and user not in opaque]

        derived = closure(
            (user for source in sources for user in users(source)),
            lambda x: () if nodes.is_collective(x) else users(x),
        )
        inputs = rewrite.members[0].graph.find_nodes(op="placeholder")
        self.free = {*ends, *inputs} - derived
        """The nodes that the new graph may compute in any way."""
        self.replicated = {
            rewrite.inputs[name]: dump.inputs.get(name) if name in unchanged else None
            for name in rewrite.replicated
        }

    def pair(self, old: Node, new: Node, found: Matches) -> bool:
        """Matches the two nodes and all that they depend on, or else changes nothing."""
        trial, pending = ChainMap[Node, Node]({}, found), [(old, new)]
        while pending:
            old, new = pending.pop()
            if old in trial:
                if trial[old] is not new:
                    return False
                continue
            trial[old] = new
            if (operands := self._operands(old, new)) is None:
                return False
            pending += operands
        found.update(trial.maps[0])
        return True

    def _operands(self, old: Node, new: Node) -> list[tuple[Node, Node]] | None:
        """The pairs that must match too if these nodes are to, or `None` if they cannot."""
        if old in self.free:
            is_same = self.replicated.get(old, new) is new
            return [] if is_same and fits(old.meta["val"], new.meta.get("val"), True) else None
        if new not in self.members or new.target is not old.target:
            return None
        (ours, form), (theirs, other) = (tree_flatten(nodes.arguments(x)) for x in (old, new))
        may_differ = takes_any_size(old)
        if form != other or not fits(old.meta["val"], new.meta["val"], may_differ):
            return None
        # Nothing here could tell whether a subgraph has changed.
        if any(isinstance(x, Node) and nodes.value_of(x) is None for x in ours):
            return None
        pairs = list(zip(ours, theirs, strict=True))
        if not all(fits(nodes.value_of(a), nodes.value_of(b), may_differ) for a, b in pairs):
            return None
        return [(a, b) for a, b in pairs if isinstance(a, Node) and nodes.tensors_of(a)]

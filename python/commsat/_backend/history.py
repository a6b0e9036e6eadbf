"""What the ranks have agreed on so far, for each compiled function.

Dynamo keeps several graphs of a function, and each rank picks one by itself at every call. Graphs
whose collectives could meet are rivals: the ranks must not run them under different plans.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.fx import GraphModule

from commsat import _store
from commsat._native import Error

from . import nodes
from .meeting import Meeting
from .offer import Plans, digest

# No rank can be this many calls ahead of another, so older keys of the store are removed.
_KEPT_CALLS = 4096


class Function(NamedTuple):
    file: str
    name: str


class Message(NamedTuple):
    """What a collective of the original graph sends. NCCL and gloo see no more of its shape."""

    kind: str
    dtype: str
    elements: int | None
    """`None` if it may vary."""

    def may_meet(self, other: Message) -> bool:
        may_fit = self.elements == other.elements or None in (self.elements, other.elements)
        return may_fit and (self.kind, self.dtype) == (other.kind, other.dtype)


def messages(module: GraphModule) -> set[Message]:
    found = set()
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes if nodes.is_collective(node)):
        kind = re.sub(r"(_coalesced|_out)?_?$", "", nodes.name_of(node))
        results = nodes.tensors_of(node)
        for x in results:
            is_fixed = kind != "all_to_all_single" and all(isinstance(n, int) for n in x.shape)
            found.add(Message(kind, str(x.dtype), math.prod(x.shape) if is_fixed else None))
        if not results:
            found.add(Message(kind, "", None))
    return found


@dataclass(eq=False)
class Agreement:
    """How one graph, forward or backward, communicates."""

    phase: str
    messages: set[Message]
    offer: str
    """The identity of this rank's offer."""
    plans: Plans = field(default_factory=list)
    name: str = ""
    """The digest of the plans that all ranks adopted; empty for the original graphs."""
    meeting: Meeting | None = None
    last_call: int = -1

    def may_meet(self, others: set[Message]) -> bool:
        return any(own.may_meet(other) for own in self.messages for other in others)


@dataclass
class Site:
    """A compiled function. Its ranks count its calls alike, which tells their meetings apart."""

    store: Any
    key: str
    root: Function
    calls: int = 0
    agreements: list[Agreement] = field(default_factory=list)
    functions: set[Function] = field(default_factory=set)
    """The functions that have been traced into it."""
    contested: bool = False
    """Whether it has rivals with different plans."""
    meetings: Counter[str] = field(default_factory=Counter)
    said: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.root.name

    def has_plan(self) -> bool:
        return any(agreement.name for agreement in self.agreements)

    def rivals(self, phase: str, messages: set[Message]) -> list[Agreement]:
        """From the one that was used last."""
        rivals = [a for a in self.agreements if a.phase == phase and a.may_meet(messages)]
        return sorted(rivals, key=lambda agreement: -agreement.last_call)

    def record(self, agreement: Agreement) -> None:
        rivals = self.rivals(agreement.phase, agreement.messages)
        self.contested |= any(rival.name != agreement.name for rival in rivals)
        self.agreements.append(agreement)

    def next_meeting(self, phase: str) -> str:
        key = f"{self.key}/{self.calls}/{phase}"
        self.meetings[key] += 1
        return f"{key}/{self.meetings[key]}"

    def enter(self, agreements: Sequence[Agreement]) -> None:
        """Counts a call, and raises if another rank makes it under other plans."""
        self.calls += 1
        for agreement in agreements:
            agreement.last_call = self.calls
        if not self.contested:
            return
        own = digest([agreement.name for agreement in agreements if agreement.name])
        if self.store.compare_set(f"{self.key}/call/{self.calls}", "", own).decode() != own:
            raise Error(
                f"another rank runs another compiled graph of `{self.name}` in this call, and the "
                "two communicate differently; all ranks must take the same path through it"
            )
        if self.calls > _KEPT_CALLS:
            # Not every store can delete.
            with contextlib.suppress(RuntimeError):
                self.store.delete_key(f"{self.key}/call/{self.calls - _KEPT_CALLS}")


@dataclass
class History:
    """Lasts as long as the default process group."""

    world: Any = None
    generation: int = 0
    sites: dict[str, Site] = field(default_factory=dict)

    def site(self, traced: Sequence[CodeType], ranks: Sequence[int]) -> Site:
        """`traced` starts with the function that is being compiled."""
        if self.world is None or self.world() is not dist.group.WORLD:
            self.world, self.sites = weakref.ref(dist.group.WORLD), {}
            self.generation += 1
        code = traced[0]
        place = digest(
            [os.path.basename(code.co_filename), code.co_name, code.co_firstlineno, ranks]
        )
        key = _store.key(self.generation, place)
        site = self.sites.setdefault(key, Site(_store.store(), key, function_of(code)))
        site.functions.update(map(function_of, traced))
        return site

    def planned_elsewhere(self, site: Site, messages: set[Message]) -> bool:
        """Whether a graph break that came or went may have taken them from another plan."""
        others = (
            other
            for other in self.sites.values()
            if other is not site and (site.root in other.functions or other.root in site.functions)
        )
        return any(a.name and a.may_meet(messages) for other in others for a in other.agreements)


def function_of(code: CodeType) -> Function:
    """What resumes a function after a graph break counts as that function."""
    name = re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", code.co_name)
    return Function(code.co_filename, name)


HISTORY = History()

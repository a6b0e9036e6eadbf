"""What the ranks have agreed on so far, for each compiled function."""

from __future__ import annotations

import functools
import os
import re
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch.distributed as dist

from commsat._report import Findings
from commsat._store import digest

from .core import Rewrite
from .lengths import Shapes, Traffic
from .messages import Message, may_match
from .offer import Plans, log
from .rendezvous import Rendezvous
from .voting import ORIGINAL, Voting


class Function(NamedTuple):
    file: str
    name: str


@dataclass(frozen=True)
class Adoption:
    """Plans that all ranks adopted in one rendezvous."""

    plans: Plans
    rewrites: list[Rewrite | None]
    """What they did to each partition of this rank's graph."""
    offer: str
    """The identity of this rank's offer."""
    rendezvous: Rendezvous
    copy: int
    """The number of the copies of the process groups on which they run."""


@dataclass(eq=False)
class Variant:
    """One of the graphs that Dynamo keeps of a function."""

    messages: set[Message] = field(default_factory=set)
    offers: dict[str, str] = field(default_factory=dict)
    """The identity of its offer for the forward and for the backward graph."""
    adoptions: dict[str, Adoption] = field(default_factory=dict)
    """The plans that each of the two graphs keeps to, unless it runs the original."""
    findings: dict[str, Findings | None] = field(default_factory=dict)
    """What the search found for each of the two graphs, if it ran for this offer."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each of the two graphs has no plan, unless it is that none would gain."""
    is_joint: bool = True
    """Whether the peers have agreed to it, and so have a variant with the same plan."""
    objection: str = ""
    """Why it cannot keep to its peers' plan."""
    last_call: int = 0
    traffic: Traffic = field(default_factory=Traffic)
    shapes: Shapes = field(default_factory=dict)

    @functools.cached_property
    def plan(self) -> str:
        """A name that variants share, on all ranks, if they can run together."""
        adopted = {phase: (each.plans, each.copy) for phase, each in self.adoptions.items()}
        return digest(adopted) if adopted else ORIGINAL

    @functools.cached_property
    def ballot(self) -> str:
        """What it votes for. Even with no plan, its sizes decide which weights it gathers again."""
        is_planned = self.adoptions and self.adoptions.keys() == self.offers.keys()
        if self.traffic.sends_weights and not is_planned:
            return digest([self.plan, self.traffic.sequence])
        return self.plan


@dataclass
class Site:
    """A compiled function, on the ranks that run it together."""

    key: str
    root: Function
    ranks: Sequence[int]
    voting: Voting | None = None
    """There is none until all ranks have come to one rendezvous."""
    calls: int = 0
    variants: list[Variant] = field(default_factory=list)
    functions: set[Function] = field(default_factory=set)
    """The functions that have been traced into it."""
    rendezvous_counts: Counter[str] = field(default_factory=Counter)
    said: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.root.name

    def has_plan(self) -> bool:
        return any(variant.plan != ORIGINAL for variant in self.variants)

    def rivals(self, messages: set[Message]) -> list[Variant]:
        """The variants that a peer could run while this rank sends `messages`, the latest first."""
        rivals = [variant for variant in self.variants if may_match(variant.messages, messages)]
        return sorted(rivals, key=lambda variant: -variant.last_call)

    def usual_plan(self, variant: Variant) -> str | None:
        """The plan that peers run in the place of `variant` without a vote, if that is clear."""
        plans = {rival.ballot for rival in self.rivals(variant.messages) if rival.is_joint}
        return None if len(plans) > 1 else plans.pop() if plans else ORIGINAL

    def next_rendezvous(self, voting: Voting, phase: str) -> str:
        key = f"{voting.key}/rendezvous/{voting.calls}/{phase}"
        self.rendezvous_counts[key] += 1
        return f"{key}/{self.rendezvous_counts[key]}"

    def say(self, reason: str) -> None:
        if reason and reason not in self.said:
            self.said.add(reason)
            log.warning("commsat keeps the original graph of `%s`: %s", self.name, reason)


@dataclass
class History:
    """Lasts as long as the default process group."""

    world: Any = None
    sites: dict[str, Site] = field(default_factory=dict)
    failed_surveys: dict[str, str] = field(default_factory=dict)
    """Why a calibration failed, so that no later graph waits for it to fail again."""

    def site(self, traced: Sequence[CodeType], ranks: Sequence[int]) -> Site:
        """`traced` starts with the function that is being compiled."""
        if self.world is None or self.world() is not dist.group.WORLD:
            self.world, self.sites, self.failed_surveys = weakref.ref(dist.group.WORLD), {}, {}
        code = traced[0]
        key = digest([os.path.basename(code.co_filename), code.co_name, code.co_firstlineno, ranks])
        site = self.sites.setdefault(key, Site(key, _function_of(code), ranks))
        site.functions.update(map(_function_of, traced))
        return site

    def copies_in_use(self, site: Site, messages: set[Message]) -> list[int]:
        """The copies of the groups on which a peer could run another function's plan instead."""
        adoptions = (
            adoption
            for other in self.sites.values()
            if other is not site and set(other.ranks) & set(site.ranks)
            for variant in other.rivals(messages)
            for adoption in variant.adoptions.values()
        )
        return sorted({adoption.copy for adoption in adoptions})

    def is_run_elsewhere(self, site: Site, messages: set[Message]) -> bool:
        """Whether peers are inside a plan that a graph break has cut differently on this rank."""
        return any(
            other.voting.has_been_skipped(other.voting.calls + 1)
            for other in self.sites.values()
            if other is not site and other.voting
            if site.root in other.functions or other.root in site.functions
            if any(variant.plan != ORIGINAL for variant in other.rivals(messages))
        )


def _function_of(code: CodeType) -> Function:
    """What resumes a function after a graph break counts as that function."""
    name = re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", code.co_name)
    return Function(code.co_filename, name)


HISTORY = History()

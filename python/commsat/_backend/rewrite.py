"""Takes one post-grad graph through agreement, and rewrites it by the verdict."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch.fx import GraphModule, Node

from commsat._native import Error, Optimizer, Request

from . import dump, nodes, offer, splice, stretches
from .history import HISTORY, Agreement, Message, Site, messages
from .inputs import Inputs
from .meeting import Meeting, describe
from .offer import Offer, Plans, digest, log


@dataclass
class Compilation:
    """One run of the backend: a forward graph, and perhaps its backward."""

    site: Site
    inputs: Inputs
    request: Request
    objective: str
    ranks: Sequence[int]
    timeout: float
    agreements: list[Agreement] = field(default_factory=list)
    absence: str | None = None
    """Why the ranks did not meet for the forward graph. They will not for the backward either."""

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        return self.request.load()

    def rewrite(self, module: GraphModule, phase: str) -> bool:
        """Returns whether the graph has changed."""
        sent = messages(module)
        if not sent:
            return False
        graph = _Graph(module, self)
        agreement = self._agree(graph, phase, sent)
        if agreement not in self.site.agreements:
            self.site.record(agreement)
        self.agreements.append(agreement)
        if agreement.name:
            graph.apply(agreement.plans)
        return bool(agreement.name)

    def _agree(self, graph: _Graph, phase: str, sent: set[Message]) -> Agreement:
        site, rivals = self.site, self.site.rivals(phase, sent)
        own = replace(graph.offer, rivals=sorted({rival.name for rival in rivals}))
        original = Agreement(phase, sent, own.identity())
        if not own.failure and (same := [a for a in rivals if a.offer == own.identity()]):
            return same[0]

        if self.absence is None:
            place = self.ranks.index(dist.get_rank())
            meeting = Meeting(site.store, site.next_meeting(phase), self.ranks, place, self.timeout)
            verdict = meeting.hold(own, self._plan, graph.prepare)
            if verdict.kind == "adopt":
                if digest(graph.plans) != verdict.plans:
                    raise Error("the store holds the verdict of another job")
                site.contested |= verdict.contested
                return replace(original, plans=graph.plans, name=verdict.plans, meeting=meeting)
            if verdict.kind == "keep":
                self._say(verdict.reason)
                return original
            self.absence = verdict.reason

        if rivals and rivals[0].name:
            return replace(
                rivals[0],
                messages=sent,
                offer=own.identity(),
                plans=self._reproduce(own, rivals[0]),
            )
        if not rivals and HISTORY.planned_elsewhere(site, sent):
            raise self._alone("its graph breaks in another place")
        self._say(self.absence)
        return original

    def _plan(self, offers: list[Offer]) -> Plans:
        offer.check(offers, self.ranks)
        return offer.plan(offers, self.optimizer, self.objective)

    def _reproduce(self, own: Offer, agreed: Agreement) -> Plans:
        """Plans for this rank's new graph, under which its peers run what they already do."""
        assert agreed.meeting is not None
        place, offers = agreed.meeting.place, agreed.meeting.offers()
        offers[place] = own
        try:
            plans = self._plan([replace(each, samples={}) for each in offers])
        except Error as error:
            raise self._alone(str(error)) from None
        peers = [peer for peer in range(len(offers)) if peer != place]
        if not offer.leaves_peers_alone(agreed.plans, plans, peers):
            raise self._alone("its new graph would change what they must do")
        return plans

    def _alone(self, why: str) -> Error:
        return Error(
            f"rank {dist.get_rank()} recompiled `{self.site.name}` alone ({self.absence}), and "
            f"cannot keep to the plan that its peers run: {why}\n"
            "Make all ranks recompile in the same call, or none: TORCH_LOGS=recompiles shows the "
            "cause, and torch._dynamo.mark_dynamic keeps a size from being one."
        )

    def _say(self, reason: str) -> None:
        if reason and reason not in self.site.said:
            self.site.said.add(reason)
            log.warning("commsat keeps the original graph of `%s`: %s", self.site.name, reason)


class _Graph:
    """A post-grad graph with its stretches and its offer."""

    def __init__(self, module: GraphModule, compilation: Compilation) -> None:
        self.module, self.ranks = module, compilation.ranks
        self.stretches: list[stretches.Stretch] = []
        self.dumps: list[dump.Dump] = []
        self.plans: Plans = []
        """The plans that `replacements` were traced from."""
        self.replacements: list[splice.Replacement] = []
        try:
            self.offer = self._describe(compilation)
        except Exception as error:
            log.debug("cannot describe the graph", exc_info=True)
            self.offer = Offer(failure=describe(error))

    def _describe(self, compilation: Compilation) -> Offer:
        own = Offer(settings=digest([torch.__version__, compilation.optimizer.description()]))
        places = {rank: place for place, rank in enumerate(self.ranks)}

        def group_name(collective: Node) -> str:
            members = dist.get_process_group_ranks(nodes.process_group(collective))
            if not places.keys() >= set(members):
                raise Error(
                    f"a collective on the ranks {members} reaches beyond the option `ranks`"
                )
            name = f"group {digest(members)[:8]}"
            own.groups[name] = [places[rank] for rank in members]
            return name

        names = {}
        for node in self.module.graph.find_nodes(op="placeholder"):
            if known := compilation.inputs.behind(node):
                names[node] = known.name
                if known.replicas:
                    own.replicas[known.name] = sorted(
                        places[r] for r in known.replicas if r in places
                    )
                if known.sample:
                    own.samples[known.name] = known.sample
        self.stretches = stretches.find(self.module.graph)
        for index, stretch in enumerate(self.stretches):
            self.dumps.append(dump.write(stretch, names, group_name))
            own.dumps.append(self.dumps[-1].text)
            own.inputs.append(list(self.dumps[-1].inputs))
            names |= {x: offer.output_name(index, n) for n, x in enumerate(stretch.outputs)}
        return own

    def prepare(self, plans: Plans) -> None:
        parts = zip(plans, self.stretches, self.dumps, strict=True)
        self.replacements = [
            splice.trace(plan, stretch, text, self.ranks) for plan, stretch, text in parts if plan
        ]
        self.plans = plans

    def apply(self, plans: Plans) -> None:
        if plans != self.plans:
            self.prepare(plans)
        for replacement in reversed(self.replacements):
            replacement.apply()
        self.module.graph.lint()
        self.module.recompile()

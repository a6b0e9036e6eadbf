"""Takes the post-grad graphs of one compilation through agreement, and rewrites them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType

import torch
import torch.distributed as dist
from torch.fx import GraphModule

from commsat._native import Error, Optimizer, Options
from commsat._store import channel, digest, polling

from . import groups, messages, offer
from .described import Described
from .history import HISTORY, Adoption, Site, Variant
from .inputs import Inputs
from .offer import Offer, Plans, log
from .rendezvous import Rendezvous, Verdict, describe
from .voting import ORIGINAL, Risk, Voting


@dataclass
class Compilation:
    """One run of the backend: a forward graph, and perhaps its backward."""

    traced: Sequence[CodeType]
    inputs: Inputs
    options: Options
    objective: str
    ranks: Sequence[int] | None
    timeout: float
    site: Site | None = None
    """There is none until a graph has collectives."""
    variant: Variant = field(default_factory=Variant)
    has_met: bool = False
    may_meet: bool = True
    """A rank that skips the rendezvous for the forward graph also skips the backward's."""

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        return Optimizer(self.options)

    def rewrite(self, module: GraphModule, phase: str) -> bool:
        """Returns whether the graph has changed."""
        if phase == "forward":
            self.inputs.note_updates(module)
        if not (sent := messages.sent_by(module)):
            return False
        used = groups.used_by(module)
        ranks = self.site.ranks if self.site else self.ranks or groups.scope(used)
        if len(ranks) == 1:
            return False
        self.site = site = self.site or HISTORY.site(self.traced, ranks)
        self.variant.messages |= sent
        graph, patience = Described(module, ranks), max(map(groups.timeout, used)).total_seconds()
        if adoption := self._agree(site, graph, phase, patience):
            self.variant.adoptions[phase] = adoption
            graph.apply(adoption)
        return adoption is not None

    def finish(self, is_at_limit: bool) -> None:
        """Records the variant, and starts a vote if the ranks could now pick different plans."""
        site, variant = self.site, self.variant
        if site is None:
            return
        has_rivals = any(rival.plan != variant.plan for rival in site.rivals(variant.messages))
        # After a rendezvous, a rank cannot tell whether the new variant has a rival on a peer.
        is_in_doubt = self.has_met and bool(site.variants)
        site.variants.append(variant)
        if site.voting and site.has_plan() and (is_at_limit or has_rivals or is_in_doubt):
            site.voting.start(Risk.EAGER if is_at_limit else Risk(has_rivals))

    def _agree(self, site: Site, graph: Described, phase: str, patience: float) -> Adoption | None:
        """The plans that `graph` has been prepared for, if it is to be rewritten."""
        if site.voting and site.voting.has_given_up:
            return None
        own, variant = self._offer(site, graph), self.variant
        variant.offers[phase] = identity = own.identity()
        rivals = [rival for rival in site.rivals(variant.messages) if rival.is_joint]
        if same := [x for x in rivals if x.offers.get(phase) == identity and not own.failure]:
            self.may_meet = False
            return self._keep_to(same[0].adoptions.get(phase), graph, own)

        if self.may_meet:
            rendezvous, verdict = self._meet(site, graph, own, phase, patience)
            if rendezvous and verdict.kind == "adopt":
                return Adoption(graph.plans, graph.rewrites(), identity, rendezvous, verdict.copy)
            self.may_meet = verdict.kind == "keep"
            if self.may_meet or all(rival.plan == ORIGINAL for rival in rivals):
                site.say(verdict.reason)
            if self.may_meet:
                return None
        variant.is_joint = False
        return self._keep_to(rivals[0].adoptions.get(phase), graph, own) if rivals else None

    def _offer(self, site: Site, graph: Described) -> Offer:
        try:
            own = graph.offer(
                self.inputs, digest([torch.__version__, self.optimizer.description()])
            )
        except Exception as error:
            log.debug("cannot describe the graph", exc_info=True)
            return Offer(failure=describe(error))
        return replace(own, copies_in_use=HISTORY.copies_in_use(site, self.variant.messages))

    def _meet(
        self, site: Site, graph: Described, own: Offer, phase: str, patience: float
    ) -> tuple[Rendezvous | None, Verdict]:
        try:
            voting = site.voting or Voting(
                channel(f"{site.key}/{site.calls}", site.ranks, self.timeout),
                site.ranks,
                self.timeout,
                patience,
            )
        except Error as error:
            if HISTORY.is_run_elsewhere(site, self.variant.messages):
                raise alone(site, "its graph breaks in another place") from None
            return None, Verdict("absent", str(error))

        def plan(offers: list[Offer]) -> Plans:
            offer.check(offers, site.ranks)
            return offer.plan(offers, self.optimizer, self.objective)

        rendezvous = Rendezvous(
            site.next_rendezvous(voting, phase), site.ranks, voting.place, self.timeout
        )
        verdict = rendezvous.hold(
            own, plan, graph.prepare, functools.partial(self._await_peers, site)
        )
        if verdict.kind != "absent":
            site.voting, self.has_met = voting, True
        return rendezvous, verdict

    def _await_peers(self, site: Site, have_come: Callable[[], bool]) -> None:
        """A late peer may come with a graph that it has already, and run its plan unasked.

        So where there is such a plan, this rank waits for as long as a collective would.
        """
        voting = site.voting
        is_bound = any(rival.plan != ORIGINAL for rival in site.rivals(self.variant.messages))
        for waited in polling(voting.patience if voting else self.timeout):
            if have_come() or (voting and voting.gone_ahead(voting.calls + 1)):
                return
            if voting and waited > voting.timeout and (not is_bound or voting.all_vote()):
                return

    def _keep_to(self, adoption: Adoption | None, graph: Described, own: Offer) -> Adoption | None:
        """Prepares `graph` to run beside peers that have earlier plans, if it can."""
        try:
            if adoption and adoption.offer == own.identity():
                graph.prepare(adoption.plans)
            elif adoption:
                graph.prepare_to_follow(adoption, own)
        except Exception as error:
            log.debug("cannot keep to the agreed plan", exc_info=True)
            self.variant.is_joint, self.variant.objection = False, describe(error)
            return None
        return adoption


def alone(site: Site, why: str) -> Error:
    return Error(
        f"rank {dist.get_rank()} alone has changed its graph of `{site.name}`, and cannot keep to "
        f"the plan that its peers have begun to run: {why}\n"
        "Make all ranks change in the same call, or move what differs out of the function. "
        "TORCH_LOGS=recompiles shows what changed."
    )

"""Takes the post-grad graphs of one compilation through agreement, and rewrites them."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist

from commsat._declared import declared_in
from commsat._native import Error, Optimizer, Options
from commsat._report import Findings, Record
from commsat._store import channel, digest, polling

from . import groups, lengths, messages, offer, sources
from .baseline import Baseline
from .described import Described
from .history import HISTORY, Adoption, Site, Variant
from .inputs import Inputs
from .offer import Offer, Plans, log
from .planning import Search
from .rendezvous import Rendezvous, Verdict, describe
from .survey import Survey
from .voting import ORIGINAL, Risk, Voting

_UNPLANNED = "commsat does not plan such a collective"


@dataclass
class Compilation:
    """One run of the backend: a forward graph, and perhaps its backward."""

    traced: Sequence[CodeType]
    inputs: Inputs
    options: Options
    objective: str
    finds_cluster: bool
    """Whether the options leave it to the backend to find out what the job runs on."""
    ranks: Sequence[int] | None
    timeout: float
    site: Site | None = None
    """There is none until a graph has collectives."""
    variant: Variant = field(default_factory=Variant)
    records: list[Record] = field(default_factory=list)
    has_met: bool = False
    may_meet: bool = True
    """A rank that skips the rendezvous for the forward graph also skips the backward's."""

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        return Optimizer(self.options)

    def rewrite(self, baseline: Baseline, phase: str) -> bool:
        """Returns whether the baseline's graph has changed."""
        module = baseline.module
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
        self.variant.traffic.note(baseline, self.inputs)
        graph, patience = Described(module, ranks), max(map(groups.timeout, used)).total_seconds()
        adoption = self._agree(site, graph, baseline, phase, patience)
        self.records.append(record := self._record(site, graph, phase, adoption))
        if adoption:
            self.variant.adoptions[phase] = adoption
            graph.apply(adoption)
            if not record.findings:
                record.unpriced = record.unpriced[0], sources.launches(module)
        return adoption is not None

    def _record(self, site: Site, graph: Described, phase: str, plans: Adoption | None) -> Record:
        findings, reason = self.variant.findings.get(phase), self.variant.reasons.get(phase)
        usual = "no plan is predicted to beat Inductor" if graph.dumps else _UNPLANNED
        kept = None if plans else reason or usual
        if not findings:
            launches = sources.launches(graph.module)
            why = kept or "this rank has recompiled alone, and keeps to the plan of its peers"
            return Record(site.name, phase, kept, (launches, launches), why)
        members = [dump.members for dump in graph.dumps]
        outside = sources.launches(graph.module, {x for each in members for x in each.values()})
        return Record(
            site.name,
            phase,
            kept,
            (outside, outside),
            _UNPLANNED,
            self.optimizer,
            findings,
            plans.plans if plans else [None] * len(members),
            [
                {name: x for name, node in each.items() if (x := sources.of(node))}
                for each in members
            ],
        )

    def finish(self, shapes: lengths.Shapes, is_at_limit: bool) -> None:
        """Records the variant, and starts a vote if the ranks could now pick different plans."""
        site, variant = self.site, self.variant
        if site is None:
            return
        rivals = [
            rival for rival in site.rivals(variant.messages) if rival.ballot != variant.ballot
        ]
        variant.shapes, has_rivals = shapes, bool(rivals)
        # A graph for any length would otherwise shadow the one that the peers still run.
        for rival in rivals:
            if rival.is_joint and not variant.is_joint:
                lengths.guard_against(shapes, rival.shapes)
        # After a rendezvous, a rank cannot tell whether the new variant has a rival on a peer.
        is_in_doubt = self.has_met and bool(site.variants)
        site.variants.append(variant)
        is_exposed = site.has_plan() and (is_at_limit or variant.traffic.is_data_parallel)
        if site.voting and (is_exposed or variant.traffic.sends_weights):
            site.voting.start(Risk.LASTING)
        elif site.voting and site.has_plan() and (has_rivals or is_in_doubt):
            site.voting.start(Risk(has_rivals))

    def _agree(
        self, site: Site, graph: Described, baseline: Baseline, phase: str, patience: float
    ) -> Adoption | None:
        """The plans that `graph` has been prepared for, if it is to be rewritten."""
        if site.voting and site.voting.has_given_up:
            self.variant.reasons[phase] = "a rank runs the function eagerly"
            return None
        own, variant = self._offer(site, graph, baseline), self.variant
        variant.offers[phase] = identity = own.identity()
        rivals = [rival for rival in site.rivals(variant.messages) if rival.is_joint]
        if same := [x for x in rivals if x.offers.get(phase) == identity and not own.failure]:
            self.may_meet = False
            variant.findings[phase] = same[0].findings.get(phase)
            variant.reasons[phase] = same[0].reasons.get(phase, "")
            return self._keep_to(same[0].adoptions.get(phase), graph, own, phase)

        if self.may_meet:
            rendezvous, verdict = self._meet(site, graph, baseline, own, phase, patience)
            variant.reasons[phase] = verdict.reason
            if rendezvous and verdict.kind != "absent":
                variant.findings[phase] = rendezvous.findings()
            if rendezvous and verdict.kind == "adopt":
                return Adoption(graph.plans, graph.rewrites(), identity, rendezvous, verdict.copy)
            self.may_meet = verdict.kind == "keep"
            if self.may_meet or all(rival.plan == ORIGINAL for rival in rivals):
                site.say(verdict.reason)
            if self.may_meet:
                return None
        variant.is_joint = False
        variant.reasons[phase] = variant.reasons.get(phase) or "its ranks did not compile together"
        return self._keep_to(rivals[0].adoptions.get(phase), graph, own, phase) if rivals else None

    def _offer(self, site: Site, graph: Described, baseline: Baseline) -> Offer:
        try:
            # The check may confine a rule to some dtypes, which the description does not show.
            checks_rules = json.loads(self.options.json())["check_rules"]
            description = self.optimizer.description()
            settings = [torch.__version__, description, checks_rules, self.finds_cluster]
            own = graph.offer(self.inputs, digest(settings), declared_in(self.optimizer))
            own = replace(own, has_own_lengths=lengths.may_change(baseline, self.inputs))
        except Exception as error:
            log.debug("cannot describe the graph", exc_info=True)
            return Offer(failure=describe(error))
        return replace(own, copies_in_use=HISTORY.copies_in_use(site, self.variant.messages))

    def _meet(
        self,
        site: Site,
        graph: Described,
        baseline: Baseline,
        own: Offer,
        phase: str,
        patience: float,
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

        rendezvous = Rendezvous(
            site.next_rendezvous(voting, phase), site.ranks, voting.place, self.timeout
        )
        survey = Survey(rendezvous, graph.group, graph.device)

        def baseline_of(partition: int, is_timed: bool) -> dict[str, Any]:
            return baseline.of(graph.dumps[partition].members, is_timed)

        def plan(offers: list[Offer]) -> tuple[Plans, Findings]:
            offer.check(offers, site.ranks)
            cluster = survey.cluster(offers) if self.finds_cluster and own.dumps else None
            search = Search(self.optimizer, self.objective, baseline_of, baseline.key())
            return search.run(offers, cluster)

        verdict = rendezvous.hold(
            own, plan, survey.assist, graph.prepare, functools.partial(self._await_peers, site)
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

    def _keep_to(
        self, adoption: Adoption | None, graph: Described, own: Offer, phase: str
    ) -> Adoption | None:
        """Prepares `graph` to run beside peers that have earlier plans, if it can."""
        try:
            if adoption and adoption.offer == own.identity():
                graph.prepare(adoption.plans)
            elif adoption:
                graph.prepare_to_follow(adoption, own)
        except Exception as error:
            log.debug("cannot keep to the agreed plan", exc_info=True)
            self.variant.is_joint, self.variant.objection = False, describe(error)
            self.variant.reasons[phase] = describe(error)
            return None
        return adoption


def alone(site: Site, why: str) -> Error:
    return Error(
        f"rank {dist.get_rank()} alone has changed its graph of `{site.name}`, and cannot keep to "
        f"the plan that its peers have begun to run: {why}\n"
        "Make all ranks change in the same call, or move what differs out of the function. "
        "TORCH_LOGS=recompiles shows what changed."
    )

"""The first rank's search for the plans that follow from all ranks' offers, and its cache."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from commsat._cache import Cached
from commsat._native import Optimization, Optimizer, Program
from commsat._report import Finding, Findings

from .offer import WITH_KERNELS, Offer, Plans, log, output_name, replicated_inputs

# A smaller predicted gain is not worth a change of the graph.
_LEAST_GAIN = 0.01


@dataclass(frozen=True)
class Search:
    optimizer: Optimizer
    objective: str
    baseline: Callable[[int, bool], dict[str, Any]]
    """The baseline of the partition with that index, and whether its time matters."""
    baseline_key: object

    def run(self, offers: Sequence[Offer], cluster: str | None) -> tuple[Plans, Findings]:
        """`cluster` is the text of the file to price by, unless the options name one."""
        tf32 = all(offer.machine and offer.machine["tf32"] for offer in offers)
        has_own_lengths = any(offer.has_own_lengths for offer in offers)
        kernels = all(offer.machine and offer.machine["kernels"] for offer in offers)
        optimizer = self.optimizer.for_job(cluster, tf32, has_own_lengths, kernels)
        identities = [offer.identity() for offer in offers]
        cached = Cached("plans", [optimizer.description(), identities, self.baseline_key])
        if (found := cached.read()) is None:
            found = self._search(offers, optimizer)
            cached.write(found)
        for index, (plan, finding) in enumerate(found):
            if plan:
                log.info("planned partition %d:\n%s", index, finding["summary"])
            else:
                log.info("no plan for partition %d is predicted to gain", index)
        parts = [finding for _, finding in found]
        findings = Findings(
            cluster=cluster,
            tf32=tf32,
            has_own_lengths=has_own_lengths,
            kernels=kernels,
            parts=parts,
        )
        return [plan and plan + WITH_KERNELS * kernels for plan, _ in found], findings

    def _search(
        self, offers: Sequence[Offer], optimizer: Optimizer
    ) -> list[tuple[str | None, Finding]]:
        equal = replicated_inputs(offers)
        groups = {name: ranks for offer in offers for name, ranks in offer.groups.items()}
        found = []
        for index, inputs in enumerate(offers[0].inputs):
            replicated = {name: equal[name] for name in inputs if equal.get(name)}
            given = Program.from_dumps([offer.dumps[index] for offer in offers], groups, replicated)
            outcome, text = optimizer.optimize(given, False), given.text()
            # Inductor may find the plan's overlap by itself, or undo what the user has written.
            is_timed = self.objective == "time" and (self._gains(outcome) or " wait(" in text)
            baseline = json.dumps(self.baseline(index, is_timed))
            outcome.set_baseline(optimizer, baseline)
            plan = outcome.plan() if self._gains(outcome) else None
            report, summary = json.loads(outcome.report()), outcome.summary()
            finding = Finding(program=text, baseline=baseline, report=report, summary=summary)
            found.append((plan.text() if plan else None, finding))
            replicas = (plan or given).replicas()
            equal |= {output_name(index, n): sets for n, sets in enumerate(replicas)}
        return found

    def _gains(self, outcome: Optimization) -> bool:
        report = json.loads(outcome.report())
        before, after = report["before"], report["after"]
        # Only a capacity does away with a host read, and the user has given it for that.
        if after["host_syncs"] < before["host_syncs"]:
            return True
        if self.objective == "time":
            return bool(after["time_us"] < before["time_us"] * (1 - _LEAST_GAIN))
        sides = [(x["wire_bytes"], sum(x["collectives"].values())) for x in (after, before)]
        return sides[0] < sides[1]

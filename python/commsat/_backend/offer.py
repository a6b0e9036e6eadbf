"""What a rank tells the others of its graph, and the plans that follow from all ranks' offers."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from commsat._native import Error, Optimizer, Program
from commsat._replication import replica_sets
from commsat._store import digest

log = logging.getLogger("commsat")

# A smaller predicted gain is not worth a change of the graph.
_LEAST_GAIN = 0.01

Plans = list[str | None]
"""The `.graph` text for each partition, or `None` to keep it."""


@dataclass(frozen=True)
class Offer:
    """Ranks are numbered by their places among those that take part."""

    settings: str = ""
    """A digest of the versions, the rules and the options."""
    dumps: list[str] = field(default_factory=list)
    inputs: list[list[str]] = field(default_factory=list)
    """For each dump, the names of its inputs."""
    groups: dict[str, list[int]] = field(default_factory=dict)
    replicas: dict[str, list[int]] = field(default_factory=dict)
    """For an input, the ranks that hold the same value."""
    samples: dict[str, str] = field(default_factory=dict)
    """For a replicated input, a digest of some of its elements."""
    updates: dict[str, str] = field(default_factory=dict)
    """For a replicated input, a digest of how the function overwrites it."""
    copies_in_use: list[int] = field(default_factory=list)
    """The copies of the process groups that other functions with like collectives run on."""
    failure: str | None = None

    def identity(self) -> str:
        """Equal for offers of the same program."""
        return digest(asdict(replace(self, samples={}, copies_in_use=[])))


def outline(offer: Offer) -> str:
    """The offer's dumps without their sizes, constants and groups."""
    return re.sub(r"'group \w+'|-?\b\d[\d.e+-]*", "", "".join(offer.dumps))


def output_name(partition: int, index: int) -> str:
    return f"partition{partition}_output{index}"


def check(offers: Sequence[Offer], ranks: Sequence[int]) -> None:
    """Raises if the offers show that there can be no common plan."""
    for rank, offer in zip(ranks, offers, strict=True):
        if offer.failure:
            raise Error(f"rank {rank} failed: {offer.failure}")
    for rank, offer in zip(ranks, offers, strict=True):
        if offer.settings != offers[0].settings:
            raise Error(f"ranks {ranks[0]} and {rank} differ in their options, rules or versions")
        if len(offer.dumps) != len(offers[0].dumps):
            raise Error(f"ranks {ranks[0]} and {rank} differ in where their graphs communicate")
        for name, sample in offer.samples.items():
            first = offer.replicas[name][0]
            if offers[first].samples.get(name, sample) != sample:
                where = f"ranks {ranks[first]} and {rank}"
                raise Error(f"`{name}` is said to be replicated, but differs between {where}")


def _replicated_inputs(offers: Sequence[Offer]) -> dict[str, list[list[int]]]:
    """The sets of ranks that hold an input's value now and after each call."""
    equal = replica_sets({rank: offer.replicas for rank, offer in enumerate(offers)})
    # An update that differs between ranks may feed any other, so then none is trusted.
    drifts = any(
        len({offers[rank].updates[name] for rank in ranks}) > 1
        for name, sets in equal.items()
        for ranks in sets
    )
    written = {name for offer in offers for name, update in offer.updates.items() if update}
    return {name: sets for name, sets in equal.items() if not (drifts and name in written)}


def plan(offers: Sequence[Offer], optimizer: Optimizer, objective: str) -> Plans:
    equal = _replicated_inputs(offers)
    groups = {name: ranks for offer in offers for name, ranks in offer.groups.items()}
    plans: Plans = []
    for index, inputs in enumerate(offers[0].inputs):
        replicated = {name: equal[name] for name in inputs if equal.get(name)}
        program = Program.from_dumps([offer.dumps[index] for offer in offers], groups, replicated)
        outcome = optimizer.optimize(program, False)
        if _gains(json.loads(outcome.report()), objective):
            log.info("planned partition %d:\n%s", index, outcome.summary())
            program = outcome.plan()
            plans.append(program.text())
        else:
            log.info("no plan for partition %d is predicted to gain", index)
            plans.append(None)
        equal |= {output_name(index, n): sets for n, sets in enumerate(program.replicas())}
    return plans


def _gains(report: dict[str, Any], objective: str) -> bool:
    before, after = report["before"], report["after"]
    if objective == "time":
        return bool(after["time_us"] < before["time_us"] * (1 - _LEAST_GAIN))
    sides = [(side["wire_bytes"], sum(side["collectives"].values())) for side in (after, before)]
    return sides[0] < sides[1]

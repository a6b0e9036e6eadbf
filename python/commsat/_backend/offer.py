"""What a rank tells the others of its graph, and what all ranks' offers show together."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from commsat._native import Error
from commsat._replication import replica_sets
from commsat._store import digest

from .hardware import Machine

log = logging.getLogger("commsat")

Plans = list[str | None]
"""The `.graph` text for each partition, or `None` to keep it."""

WITH_KERNELS = "// All ranks can run commsat's kernels.\n"
"""Ends a plan that may use them. Replicas would drift if only some ranks did."""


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
    has_own_lengths: bool = False
    """Whether the rank could meet a new size, such as a batch's length, without its peers."""
    copies_in_use: list[int] = field(default_factory=list)
    """The copies of the process groups that other functions with like collectives run on."""
    host: str = ""
    machine: Machine | None = None
    failure: str | None = None

    def identity(self) -> str:
        """Equal for offers of the same program."""
        return digest(asdict(replace(self, samples={}, copies_in_use=[], host="", machine=None)))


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


def replicated_inputs(offers: Sequence[Offer]) -> dict[str, list[list[int]]]:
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

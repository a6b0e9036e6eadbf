"""Keeps the ranks on one plan in each call, although each rank picks its Dynamo graph by itself.

If all graphs of a function that could run together are sure to share a plan, a call costs nothing.
Otherwise the ranks vote before each call, and run the original code unless they are unanimous.
Any rank may start to vote. Its peers notice when they next stall, and join in. Voting ends after
enough unanimous calls, and starts again when a rank picks another plan than the one they chose.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from enum import IntEnum

import torch.distributed as dist

from commsat._native import Error
from commsat._store import absence, forget, peek, polling, store

from .progress import Progress

ORIGINAL = ""
"""The name of the plan that changes nothing."""

UNANIMOUS_CALLS = 64
# No rank can be this many calls ahead of another, so older outcomes are removed from the store.
_KEPT_CALLS = 4096


class Risk(IntEnum):
    """How a rank could come to run another plan than its peers."""

    NONE = 0
    RIVALS = 1
    """It has graphs with different plans that could stand in for each other."""
    LASTING = 2
    """In any call, it may run eagerly at the recompile limit, or meet a batch of a new length."""


_UNANIMOUS = {Risk.NONE: "safe", Risk.RIVALS: "unanimous", Risk.LASTING: "unanimous for now"}
_SPLIT = "split"
_LATE = "late"  # A rank did not vote in time, but will obey when it does.
_SKIPPED = "skipped"  # A rank has entered the call without a vote.


@dataclass(frozen=True)
class Ballot:
    call: int = 0
    plan: str = ORIGINAL
    risk: Risk = Risk.NONE


class Voting:
    """One rank's part for one function. The ranks count its calls alike."""

    def __init__(self, key: str, ranks: Sequence[int], timeout: float, patience: float) -> None:
        """`timeout` bounds a wait that has a fallback, and `patience` one that has none."""
        self.key, self.ranks, self.place = key, ranks, ranks.index(dist.get_rank())
        self.timeout, self.patience = timeout, patience
        self.calls = 0
        self.is_on = False
        self.risk = Risk.NONE
        self.has_given_up = False
        self.trusted: str | None = None
        """Where there are rivals, the only plan that may run without a vote."""
        self._trusted_since = 0
        self._previous = (_SKIPPED, ORIGINAL)
        self._streak = 0
        self._progress = Progress(f"{key}/skipped/{self.place}")
        self._cast(Ballot())

    def start(self, risk: Risk) -> None:
        """Makes this rank vote on its next call."""
        self.is_on, self.risk = True, max(self.risk, risk)

    def enter(self, plan: str, usual: str | None) -> str | None:
        """Counts a call, and returns the plan that all ranks run in it, or `None` if unknown.

        `plan` is what this rank wants. `usual` is what a peer would run without a vote.
        """
        self.calls += 1
        if self.has_given_up:
            return ORIGINAL
        if self._progress.has_stalled:
            self._progress.has_stalled = False
            self.is_on |= int(peek(f"{self.key}/summons") or 0) > self._trusted_since
        self.is_on |= self.trusted not in (None, plan)
        if not self.is_on:
            self._progress.call = self.calls
            return plan

        outcome = self._vote(Ballot(self.calls, plan, self.risk))
        # A rank that runs eagerly misses every vote, and the job must not wait for it each time.
        self.has_given_up = outcome == self._previous[0] == _LATE
        self._streak = self._streak + 1 if self._previous == (outcome, plan) else 1
        self._previous = outcome, plan
        if outcome == _UNANIMOUS[Risk.NONE]:
            self._trust(None)
        elif outcome == _UNANIMOUS[Risk.RIVALS] and self._streak == UNANIMOUS_CALLS:
            self._trust(plan)
        elif outcome == _SKIPPED:
            return usual if self.trusted is None else self.trusted
        return ORIGINAL if outcome in (_SPLIT, _LATE) else plan

    def _trust(self, plan: str | None) -> None:
        self.is_on, self.trusted, self._trusted_since = False, plan, self.calls
        self._previous = _SKIPPED, ORIGINAL

    def gone_ahead(self, call: int) -> bool:
        """Whether a rank that this one watches has entered `call`."""
        return self.has_been_skipped(call) or any(
            x.call >= call for x in self._ballots(self._watched)
        )

    def all_vote(self) -> bool:
        """Whether every peer is bound to vote on its next call, however late that comes."""
        peers = [place for place in range(len(self.ranks)) if place != self.place]
        return all(ballot.call > self._trusted_since for ballot in self._ballots(peers))

    def _vote(self, own: Ballot) -> str:
        self._cast(own)
        if self._previous[0] == _SKIPPED:
            store().set(f"{self.key}/summons", str(own.call))
        key = f"{self.key}/outcome/{own.call}"
        if self.place == 0 and own.call > _KEPT_CALLS:
            forget(f"{self.key}/outcome/{own.call - _KEPT_CALLS}")
        for waited in polling(self.patience):
            # Only the first outcome that is written counts.
            proposal = self._tally(own, waited)
            if (
                outcome := store().compare_set(key, "", proposal).decode()
                if proposal
                else peek(key)
            ):
                return str(outcome)
        ballots = zip(self.ranks, self._ballots(range(len(self.ranks))), strict=True)
        late = [rank for rank, ballot in ballots if ballot.call < own.call]
        raise Error(absence(late, "call the compiled function", self.patience))

    def _tally(self, own: Ballot, waited: float) -> str | None:
        if self.place == 0:
            ballots = [own, *self._ballots(self._watched)]
            if all(ballot.call == own.call for ballot in ballots):
                if any(ballot.plan != own.plan for ballot in ballots):
                    return _SPLIT
                return _UNANIMOUS[max(ballot.risk for ballot in ballots)]
        # A rank posts its progress only after it has stalled for a while.
        if waited > 0.1 and self.has_been_skipped(own.call):
            return _SKIPPED
        # A rank that runs eagerly waits inside a collective, which has a time-out of its own.
        if waited > min(self.timeout, self.patience / 4) and self.all_vote():
            return _LATE
        return None

    @property
    def _watched(self) -> Sequence[int]:
        """The first rank watches all others and they watch it, so requests grow linearly."""
        return range(1, len(self.ranks)) if self.place == 0 else [0]

    def has_been_skipped(self, call: int) -> bool:
        posted = store().multi_get([f"{self.key}/skipped/{place}" for place in self._watched])
        return any(int(theirs) >= call for theirs in posted)

    def _cast(self, ballot: Ballot) -> None:
        store().set(f"{self.key}/ballot/{self.place}", json.dumps(astuple(ballot)))

    def _ballots(self, places: Sequence[int]) -> list[Ballot]:
        posted = store().multi_get([f"{self.key}/ballot/{place}" for place in places])
        return [Ballot(*json.loads(ballot)) for ballot in posted]

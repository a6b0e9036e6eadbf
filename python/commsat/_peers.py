"""Passes the CUDA runtime's messages between the ranks, through the job's store."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch.distributed as dist

from commsat import _store
from commsat._native import Error

# The first byte of a round's outcome. The message or the error follows it.
_EQUAL, _UNEQUAL, _FAILED = b"=", b"~", b"!"

# How many plans each list of ranks has loaded, which gives each plan keys of its own.
_LOADED: Counter[tuple[object, ...]] = Counter()


class Peers:
    """The last rank to reach a round reads all messages, and writes the round's outcome.

    The others wait for that one key. They read each other's messages only if those differ, which
    they do while a plan is loaded but not while it runs.
    """

    def __init__(self, ranks: Sequence[int], timeout: float, name: str = "cuda") -> None:
        _LOADED[(name, *ranks)] += 1
        self.prefix = _store.channel(f"{name}/{_LOADED[(name, *ranks)]}", ranks, timeout)
        self.store = _store.store()
        self.ranks, self.timeout, self.round = ranks, timeout, 0

    def share(self, message: bytes) -> list[bytes]:
        """All ranks' messages, once each has given one."""
        round, self.round = self.round, self.round + 1
        self.store.set(self._key(round, dist.get_rank()), message)
        if self.store.add(self._key(round, "arrived"), 1) == len(self.ranks):
            are_equal = set(self._messages(round)) == {message}
            self.store.set(self._key(round, "outcome"), _EQUAL + message if are_equal else _UNEQUAL)
            self._forget(round - 1, "arrived", "outcome")
        outcome = self._outcome(round)
        if outcome.startswith(_FAILED):
            raise Error(outcome[1:].decode())
        self._forget(round - 1, dist.get_rank())
        return self._messages(round) if outcome == _UNEQUAL else [outcome[1:]] * len(self.ranks)

    @contextlib.contextmanager
    def told_of_errors(self) -> Iterator[None]:
        """An error is the outcome of the round that this rank would have reached next."""
        try:
            yield
        except Error as error:
            failure = _FAILED + f"rank {dist.get_rank()}: {error}".encode()
            self.store.set(self._key(self.round, "outcome"), failure)
            raise

    def _outcome(self, round: int) -> bytes:
        key = self._key(round, "outcome")
        try:
            self.store.wait([key], timedelta(seconds=self.timeout))
        except RuntimeError:
            absent = [r for r in self.ranks if not self.store.check([self._key(round, r)])]
            # The last rank may have arrived during the search.
            if not self.store.check([key]):
                raise Error(_store.absence(absent, "arrive", self.timeout)) from None
        outcome: bytes = self.store.get(key)
        return outcome

    def _messages(self, round: int) -> list[bytes]:
        messages: list[bytes] = self.store.multi_get([self._key(round, r) for r in self.ranks])
        return messages

    def _forget(self, round: int, *names: int | str) -> None:
        """All ranks have left `round`, since they have reached the next."""
        for name in names:
            _store.forget(self._key(round, name))

    def _key(self, round: int, name: int | str) -> str:
        return f"{self.prefix}/{round}/{name}"

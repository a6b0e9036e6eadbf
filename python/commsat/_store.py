"""Lets the ranks of a job exchange messages through its store, without any collective."""

from __future__ import annotations

import contextlib
import hashlib
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from commsat._native import Error


def store() -> Any:
    return dist.distributed_c10d._get_default_store()


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def polling(seconds: float) -> Iterator[float]:
    """Yields the seconds waited so far, with growing pauses, until more than `seconds` passed."""
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        yield waited
        if waited > seconds:
            return
        time.sleep(min(waited / 8, 0.25))


def peek(key: str) -> str:
    """The value of `key`, or the empty string. Unlike `get`, this does not wait for the key."""
    return str(store().get(key).decode()) if store().check([key]) else ""


def forget(key: str) -> None:
    # Not every kind of store can delete.
    with contextlib.suppress(RuntimeError):
        store().delete_key(key)


def absence(ranks: Sequence[int], verb: str, seconds: float) -> str:
    who = f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {list(ranks)}" if ranks else "a rank"
    return f"{who} did not {verb} in {seconds:g} s"


def channel(name: str, ranks: Sequence[int], timeout: float) -> str:
    """A key prefix that all of `ranks` share, and that no earlier call or attempt has used.

    The store outlives an elastic restart, and the agents count restarts differently, so any fixed
    key may hold what a dead process wrote. The first rank therefore posts a random prefix, and a
    rank accepts that prefix only once the first has echoed a nonce of its own under it.

    Raises if a rank does not arrive. A rank on the edge of the time-out may raise alone.
    """
    door = f"commsat/{digest([name, list(ranks)])}"
    join = _lead if dist.get_rank() == ranks[0] else _follow
    return join(door, ranks, timeout)


def _lead(door: str, ranks: Sequence[int], timeout: float) -> str:
    prefix = f"commsat/{secrets.token_hex(16)}"
    seats = {rank: f"{prefix}/nonce/{rank}" for rank in ranks[1:]}
    store().set(door, prefix)
    # The others may have given up on this rank, or the note may be from an earlier attempt.
    if failure := peek(f"{door}/abandoned"):
        store().set(f"{door}/abandoned", "")
    for _ in polling(timeout / 8 if failure else timeout):
        if store().check(list(seats.values())):
            nonces = [store().get(seat).decode() for seat in seats.values()]
            store().set(f"{prefix}/outcome", json.dumps({"nonces": nonces}))
            return prefix
    absent = [rank for rank, seat in seats.items() if not store().check([seat])]
    failure = failure or absence(absent, "arrive", timeout)
    store().set(f"{prefix}/outcome", json.dumps({"failure": failure}))
    raise Error(failure)


def _follow(door: str, ranks: Sequence[int], timeout: float) -> str:
    nonce, seen, prefix = secrets.token_hex(16), "", ""
    for waited in polling(2 * timeout):
        # The first rank writes an outcome before it posts another prefix, so none is missed.
        posted = peek(door)
        outcome = json.loads(prefix and peek(f"{prefix}/outcome") or "{}")
        if nonce in outcome.get("nonces", ()):
            return prefix
        if "failure" in outcome:
            raise Error(outcome["failure"])
        if posted != seen:
            # If this rank's seat is taken, the prefix is from an earlier call or attempt.
            seated = store().compare_set(f"{posted}/nonce/{dist.get_rank()}", "", nonce).decode()
            seen, prefix = posted, posted if seated == nonce else ""
        # Once the first rank is there, its clock decides, and it knows who is missing.
        if waited > timeout and not prefix:
            break
    failure = absence(ranks[:1], "arrive", timeout)
    store().set(f"{door}/abandoned", failure)
    raise Error(failure)

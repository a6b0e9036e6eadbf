"""Makes sure that all ranks run a sharded module eagerly, where some might run it compiled."""

from __future__ import annotations

from collections.abc import Sequence

from commsat._native import Error
from commsat._store import absence, channel, polling, store

PATIENCE_SECONDS = 120


class RollCall:
    def __init__(self, name: str, ranks: Sequence[int]) -> None:
        self._key = f"{channel(name, ranks, PATIENCE_SECONDS)}/arrivals"
        self._ranks, self._expected = len(ranks), 0

    def hold(self) -> None:
        """Returns once all ranks have come here as often as this one, or raises."""
        self._expected += self._ranks
        store().add(self._key, 1)
        if not any(store().add(self._key, 0) >= self._expected for _ in polling(PATIENCE_SECONDS)):
            raise Error(absence([], "arrive", PATIENCE_SECONDS))

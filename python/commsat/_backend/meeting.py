"""One meeting of the ranks in the job's store. It uses no collective, so it cannot hang one.

Each rank posts an offer, the first posts plans, and each prepares them and posts their hash. Any
rank may write the verdict, but only the first write counts, and every rank obeys that one.
"""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from commsat._native import Error

from .offer import Offer, Plans, digest


@dataclass(frozen=True)
class Verdict:
    kind: Literal["adopt", "keep", "absent"]
    """With `keep`, all ranks came. With `absent`, some may still be running an earlier graph."""
    reason: str = ""
    plans: str = ""
    """The digest of the plans to adopt."""
    contested: bool = False
    """Whether some rank has an earlier graph that could be run against this one."""


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


@dataclass(frozen=True)
class Meeting:
    store: Any
    key: str
    ranks: Sequence[int]
    place: int
    """This rank's place in `ranks`."""
    timeout: float

    def hold(
        self,
        offer: Offer,
        plan: Callable[[list[Offer]], Plans],
        prepare: Callable[[Plans], None],
    ) -> Verdict:
        """`plan` runs on the first rank only. `prepare` must leave nothing that can fail later."""
        self._post(f"offer/{self.place}", asdict(offer))
        verdict = self._lead(plan, prepare) if self.place == 0 else self._follow(offer, prepare)
        key = f"{self.key}/verdict"
        if verdict is None:
            return Verdict(**json.loads(self.store.get(key)))
        return Verdict(**json.loads(self.store.compare_set(key, "", json.dumps(asdict(verdict)))))

    def offers(self) -> list[Offer]:
        return [Offer(**self._read(name)) for name in self._each("offer")]

    # These return the verdict that this rank proposes, or `None` if there already is one.

    def _lead(
        self, plan: Callable[[list[Offer]], Plans], prepare: Callable[[Plans], None]
    ) -> Verdict | None:
        if not self._await(self._each("offer")):
            return self._give_up("offer", "absent", "arrive")
        # The others watch this one key, which spares the store in a large job.
        self._post("met", True)
        offers = self.offers()
        try:
            plans = plan(offers)
        except Exception as error:
            return Verdict("keep", describe(error))
        if not any(plans):
            return Verdict("keep")
        self._post("plans", {"plans": plans, "offers": [offer.identity() for offer in offers]})
        if objection := self._vote(plans, prepare):
            return objection
        if not self._await(self._each("vote")):
            return self._give_up("vote", "keep", "accept the plan")
        agreed = digest(plans)
        for rank, name in zip(self.ranks, self._each("vote"), strict=True):
            if self._read(name) != agreed:
                return Verdict("keep", f"rank {rank} holds another plan")
        contested = any(rival != agreed for offer in offers for rival in offer.rivals)
        return Verdict("adopt", plans=agreed, contested=contested)

    def _follow(self, offer: Offer, prepare: Callable[[Plans], None]) -> Verdict | None:
        if not self._await(["met"]):
            return self._give_up("offer", "absent", "arrive")
        if not self._await(["plans"]):
            return Verdict("keep", f"rank {self.ranks[0]} did not plan in {self.timeout:g} s")
        posted = self._read("plans")
        if posted["offers"][self.place] != offer.identity():
            return Verdict("keep", "the store holds the plan of another job")
        if objection := self._vote(posted["plans"], prepare):
            return objection
        self._await(["verdict"])
        return self._give_up("vote", "keep", "accept the plan")

    def _vote(self, plans: Plans, prepare: Callable[[Plans], None]) -> Verdict | None:
        try:
            prepare(plans)
        except Exception as error:
            return Verdict("keep", f"rank {self.ranks[self.place]} failed: {describe(error)}")
        self._post(f"vote/{self.place}", digest(plans))
        return None

    def _give_up(self, what: str, kind: Literal["keep", "absent"], verb: str) -> Verdict | None:
        if self._has(["verdict"]):
            return None
        late = [
            r for r, name in zip(self.ranks, self._each(what), strict=True) if not self._has([name])
        ]
        who = f"rank {late[0]}" if len(late) == 1 else f"ranks {late}" if late else "a rank"
        return Verdict(kind, f"{who} did not {verb} in {self.timeout:g} s")

    def _await(self, names: list[str]) -> bool:
        """Whether the keys came before a verdict did, and in time."""
        deadline, pause = time.monotonic() + self.timeout, 0.001
        while not self._has(names):
            if self._has(["verdict"]) or time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(pause * 1.2, 0.25)
        return True

    def _each(self, what: str) -> list[str]:
        return [f"{what}/{place}" for place in range(len(self.ranks))]

    def _has(self, names: list[str]) -> bool:
        return bool(self.store.check([f"{self.key}/{name}" for name in names]))

    def _post(self, name: str, value: object) -> None:
        self.store.set(f"{self.key}/{name}", zlib.compress(json.dumps(value).encode()))

    def _read(self, name: str) -> Any:
        return json.loads(zlib.decompress(self.store.get(f"{self.key}/{name}")))

"""One rendezvous of the ranks in the job's store. It uses no collective, so it cannot hang one.

Each rank posts an offer, the first posts plans, and each prepares them and posts their hash. Any
rank may write the verdict, but only the first write counts, and every rank obeys that one.
Before it plans, the first rank may summon the others to calibrate.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from commsat._native import Error
from commsat._report import Findings
from commsat._store import absence, digest, polling, store

from .groups import MOST_COPIES
from .offer import Offer, Plans


@dataclass(frozen=True)
class Verdict:
    kind: Literal["adopt", "keep", "absent"]
    """With `keep`, all ranks came. With `absent`, some may be running an earlier graph."""
    reason: str = ""
    copy: int = 0
    """The number of the copies of the process groups on which to run the plans."""


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


@dataclass(frozen=True)
class Rendezvous:
    key: str
    ranks: Sequence[int]
    place: int
    """This rank's place in `ranks`."""
    timeout: float

    def hold(
        self,
        offer: Offer,
        plan: Callable[[list[Offer]], tuple[Plans, Findings]],
        assist: Callable[[Any], None],
        prepare: Callable[[Plans], None],
        await_peers: Callable[[Callable[[], bool]], None],
    ) -> Verdict:
        """`plan` runs on the first rank only. `prepare` must leave nothing that can fail later.

        `assist` runs on the others if `plan` summons them, and is given its request.
        `await_peers` returns when its argument is true, or when it is no use waiting for them.
        """
        self._post(f"offer/{self.place}", asdict(offer))
        # The others watch a single key, which spares the store in a large job.
        arrivals = self._each("offer") if self.place == 0 else ["met"]
        await_peers(lambda: self._has(arrivals) or self._has(["verdict"]))
        if self._has(["verdict"]) or not self._has(arrivals):
            verdict = Verdict("absent", self._absence("offer", "compile it"))
        else:
            is_first = self.place == 0
            verdict = self._lead(plan, prepare) if is_first else self._follow(assist, prepare)
        written = store().compare_set(f"{self.key}/verdict", "", json.dumps(asdict(verdict)))
        return Verdict(**json.loads(written))

    def offers(self) -> list[Offer]:
        return [Offer(**self._read(name)) for name in self._each("offer")]

    def findings(self) -> Findings | None:
        found: Findings | None = self._read("findings") if self._has(["findings"]) else None
        return found

    def is_decided(self) -> bool:
        return self._has(["verdict"])

    def summon(self, request: object) -> None:
        self._post("summons", request)

    def call_roll(self, step: str) -> None:
        """Returns on all ranks, which have then all come to `step`, or else raises on all."""
        self._post(f"{step}/{self.place}", True)
        have_come = self._await(self._each(step) if self.place == 0 else [step])
        proposal = "all" if have_come else f"not all: {self._absence(step, step)}"
        outcome = store().compare_set(f"{self.key}/{step}", "", proposal).decode()
        if outcome != "all":
            raise Error(outcome.removeprefix("not all: ") or f"a rank did not {step}")

    def _lead(
        self,
        plan: Callable[[list[Offer]], tuple[Plans, Findings]],
        prepare: Callable[[Plans], None],
    ) -> Verdict:
        self._post("met", True)
        offers = self.offers()
        try:
            plans, findings = plan(offers)
        except Exception as error:
            return Verdict("keep", describe(error))
        self._post("findings", findings)
        if not any(plans):
            return Verdict("keep")
        free = set(range(MOST_COPIES)).difference(*(offer.copies_in_use for offer in offers))
        if not free:
            cause = f"{MOST_COPIES} other functions with plans send the same sizes"
            return Verdict("keep", f"{cause}; compile them as one, or fewer of them with commsat")
        self._post("plans", plans)
        if objection := self._accept(plans, prepare):
            return objection
        if not self._await(self._each("accepted")):
            return Verdict("keep", self._absence("accepted", "accept the plan"))
        for rank, name in zip(self.ranks, self._each("accepted"), strict=True):
            if self._read(name) != digest(plans):
                return Verdict("keep", f"rank {rank} holds another plan")
        return Verdict("adopt", copy=min(free))

    def _follow(self, assist: Callable[[Any], None], prepare: Callable[[Plans], None]) -> Verdict:
        """The verdict that this rank proposes if the first rank has written none."""
        is_answered = self._await(["plans"], ["summons"])
        if is_answered and self._has(["summons"]):
            try:
                assist(self._read("summons"))
            except Exception as error:
                return self._failure(error)
            is_answered = self._await(["plans"])
        if not is_answered:
            return Verdict("keep", absence(self.ranks[:1], "plan", self.timeout))
        if objection := self._accept(self._read("plans"), prepare):
            return objection
        if self._await(["verdict"]):
            return Verdict("keep")
        return Verdict("keep", self._absence("accepted", "accept the plan"))

    def _accept(self, plans: Plans, prepare: Callable[[Plans], None]) -> Verdict | None:
        try:
            prepare(plans)
        except Exception as error:
            return self._failure(error)
        self._post(f"accepted/{self.place}", digest(plans))
        return None

    def _failure(self, error: Exception) -> Verdict:
        return Verdict("keep", f"rank {self.ranks[self.place]} failed: {describe(error)}")

    def _absence(self, what: str, verb: str) -> str:
        if self._has(["verdict"]):
            return ""
        posts = zip(self.ranks, self._each(what), strict=True)
        return absence([rank for rank, name in posts if not self._has([name])], verb, self.timeout)

    def _await(self, *choices: list[str]) -> bool:
        """Whether the keys of one of the choices came in time, and before any verdict."""
        for _ in polling(self.timeout):
            if any(map(self._has, choices)):
                return True
            if self._has(["verdict"]):
                break
        return False

    def _each(self, what: str) -> list[str]:
        return [f"{what}/{place}" for place in range(len(self.ranks))]

    def _has(self, names: list[str]) -> bool:
        return bool(store().check([f"{self.key}/{name}" for name in names]))

    def _post(self, name: str, value: object) -> None:
        store().set(f"{self.key}/{name}", zlib.compress(json.dumps(value).encode()))

    def _read(self, name: str) -> Any:
        return json.loads(zlib.decompress(store().get(f"{self.key}/{name}")))

"""What is known of one compiled graph. Reasons and pictures need a search, so they are lazy."""

from __future__ import annotations

import copy
import functools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict

from commsat._native import Error, Optimizer, Program

# Partitions run one after another, so their figures add up, except for the peak.
_TOTALS: dict[str, Any] = {
    "wire_bytes": sum,
    "time_us": sum,
    "exposed_us": sum,
    "peak_bytes": max,
    "host_syncs": sum,
}


class Finding(TypedDict):
    """What the search found for one partition."""

    program: str
    baseline: str
    report: dict[str, Any]
    summary: str


class Findings(TypedDict):
    cluster: str | None
    """The text of the cluster file, unless the options name one."""
    tf32: bool
    has_own_lengths: bool
    kernels: bool
    parts: list[Finding]


class Launch(NamedTuple):
    collective: str
    source: str


@dataclass
class Record:
    function: str
    phase: str
    kept: str | None
    """Why the graph was not rewritten, if it was not."""
    unpriced: tuple[list[Launch], list[Launch]]
    """The collectives, before and after, that the findings do not cover."""
    why_unpriced: str
    optimizer: Optimizer | None = None
    findings: Findings | None = None
    plans: Sequence[str | None] = ()
    """For each of the findings, the plan that runs."""
    sources: Sequence[dict[str, str]] = field(default_factory=list)
    """For each of the findings, the user's lines by the names in its program."""

    def as_dict(self) -> dict[str, Any]:
        reports = [part["report"] for part in self._parts]
        pairs = zip(reports, self.plans, strict=True)
        after = [report["after" if plan else "before"] for report, plan in pairs]
        return {
            "function": self.function,
            "phase": self.phase,
            "cluster": reports[0]["cluster"] if reports else "",
            "before": _total([report["before"] for report in reports], self.unpriced[0]),
            "after": _total(after, self.unpriced[1]),
            "kept": self.kept,
            "left": copy.deepcopy(self._left),
        }

    @functools.cached_property
    def pages(self) -> list[str]:
        """The page of each plan that runs. The search is repeatable, so it finds them again."""
        pages = []
        for part, plan, sources in zip(self._parts, self.plans, self.sources, strict=True):
            if plan:
                outcome = self._priced.optimize(_program(part["program"], sources), False)
                outcome.set_baseline(self._priced, part["baseline"])
                pages.append(outcome.html())
        return pages

    @property
    def _parts(self) -> list[Finding]:
        return self.findings["parts"] if self.findings else []

    @functools.cached_property
    def _priced(self) -> Optimizer:
        assert self.optimizer and self.findings
        found = self.findings
        return self.optimizer.for_job(
            found["cluster"], found["tf32"], found["has_own_lengths"], found["kernels"]
        )

    @functools.cached_property
    def _left(self) -> list[dict[str, str]]:
        parts = zip(self._parts, self.plans, self.sources, strict=True)
        rows = [row for part in parts for row in self._reasons(*part)]
        rows += [[*launch, self.why_unpriced] for launch in self.unpriced[1]]
        return [dict(zip(("collective", "source", "reason"), row, strict=True)) for row in rows]

    def _reasons(self, part: Finding, plan: str | None, sources: dict[str, str]) -> list[list[str]]:
        """They are for the plan before it was scheduled, so each member of a bucket has its own."""
        report = part["report"]
        try:
            program = _program(part["program"], sources)
            if plan and report["rules"]:
                rewritten = self._priced.rewrite(program)
                is_the_plan = json.loads(rewritten.report())["rules"] == report["rules"]
                program = rewritten.plan() if is_the_plan else _program(plan, sources)
            return self._priced.reasons(program)
        except Error as error:
            kinds = Counter(report["after" if plan else "before"]["collectives"]).elements()
            return [[kind, "", f"the reason cannot be found: {error}"] for kind in kinds]


def _program(text: str, sources: dict[str, str]) -> Program:
    return Program.parse(text).with_sources(sources)


def _total(sides: Sequence[dict[str, Any]], unpriced: Sequence[Launch]) -> dict[str, Any]:
    counts = Counter(launch.collective for launch in unpriced)
    for side in sides:
        counts.update(side["collectives"])
    figures = {
        name: total(side[name] for side in sides) if sides else None
        for name, total in _TOTALS.items()
    }
    return {"collectives": dict(sorted(counts.items())), **figures}

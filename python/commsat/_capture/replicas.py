"""Checks that the ranks pass a loaded step equal tensors where its plan takes them to be equal."""

from __future__ import annotations

import json
import logging
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from commsat._native import Error, Program
from commsat._peers import Peers
from commsat._sample import sample

from .tensors import local

_GROUP = re.compile(r"^group (\w+) = (.*)$", re.MULTILINE)
_TENSOR = re.compile(r"^(input|stored) (\w+): \w+\[.*\]( replicated(?:\((\w+)\))?)?$", re.MULTILINE)


def _declarations(program: Program) -> str:
    """Only a saved graph says which inputs are stored, and so take no position in a call."""
    if not any(claim for _, _, claim, _ in _TENSOR.findall(program.text())):
        return ""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan.graph")
        program.save(path, "graph")
        return path.read_text(encoding="utf-8")


class Replicas:
    """A comparison makes the ranks wait for each other, so only calls 1, 2, 4, 8... have one."""

    def __init__(self, program: Program, ranks: Sequence[int] | None, timeout: float) -> None:
        self._ranks = range(dist.get_world_size()) if ranks is None else ranks
        self._timeout = min(timeout, dist.default_pg_timeout.total_seconds())
        text = _declarations(program)
        groups = {name: json.loads(parts) for name, parts in _GROUP.findall(text)}
        groups[""] = [range(len(self._ranks))]
        tensors = _TENSOR.findall(text)
        self._positions = [name for keyword, name, _, _ in tensors if keyword == "input"]
        self.claims = {name: groups[group] for _, name, claim, group in tensors if claim}
        """For each replicated input, the sets of the plan's ranks that hold the same value."""
        self._peers: Peers | None = None
        self._calls = 0

    def checked(self, step: Callable[..., Any]) -> Callable[..., Any]:
        if not self.claims or len(self._ranks) == 1 or dist.get_backend() == "fake":
            return step

        def checked_step(*args: Any, **kwargs: Any) -> Any:
            # Under Dynamo the tensors have no values.
            if not torch.compiler.is_dynamo_compiling():
                if (self._calls + 1).bit_count() == 1:
                    tensors = (x for x in args if isinstance(x, Tensor))
                    self._compare(dict(zip(self._positions, tensors, strict=False)) | kwargs)
                self._calls += 1
            return step(*args, **kwargs)

        return checked_step

    def _compare(self, given: Mapping[str, Any]) -> None:
        tensors = {name: x for name in self.claims if isinstance(x := given.get(name), Tensor)}
        with torch.no_grad():
            own = {name: sample(local(x)) for name, x in tensors.items() if not x.is_meta}
        if not (samples := self._share(own)):
            return
        for name, parts in self.claims.items():
            for part in parts:
                holders = {samples[r][name]: self._ranks[r] for r in part if name in samples[r]}
                if len(holders) > 1:
                    first, second, *_ = holders.values()
                    raise Error(
                        f"the plan takes `{name}` to be replicated, but it differs between ranks "
                        f"{first} and {second}; pass equal tensors, or plan without that claim"
                    )

    def _share(self, own: dict[str, str]) -> list[dict[str, str]]:
        """Each rank's samples, or none if a rank is late, which is no reason to end the job."""
        if self._calls and not self._peers:
            return []
        try:
            self._peers = self._peers or Peers(self._ranks, self._timeout)
            return [json.loads(each) for each in self._peers.share(json.dumps(own).encode())]
        except Error as error:
            logging.getLogger("commsat").warning("replicated inputs were not compared: %s", error)
            return []

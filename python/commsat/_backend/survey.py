"""Finds the cluster that a job's plans are priced for: a preset, or else a brief calibration.

Calibrating communicates. So it starts only after a roll call in the rendezvous, and runs on process
groups of its own, which no collective of the user's can be matched with.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from commsat import _native
from commsat._cache import Cached
from commsat._calibrate import SMALLEST_SHARE, cluster_file, ranks_per_node
from commsat._native import Error
from commsat._stopwatch import Stopwatch, scratch
from commsat._store import digest, peek, polling, store

from . import groups
from .history import HISTORY
from .offer import Offer, log
from .rendezvous import Rendezvous, describe

_SECONDS_FOR_A_FIGURE = 0.04
# A collective that takes this long shows the wire's rate, so no larger one is timed.
_LONG_COLLECTIVE_US = 8000
_FIRST_BYTES = 32 << 10
_MOST_BYTES_ON_A_CPU, _MOST_BYTES_ON_A_GPU = 8 << 20, 64 << 20
# A known cluster serves if it is within this factor of what the job shows now.
_TOLERANCE = 1.3
_KEPT_CALIBRATIONS = 8


@dataclass(frozen=True)
class _Known:
    cluster: str
    tflops: float | None = None
    """In f32, when it was calibrated. A preset's GPU is known by its name."""


@dataclass
class Survey:
    """One rank's part in one rendezvous."""

    rendezvous: Rendezvous
    like: ProcessGroup
    """A group of the user's, whose backend and options the new ones take."""
    device: torch.device
    _has_started: bool = False
    _made: list[ProcessGroup] = field(default_factory=list)

    def cluster(self, offers: Sequence[Offer]) -> str:
        """The text of the job's cluster file. The first rank calls this."""
        per_node = ranks_per_node([offer.host for offer in offers])
        machines = {digest(offer.machine): offer.machine for offer in offers}
        name = offers[0].machine["preset"] if offers[0].machine and len(machines) == 1 else None
        presets = [_native.preset(name, per_node)] if name else []
        if presets and per_node == len(offers):
            return presets[0]

        # Replicas that agree apart must get one plan, or their roundings would let them drift.
        hardware = [torch.__version__, sorted(machines), per_node, len(offers)]
        key = f"commsat/cluster/{digest(hardware)}"
        if not peek(key) and key not in HISTORY.failed_surveys:
            try:
                store().compare_set(key, "", self._lead(per_node, presets, Cached("clusters", key)))
            except Exception as error:
                if not self._has_started:
                    raise
                HISTORY.failed_surveys[key] = describe(error)
        if cluster := peek(key):
            return cluster
        raise Error(f"calibration failed, and no `cluster` is given: {HISTORY.failed_surveys[key]}")

    def assist(self, per_node: int) -> None:
        """What the other ranks do when the first summons them."""
        self._take_part(per_node, [])

    def _lead(self, per_node: int, presets: list[str], cached: Cached) -> str:
        earlier = cached.read() or []
        known = [*map(_Known, presets), *(_Known(**each) for each in earlier)]
        self.rendezvous.summon(per_node)
        found = self._take_part(per_node, known)
        assert found is not None
        if found not in known:
            log.info("calibrated this cluster:\n%s", found.cluster)
            cached.write([*earlier, vars(found)][-_KEPT_CALIBRATIONS:])
        return found.cluster

    def _take_part(self, per_node: int, known: list[_Known]) -> _Known | None:
        # A rank that lacks the memory fails now, while no peer is waiting for it in a collective.
        with torch.inference_mode(False), torch.utils._python_dispatch._disable_current_modes():
            memory = scratch(self.device)
        self.rendezvous.call_roll("start to calibrate")
        self._has_started = True
        try:
            found = self._on_a_thread(lambda: self._measure(memory, per_node, known))
            # gloo fails a rank whose peer closes its sockets while it still reads.
            self.rendezvous.call_roll("finish calibrating")
        except BaseException:
            while self._made:
                dist.distributed_c10d._abort_process_group(self._made.pop())
            raise
        while self._made:
            dist.destroy_process_group(self._made.pop())
        return found

    def _on_a_thread(self, work: Callable[[], _Known | None]) -> _Known | None:
        """A new thread has none of the compiler's modes, and can be left behind if it is stuck."""
        outcome: dict[str, Any] = {}

        def run() -> None:
            try:
                if self.device.type != "cpu":
                    torch.accelerator.set_device_index(self.device)
                outcome["found"] = work()
            except Exception as error:
                outcome["failure"] = describe(error)

        thread = threading.Thread(target=run, name="commsat calibration", daemon=True)
        thread.start()
        for _ in polling(self.rendezvous.timeout):
            thread.join(0.25)
            if outcome or self.rendezvous.is_decided():
                break
        if "found" not in outcome:
            raise Error(outcome.get("failure", "a rank did not finish calibrating"))
        found: _Known | None = outcome["found"]
        return found

    def _measure(self, memory: Tensor, per_node: int, known: list[_Known]) -> _Known | None:
        """Only the first rank has `known` clusters, and only it learns which of them fits."""
        ranks, first = self.rendezvous.ranks, self.rendezvous.place // per_node * per_node
        everyone = self._group(ranks)
        watch = Stopwatch(everyone, memory, _SECONDS_FOR_A_FIGURE)
        (size, gather_us), tflops = _long_gather(watch, everyone), watch.tflops(torch.float32)

        def fits(each: _Known) -> bool:
            wire = _native.gather_us(each.cluster, len(ranks), size) / gather_us
            compute = (each.tflops or tflops) / tflops
            return all(1 / _TOLERANCE < ratio < _TOLERANCE for ratio in (wire, compute))

        fitting = next(filter(fits, known), None)
        if watch.largest(fitting is not None) == [True]:
            return fitting
        largest = {everyone: size}
        if 1 < per_node < len(ranks):
            node = self._group(ranks[first : first + per_node])
            largest = {node: _long_gather(watch, node)[0], **largest}
        sizes = {group: _sizes(group, size) for group, size in largest.items()}
        return _Known(cluster_file(watch, per_node, sizes), tflops)

    def _group(self, members: Sequence[int]) -> ProcessGroup:
        name = f"commsat_calibration_{digest([self.rendezvous.key, members])}"
        # NCCL ends the process at its time-out, so the rendezvous must give up well before.
        timeout = timedelta(seconds=2 * self.rendezvous.timeout + 10)
        self._made.append(groups.create(members, self.like, name, self.rendezvous.key, timeout))
        return self._made[-1]


def _long_gather(watch: Stopwatch, group: ProcessGroup) -> tuple[int, float]:
    """The bytes and the time of a gather that is long enough to show the wire's rate."""
    unit = SMALLEST_SHARE * group.size()
    most = max((_MOST_BYTES_ON_A_GPU if watch.on_gpu else _MOST_BYTES_ON_A_CPU) // unit, 2) * unit
    size = min(max(_FIRST_BYTES // unit, 16) * unit, most)
    while True:
        quick_us, median_us = watch.collective_us("all_gather", size, group)
        if quick_us > _LONG_COLLECTIVE_US or size == most:
            return size, median_us
        size = min(4 * size, most)


def _sizes(group: ProcessGroup, largest: int) -> list[int]:
    unit = SMALLEST_SHARE * group.size()
    return sorted({unit, max(largest // 8 // unit, 1) * unit, largest})

"""The CUDA step without a GPU: its messages, and the order of its calls."""

from collections import Counter
from unittest import mock

import commsat
import pytest
import torch
import torch.distributed as dist
from commsat import _cuda
from commsat._peers import Peers
from ranks import on_ranks, warnings_of_commsat


@on_ranks(2)
def test_ranks_hear_of_a_failure_or_an_absence(rank):
    peers = Peers(range(2), timeout=60)
    for turn in range(4):
        assert peers.share(bytes([turn, rank])) == [bytes([turn, 0]), bytes([turn, 1])]
        assert peers.share(b"~" * turn) == [b"~" * turn] * 2
    with pytest.raises(commsat.Error, match="no luck") as heard, peers.told_of_errors():
        if rank == 1:
            raise commsat.Error("no luck")
        peers.share(b"")
    assert str(heard.value) == ["rank 1: no luck", "no luck"][rank]

    peers = Peers(range(2), timeout=60)
    peers.timeout = 0.2
    if rank == 0:
        with pytest.raises(commsat.Error, match="rank 1 did not arrive"):
            peers.share(b"")


class Counting:
    """Counts the keys that requests name."""

    def __init__(self, store):
        self.store, self.uses = store, Counter()

    def __getattr__(self, method):
        def request(keys, *rest):
            self.uses.update([keys] if isinstance(keys, str) else keys)
            return getattr(self.store, method)(keys, *rest)

        return request


@on_ranks(4)
def test_a_round_costs_the_store_a_few_keys_for_each_rank(rank):
    peers = Peers(range(4), timeout=60)
    peers.store = store = Counting(peers.store)
    for _ in range(10):
        assert peers.share(b"\0") == [b"\0"] * 4
    uses = [None] * 4
    dist.all_gather_object(uses, store.uses)
    # A message is written once and read once, however many ranks there are.
    assert sum(uses, Counter())[f"{peers.prefix}/5/{rank}"] == 2
    assert not any(store.store.check([key]) for key in store.uses if f"{peers.prefix}/5/" in key)


@on_ranks(2)
def test_a_step_waits_for_the_gpu_and_reports_before_it_unloads(rank, tmp_path):
    path, calls = tmp_path / f"rank{rank}.graph", mock.Mock()
    path.write_text("commsat graph 1\nworld 2\ninput x: f32[2]\noutput neg(x)")
    real = _cuda.RankPlan

    def on_no_gpu(*arguments):
        return mock.Mock(wraps=real(*arguments), load=lambda *_: calls.loaded)

    calls.loaded.ready.return_value = ["a slower way"]
    with (
        mock.patch.multiple(_cuda, RankPlan=on_no_gpu, _gpu=torch.device),
        mock.patch("torch.cuda.synchronize", calls.synchronize),
        warnings_of_commsat() as said,
    ):
        step = commsat.load(path, "cpu", runtime="cuda")
        step._peers.store = calls.store
        calls.loaded.run.side_effect = commsat.Error("no luck")
        for why in ["no luck", "must be loaded again"]:
            with pytest.raises(commsat.Error, match=why):
                step(torch.ones(2))
    order = ["loaded.ready", "synchronize", "loaded.run", "store.set", "loaded.unload"]
    assert ([name for name, *_ in calls.mock_calls], said) == (order, ["a slower way"])

"""What `capture` and `load` keep of PyTorch's meaning: state, memory, modes and replication."""

import argparse
import itertools
import json
import os
import queue
import random as dice
import time
import weakref
from dataclasses import asdict, dataclass
from types import SimpleNamespace

import commsat
import numpy as np
import pytest
import torch
import torch.distributed as dist
from programs import blend, halve_and_sum, squash, total
from ranks import close, gather, on_ranks, random, warnings_of_commsat
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard


def loaded(folder, step, *args):
    return commsat.load(commsat.optimize(commsat.capture(step, args, folder), objective="bytes"))


def emitted(plan, folder):
    """The step of the plan's Python module, which knows nothing of commsat."""
    path = folder / f"plan{dist.get_rank()}.py"
    plan.save(path)
    scope = {"__file__": str(path)}
    exec(path.read_text(), scope)
    return scope["build"]()


def tracks_eager(folder, make):
    """`make` returns a step of one gradient, and a function that reads its state."""
    (eager, read_eager), (step, read) = make(), make()
    step = loaded(folder, step, random(4, 2))
    close(read(), read_eager())
    for turn in range(3):
        g = random(4, 2) + turn
        wanted = eager(g)
        close(step(g), () if wanted is None else (wanted,))
        close(read(), read_eager())


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.25),
    "momentum": lambda weights: torch.optim.SGD(weights, lr=0.25, momentum=0.5, foreach=True),
    "adam": lambda weights: torch.optim.AdamW(weights, lr=0.1),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(2)
def test_a_closed_over_optimizer_trains_its_weights(rank, tmp_path, name):
    def make():
        weight = torch.nn.Parameter(torch.ones(4, 2))
        optimizer = OPTIMIZERS[name]([weight])

        def step(g):
            weight.grad = total(g)
            optimizer.step()

        if name != "sgd":
            step(random(4, 2))
        return step, lambda: (weight.data, weight.grad, dict(optimizer.state.get(weight, {})))

    tracks_eager(tmp_path, make)


@on_ranks(2)
def test_gradients_are_read_afresh_and_cleared(rank, tmp_path):
    mesh = init_device_mesh("cpu", (2,))
    weight = torch.nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Shard(0)]))
    optimizer = torch.optim.SGD([weight], lr=1)

    def step():
        weight.grad = weight.grad / weight.grad.sum().full_tensor()
        optimizer.step()
        optimizer.zero_grad()

    weight.grad = torch.ones_like(weight)
    step = loaded(tmp_path, step)
    for _ in range(2):
        weight.grad = DTensor.from_local(torch.full([2], 1.0 + 2 * rank), mesh, [Shard(0)])
        step()
    close((weight.to_local().tolist(), weight.grad), ([[0.75, 0.25][rank]] * 2, None))
    with pytest.raises(commsat.Error, match="`weight.grad` was a torch.float32 tensor"):
        step()


@on_ranks(2)
def test_a_scheduler_changes_a_rate_that_is_a_tensor(rank, tmp_path):
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], lr=torch.tensor(1.0))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    weight.grad = torch.ones(1)
    step = loaded(tmp_path, optimizer.step)
    for _ in range(3):
        step()
        scheduler.step()
    assert weight.item() == -1.75


AVERAGE = None


@on_ranks(2)
def test_state_is_carried_wherever_it_lies(rank, tmp_path):
    @dataclass(slots=True)
    class Moments:
        first: torch.Tensor
        pair: tuple
        last: torch.Tensor | None = None

    def make():
        norm, kept, weight = torch.nn.BatchNorm1d(2), torch.zeros(4, 2), torch.ones(4, 2)
        moments = Moments(torch.zeros(4, 2), (torch.zeros(2), torch.ones(2)))
        table = {"list": [torch.zeros(4, 2)]}

        @torch.no_grad()
        def step(g):
            nonlocal kept
            kept, moments.last = kept * 0.5 + total(g), g * 2
            moments.first = moments.first.mul_(0.5) + norm(g)
            moments.pair = moments.pair[1] + g[0], moments.pair[0]
            table["list"] = [x + kept for x in table["list"]]
            old = weight.data
            weight.data = weight - g
            return old + kept

        fields = lambda: (moments.first, moments.pair, moments.last)  # noqa: E731
        return step, lambda: (kept, weight, table, fields(), norm.state_dict())

    tracks_eager(tmp_path, make)


@on_ranks(2)
def test_a_rebound_global_leaves_its_old_tensor_alone(rank, tmp_path):
    global AVERAGE
    AVERAGE, rate = torch.zeros(1), torch.tensor(0.5)

    def step(g):
        global AVERAGE
        AVERAGE = AVERAGE * rate + total(g)

    step, seen = loaded(tmp_path, step, torch.ones(1)), []
    for _ in range(3):
        step(torch.ones(1))
        seen.append(AVERAGE)
        rate += 0.5
    assert torch.cat(seen).tolist() == [2, 4, 8]


@on_ranks(2)
def test_a_rebound_entry_of_an_argument_is_updated(rank, tmp_path):
    def step(g, state):
        old, state["m"] = state["m"], state["m"] * 0.5 + total(g)
        return old

    g, state = torch.ones(1), {"m": torch.zeros(1)}
    step = loaded(tmp_path, step, g, state)
    assert [step(g, state["m"])[0].item() for _ in range(3)] == [0, 2, 3]


@on_ranks(2)
def test_emitted_python_asks_for_the_state_that_it_writes(rank, tmp_path):
    sums, scale = torch.zeros(2), torch.tensor(3.0)
    job = commsat.capture(lambda g: sums.add_(total(g) * scale) * 1, [torch.ones(2)], tmp_path)
    step = emitted(commsat.optimize(job), tmp_path)
    with pytest.raises(TypeError, match=r"takes \['g', 'sums'\]"):
        step(torch.ones(2))
    step(torch.ones(2), sums=sums)
    assert sums.tolist() == [6, 6]


@on_ranks(2)
def test_state_that_cannot_be_carried_is_named_and_left_as_it_was(rank, tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer, ticks = torch.optim.SGD([weight], lr=1, momentum=0.5), itertools.count()
    box, log = SimpleNamespace(count=0, cache=torch.ones(2), twin=torch.ones(2)), []

    def counts(g):
        box.count += 1

    def starts_momentum(g):
        weight.grad = g
        optimizer.step()

    def grows(g):
        box.cache = torch.cat([box.cache, g])

    def shares(g):
        box.cache = box.twin = box.cache.add_(g) + box.twin

    def counts_in_an_argument(g, state):
        state["t"] += 1

    for step, why in [
        (counts, "changes `box.count` anew at every call"),
        (starts_momentum, "run the step once before `capture`"),
        (grows, "changes `box.cache` anew"),
        (shares, "same memory"),
        (lambda g: log.append(g), "changes `log`"),
        (lambda g: g * next(ticks), "may advance `ticks`"),
        (lambda g: [x * t for x, t in zip(g, ticks, strict=False)], "may advance `ticks`"),
        (lambda g: g * dice.random(), "changes `random`"),
        (lambda g: g.grad, "uses `g.grad`"),
        (lambda g: (g * weight).sum().backward(), "calls `backward`"),
    ]:
        with pytest.raises(commsat.Error, match=why):
            commsat.capture(step, [torch.ones(2)], tmp_path)
    with pytest.raises(commsat.Error, match=r"changes `state\['t'\]`"):
        commsat.capture(counts_in_an_argument, [torch.ones(2), {"t": 0}], tmp_path)
    assert (box.count, log, weight.grad, optimizer.state) == (0, [], None, {})
    assert weight.tolist() == box.cache.tolist() == [1, 1]


@on_ranks(2)
def test_a_python_value_that_the_step_reads_must_not_change(rank, tmp_path):
    class Trainer:
        def __init__(self):
            self.rate, self.iteration = 0.5, 0

        def step(self, g):
            return total(g) * self.rate

    trainer = Trainer()
    step = loaded(tmp_path, trainer.step, torch.ones(1))
    trainer.iteration += 1
    assert step(torch.ones(1))[0].item() == 1
    trainer.rate = 0.25
    with pytest.raises(commsat.Error, match="`step.rate` has changed"):
        step(torch.ones(1))


def refuses(folder, cases):
    for step, why in cases:
        with pytest.raises(commsat.Error, match=why):
            commsat.capture(step, [torch.ones(2)], folder)


@on_ranks(2)
def test_the_objects_of_libraries_hold_state_too(rank, tmp_path):
    normal = torch.distributions.Normal(torch.zeros(1), torch.ones(1), validate_args=False)
    scale = torch.ones(1)
    weak = weakref.ref(scale)
    step = loaded(tmp_path, lambda x: total(normal.cdf(x)) * weak(), torch.ones(1))
    normal.loc += 1
    scale += 2
    assert step(torch.ones(1))[0].item() == 3

    weight, waiting, log = torch.nn.Parameter(torch.ones(2)), queue.Queue(), []
    weight.grad, averager, append = torch.ones(2), PeriodicModelAverager(period=4), log.append
    averager.step = 1
    cases = [
        (lambda g: averager.average_parameters([weight]), "changes `averager.step` anew"),
        (lambda g: waiting.put(1), "changes `waiting.queue`"),
        (lambda g: append(1), "changes `append`"),
    ]
    refuses(tmp_path, cases)
    assert (averager.step, waiting.qsize(), log) == (1, 0, [])


@on_ranks(2)
def test_a_value_is_guarded_however_the_step_reads_it(rank, tmp_path):
    @dataclass
    class Config:
        alpha: float = 2.0

    class Defaults:
        alpha = 2.0

    parsed, simple = argparse.Namespace(alpha=2.0), SimpleNamespace(alpha=2.0)
    config, computed, defaults, parts = Config(), Config(), Defaults(), ("al", "pha")
    x, computed.iteration = torch.ones(1), 0
    for holder, step in [
        (parsed, lambda x: torch.add(x, total(x), **vars(parsed))),
        (simple, lambda x: torch.add(x, total(x), **simple.__dict__)),
        (config, lambda x: torch.add(x, total(x), **asdict(config))),
        (computed, lambda x: x + total(x) * getattr(computed, "".join(parts))),
        (Defaults, lambda x: x + total(x) * getattr(defaults, "".join(parts))),
    ]:
        step = loaded(tmp_path, step, x)
        computed.iteration += 1
        assert step(x)[0].item() == 5
        holder.alpha = 3.0
        with pytest.raises(commsat.Error, match=r"\.alpha` has changed"):
            step(x)
    assert "__getattribute__" not in vars(Config) | vars(argparse.Namespace)

    step = loaded(tmp_path, lambda x: x * float(os.getenv("LOSS_SCALE", "4")), x)
    assert step(x)[0].item() == 4
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOSS_SCALE", "8")
        with pytest.raises(commsat.Error, match=r"`os.environ\['LOSS_SCALE'\]` has changed"):
            step(x)


@on_ranks(2)
def test_tensors_behind_a_computed_name_are_carried(rank, tmp_path):
    def make():
        box, index = argparse.Namespace(sums0=[torch.zeros(4, 2)]), 0
        read = lambda: getattr(box, f"sums{index}")[0]  # noqa: E731
        return lambda g: read().add_(total(g)) * 2, read

    tracks_eager(tmp_path, make)


@on_ranks(2)
def test_what_only_python_does_is_refused_and_undone(rank, tmp_path):
    generator, numbers, clock = torch.Generator(), np.random.default_rng(0), time.perf_counter
    np.random.seed(0)
    np.random.rand()
    seed = torch.initial_seed()
    cases = [
        (lambda g: torch.manual_seed(seed + 1), "calls `torch.random.manual_seed`.*seed outside"),
        (lambda g: torch.default_generator.manual_seed(1), "calls `torch.Generator.manual_seed`"),
        (lambda g: g + torch.randn(2, generator=generator), "draws from `generator`"),
        (lambda g: g * np.random.beta(1, 1), "changes `numpy.random`"),
        (lambda g: np.random.seed(0) or g * np.random.rand(), "changes `numpy.random`"),
        (lambda g: g * numbers.random(), "changes `numbers`"),
        (lambda g: g * np.random.default_rng().random(), "calls `urandom`"),
        (lambda g: g * clock(), "calls `perf_counter`"),
        (lambda g: g * len((tmp_path / "rate").read_text()), "calls `open`"),
        (lambda g: os.environ.update(PHASE="1"), r"changes `os.environ\['PHASE'\]`"),
    ]
    refuses(tmp_path, cases)
    assert torch.initial_seed() == seed and "PHASE" not in os.environ
    assert numbers.random() == np.random.default_rng(0).random()
    assert np.random.rand() == np.random.RandomState(0).rand(2)[1]


@on_ranks(2)
def test_a_step_that_needs_a_value_in_python_is_told_where(rank, tmp_path):
    model, scaler = torch.nn.Linear(2, 1), torch.amp.GradScaler("cpu")
    scaler.scale(model(torch.ones(2))).backward()
    optimizer = torch.optim.RAdam(model.parameters())
    optimizer.step()
    average = torch.optim.swa_utils.AveragedModel(model)
    cases = [
        (lambda g: optimizer.step(), r"in `if rho_t > 5.*radam.py.*capturable=True"),
        (lambda g: average.update_parameters(model), "n_averaged.*outside the step"),
        (lambda g: g if g.sum() > 0 else -g, r"g.sum\(\) > 0.*torch.where"),
        (lambda g: scaler.step(optimizer), "calls `GradScaler.step`.*outside the step"),
    ]
    refuses(tmp_path, cases)


@on_ranks(2)
def test_results_have_memory_of_their_own(rank, tmp_path):
    def step(w, g):
        return w.clone(), total(g), total(g), total(w), g[:1].expand(2).clone(), w * 1

    w, g = torch.zeros(2), torch.ones(2)
    plan = commsat.optimize(commsat.capture(step, (w, g), tmp_path))
    results = emitted(plan, tmp_path)(w, g)
    for x in (w, g, *results):
        x.add_(torch.tensor([1, 2]))
    assert [x.tolist() for x in results] == [[1, 2], [3, 4], [3, 4], [1, 2], [2, 3], [1, 2]]


@on_ranks(2)
def test_a_written_input_must_not_overlap_another(rank, tmp_path):
    def step(a, b, c):
        return a.copy_(total(a)) + b + c

    step, x = loaded(tmp_path, step, *torch.ones(3, 2, 2)), torch.ones(2, 4)
    close(step(x[:, :2], x[:, 2:], x[:, 2:]), (torch.full([2, 2], 4.0),))
    for a, b in [(x[:, :2], x[:, 1:3]), (x[0].view(2, 2), x.view(-1)[3:7].view(2, 2))]:
        with pytest.raises(commsat.Error, match="`a` and `b` share memory"):
            step(a, b, torch.ones(2, 2))
    assert x.tolist() == [[2, 2, 1, 1]] * 2


@on_ranks(2)
def test_a_schema_says_what_a_custom_operator_writes(rank, tmp_path):
    def step(a, b):
        first = halve_and_sum(a.clone()) + halve_and_sum(b[1:])
        blend(squash(a), 0.5, into=b)
        return first + total(a) + b

    ours, theirs = random(2, 4, 2), random(2, 4, 2)
    close((*loaded(tmp_path, step, *ours)(*ours), ours), (step(*theirs), theirs))

    dist.barrier()
    job = json.loads((tmp_path / "job.json").read_text())
    (bare := tmp_path / f"bare{rank}.json").write_text(json.dumps(job | {"schemas": []}))
    with pytest.raises(commsat.Error, match="`programs::halve_and_sum` writes `x`"):
        commsat.load(bare)(*ours)


@on_ranks(2)
def test_the_modes_of_the_capture_hold_and_not_the_callers(rank, tmp_path):
    def plain(x):
        return gather(x).T @ gather(x)

    x, autocast = random(64, 4), torch.autocast("cpu", torch.bfloat16)
    step, wanted = loaded(tmp_path / "plain", plain, x), plain(x)
    with autocast:
        close(step(x), (wanted,))
        around, wanted = loaded(tmp_path / "around", plain, x), plain(x)
    within = loaded(tmp_path / "within", lambda x: autocast(plain)(x), x)
    torch.testing.assert_close((*around(x), *within(x)), (wanted, wanted))

    step = loaded(tmp_path / "random", lambda x: torch.rand(2), x)
    torch.set_default_dtype(torch.float64)
    try:
        assert step(x)[0].dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("is_marked", [False, True])
@on_ranks(2)
def test_equal_values_at_capture_prove_nothing(rank, tmp_path, is_marked):
    def make():
        first, second = torch.zeros(4, 2), torch.zeros(4, 2)
        if is_marked:
            commsat.replicated(first), commsat.replicated(second)

        def step(g):
            result = total(first) * 1.5
            first.copy_(second)
            second.add_(g)
            return result

        return step, lambda: (first, second)

    tracks_eager(tmp_path, make)


@on_ranks(2)
def test_a_claim_of_replication_is_sampled(rank, tmp_path):
    own = torch.full([4], 1.0 + 10 * rank)
    placed = DTensor.from_local(own, init_device_mesh("cpu", (2,)), [Replicate()])
    with warnings_of_commsat() as said:
        step = loaded(
            tmp_path,
            lambda x, y: total(x.to_local()) + total(y),
            placed,
            commsat.replicated(own * 2),
        )
    assert step(own, own * 2)[0].tolist() == [36] * 4
    assert len(said) == [2, 0][rank]


@on_ranks(2)
def test_a_lost_mark_is_refused(rank, tmp_path):
    box, x = SimpleNamespace(w=commsat.replicated(torch.ones(1))), torch.ones(1)

    def step(x, v):
        box.w = box.w + total(x)
        return total(box.w) + total(v)

    v = commsat.replicated(torch.ones(1))
    step = loaded(tmp_path, step, x, v)
    assert [step(x, v)[0].item() for _ in range(2)] == [8, 12]
    with pytest.raises(commsat.Error, match="`v` was marked"):
        step(x, v + rank)
    box.w = box.w + rank
    with pytest.raises(commsat.Error, match="`box_w` was marked"):
        step(x, v)


@on_ranks(2)
def test_an_argument_is_compared_beside_stored_state(rank, tmp_path):
    scale, w = torch.ones(1), torch.ones(1)
    placed = DTensor.from_local(w, init_device_mesh("cpu", (2,)), [Replicate()])
    step = loaded(tmp_path, lambda x, w: total(w.to_local()) * scale + x, torch.ones(1), placed)
    assert step(w + rank, w)[0].item() == 3 + rank
    with pytest.raises(commsat.Error, match="`w` to be replicated"):
        step(w, w + rank)


def replicated_sum(folder, **options):
    path = folder / f"sum{dist.get_rank()}.graph"
    body = "input x: f32[1]\ninput w: f32[1] replicated"
    result = 'output mul(all_reduce(x, op="sum", group=world), w)'
    path.write_text(f"commsat graph 1\nworld 2\n{body}\n{result}\n")
    return commsat.load(path, **options)


@on_ranks(2)
def test_unmarked_replicas_are_compared(rank, tmp_path):
    step, x = replicated_sum(tmp_path), torch.ones(1)
    for _ in range(2):
        with pytest.raises(commsat.Error, match="`w` to be replicated.*ranks 0 and 1"):
            step(x, x + rank)
        assert step(x + rank, w=x * 2)[0].item() == 6


@on_ranks(2)
def test_a_late_rank_ends_only_the_comparison(rank, tmp_path):
    step, x = replicated_sum(tmp_path, timeout=0.2), torch.ones(1)
    time.sleep(rank)
    with warnings_of_commsat() as said:
        assert [step(x, x)[0].item() for _ in range(2)] == [2, 2]
    assert len(said) == 1 and "were not compared" in said[0]


@on_ranks(2)
def test_stored_state_is_compared_only_if_marked(rank, tmp_path):
    same, own = commsat.replicated(torch.ones(1)), torch.ones(1)
    step = loaded(tmp_path, lambda x: total(own) + total(same) + x, torch.zeros(1))
    own += rank
    assert step(torch.zeros(1) + rank)[0].item() == 5 + rank
    same += rank
    with pytest.raises(commsat.Error, match="same` to be replicated"):
        step(torch.zeros(1))


@on_ranks(2)
def test_a_tensor_written_out_in_the_step_is_a_constant(rank, tmp_path):
    def step(x):
        return total(x)[torch.tensor([2, 0])]

    x = torch.arange(3.0) + rank
    close(commsat.load(commsat.optimize(commsat.capture(step, [x], tmp_path)))(x), [step(x)])

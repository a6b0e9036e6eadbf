"""Random programs through the backend and through `load`, against eager PyTorch.

`COMMSAT_PROGRAMS=0..1000 pytest -s -k random_programs` tries more of them, and prints the counts.
"""

import itertools
import logging
import os
import pickle
import re
import time
from collections import Counter
from unittest import mock

import commsat
import programs
import torch
import torch.distributed as dist
from commsat._backend.history import HISTORY
from ranks import on_ranks, random

SEEDS = range(*map(int, os.environ.get("COMMSAT_PROGRAMS", "1..7").split("..")))
STEPS = 3
# One program in so many pays for Inductor's C++ compiler. The others call ATen's kernels.
GENERATED = 2


def history(seed, prepare):
    """After each step, the results, arguments and state, and which of them share memory."""
    rank, dtype = dist.get_rank(), [torch.float32, torch.float64][seed % 2]
    seeds = itertools.count(1 + rank, 2)

    def draw(*shape, seed=None):
        return random(*shape, seed=next(seeds) if seed is None else seed).to(dtype)

    scope = {**programs.OPERATORS, **programs.COLLECTIVES, "rank": rank, "__name__": "programs"}
    exec(compile(programs.source(seed), f"program{seed}.py", "exec"), scope)
    state, arguments = programs.variables(draw)
    commsat.replicated(arguments["w"])
    step, read_state = scope["make"](**state)
    step, seen = prepare(step, tuple(arguments.values())), []
    torch.manual_seed(rank)
    for _ in range(STEPS):
        tensors = [*step(*arguments.values()), *arguments.values(), *read_state()]
        storages = [x.untyped_storage().data_ptr() for x in tensors]
        pairs = itertools.combinations(range(len(tensors)), 2)
        seen.append(
            ([x.clone() for x in tensors], {(i, j) for i, j in pairs if storages[i] == storages[j]})
        )
        arguments["b"] = draw(8, 4)
    return seen


def difference(got, wanted, may_share_less):
    for step, ((ours, our_pairs), (theirs, their_pairs)) in enumerate(
        zip(got, wanted, strict=True)
    ):
        scale = max(1, *(x.abs().max().item() for x in theirs))
        for index, (x, y) in enumerate(zip(ours, theirs, strict=True)):
            bound = 2000 * torch.finfo(y.dtype).eps * scale
            if (x.dtype, x.shape) != (y.dtype, y.shape) or not (x - y).abs().max() <= bound:
                return f"step {step}, tensor {index}: {x} instead of {y}"
        if not (our_pairs <= their_pairs if may_share_less else our_pairs == their_pairs):
            return f"step {step}: {our_pairs} share memory instead of {their_pairs}"
    return None


def on_any_rank(finding):
    findings = [None, None]
    dist.all_gather_object(findings, finding)
    return next(filter(None, findings), None)


def attempt(seed, prepare, wanted, may_share_less=False):
    """What is wrong, if anything. A refusal is raised."""
    torch._dynamo.reset()
    HISTORY.world = None
    try:
        return on_any_rank(difference(history(seed, prepare), wanted, may_share_less))
    except commsat.Error:
        raise
    except Exception as error:
        return on_any_rank(f"{type(error).__name__}: {error}")


def through_backend(seed, wanted, _):
    """Whether the program was rewritten, and what is wrong."""
    spares_compiler = seed % GENERATED and "fallback_by_default" in torch._inductor.list_options()
    # Inductor does not know what ATen's collectives read, so it must not move a write past them.
    plain = {"fallback_by_default": True, "reorder_for_peak_memory": False, "fx_graph_cache": False}
    inductor = {"fallback_random": True, **(plain if spares_compiler else {})}

    def compiled(backend, options):
        return lambda step, _: torch.compile(step, backend=backend, dynamic=False, options=options)

    options = {"objective": ["bytes", "time"][seed % 3 == 0], "inductor": inductor}
    with mock.patch.object(logging.getLogger("commsat"), "info") as said:
        fault = attempt(seed, compiled("commsat", options), wanted)
    if fault and attempt(seed, compiled("inductor", inductor), wanted):
        return "wrong under Inductor too", None
    is_rewritten = on_any_rank(any(call.args[0].startswith("planned") for call in said.mock_calls))
    return "rewritten" if is_rewritten else "kept", fault


def through_load(seed, wanted, folder):
    report = {}

    def loaded(step, arguments):
        job = commsat.capture(step, arguments, folder)
        plan = commsat.optimize(job, objective=["bytes", "time"][seed % 3 == 0])
        report.update(plan.report)
        return commsat.load(plan)

    fault = attempt(seed, loaded, wanted, may_share_less=True)
    sides = [report.get(side, {}).get("collectives") for side in ("before", "after")]
    return "rewritten" if report.get("rules") or sides[0] != sides[1] else "kept", fault


def check(seeds, folder):
    counts, reasons, faults = Counter(), Counter(), []
    for seed in seeds:
        wanted = history(seed, lambda step, _: step)
        for way in (through_backend, through_load):
            start = time.process_time()
            try:
                outcome, fault = way(seed, wanted, folder)
            except commsat.Error as error:
                outcome, fault = "refused", None
                reasons[re.sub(r"`.*?`|\d+", "_", str(error))[:150]] += 1
            counts[way.__name__, outcome] += 1
            counts[way.__name__, "seconds"] += time.process_time() - start
            if fault:
                faults.append(f"seed {seed}, {way.__name__}: {fault}\n{programs.source(seed)}")
    return counts, reasons, faults


@on_ranks(2)
def run_batch(rank, seeds, folder):
    outcome = check(seeds, folder / "job")
    if rank == 0:
        (folder / "outcome").write_bytes(pickle.dumps(outcome))


def test_random_programs_mean_what_they_do_in_eager(tmp_path):
    counts, reasons, faults = Counter(), Counter(), []
    # The ranks are taken to hang if one call keeps them for minutes.
    for start in range(0, len(SEEDS), 10):
        run_batch(seeds=SEEDS[start : start + 10], folder=tmp_path)
        more = pickle.loads((tmp_path / "outcome").read_bytes())
        counts, reasons, faults = counts + more[0], reasons + more[1], faults + more[2]
        print(*more[2], sep="\n", end="", flush=True)
    for what, count in [*sorted(counts.items()), *reasons.items()]:
        print(f"{count:6.0f}  {what}")
    assert not faults, "\n".join(faults)
    for way in ("through_backend", "through_load"):
        assert counts[way, "rewritten"] >= len(SEEDS) / 3
        assert counts[way, "rewritten"] + counts[way, "kept"] >= len(SEEDS) * 2 / 3

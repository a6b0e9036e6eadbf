"""Each rule of the pack `payloads` lets a PyTorch program send less."""

import commsat
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from ranks import close, gather, on_ranks, random, total


def scatter(x):
    return funcol.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD)


def exchange(x):
    return funcol.all_to_all_single(x, None, None, dist.group.WORLD)


def from_first(x):
    return funcol.broadcast(x, 0, dist.group.WORLD)


def shared(*shape):
    return commsat.replicated(random(*shape, seed=0))


def indices(*values):
    return commsat.replicated(torch.tensor(values))


def last_tokens_of_a_row_parallel_layer():
    def step(x, w, last):
        return total(x @ w).index_select(0, last)

    return step, (random(32, 8), random(8, 16), indices(7, 20, 31))


def summed_prompts_for_each_beam():
    def step(x, beams):
        return total(x.index_select(0, beams))

    return step, (random(2, 16), indices(0, 0, 0, 1, 1, 1))


def gradient_padded_to_a_tile():
    return (lambda x: total(F.pad(x, (0, 15)))), (random(8, 17),)


def first_features_of_a_sequence_shard():
    return (lambda x: scatter(x)[:, :4] * 2), (random(8, 32),)


def logits_of_a_few_labels():
    def step(logits, labels):
        return scatter(logits).index_select(1, labels)

    return step, (random(8, 64), indices(3, 17))


def embeddings_of_all_ranks_tokens():
    def step(tokens, table):
        return gather(F.embedding(tokens, table))

    return step, (torch.arange(8) * (1 + dist.get_rank()), shared(16, 32))


def keys_repeated_for_each_query_head():
    def step(keys, heads):
        return gather(keys.index_select(1, heads))

    return step, (random(8, 2, 4), indices(0, 0, 0, 1, 1, 1))


def rotary_part_of_exchanged_keys():
    return (lambda keys: exchange(keys)[:, :8] * 2), (random(8, 32),)


def latent_of_exchanged_tokens():
    return (lambda x, w: exchange(x) @ w), (random(8, 32), shared(32, 4))


def labels_logits_from_the_last_stage():
    def step(logits, labels):
        return from_first(logits).gather(1, labels)

    return step, (random(4, 64), indices([3], [17], [0], [63]))


def rewards_from_the_last_stage():
    return (lambda x, head: from_first(x) @ head), (random(8, 32), shared(32, 1))


def mask_for_each_head():
    return (lambda mask: from_first(mask.expand(4, 8, 8).contiguous())), (random(8, 8),)


PROGRAMS = {
    "select_then_reduce": last_tokens_of_a_row_parallel_layer,
    "reduce_then_select": summed_prompts_for_each_beam,
    "reduce_then_pad": gradient_padded_to_a_tile,
    "slice_then_scatter": first_features_of_a_sequence_shard,
    "select_then_scatter": logits_of_a_few_labels,
    "gather_indices": embeddings_of_all_ranks_tokens,
    "gather_then_select": keys_repeated_for_each_query_head,
    "slice_exchanged_elsewhere": rotary_part_of_exchanged_keys,
    "multiply_exchanged": latent_of_exchanged_tokens,
    "select_broadcast": labels_logits_from_the_last_stage,
    "multiply_broadcast": rewards_from_the_last_stage,
    "broadcast_then_expand": mask_for_each_head,
}


@pytest.mark.parametrize("rule", PROGRAMS)
@on_ranks(2)
def test_a_program_sends_less_with_the_rule_than_without(rank, rule, tmp_path):
    step, arguments = PROGRAMS[rule]()
    job = commsat.capture(step, arguments, tmp_path / "job")
    plan = commsat.optimize(job, objective="bytes")
    without = commsat.optimize(job, objective="bytes", without=[rule])
    assert plan.report["after"]["wire_bytes"] <= 0.8 * without.report["after"]["wire_bytes"]
    close(commsat.load(plan)(*arguments), (step(*arguments),))

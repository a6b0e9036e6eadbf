"""Random PyTorch steps with collectives, views, writes, closures and opaque calls."""

import contextlib
import random
import re
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as fc

c10d = torch.ops._c10d_functional


@torch.library.custom_op("programs::halve_and_sum", mutates_args=["x"])
def halve_and_sum(x: torch.Tensor) -> torch.Tensor:
    return x.mul_(0.5).sum(0, keepdim=True).contiguous()


@torch.library.custom_op("programs::blend", mutates_args=["into"])
def blend(x: torch.Tensor, weight: float, into: torch.Tensor) -> None:
    into.lerp_(x, weight)


@torch.library.custom_op("programs::squash_", mutates_args=())
def squash(x: torch.Tensor) -> torch.Tensor:
    """Its name ends as that of an in-place operator does."""
    return x.tanh().contiguous()


halve_and_sum.register_fake(lambda x: x.new_empty(1, x.shape[1]))
squash.register_fake(lambda x: x.new_empty(x.shape))


def attend(x, y):
    query, key = x.contiguous()[None, None], y.contiguous()[None, None]
    return torch.nn.functional.scaled_dot_product_attention(query, key, key)[0, 0]


def total(x, op="sum"):
    return fc.wait_tensor(c10d.all_reduce(x.contiguous(), op, dist.group.WORLD.group_name))


def gather(x):
    name = dist.group.WORLD.group_name
    return fc.wait_tensor(c10d.all_gather_into_tensor(x.contiguous(), 2, name))


def scatter(x):
    name = dist.group.WORLD.group_name
    return fc.wait_tensor(c10d.reduce_scatter_tensor(x.contiguous(), "sum", 2, name))


def exchange(x):
    rows, name = [x.shape[0] // 2] * 2, dist.group.WORLD.group_name
    return fc.wait_tensor(c10d.all_to_all_single(x.contiguous(), rows, rows, name))


OPERATORS = {
    "torch": torch,
    "halve_and_sum": halve_and_sum,
    "blend": blend,
    "squash": squash,
    "attend": attend,
}
COLLECTIVES = {"total": total, "gather": gather, "scatter": scatter, "exchange": exchange}
# These give the collectives' shapes, so that a statement can be tried without peers.
ALONE = {
    "total": lambda x, op="sum": x.clone(),
    "gather": lambda x: torch.cat([x, x]),
    "scatter": lambda x: x.unflatten(0, (2, -1)).sum(0),
    "exchange": lambda x: x.unflatten(0, (2, -1)).flatten(0, 1).clone(),
}

# Each kind of statement, with how often it is drawn. `{v}` is new, and the others are earlier.
STATEMENTS = {
    (
        "{v} = total({x})",
        "{v} = total({x}, 'max')",
        "{v} = gather({x})",
        "{v} = scatter({x})",
        "{v} = exchange({x})",
        "{x}.copy_(total({x}) / 2)",
    ): 2,
    (
        "{v} = total({x}) + total({y})",
        "{v} = gather({x}).sum(0, keepdim=True)",
        "{v} = gather({x}).amax(0, keepdim=True)",
        "{v} = gather({x}).T @ gather({y}) / 16",
        "{v} = gather({x}) @ {y} / 4",
        "{v} = gather({x}).tanh().chunk(2)[rank]",
        "{v} = gather({x}).chunk(2)[rank]",
        "{v} = total({x}).chunk(2)[rank]",
        "{v} = total({x})[:, :2] * 0.5",
        "{v} = gather(scatter({x}))",
    ): 4,
    (
        "{v} = {x} * 0.5 - {y}",
        "{v} = {x} * {y}.sin()",
        "{v} = {x} @ {y}.T / 4",
        "{v} = {x} + (1 + rank)",
        "{v} = {x}.softmax(1)",
        "{v} = {x}.cumsum(0) / 4",
        "{v} = {x}.relu()",
        "{v} = torch.cat([{x}, {y}])",
        "{v} = {x}.clone()",
        "{v} = {x}.to({x}.dtype, copy=True)",
        "{v} = torch.zeros_like({x})",
    ): 3,
    (
        "{v} = {x}.T",
        "{v} = {x}[:4]",
        "{v} = {x}[1::2]",
        "{v} = {x}[:, 2:]",
        "{v} = {x}[-1][None]",
        "{v} = {x}.view(-1, 2)",
        "{v} = {x}.reshape(4, -1)",
        "{v} = {x}.contiguous()",
        "{v} = {x}.detach()",
        "{v} = {x}[:1].expand(4, -1)",
    ): 3,
    (
        "{x}.mul_(0.5)",
        "{x}.add_({y}.cos(), alpha=0.25)",
        "{x}.copy_({y} * 0.5)",
        "{x}[0] = {y}[-1] + 1",
        "{x}[:, 1].zero_()",
        "{x}.clamp_(-1, 1)",
        "{x} -= {y}.mean()",
    ): 3,
    (
        "{v} = halve_and_sum({x})",
        "blend({y} + 1, 0.25, {x})",
        "{v} = squash({x})",
        "{v} = {x} * torch.rand({x}.shape)",
        "{v} = attend({x}, {y})",
    ): 2.5,
    (
        "{state} = {state} * 0.5 + {x}",
        "{state} = total({state}) / 2 - {x}.mean()",
        "{state}, {other} = {other}, {state}",
        "{state} = {x}",
    ): 1.5,
}
STATE = ["kept", "box.m", "table['m']", "table['list'][0]"]
ARGUMENTS = ["a", "b", "w"]
TEMPLATE = """
def make(kept, box, table):
    def step(a, b, w):
        nonlocal kept
        {body}

    return step, lambda: [{state}]
"""


def variables(draw):
    """The state and the arguments, of which `w` is for equal values on all ranks."""
    table = {"m": draw(8, 4), "list": [draw(8, 4)]}
    state = {"kept": draw(8, 4), "box": SimpleNamespace(m=draw(8, 4)), "table": table}
    return state, {"a": draw(8, 4), "b": draw(8, 4), "w": draw(4, 4, seed=0)}


def source(seed):
    """The text of `make`, which returns a step and a function that lists its state."""
    dice, names, lines = random.Random(seed), [*ARGUMENTS, *STATE], []
    state, arguments = variables(lambda *shape, seed=None: torch.zeros(shape))
    scope = {**OPERATORS, **ALONE, **state, **arguments, "rank": 1}
    length, unused = dice.randint(5, 12), []
    while len(lines) < length:
        (kind,) = dice.choices(list(STATEMENTS), list(STATEMENTS.values()))
        x, y = (dice.choice(names[-3:] if dice.random() < 0.5 else names) for _ in range(2))
        (first, other), new = dice.sample(STATE, 2), f"v{len(lines)}"
        line = dice.choice(kind).format(v=new, x=x, y=y, state=first, other=other)
        if is_valid(line, new, scope):
            lines.append(line)
            made = [new] if line.startswith(f"{new} =") else []
            names, unused = names + made, [name for name in unused if name not in line] + made
    lines.append(f"return {', '.join(unused + dice.sample(names, 2))}")
    return TEMPLATE.format(body="\n        ".join(lines), state=", ".join(STATE))


def is_valid(line, new, scope):
    """Runs `line`, unless PyTorch refuses it, it resizes the state, or its result is unwieldy."""
    # A write through `expand` has no defined result.
    is_expanded = any(
        0 in scope[name].stride() for name in re.findall(r"v\d+", line) if name != new
    )
    if is_expanded and (not line.startswith(f"{new} =") or "halve" in line):
        return False
    scope["before"] = eval(", ".join(STATE), scope)
    with contextlib.suppress(RuntimeError, IndexError):
        exec(line, scope)
        is_small = not line.startswith(f"{new} =") or 0 < scope[new].numel() <= 256
        if is_small and all(eval(name, scope).shape == (8, 4) for name in STATE):
            return True
    exec(f"{', '.join(STATE)} = before", scope)
    return False

"""Exports one rank's step as a .pt2 archive whose inputs are its local tensors."""

from __future__ import annotations

import inspect
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.export.graph_signature import InputKind
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from commsat._replication import replicas


@dataclass
class Exported:
    archive: bytes
    groups: dict[str, list[int]]
    replicas: dict[str, list[int]]
    """For an input, the ranks that hold the same value."""


class _Step(torch.nn.Module):
    """A step over flat, plain tensors, with the names that its parameters give them."""

    def __init__(self, function: Callable[..., Any], names: Sequence[str], owner: Any) -> None:
        super().__init__()
        self.step = owner if isinstance(owner, torch.nn.Module) else None

        def forward(*tensors: Tensor, **named: Tensor) -> Any:
            return function(*tensors, *named.values())

        parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def export(step: Callable[..., Any], args: Sequence[Any]) -> Exported:
    leaves, structure = pytree.tree_flatten_with_path(tuple(args))
    tensors = {i: leaf for i, (_, leaf) in enumerate(leaves) if isinstance(leaf, Tensor)}
    names = [_name(step, leaves[index][0]) for index in tensors]
    # Export would make one input of a tensor that is passed twice.
    local = tuple(_local(x).detach() for x in tensors.values())

    def flat(*given: Tensor) -> tuple[Any, ...]:
        values = [leaf for _, leaf in leaves]
        for (index, model), x in zip(tensors.items(), given, strict=True):
            values[index] = _like(model, x)
        results = pytree.tree_leaves(step(*pytree.tree_unflatten(values, structure)))
        return tuple(_local(x) if isinstance(x, Tensor) else x for x in results if x is not None)

    with torch.no_grad():
        # Export refuses DTensors, so they are first lowered to local operators.
        if any(isinstance(x, DTensor) for x in tensors.values()):
            lowered = make_fx(flat, tracing_mode="fake", _allow_non_fake_inputs=True)(*local)
            root = _Step(lowered, names, lowered)
        else:
            root = _Step(flat, names, step)
        program = torch.export.export(root, local)
    program.example_inputs = None
    # Export records only functions called `forward`, which for a plain step is the wrapper here.
    for node in program.graph.nodes:
        if node.meta.get("stack_trace", "").rpartition('File "')[2].startswith(__file__):
            del node.meta["stack_trace"]
    archive = io.BytesIO()
    torch.export.save(program, archive)

    given = iter(tensors.values())
    equal = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            equal[spec.arg.name] = replicas(next(given))
        elif spec.kind == InputKind.PARAMETER:
            equal[spec.arg.name] = replicas(root.get_parameter(spec.target))
    process_groups = dist.distributed_c10d._world.pg_names.items()
    groups = {name: dist.get_process_group_ranks(group) for group, name in process_groups}
    return Exported(archive.getvalue(), groups, {n: r for n, r in equal.items() if r})


def forget_meshes() -> None:
    """DTensor caches what it has inferred by meshes, which compare equal between ranks."""
    from torch.distributed.tensor import debug

    debug._clear_sharding_prop_cache()


def _name(step: Callable[..., Any], path: Sequence[Any]) -> str:
    """`grads_0` for `grads[0]`."""
    signature = inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step)
    named = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    stem = named[path[0].idx] if path[0].idx < len(named) else f"arg{path[0].idx}"
    return "_".join([stem, *re.findall(r"\w+", pytree.keystr(path[1:]))])


def _local(x: Tensor) -> Tensor:
    x = x.to_local() if isinstance(x, DTensor) else x
    return x.wait() if type(x).__name__ == "AsyncCollectiveTensor" else x


def _like(model: Tensor, local: Tensor) -> Tensor:
    if not isinstance(model, DTensor):
        return local
    return DTensor.from_local(
        local, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )

"""Exports one rank's step as a .pt2 archive whose inputs are its local tensors and its state."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from commsat._replication import marked, replicas
from commsat._sample import sample

from .binding import Binding, Slot, summary
from .places import ABSENT, Place, generator_state, is_constant
from .state import State
from .tensors import kind, like, local
from .trace import Input, Traced

# Import knows what the operators of these namespaces write.
_KNOWN = ("aten", "prims", "profiler", "_c10d_functional", "_dtensor", "symm_mem")


@dataclass
class Exported:
    archive: bytes
    code: str
    groups: dict[str, list[int]]
    replicas: dict[str, list[int]]
    """For an input, the ranks that are said to hold the same value."""
    samples: dict[str, str]
    """A digest of some elements of each such input."""
    schemas: set[str]
    """Those of the custom operators."""
    settings: list[str]
    """What the step assigns besides tensors, in words."""
    has_state: bool


def export(step: Callable[..., Any], args: Sequence[Any]) -> tuple[Exported, Binding | None]:
    state = State(step, args)
    traced = state.trace()
    calls = traced.calls()
    for node in calls:
        _pin_default_dtype(node)
        # Export records only functions called `forward`, which for a plain step is a wrapper.
        innermost = node.meta.get("stack_trace", "").rpartition('File "')[2]
        if innermost.startswith(os.path.dirname(__file__)):
            del node.meta["stack_trace"]
    claims = {node.name: x.tensor for x, node in traced.nodes.items() if x not in state.fleeting}
    equal = {name: ranks for name, x in claims.items() if (ranks := replicas(x))}
    with torch.no_grad():
        samples = {name: sample(local(claims[name])) for name in equal if not claims[name].is_meta}
    process_groups = dist.distributed_c10d._world.pg_names.items()
    groups = {name: dist.get_process_group_ranks(group) for group, name in process_groups}
    operators = (node.target for node in calls if isinstance(node.target, torch._ops.OpOverload))
    schemas = {str(op._schema) for op in operators if not op.namespace.startswith(_KNOWN)}
    settings = [
        f"`{place.name}` to {each.value!r}"
        for place, each in state.assignments.items()
        if is_constant(each.value) and each.value is not ABSENT
    ]
    archive, binding = _archive(traced.program), _binding(state, traced)
    exported = Exported(
        archive, traced.code(), groups, equal, samples, schemas, settings, bool(binding)
    )
    return exported, binding


def _binding(state: State, traced: Traced) -> Binding | None:
    """There is none for a step that reaches nothing but code."""
    names, reach = {each: node.name for each, node in traced.nodes.items()}, state.reach
    binding = Binding([names[x] for x in state.inputs if not x.is_stored], list(reach.values))
    binding.environment = state.environment
    binding.marks = {names[x]: ranks for x in state.inputs if (ranks := marked(x.tensor))}
    binding.written = {names[each] for each in traced.written()}
    for each, (place, *others) in state.places.items():
        binding.sources[names[each]] = place, kind(each.tensor)
        binding.twins |= {other: place for other in others if not state.is_assigned(other)}
    for place, assignment in state.assignments.items():
        slot = functools.partial(_slot, names)
        binding.assignments[place] = pytree.tree_map_only(Input, slot, assignment.value)
    for place in _guarded(state):
        value = reach.values[place]
        if (first := reach.first.get(id(value), place)) is not place:
            binding.twins[place] = first
        else:
            binding.guards[place] = type(value) if reach.is_replaceable(place) else summary(value)
    guarded = (reach.values[place] for place in binding.guards)
    has_constants = any(is_constant(value) and value is not ABSENT for value in guarded)
    parts = (binding.sources, binding.assignments, binding.environment, binding.marks)
    return binding if has_constants or any(parts) else None


def _guarded(state: State) -> Iterator[Place]:
    """The places whose Python values the plan may depend on."""
    looked_at = {id(each.tensor) for each in state.with_gradient}
    firsts = {place for place, each in state.assignments.items() if each.is_first}
    extended = {place.parent for place in state.assignments}
    for place, value in state.reach.values.items():
        if place in firsts or place.parent in firsts:
            firsts.add(place)
        elif place.is_gradient() and isinstance(holder := state.reach.holder(place), Tensor):
            if value is None and id(holder) in looked_at:
                yield place
        elif isinstance(value, dict):
            # A module's globals have no name, and may grow.
            if place.name and place not in extended:
                yield place
        elif not isinstance(value, Tensor) and generator_state(value) is None:
            yield place


def _slot(names: Mapping[Input, str], each: Input) -> Slot:
    with torch.no_grad():
        shard = local(each.tensor)
        model = like(each.tensor, torch.empty_like(shard, device="meta"))
    return Slot(names[each], model, shard.shape, shard.device)


def forget_meshes() -> None:
    """DTensor caches what it has inferred by meshes, which compare equal between ranks."""
    from torch.distributed.tensor import debug

    debug._clear_sharding_prop_cache()


def _archive(program: ExportedProgram) -> bytes:
    archive = io.BytesIO()
    torch.export.save(program, archive)
    return archive.getvalue()


def _pin_default_dtype(node: Node) -> None:
    """A factory such as `rand` would otherwise take the default dtype of whoever runs the plan."""
    schema, result = getattr(node.target, "_schema", None), node.meta.get("val")
    if schema and isinstance(result, Tensor) and not node.all_input_nodes:
        takes_dtype = any(x.name == "dtype" and x.kwarg_only for x in schema.arguments)
        if takes_dtype and result.dtype.is_floating_point:
            node.update_kwarg("dtype", result.dtype)

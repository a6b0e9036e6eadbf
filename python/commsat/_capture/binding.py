"""Connects a loaded plan to the state that its step closed over, in the process that captured."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from commsat._native import Error
from commsat._replication import marked

from .places import Place, contents, get, is_constant, put
from .tensors import kind, like, local


@dataclass(frozen=True)
class Slot:
    """An input of the plan whose final value is a new tensor of the state."""

    name: str
    model: Tensor
    """A tensor of its type and placement, with no memory."""
    shape: torch.Size
    device: torch.device


@dataclass
class Binding:
    positions: list[str]
    """The inputs that a caller may give by position."""
    places: list[Place]
    """All that each call reads, parents first."""
    guards: dict[Place, Any] = field(default_factory=dict)
    """The `summary` of each Python value that the plan holds as a constant."""
    twins: dict[Place, Place] = field(default_factory=dict)
    """The places that must hold the same object as another."""
    sources: dict[str, tuple[Place, tuple[object, ...]]] = field(default_factory=dict)
    """Where each input lies, and its `kind`."""
    written: set[str] = field(default_factory=set)
    assignments: dict[Place, Any] = field(default_factory=dict)
    """What the step leaves in a place: constants and slots, perhaps in containers."""
    environment: dict[str, str | None] = field(default_factory=dict)
    """The environment variables that the step reads."""
    marks: dict[str, list[int]] = field(default_factory=dict)
    """The inputs that were marked with `commsat.replicated`, and for which ranks."""

    def bind(
        self, step: Callable[..., Any], device: torch.device, replicated: Collection[str]
    ) -> Callable[..., Any]:
        """`step`, which runs on `device` and relies on `replicated`, with its state passed."""
        marks = {name: ranks for name, ranks in self.marks.items() if name in replicated}
        # A plan keeps an input replicated only if its new value is too, so these need no mark.
        made: dict[str, Tensor] = {}
        assigned = pytree.tree_leaves(list(self.assignments.values()))
        slots = [leaf for leaf in assigned if isinstance(leaf, Slot)]

        def bound(*args: Any, **kwargs: Any) -> Any:
            with torch.no_grad():
                values, given = self._read(), dict(zip(self.positions, args, strict=False)) | kwargs
                state = {n: self._tensor(n, values) for n in self.sources if n not in given}
                fresh = {n: x for n, x in (state | given).items() if x is not made.get(n)}
                _check_marks(marks, fresh)
                inputs = {name: x.to(device) for name, x in state.items() if not x.is_meta}
                own = {slot.name: slot for slot in slots if slot.name not in given}
                # Whoever still holds a tensor that the step replaces must keep its old value.
                for name, slot in own.items():
                    empty = torch.empty(slot.shape, dtype=slot.model.dtype, device=device)
                    inputs[name] = empty.copy_(inputs[name]) if name in inputs else empty
                outputs = step(*args, **kwargs, **inputs)
                for name in self.written & state.keys() - own.keys():
                    if inputs[name] is not state[name]:
                        state[name].copy_(inputs[name])
                assigned = self._assign(values, given | inputs)
                made.update({name: x for name, x in assigned.items() if name in marks})
            return outputs

        return bound

    def _read(self) -> dict[Place, Any]:
        for key, setting in self.environment.items():
            if os.environ.get(key) != setting:
                raise _changed(f"os.environ[{key!r}]")
        values: dict[Place, Any] = {}
        for place in self.places:
            value = get(values[place.parent], place.key) if place.parent else place.key
            values[place] = value
            if place in self.guards and summary(value, self.guards[place]) != self.guards[place]:
                raise _changed(place.name)
        for place, twin in self.twins.items():
            if values[place] is not values[twin]:
                raise Error(
                    f"`{place.name}` was `{twin.name}` when the step was captured, but is another "
                    "object now; capture again"
                )
        return values

    def _tensor(self, name: str, values: dict[Place, Any]) -> Tensor:
        place, wanted = self.sources[name]
        if not isinstance(x := values[place], Tensor) or kind(x) != wanted:
            raise Error(
                f"`{place.name}` was a {wanted[0]} tensor of shape {wanted[1]} when the step was "
                "captured, and must be one like it before each call"
            )
        return local(x)

    def _assign(self, values: dict[Place, Any], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensor that each slot has got."""
        tensors = {}

        def filled(slot: Slot) -> Tensor:
            tensors[slot.name] = like(slot.model, inputs[slot.name].to(slot.device))
            return tensors[slot.name]

        for place, value in self.assignments.items():
            assert place.parent is not None
            put(values[place.parent], place.key, pytree.tree_map_only(Slot, filled, value))
        return tensors


def _changed(name: str) -> Error:
    return Error(
        f"`{name}` has changed since the step was captured, and the plan holds its old value; keep "
        "a number that changes in a tensor, or capture again"
    )


def _check_marks(marks: dict[str, list[int]], inputs: dict[str, Any]) -> None:
    for name, ranks in marks.items():
        if name in inputs and not {*ranks} <= {*(marked(inputs[name]) or ())}:
            raise Error(
                f"`{name}` was marked with `commsat.replicated` when the step was captured, but is "
                "not marked so now; mark it if the ranks hold the same value, or capture again"
            )


class _Same:
    """Equal only to another of the same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def summary(value: Any, model: Any = None) -> Any:
    """What must not change of a value. A `model` that is a type asks only for the value's type."""
    if isinstance(model, type):
        return type(value)
    if is_constant(value):
        return type(value), value
    if isinstance(value, dict | list | tuple | deque):
        return type(value), len(value)
    saved = contents(value)
    return _Same(value) if saved is None else (type(value), saved)

"""Makes inputs and updates of the state that a step reaches, or says why it cannot.

A first trace shows which tensors the step uses and which places it assigns. The second has an input
for each. If the step leaves its state in another form than it found it, a third starts from that
form, since one plan must serve every call.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from commsat._native import Error

from . import host
from .arguments import Arguments
from .attributes import AttributeReads
from .binding import summary
from .places import ABSENT, Place, Reach, get, is_constant, put
from .tensors import is_supported, kind, like, local, storage
from .trace import Input, StandIns, Traced, trace

_WARM_UP = "run the step once before `capture`, so that its state has its lasting form"
_IN_A_TENSOR = "keep it in a tensor, or change it outside the step"


@dataclass
class Assignment:
    """What the step leaves in a place."""

    value: Any
    """Constants, and the inputs that take the new tensors, perhaps in containers."""
    is_first: bool
    """Whether the place held something of another form, so that the next call may differ."""

    def slots(self) -> list[Input]:
        return [leaf for leaf in pytree.tree_leaves(self.value) if isinstance(leaf, Input)]


@dataclass
class _Effects:
    """What one trace saw the step do."""

    used: set[Input] = field(default_factory=set)
    changes: dict[Place, tuple[Any, Any]] = field(default_factory=dict)
    initials: dict[Input, int] = field(default_factory=dict)
    finals: dict[Input, int] = field(default_factory=dict)
    """The storages of the inputs' values, before the step and after it."""
    replaced: set[Input] = field(default_factory=set)
    with_gradient: set[Input] = field(default_factory=set)
    copies: int = 0
    """How many of the program's last writes only store a final value."""


class State:
    """A step's inputs: its arguments, the tensors that it reaches, and those that it adds."""

    def __init__(self, step: Callable[..., Any], args: Sequence[Any]) -> None:
        self._step, self.arguments = step, Arguments(step, args)
        self.reach = Reach({"step": step, **self.arguments.objects})
        self.places: dict[Input, list[Place]] = {}
        """Where each tensor of the state lies."""
        self._by_id: dict[int, Input] = {}
        self.environment: dict[str, str | None] = {}
        """The environment variables that the step reads."""
        self.assignments: dict[Place, Assignment] = {}
        self.inputs: list[Input] = []
        self._sources: dict[Input, Input] = {}
        """For a slot whose place the step reads, the input that it reads there."""
        self.fleeting: set[Input] = set()
        """The inputs that the next call takes from another tensor, so that no mark holds."""
        self.with_gradient: set[Input] = set()
        """The tensors whose `.grad` the step looks at."""

    def trace(self) -> Traced:
        self._find_tensors()
        traced, effects = self._trace()
        while self._find_tensors():
            traced, effects = self._trace()
        self.with_gradient = effects.with_gradient
        if self.places or effects.changes:
            self._choose_inputs(traced, effects)
            traced, effects = self._trace()
            self._check_unassigned(effects)
        self._check_constants(traced)
        self._check_sharing(traced, effects)
        if firsts := [place for place, each in self.assignments.items() if each.is_first]:
            again, effects = self._trace(firsts)
            self._check_unassigned(effects)
            if again.code() != traced.code():
                raise Error(
                    f"the step sets `{firsts[0].name}`, and computes otherwise once that is set; "
                    f"{_WARM_UP}, and keep a number that changes in a tensor"
                )
        return traced

    def _find_tensors(self) -> bool:
        """Whether there are new ones, as when the step has read an attribute by a computed name."""
        known, self.places = len(self._by_id), {}
        for place, value in self.reach.values.items():
            if isinstance(value, Tensor) and is_supported(value):
                each = self._by_id.setdefault(id(value), Input(place.name, value))
                self.places.setdefault(each, []).append(place)
            elif self.reach.may_advance(value):
                raise Error(f"the step may advance `{place.name}`; {_IN_A_TENSOR}")
        self.inputs = [*self.arguments.inputs, *self.places]
        return len(self._by_id) > known

    def _choose_inputs(self, traced: Traced, effects: _Effects) -> None:
        written = traced.written() | effects.replaced
        for place, (old, new) in effects.changes.items():
            self.assignments[place] = self._assignment(place, old, new, effects.used, written)
        slots = [slot for each in self.assignments.values() for slot in each.slots()]
        used = [each for each in self.places if each in effects.used or each in slots]
        self.places = {each: self.places[each] for each in used}
        for each, places in self.places.items():
            is_refilled = any(x.is_gradient() or self.is_assigned(x) for x in places)
            each.is_stored = not (each in written or is_refilled or each.tensor.is_meta)
        self.inputs = list(dict.fromkeys([*self.arguments.inputs, *used, *slots]))

    def is_assigned(self, place: Place | None) -> bool:
        return place is not None and (place in self.assignments or self.is_assigned(place.parent))

    def _assignment(
        self, place: Place, old: Any, new: Any, used: set[Input], written: set[Input]
    ) -> Assignment:
        before = dict(pytree.tree_leaves_with_path(old))
        leaves, structure = pytree.tree_flatten_with_path(new)
        is_first, values = structure != pytree.tree_structure(old), []
        for path, leaf in leaves:
            name, earlier = place.name + pytree.keystr(path), before.get(path, ABSENT)
            if isinstance(leaf, Tensor):
                is_alike = isinstance(earlier, Tensor) and kind(earlier) == kind(leaf)
                source = self._by_id.get(id(earlier)) if is_alike else None
                is_first |= source is None
                values.append(self._slot(name, leaf, source if source in used else None, written))
            elif is_constant(leaf) or leaf is earlier:
                # The caller refills what the step clears, as after `zero_grad`.
                is_cleared = isinstance(earlier, Tensor) and (leaf is None or leaf is ABSENT)
                is_first |= not is_cleared and summary(leaf) != summary(earlier)
                values.append(leaf)
            else:
                raise Error(
                    f"the step puts a {type(leaf).__name__} in `{name}`, but a plan carries only "
                    "tensors, lists, tuples and dictionaries; assign its tensors one by one"
                )
        return Assignment(pytree.tree_unflatten(values, structure), is_first)

    def _slot(self, name: str, new: Tensor, source: Input | None, written: set[Input]) -> Input:
        """The input that takes `new`: that of the tensor which it replaces, if that is free."""
        if source and len(self.places[source]) > 1:
            first, second, *_ = self.places[source]
            raise Error(
                f"`{first.name}` and `{second.name}` are one tensor, and the step replaces it in "
                "one of them; give each a tensor of its own, or write it in place with `copy_`"
            )
        if source and source not in written:
            return self._sources.setdefault(source, source)
        shard = new._local_tensor if isinstance(new, DTensor) else new
        with torch.no_grad():
            empty = like(new, torch.empty(shard.shape, dtype=shard.dtype, device=shard.device))
        slot = Input(f"new {name}" if source else name, empty)
        if source:
            self._sources[slot] = source
            self.fleeting.add(source)
        return slot

    def _trace(self, applied: Sequence[Place] = ()) -> tuple[Traced, _Effects]:
        effects = _Effects()

        def run(stand_ins: StandIns) -> list[Any]:
            try:
                for place in applied:
                    value = self.assignments[place].value
                    value = pytree.tree_map_only(Input, lambda each: each.tensor, value)
                    put(self.reach.holder(place), place.key, value)
                return self._run(stand_ins, effects)
            finally:
                self.reach.restore()

        return trace(run, self.inputs), effects

    def _run(self, stand_ins: StandIns, effects: _Effects) -> list[Any]:
        args = self.arguments.traced(stand_ins)
        with stand_ins, AttributeReads(self.reach), host.watched(self.environment):
            returned = self._step(*args)
        results = [x for x in pytree.tree_leaves(returned) if x is not None]
        for generator in stand_ins.generators:
            known = self.reach.first.get(id(generator))
            raise Error(
                f"the step draws from `{known.name if known else 'a torch.Generator'}`, but a plan "
                "has only the default generator; leave out `generator=`, or draw outside the step "
                "and pass the result as a tensor"
            )
        if place := next(self.reach.reshaped(), None):
            raise Error(f"the step changes `{place.name}`, which a plan cannot; {_IN_A_TENSOR}")
        effects.changes = dict(self._changes(stand_ins))
        finals = stand_ins.data | self.arguments.rebound(args, stand_ins)
        effects.replaced = set(finals)
        for place, assignment in self.assignments.items():
            finals |= self._assigned(place, assignment)
        finals = {each: local(stand_ins.value(x)) for each, x in finals.items()}
        results = [local(stand_ins.value(x)) if isinstance(x, Tensor) else x for x in results]
        for _, new in effects.changes.values():
            pytree.tree_map_only(Tensor, stand_ins.value, new)
        effects.used, effects.with_gradient = stand_ins.used, stand_ins.with_gradient
        effects.initials = {each: storage(x) for each, x in stand_ins.given.items()}
        effects.finals = effects.initials | {each: storage(x) for each, x in finals.items()}
        effects.copies = len(finals)
        if finals:
            # A result or a new value may be the old value of an input that is about to change.
            results, values = pytree.tree_map_only(Tensor, Tensor.clone, (results, finals))
            for each, value in values.items():
                local(stand_ins.given[each]).copy_(value)
        return results

    def _changes(self, stand_ins: StandIns) -> Iterator[tuple[Place, tuple[Any, Any]]]:
        for place, old, new in self.reach.changes():
            if (key := stand_ins.input_of(place.key)) and key.is_argument:
                raise Error(
                    f"the step keeps state under its argument `{key.name}`, which is another "
                    "tensor at each call; close over the parameter, and do not pass it"
                )
            # `x += y` assigns the tensor that it has written.
            is_itself = (each := stand_ins.input_of(old)) and each is stand_ins.input_of(new)
            if not is_itself and not (is_constant(old) and summary(old) == summary(new)):
                yield place, (old, new)

    def _assigned(self, place: Place, assignment: Assignment) -> dict[Input, Tensor]:
        """The tensors for the slots of an assignment, which the step must make at every call."""
        wanted, structure = pytree.tree_flatten(assignment.value)
        leaves, found = pytree.tree_flatten(get(self.reach.holder(place), place.key))
        pairs = list(zip(wanted, leaves, strict=False))
        if found != structure or not all(_fits(slot, leaf) for slot, leaf in pairs):
            raise _changes_at_every_call(place)
        return {slot: leaf for slot, leaf in pairs if isinstance(slot, Input)}

    def _check_unassigned(self, effects: _Effects) -> None:
        for place in effects.changes.keys() - self.assignments.keys():
            raise _changes_at_every_call(place)

    def _check_constants(self, traced: Traced) -> None:
        """Export makes a constant of any tensor that has reached an operator without a stand-in."""
        known = {storage(each.tensor): each for each in [*self._by_id.values(), *self.inputs]}
        for tensor, is_written in traced.constants():
            if is_written or storage(tensor) in known:
                each = known.get(storage(tensor))
                name = f"`{each.name}`" if each else f"a tensor of shape {list(tensor.shape)}"
                raise Error(
                    f"the step uses {name} in a way that `capture` cannot follow; pass it as an "
                    "argument"
                )

    def _check_sharing(self, traced: Traced, effects: _Effects) -> None:
        """Each input gets a copy of its final value, so a later write reaches only one of them."""
        successors = {slot: source for slot, source in self._sources.items() if slot is not source}
        holders = defaultdict(list)
        for each, final in effects.finals.items():
            if each not in successors.values():
                holders[final].append(successors.get(each, each))
        # A tensor is also written if it moves to a place where a later call writes it.
        written = traced.written(effects.copies)
        while moved := {
            each
            for each, initial in effects.initials.items()
            if each not in written and written.intersection(holders.get(initial, ()))
        }:
            written |= moved
        replaced = effects.replaced.union(self._sources.values())
        for first, *others in holders.values():
            if others and replaced & {first, *others} and written & {first, *others}:
                raise Error(
                    f"the step leaves `{first.name}` and `{others[0].name}` in the same memory, "
                    "and also writes one of them; assign a `clone()`"
                )


def _fits(slot: Any, leaf: Any) -> bool:
    if isinstance(slot, Input):
        return isinstance(leaf, Tensor) and kind(leaf) == kind(slot.tensor)
    return bool(summary(slot) == summary(leaf))


def _changes_at_every_call(place: Place) -> Error:
    return Error(
        f"the step changes `{place.name}` anew at every call, but a plan holds it as a constant; "
        "keep it in a tensor of one shape, or change it outside the step"
    )

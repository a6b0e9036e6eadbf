"""Finds what a step can reach besides its arguments: closures, globals, attributes and entries."""

from __future__ import annotations

import abc
import argparse
import array
import dis
import enum
import functools
import inspect
import io
import numbers
import pickle
import random
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic, Protocol

import torch
from torch import Tensor

ABSENT: Any = object()

_CONSTANTS = (
    *(numbers.Number, str, bytes, range, type(None), enum.Enum, PurePath),
    *(torch.dtype, torch.device),
)
_MAPPINGS = (dict, MappingProxyType)
_SEQUENCES = (list, tuple, deque)
_LIBRARIES = {*sys.stdlib_module_names, "commsat", "numpy", "torch"}
# The objects and closures of these modules hold caches, handles and modes, and no state of a step.
_STATELESS = (
    *("_io", "asyncio", "commsat", "concurrent", "logging", "os", "typing"),
    *("torch._", "torch.fx", "torch.library", "torch.profiler", "torch.utils._contextlib"),
    *("torch.amp.autocast_mode", "torch.autograd.grad_mode", "torch.autograd.profiler"),
    *("torch.distributed.device_mesh", "torch.distributed.distributed_c10d"),
    *("torch.distributed.c10d_logger", "torch.distributed.tensor.placement_types"),
)
# The methods of these library classes use none of the attributes that a user adds.
_PLAIN = (
    *(object, abc.ABC, Generic, Protocol, FunctionType),
    *(SimpleNamespace, argparse.Namespace, torch.nn.Module),
)
# Code that names one of these may read any attribute, or any global.
_ANY_ATTRIBUTE = ("vars", "__dict__", "getattr", "attrgetter", "copy", "deepcopy", "eval")
_ANY_GLOBAL = ("globals", "eval")
# The attributes that say how a callable wraps another.
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_UNSPOKEN = (*_MODULE_TABLES, "__func__", "__self__")
# Python and PyTorch use these attributes though the step's code does not name them.
_IMPLIED = {
    *_MODULE_TABLES,
    *("forward", "training", "_forward_hooks", "_forward_pre_hooks"),
    *(f"__{name}__" for name in ("call", "enter", "exit", "getattr", "getitem", "iter", "setitem")),
}


@dataclass(eq=False)
class Place:
    """The entry `key` of what `parent` holds. A place without a parent holds `key` itself."""

    name: str
    parent: Place | None
    key: Any

    def is_gradient(self) -> bool:
        return isinstance(self.key, str) and self.key == "grad"


def is_constant(value: Any) -> bool:
    return value is ABSENT or isinstance(value, _CONSTANTS)


def get(holder: Any, key: Any) -> Any:
    if isinstance(holder, _MAPPINGS):
        return holder.get(key, ABSENT)
    if isinstance(holder, _SEQUENCES):
        return holder[key] if isinstance(key, int) and key < len(holder) else ABSENT
    if isinstance(holder, CellType):
        return entries(holder).get(key, ABSENT)
    own = getattr(holder, "__dict__", {})
    return own[key] if key in own else getattr(holder, str(key), ABSENT)


def put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict | list | deque):
        if value is ABSENT:
            del holder[key]
        else:
            holder[key] = value
    elif value is ABSENT:
        delattr(holder, key)
    elif isinstance(holder, type | Tensor):
        setattr(holder, key, value)
    else:
        # This gets past a frozen dataclass, and a module's bookkeeping.
        object.__setattr__(holder, key, value)


def entries(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, _MAPPINGS):
        return dict(holder)
    if isinstance(holder, _SEQUENCES):
        return dict(enumerate(holder))
    if isinstance(holder, CellType):
        try:
            return {"cell_contents": holder.cell_contents}
        except ValueError:
            return {}
    if isinstance(holder, Tensor):
        own = {k: v for k, v in vars(holder).items() if not k.startswith("_")}
        return own | ({"grad": holder.grad} if holder.is_leaf else {})
    slots = (slot for kind in type(holder).__mro__ for slot in vars(kind).get("__slots__", ()))
    own = {slot: getattr(holder, slot, ABSENT) for slot in slots if not slot.startswith("__")}
    return {**own, **getattr(holder, "__dict__", {})}


def generator_state(value: Any) -> Any:
    """The state of a random generator of Python or NumPy, and `None` for any other value."""
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else value.getstate()
    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(value, numpy.RandomState):
        return value.get_state(legacy=False)
    return value.bit_generator.state if numpy and isinstance(value, numpy.Generator) else None


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def contents(value: Any) -> Any:
    """A copy of what a mutable value holds, if it has no places of its own."""
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, bytearray | array.array):
        return value[:]
    if (state := generator_state(value)) is not None:
        return pickle.dumps(state)
    is_array = _package(type(value)) == "numpy" and type(value).__name__ == "ndarray"
    return value.tobytes() if is_array else None


def _refill(value: Any, saved: Any) -> None:
    if isinstance(value, set):
        value.clear()
        value.update(saved)
    elif isinstance(value, bytearray | array.array):
        value[:] = saved
    elif generator_state(value) is not None:
        set_generator_state(value, pickle.loads(saved))
    else:
        value.flat = sys.modules["numpy"].frombuffer(saved, value.dtype)


class Reach:
    """The places that code can reach from some roots, and what they held when this was made.

    An attribute of a user's object is followed only if reachable code names it, the step reads it
    or it holds a tensor, so that a trainer's data and counters stay out of a step that does not use
    them. A library's code is not searched, so all attributes of its objects are followed.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.values: dict[Place, Any] = {}
        """Parents come before their children."""
        self.first: dict[int, Place] = {}
        """Where each object was first seen, by its id."""
        self.partly_followed: set[type] = set()
        """The classes of the objects that may have attributes which are not followed."""
        self._names: set[str] = set()
        self._children: dict[tuple[Place, Any], Place] = {}
        self._entries: dict[Place, dict[Any, Any]] = {}
        self._contents: dict[Place, Any] = {}
        self._unnamed: defaultdict[str, list[tuple[Place, str]]] = defaultdict(list)
        self._queue: deque[Place] = deque()
        for name, value in roots.items():
            self._root(name, value)
        self._explore()

    def follow_read(self, holder: Any, name: str) -> None:
        """Takes in an attribute that the step is about to read."""
        if (place := self.first.get(id(holder))) not in self._entries:
            return
        if name in ("__dict__", "__reduce_ex__"):
            for key in self._entries[place]:
                self._follow(place, key)
        else:
            # The attribute may be that of a class.
            for owner, key in self._unnamed.get(name, ()):
                if key == name and (owner is place or isinstance(self.values[owner], type)):
                    self._follow(owner, key)
        self._explore()

    def may_advance(self, value: Any) -> bool:
        """A file is an iterator too, but one that is only written gives the step no value."""
        if isinstance(value, io.IOBase):
            reads = ("next", "read", "readline", "readlines")
            return not value.closed and value.readable() and not self._names.isdisjoint(reads)
        return isinstance(value, Iterator)

    def is_replaceable(self, place: Place) -> bool:
        """Whether another object of the same type, with the same attributes, would do as well."""
        value = self.values[place]
        is_code = callable(value) and not isinstance(value, torch.nn.Module)
        is_container = isinstance(value, _MAPPINGS + _SEQUENCES)
        has_entries = bool(self._entries.get(place)) or isinstance(value, CellType)
        return has_entries and not is_code and not is_container

    def changes(self) -> Iterator[tuple[Place, Any, Any]]:
        """Each place that holds something else by now, with its old and its new value."""
        for holder, before in self._entries.items():
            after = entries(self.values[holder])
            for key in {**before, **after}:
                old, new = before.get(key, ABSENT), after.get(key, ABSENT)
                # Python and libraries keep caches in the globals of whoever calls them.
                if old is not new and not (isinstance(key, str) and key.startswith("__")):
                    yield self._child(holder, key), old, new

    def reshaped(self) -> Iterator[Place]:
        """The values that have changed in a way that is no assignment to a place."""
        for place, before in self._entries.items():
            value = self.values[place]
            if isinstance(value, _SEQUENCES) and len(value) != len(before):
                yield place
        yield from (p for p, saved in self._contents.items() if contents(self.values[p]) != saved)

    def restore(self) -> None:
        for place in list(self.reshaped()):
            value = self.values[place]
            if place in self._contents:
                _refill(value, self._contents[place])
            else:
                value.clear()
                value.extend(self._entries[place].values())
        for place, old, _ in list(self.changes()):
            put(self.holder(place), place.key, old)

    def holder(self, place: Place) -> Any:
        assert place.parent is not None
        return self.values[place.parent]

    def _explore(self) -> None:
        while self._queue:
            self._visit(self._queue.popleft())

    def _root(self, name: str, value: Any) -> Place:
        place = Place(name, None, value)
        self.values[place] = value
        self._queue.append(place)
        return place

    def _child(self, parent: Place, key: Any) -> Place:
        if (parent, key) not in self._children:
            self._children[parent, key] = Place(self._name(parent, key), parent, key)
        return self._children[parent, key]

    def _name(self, parent: Place, key: Any) -> str:
        holder = self.values[parent]
        is_table = isinstance(parent.key, str) and parent.key in _MODULE_TABLES
        if isinstance(holder, CellType) or (isinstance(key, str) and key in _UNSPOKEN):
            return parent.name
        if not parent.name or is_table or not isinstance(holder, _MAPPINGS + _SEQUENCES):
            return f"{parent.name}.{key}".lstrip(".")
        if is_constant(key):
            return f"{parent.name}[{key!r}]"
        known = self.first.get(id(key))
        return f"{parent.name}[{known.name if known else type(key).__name__}]"

    def _follow(self, parent: Place, key: Any) -> None:
        place = self._child(parent, key)
        if place not in self.values:
            # The step may be under way, and have assigned the place already.
            before = self._entries.get(parent, {})
            self.values[place] = before[key] if key in before else get(self.values[parent], key)
            self._queue.append(place)

    def _follow_named(self, parent: Place, keys: list[str], names: tuple[str, ...] = ()) -> None:
        """Follows each of `keys` once some code names one of `names`, by default the key itself."""
        for key in keys:
            if key in _IMPLIED:
                self._follow(parent, key)
            elif key[:2] != "__":
                for name in names or (key,):
                    if name in self._names:
                        self._follow(parent, key)
                    else:
                        self._unnamed[name].append((parent, key))

    def _follow_constants(self, parent: Place, names: tuple[str, ...]) -> None:
        """No read of a module or a class can be watched, so a computed name may be any of these."""
        keys = [key for key, entry in self._entries[parent].items() if is_constant(entry)]
        self._follow_named(parent, keys, names)

    def _note_name(self, name: str) -> None:
        self._names.add(name)
        for owner, key in self._unnamed.pop(name, ()):
            self._follow(owner, key)

    def _visit(self, place: Place) -> None:
        value = self.values[place]
        if is_constant(value):
            return
        # Equal tuples may be one object by chance.
        if not isinstance(value, tuple) and self.first.setdefault(id(value), place) is not place:
            return
        if type(value) in _WRAPPERS:
            for key in _WRAPPERS[type(value)]:
                self._follow(place, key)
        elif isinstance(value, FunctionType):
            self._visit_function(place, value)
        elif isinstance(value, (CellType, *_MAPPINGS, *_SEQUENCES)):
            self._entries[place] = entries(value)
            for key in self._entries[place]:
                self._follow(place, key)
        elif isinstance(value, weakref.ref):
            self._root(place.name, value())
        elif (saved := contents(value)) is not None:
            self._contents[place] = saved
        elif isinstance(value, ModuleType) and _has_state(value):
            self._follow_named(self._scope(vars(value)), list(vars(value)))
            self._follow_constants(self._scope(vars(value)), _ANY_ATTRIBUTE)
        elif _has_state(value):
            self._visit_object(place, value)

    def _visit_object(self, place: Place, value: Any) -> None:
        self._entries[place] = entries(value)
        kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
        is_whole = any(_is_library(kind.__module__) and kind not in _PLAIN for kind in kinds)
        for key, entry in self._entries[place].items():
            is_unused_hook = key.endswith("_hooks") and not entry
            if isinstance(entry, Tensor) or (is_whole and key[:2] != "__" and not is_unused_hook):
                self._follow(place, key)
        self._follow_named(place, list(self._entries[place]))
        if isinstance(value, type):
            self._follow_constants(place, _ANY_ATTRIBUTE)
        elif type(value) is SimpleNamespace:
            self._follow_named(place, list(self._entries[place]), _ANY_ATTRIBUTE)
        elif not is_whole:
            self.partly_followed.add(type(value))
        if "__wrapped__" in self._entries[place]:
            self._follow(place, "__wrapped__")
        for kind in kinds:
            if _has_state(kind) and id(kind) not in self.first:
                self._root(kind.__name__, kind)

    def _visit_function(self, place: Place, function: FunctionType) -> None:
        module = function.__globals__.get("__name__", "")
        if not _is_stateless(module):
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            for name, cell in cells:
                self._root(name, cell)
        if _is_library(module):
            if "__wrapped__" in vars(function):
                self._root(place.name, function.__wrapped__)  # type: ignore[attr-defined]
            return
        self._visit_object(place, function)
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
            if not is_constant(parameter.default) and parameter.default is not parameter.empty:
                self._root(name, parameter.default)
        scope = self._scope(function.__globals__)
        for instruction in _instructions(function.__code__):
            if instruction.opname.endswith("_GLOBAL"):
                self._follow(scope, instruction.argval)
                if instruction.argval in ("next", *_ANY_ATTRIBUTE, *_ANY_GLOBAL):
                    self._note_name(instruction.argval)
            elif isinstance(name := instruction.argval, str) and "FAST" not in instruction.opname:
                self._note_name(name)
            if instruction.opname == "IMPORT_NAME" and instruction.argval in sys.modules:
                self._root(instruction.argval, sys.modules[instruction.argval])

    def _scope(self, variables: dict[str, Any]) -> Place:
        """A module's globals, of which only those that are named are followed."""
        if id(variables) not in self.first:
            place = self.first[id(variables)] = Place("", None, variables)
            self.values[place], self._entries[place] = variables, dict(variables)
            self._follow_constants(place, _ANY_GLOBAL)
        return self.first[id(variables)]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _has_state(value: Any) -> bool:
    if isinstance(value, ModuleType | type):
        return not _is_library(
            value.__name__ if isinstance(value, ModuleType) else value.__module__
        )
    return isinstance(value, Tensor | torch.nn.Module) or not _is_stateless(type(value).__module__)


def _is_stateless(module: str) -> bool:
    return _is_library(module) and module.startswith(_STATELESS)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES

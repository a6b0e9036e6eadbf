"""A step's arguments as a flat list of inputs, and what the step has done to their containers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from commsat._native import Error

from .binding import summary
from .places import ABSENT, is_constant
from .tensors import kind
from .trace import Input, StandIns


class Arguments:
    def __init__(self, step: Callable[..., Any], args: Sequence[Any]) -> None:
        signature = inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step)
        parameters = signature.parameters.values()
        self._stems = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._structure = pytree.tree_structure(tuple(args))
        self._leaves = self._named(tuple(args))
        self.inputs = [
            Input(name, leaf, is_argument=True)
            for name, leaf in self._leaves.items()
            if isinstance(leaf, Tensor)
        ]
        self.objects = {
            name: leaf
            for name, leaf in self._leaves.items()
            if not isinstance(leaf, Tensor) and not is_constant(leaf)
        }

    def traced(self, stand_ins: StandIns) -> tuple[Any, ...]:
        """The arguments in containers of their own, so that the user's stay as they are."""
        leaves = self._leaves | {each.name: stand_ins.given[each] for each in self.inputs}
        return tuple(pytree.tree_unflatten(list(leaves.values()), self._structure))

    def rebound(self, traced: tuple[Any, ...], stand_ins: StandIns) -> dict[Input, Tensor]:
        """The tensors that the step has put in the place of its arguments."""
        after, inputs, rebound = self._named(traced), {x.name: x for x in self.inputs}, {}
        for name in {**self._leaves, **after}:
            old, new = self._leaves.get(name, ABSENT), after.get(name, ABSENT)
            if isinstance(old, Tensor) and isinstance(new, Tensor) and kind(old) == kind(new):
                if new is not stand_ins.given[inputs[name]]:
                    rebound[inputs[name]] = new
            elif isinstance(old, Tensor) or isinstance(new, Tensor):
                raise Error(
                    f"the step adds, removes or resizes `{name}`, but a plan takes the same "
                    "tensors at every call; give it its lasting shape before `capture`, or "
                    "return it"
                )
            elif summary(old) != summary(new):
                raise Error(
                    f"the step changes `{name}`, which a plan holds as a constant; keep it in a "
                    "tensor, or change it outside the step"
                )
        return rebound

    def _named(self, args: tuple[Any, ...]) -> dict[str, Any]:
        named = {}
        for (first, *path), leaf in pytree.tree_leaves_with_path(args):
            stem = self._stems[first.idx] if first.idx < len(self._stems) else f"arg{first.idx}"
            named[stem + "".join(map(_spelled, path))] = leaf
        return named


def _spelled(entry: Any) -> str:
    """Two tensors that are keys may print alike."""
    key = getattr(entry, "key", None)
    return f"[tensor{id(key)}]" if isinstance(key, Tensor) else str(entry)

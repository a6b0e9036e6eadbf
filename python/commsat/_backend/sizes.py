"""Spells symbolic sizes for a dump, so that the ranks' dumps agree and commsat can read them."""

from __future__ import annotations

import sympy
from torch import SymInt
from torch.fx import Node

from . import nodes
from .partitions import Partition

_KNOWN_FUNCTIONS = {"CeilDiv", "CleanDiv", "FloorDiv", "Max", "Min", "Mod", "PythonMod"}


class Sizes:
    """Dynamo gives equal numbers one symbol, and keeps a number that has not changed yet.

    So the ranks spell the splits of one exchange in different ways. Here each split gets a symbol
    of its own, and so does each other size that depends on one.
    """

    def __init__(self, partition: Partition) -> None:
        self.inputs: dict[str, sympy.Expr] = {}
        """The symbols that the plan is given, with their values."""
        self.splits: dict[Node, list[list[str]]] = {}
        """For an uneven all_to_all, the symbols of what it receives and of what it sends."""
        self._yielded = partition.symbols
        self._in_splits: set[sympy.Symbol] = set()
        self._spelled: dict[sympy.Expr, str] = {}
        for node in partition.collectives():
            if nodes.name_of(node) == "all_to_all_single" and all(node.args[1:3]):
                self._name_splits(node)

    def spell(self, size: int | SymInt) -> str:
        formula = formula_of(size)
        if formula.is_number or formula in self._spelled:
            return self._spelled.get(formula, str(formula))
        symbols = formula.free_symbols
        functions = {type(call).__name__ for call in formula.atoms(sympy.Function)}
        is_plain = symbols.isdisjoint(self._in_splits) and functions <= _KNOWN_FUNCTIONS
        if is_plain or not symbols.isdisjoint(self._yielded):
            self.inputs.update((str(x), x) for x in sorted(symbols - self._yielded, key=str))
            return self._spelled.setdefault(formula, str(formula))
        return self._spelled.setdefault(formula, self._new_symbol(formula))

    def _name_splits(self, node: Node) -> None:
        sides = [[formula_of(nodes.value_of(x)) for x in splits] for splits in node.args[1:3]]
        formulas = {*sides[0], *sides[1]}
        symbols = set().union(*(formula.free_symbols for formula in formulas))
        if len(formulas) == 1 or not symbols or not symbols.isdisjoint(self._yielded):
            return
        self._in_splits |= symbols
        self.splits[node] = [list(map(self._new_symbol, side)) for side in sides]
        for side, names in zip(sides, self.splits[node], strict=True):
            if not (rows := sympy.Add(*side)).is_number:
                self._spelled.setdefault(rows, " + ".join(names))

    def _new_symbol(self, formula: sympy.Expr) -> str:
        name = f"size_n{len(self.inputs)}"
        self.inputs[name] = formula
        return name


def formula_of(size: int | SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, SymInt) else sympy.Integer(size)

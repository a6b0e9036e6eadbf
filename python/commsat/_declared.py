"""The operators that rule files declare, as the library describes them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass

from commsat._native import Optimizer


@dataclass(frozen=True)
class Declaration:
    name: str
    parameters: dict[str, str]
    """The kind of each, in order. That of a tensor which is only read is `tensor`."""
    returns: int
    purity: str
    numerics: str
    is_defined: bool
    communicates: bool
    knows_ranks: bool
    """Whether it takes a group, or its definition names one."""

    def of_kind(self, *kinds: str) -> list[str]:
        return [name for name, kind in self.parameters.items() if kind in kinds]


Declarations = Mapping[str, Declaration]
"""By the operator's name, such as `mylib.scale.default`."""


def declared_in(optimizer: Optimizer) -> Declarations:
    found = {}
    for target, fields in json.loads(optimizer.declarations()).items():
        parameters = {each["name"]: each["kind"] for each in fields.pop("parameters")}
        found[target] = Declaration(parameters=parameters, **fields)
    return found

"""The options that choose a plan. The library defines and checks them."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, SupportsIndex, TypedDict

from commsat import _native

StrPath = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """What `optimize` takes as keywords, and the backend as `options`."""

    cluster: StrPath
    costs: StrPath
    rules: StrPath | Sequence[StrPath]
    default_rules: bool
    without: Sequence[str]
    check_rules: bool
    objective: Literal["time", "bytes"]
    numerics: Literal["exact", "reassociate", "aggressive"]
    memory_limit: int | str
    passes: Sequence[str]
    pins: Sequence[Sequence[str]]
    capacity: int | Literal["proved"]


def checked(options: Mapping[str, Any], others: Sequence[str] = ()) -> _native.Options:
    """Reads no file. `others` are names that the caller handles itself."""
    known = [*Options.__annotations__, *others]
    for name in options:
        if name not in known:
            raise _native.Error(f"unknown option `{name}`; there are {', '.join(known)}")
    return _native.Options(to_json({name: x for name, x in options.items() if name not in others}))


def from_environment(others: Sequence[str]) -> dict[str, Any]:
    """The options in the file `COMMSAT_OPTIONS`, then those in variables like `COMMSAT_RULES`."""
    layers = {}
    if path := os.environ.get("COMMSAT_OPTIONS"):
        layers[path] = json.loads(_native.options_in(path))
    for name in (*Options.__annotations__, *others):
        variable = f"COMMSAT_{name.upper()}"
        if text := os.environ.get(variable):
            layers[variable] = {name: _json_or_text(text)}
    for place, options in layers.items():
        try:
            checked(options, others)
        except _native.Error as error:
            raise _native.Error(f"{place}: {error}") from None
    return {name: value for options in layers.values() for name, value in options.items()}


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def to_json(options: Mapping[str, Any]) -> str:
    """Leaves out each option that is `None`, so that it takes its default."""
    return json.dumps({name: x for name, x in options.items() if x is not None}, default=_plain)


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, SupportsIndex):
        return value.__index__()
    return dict(value) if isinstance(value, Mapping) else str(value)

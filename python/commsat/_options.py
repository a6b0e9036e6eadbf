"""The options that choose a plan. They are those of `commsat optimize`, which checks them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from commsat._native import Error, Request

StrPath = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """What `optimize` takes as keywords, and the backend as `options`."""

    cluster: StrPath
    costs: StrPath
    rules: StrPath | Sequence[StrPath]
    default_rules: bool
    check_rules: bool
    objective: Literal["time", "bytes"]
    numerics: Literal["exact", "reassociate", "aggressive"]
    memory_limit: int | str
    passes: Sequence[str]


def request(options: Mapping[str, Any], others: Sequence[str] = ()) -> Request:
    """`others` are names that the caller handles itself."""
    arguments = []
    for name, value in options.items():
        if name in others:
            continue
        if name not in Options.__annotations__:
            known = ", ".join([*Options.__annotations__, *others])
            raise Error(f"unknown option `{name}`; there are {known}")
        flag = name.replace("_", "-")
        values = value if isinstance(value, list | tuple) else [value]
        values = [os.fspath(x) if isinstance(x, os.PathLike) else str(x) for x in values]
        if name in ("default_rules", "check_rules"):
            if not isinstance(value, bool):
                raise Error(f"option `{name}` must be True or False, not {value!r}")
            arguments += [] if value else [f"--no-{flag}"]
        elif name == "passes":
            arguments.append(f"--passes={','.join(values) or 'none'}")
        elif value is not None:
            arguments += [f"--{flag}={x}" for x in values]
    return Request(arguments)

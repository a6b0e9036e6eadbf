"""Watches a traced step for what it does in Python alone, of which no graph keeps a record."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import random
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from commsat._native import Error

from .places import generator_state, set_generator_state

_PASS_IT = "do that outside the step, and pass the result as a tensor"
_SEED_OUTSIDE = "seed outside the step, before each call"
_SCALE_OUTSIDE = "call the scaler's `unscale_`, `step` and `update` outside the step"
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
# Functions that are written in C, by qualified name, with the module that owns each.
_READERS = {
    **{name + unit: "time" for name in _CLOCKS for unit in ("", "_ns")},
    **dict.fromkeys(("localtime", "gmtime", "strftime"), "time"),
    **dict.fromkeys(("datetime.now", "datetime.utcnow", "datetime.today", "date.today"), ""),
    **dict.fromkeys(("urandom", "stat", "listdir", "scandir"), os.name),
    "open": "io",
    "input": "builtins",
}
_SEEDERS = {
    f"Generator.{name}"
    for name in ("manual_seed", "seed", "set_state", "set_offset", "graphsafe_set_state")
}
_SEEDING = {
    getattr(module, name).__code__
    for module in (torch.random, torch.cuda)
    for name in ("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state")
    if hasattr(module, name)
}
_SCALING = {getattr(torch.amp.GradScaler, x).__code__ for x in ("unscale_", "step", "update")}
_ENVIRONMENT_READ = type(os.environ).__getitem__.__code__
_ENVIRONMENT_WRITES = {type(os.environ).__setitem__.__code__, type(os.environ).__delitem__.__code__}
_WATCHED = {_ENVIRONMENT_READ, *_ENVIRONMENT_WRITES, *_SEEDING, *_SCALING}
# What happens within these modules serves tracing, importing or logging, and not the step.
_MACHINERY = (
    *("importlib", "linecache", "logging", "warnings", "commsat._capture.trace"),
    *("torch.fx", "torch._subclasses", "torch._dynamo.convert_frame"),
)


@contextlib.contextmanager
def watched(environment: dict[str, str | None]) -> Iterator[None]:
    """Refuses what a plan would drop, and notes in `environment` the variables that are read."""
    try:
        with _global_generators_kept(), _Calls(environment):
            yield
    except (GuardOnDataDependentSymNode, DataDependentOutputException) as error:
        raise _needs_a_value(error) from None


class _Calls:
    """A profile function, since only that sees a call however the step has spelled it."""

    def __init__(self, environment: dict[str, str | None]) -> None:
        self._environment = environment
        self._refusal: Error | None = None

    def __enter__(self) -> None:
        self._previous: Any = sys.getprofile()
        sys.setprofile(self._see)

    def __exit__(self, *_: object) -> None:
        # The object of cProfile is no function, and installs itself.
        if hasattr(self._previous, "enable"):
            self._previous.enable()
        else:
            sys.setprofile(self._previous)
        # The step may have caught it.
        if self._refusal:
            raise self._refusal from None

    def _see(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            if frame.f_code in _WATCHED and _serves_the_step(frame):
                self._see_python(frame)
        elif event == "c_call":
            name = function.__qualname__
            if name in _SEEDERS and _serves_the_step(frame):
                self._refuse(f"calls `torch.{name}`", _SEED_OUTSIDE)
            is_reader = _READERS.get(name) == (function.__module__ or "").lstrip("_")
            if is_reader and _serves_the_step(frame) and not _is_for_torch(frame):
                self._refuse(f"calls `{name}`", _PASS_IT)

    def _see_python(self, frame: FrameType) -> None:
        code = frame.f_code
        if code in _SEEDING:
            self._refuse(f"calls `{_module(frame)}.{code.co_name}`", _SEED_OUTSIDE)
        elif code in _SCALING:
            if frame.f_locals["self"].is_enabled():
                self._refuse(f"calls `GradScaler.{code.co_name}`", _SCALE_OUTSIDE)
        elif not _is_for_torch(frame):
            key = os.fsdecode(frame.f_locals["key"])
            if code in _ENVIRONMENT_WRITES:
                self._refuse(f"changes `os.environ[{key!r}]`", "change it outside the step")
            self._environment[key] = os.environ.get(key)

    def _refuse(self, deed: str, remedy: str) -> None:
        """Raising here stops the call before it has any effect."""
        self._refusal = Error(f"the step {deed}, which a plan cannot repeat; {remedy}")
        raise self._refusal


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _callers(frame: FrameType) -> Iterator[str]:
    """The modules on the stack, from the innermost to the step's."""
    for each, _ in traceback.walk_stack(frame):
        if _module(each) == "commsat._capture.state":
            return
        yield _module(each)


def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _serves_the_step(frame: FrameType) -> bool:
    return not any(_is_within(module, _MACHINERY) for module in _callers(frame))


def _is_for_torch(frame: FrameType) -> bool:
    """PyTorch reads clocks and variables for its own logs and settings."""
    packages = (module.partition(".")[0] for module in _callers(frame))
    return next((x for x in packages if x not in sys.stdlib_module_names), "") == "torch"


@contextlib.contextmanager
def _global_generators_kept() -> Iterator[None]:
    generators = {"random": random.random.__self__}  # type: ignore[attr-defined]
    if "numpy" in sys.modules:
        generators["numpy.random"] = importlib.import_module("numpy.random").random.__self__
    with contextlib.ExitStack() as stack:
        states = {}
        for name, generator in generators.items():
            stack.callback(set_generator_state, generator, generator_state(generator))
            # A step that seeds would otherwise end in the state that its last run has left.
            generator.random()
            states[name] = pickle.dumps(generator_state(generator))
        yield
        for name, generator in generators.items():
            if pickle.dumps(generator_state(generator)) != states[name]:
                raise Error(f"the step changes `{name}`, which a plan cannot repeat; {_PASS_IT}")


def _needs_a_value(error: Exception) -> Error:
    """Quotes the innermost line that belongs to the step or to a library that it calls."""
    tracing = ("commsat", "contextlib", "functools", "torch.fx", "torch.utils", "torch.overrides")
    steps = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not _is_within(_module(frame), tracing)
        and not _module(frame).startswith("torch._")
        and _module(frame) != "torch"
    ]
    place = "".join(
        f" in `{x.line}` ({os.path.basename(x.filename)}:{x.lineno})"
        for x in traceback.StackSummary.extract(steps[-1:])
    )
    return Error(
        f"the step needs the value of a tensor in Python{place}, but a plan must serve every "
        "value; compute with tensors, as `torch.where` and an optimizer with `capturable=True` "
        "do, or make that call outside the step"
    )

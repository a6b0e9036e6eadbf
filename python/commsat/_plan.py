"""Plans: making them from files, and running them."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from commsat._capture import binding_of
from commsat._native import HELPERS, Error, Optimization, Optimizer, Program
from commsat._options import Options, StrPath, checked, to_json
from commsat._report.layout import frame

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup
    from typing_extensions import Unpack

Step = Callable[..., tuple[Any, ...]]


class Plan:
    """What `optimize` returns. It prints as the command's summary, and is drawn in a notebook."""

    def __init__(self, outcome: Optimization) -> None:
        self._outcome, self._program = outcome, outcome.plan()
        self._binding = binding_of(self._program)

    @property
    def report(self) -> dict[str, Any]:
        """What `--report` writes."""
        return dict(json.loads(self._outcome.report()))

    @property
    def graph(self) -> str:
        """The plan as `.graph` text, without the values of stored inputs."""
        return self._program.text()

    def save(
        self,
        path: StrPath,
        form: Literal["graph", "json", "python", "dot"] | None = None,
        *,
        accept_guesses: bool = False,
    ) -> None:
        """Writes the plan, with its weights beside it. The form follows the suffix by default."""
        program = self._program.with_guesses_accepted() if accept_guesses else self._program
        program.save(path, form)

    def __repr__(self) -> str:
        return self._outcome.summary().rstrip()

    def _repr_html_(self) -> str:
        return frame(self._outcome.html())


def optimize(
    input: StrPath | Sequence[StrPath],
    *,
    world_size: int | None = None,
    graph: int | None = None,
    sizes: Mapping[str, int] | None = None,
    dynamic: bool = True,
    own_chunks: bool = False,
    accept_guesses: bool = False,
    verify: bool = False,
    **options: Unpack[Options],
) -> Plan:
    """Plans as `commsat optimize INPUT --dynamic --emit python` does. Needs no PyTorch or GPU."""
    optimizer = Optimizer(checked(options))
    paths = [input] if isinstance(input, str | os.PathLike) else list(input)
    program = _read(
        paths,
        world_size=world_size,
        graph=graph,
        sizes=sizes,
        dynamic=dynamic,
        own_chunks=own_chunks,
        accept_guesses=accept_guesses,
    )
    return Plan(optimizer.optimize(program, verify))


def _read(paths: Sequence[StrPath], **options: object) -> Program:
    return Program.read(paths, to_json({"dynamic": True, **options}))


def load(
    plan: Plan | StrPath,
    device: torch.device | str | None = None,
    *,
    ranks: Sequence[int] | None = None,
    groups: Sequence[ProcessGroup] | None = None,
    runtime: Literal["torch", "cuda"] = "torch",
    timeout: float = 300,
    accept_guesses: bool = False,
) -> Step:
    """A function on this rank's tensors that runs `plan`, or any INPUT.

    Call this on every rank. `device` is this rank's GPU under NCCL, else the CPU. `ranks` are those
    of the job that run the plan, by default all. `groups` are process groups to use; by default new
    ones are made.

    The `runtime` is PyTorch's operators and collectives, or commsat's own for CUDA. That one uses
    no process groups, and waits `timeout` seconds for another rank.

    In the process that captured it, the step reads and writes the state that it closed over.
    Calls 1, 2, 4, 8... compare the replicated inputs across the ranks, waiting at most `timeout`.

    A plan that rests on a guess, such as a rank without a graph, needs `accept_guesses`.
    """
    from commsat._capture.replicas import Replicas

    program = plan._program if isinstance(plan, Plan) else _read([plan])
    binding = plan._binding if isinstance(plan, Plan) else binding_of(program)
    if accept_guesses:
        program = program.with_guesses_accepted()
    if runtime == "cuda":
        from commsat._cuda import CudaStep

        step: Step = CudaStep(program, device, ranks, timeout)
    elif runtime == "torch":
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "plan.py")
            program.save(path, "python")
            step = builder(path.read_text(), str(path))(device, ranks=ranks, groups=groups)
    else:
        raise Error(f'`runtime` must be "torch" or "cuda", not {runtime!r}')
    replicas = Replicas(program, ranks, timeout)
    step = replicas.checked(step)
    if binding is None:
        return step
    device = helper("_device")(device or ("cuda" if runtime == "cuda" else None))
    return binding.bind(step, device, replicas.claims)


def builder(source: str, file: str) -> Callable[..., Step]:
    """The `build` function of an emitted module."""
    return _function("build", source, file)


def helper(name: str) -> Callable[..., Any]:
    """One of the functions that emitted plans call."""
    return _function(name, HELPERS, "<commsat helpers>")


def _function(name: str, source: str, file: str) -> Callable[..., Any]:
    scope: dict[str, Any] = {"__name__": __name__, "__file__": file}
    exec(compile(source, file, "exec"), scope)
    # The source needs no commsat, so it has an error class of its own.
    scope["_Refused"] = Error
    function: Callable[..., Any] = scope[name]
    return function

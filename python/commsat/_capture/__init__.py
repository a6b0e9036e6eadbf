"""Writes a step as a job folder, from a live job or from one process."""

from __future__ import annotations

import hashlib
import itertools
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from commsat._native import Error, Program
from commsat._options import StrPath
from commsat._replication import replica_sets
from commsat._versions import warn_if_untested

if TYPE_CHECKING:
    from .binding import Binding
    from .export import Exported

Arguments = Sequence[Any] | Callable[[], Sequence[Any]]

_COUNT = itertools.count()
# For each folder that this process has captured to, how its job names the state, and that state.
_BINDINGS: dict[Path, tuple[str, Binding]] = {}


def binding_of(program: Program) -> Binding | None:
    """The state that the program's step closes over, if this process has captured it."""
    text = program.text() if _BINDINGS else ""
    return next((binding for note, binding in _BINDINGS.values() if note in text), None)


def capture(
    step: Callable[..., Any],
    args: Arguments,
    folder: StrPath,
    *,
    world_size: int | None = None,
    ranks: Sequence[int] | None = None,
) -> Path:
    """Traces `step(*args)` without running it, writes the job to `folder`, and returns that.

    In a live job, call this on every rank; rank 0 writes. Otherwise give `world_size`, and this
    process plays each rank in turn, or only `ranks`, from which import infers the others. `args`
    may be a function that makes them: it is called as each rank, and may make groups and meshes.
    """
    import torch
    import torch.distributed as dist

    warn_if_untested(torch.__version__)
    folder = Path(folder)
    if dist.is_initialized():
        if ranks is not None or world_size not in (None, dist.get_world_size()):
            raise Error("a live job is captured as it is; leave out `world_size` and `ranks`")
        _capture_live(step, args, folder)
        return folder
    if world_size is None:
        raise Error("there is no process group, so `world_size` must be given")
    ranks = range(world_size) if ranks is None else ranks
    if not ranks or not all(0 <= rank < world_size for rank in ranks):
        raise Error(f"`ranks` must list some ranks of a world of {world_size}")
    _write(folder, world_size, {rank: _play(step, args, rank, world_size) for rank in ranks})
    return folder


def _export(step: Callable[..., Any], args: Arguments) -> tuple[Exported, Binding | None]:
    from .export import export

    return export(step, args() if callable(args) else args)


def _play(step: Callable[..., Any], args: Arguments, rank: int, world_size: int) -> Exported:
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from .export import forget_meshes

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        return _export(step, args)[0]
    finally:
        dist.destroy_process_group()
        forget_meshes()


def _capture_live(step: Callable[..., Any], args: Arguments, folder: Path) -> None:
    """Every rank hears of any rank's failure, so that none is left waiting."""
    import torch.distributed as dist

    own: Exported | str
    binding = note = None
    try:
        own, binding = _export(step, args)
    except Exception as error:
        own = f"{type(error).__name__}: {error}"
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.gather_object(own, gathered if dist.get_rank() == 0 else None)
    failures = [
        f"rank {r} cannot be traced: {x}" for r, x in enumerate(gathered) if isinstance(x, str)
    ]
    if dist.get_rank() == 0 and not failures:
        try:
            note = _note(gathered)
            _write(folder, len(gathered), dict(enumerate(gathered)), note)
        except Error as error:
            failures.append(str(error))
    outcome: list[Any] = [failures, note]
    dist.broadcast_object_list(outcome)
    failures, note = outcome
    if failures:
        raise Error(failures[0])
    _BINDINGS.pop(folder.resolve(), None)
    if binding and note:
        _BINDINGS[folder.resolve()] = note, binding


def _note(exported: Sequence[Exported]) -> str | None:
    """An assumption that travels with the job and its plans, by which `load` finds their state."""
    if not any(each.has_state for each in exported):
        return None
    digest = hashlib.sha256(f"{next(_COUNT)} {[each.code for each in exported]}".encode())
    return f"the Python values that the step reads are those of capture {digest.hexdigest()[:12]}"


def _replicated(exported: Mapping[int, Exported], is_live: bool) -> dict[str, list[list[int]]]:
    """The claims that no sample refutes. A process that plays the ranks has made up their data."""
    claims = replica_sets({rank: each.replicas for rank, each in exported.items()})
    for name, sets in list(claims.items() if is_live else ()):
        if any(len({exported[rank].samples.get(name) for rank in ranks}) > 1 for ranks in sets):
            logging.getLogger("commsat").warning(
                "`%s` is said to be replicated, but differs between ranks, so no rule relies on it",
                name,
            )
            del claims[name]
    return claims


def _write(
    folder: Path, world_size: int, exported: dict[int, Exported], note: str | None = None
) -> None:
    import torch.distributed as dist

    groups: dict[str, list[int]] = {}
    for name, members in (group for each in exported.values() for group in each.groups.items()):
        if groups.setdefault(name, members) != members:
            raise Error(f"group '{name}' is {groups[name]} on one rank and {members} on another")
    graphs = {rank: f"rank{rank}.pt2" for rank in exported}
    replicated = _replicated(exported, is_live=dist.is_initialized())
    job = {"world_size": world_size, "graphs": graphs, "groups": groups, "replicated": replicated}
    if schemas := sorted({schema for each in exported.values() for schema in each.schemas}):
        job["schemas"] = schemas
    settings = dict.fromkeys(text for each in exported.values() for text in each.settings)
    notes = [note, *(f"the caller, or `load`, sets {text} after each step" for text in settings)]
    if any(notes):
        job["assumptions"] = [text for text in notes if text]
    files = {name: exported[rank].archive for rank, name in graphs.items()}
    files["job.json"] = (json.dumps(job) + "\n").encode()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # An earlier job in the folder is replaced only once all of this one is on disk.
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            for name, contents in files.items():
                Path(staging, name).write_bytes(contents)
            for name in files:
                shutil.move(Path(staging, name), folder / name)
    except OSError as error:
        raise Error(f"cannot write {folder}: {error.strerror}") from None

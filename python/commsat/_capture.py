"""Writes a step as a job folder, from a live job or from one process."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from commsat._native import Error
from commsat._options import StrPath
from commsat._replication import partitions
from commsat._versions import warn_if_untested

if TYPE_CHECKING:
    from commsat._export import Exported

Arguments = Sequence[Any] | Callable[[], Sequence[Any]]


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


def _export(step: Callable[..., Any], args: Arguments) -> Exported:
    from commsat._export import export

    return export(step, args() if callable(args) else args)


def _play(step: Callable[..., Any], args: Arguments, rank: int, world_size: int) -> Exported:
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from commsat._export import forget_meshes

    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        return _export(step, args)
    finally:
        dist.destroy_process_group()
        forget_meshes()


def _capture_live(step: Callable[..., Any], args: Arguments, folder: Path) -> None:
    """Every rank hears of any rank's failure, so that none is left waiting."""
    import torch.distributed as dist

    own: Exported | str
    try:
        own = _export(step, args)
    except Exception as error:
        own = f"{type(error).__name__}: {error}"
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.gather_object(own, gathered if dist.get_rank() == 0 else None)
    failures = [
        f"rank {r} cannot be traced: {x}" for r, x in enumerate(gathered) if isinstance(x, str)
    ]
    if dist.get_rank() == 0 and not failures:
        try:
            _write(folder, len(gathered), dict(enumerate(gathered)))
        except Error as error:
            failures.append(str(error))
    outcome = [failures]
    dist.broadcast_object_list(outcome)
    if outcome[0]:
        raise Error(outcome[0][0])


def _write(folder: Path, world_size: int, exported: dict[int, Exported]) -> None:
    groups: dict[str, list[int]] = {}
    for name, members in (group for each in exported.values() for group in each.groups.items()):
        if groups.setdefault(name, members) != members:
            raise Error(f"group '{name}' is {groups[name]} on one rank and {members} on another")
    graphs = {rank: f"rank{rank}.pt2" for rank in exported}
    replicated = partitions({rank: each.replicas for rank, each in exported.items()})
    job = {"world_size": world_size, "graphs": graphs, "groups": groups, "replicated": replicated}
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

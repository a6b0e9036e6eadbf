"""Export one Muon step, sharded by rows, as a job folder. Needs torch, but no GPU and no launcher.

python export.py [FOLDER]
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as fc
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

RANKS, ROWS, COLUMNS = 4, 65536, 64


def orthogonalize(x: Tensor) -> Tensor:
    """Five Newton-Schulz steps on a wide matrix."""
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


class MuonStep(torch.nn.Module):
    """Gathers the rows, orthogonalizes all of them on every rank, and keeps this rank's."""

    def forward(self, weight: Tensor, grad: Tensor, momentum: Tensor) -> tuple[Tensor, Tensor]:
        momentum = momentum.lerp(grad, 0.05)
        shard = grad.lerp(momentum, 0.95).bfloat16()
        whole = fc.all_gather_single(shard, 0, dist.distributed_c10d._get_default_group())
        update = orthogonalize(whole.T).T.chunk(RANKS)[dist.get_rank()]
        return 0.998 * weight - 0.02 * (ROWS / COLUMNS) ** 0.5 * update.float(), momentum


def export(rank: int, path: Path) -> None:
    dist.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
    shards = tuple(torch.empty(ROWS // RANKS, COLUMNS) for _ in range(3))
    exported = torch.export.export(MuonStep(), shards)
    dist.destroy_process_group()
    # The archive needs neither the example tensors nor the paths of the machine that made it.
    exported.example_inputs = None
    for node in exported.graph.nodes:
        node.meta.pop("from_node", None)
        if trace := node.meta.get("stack_trace"):
            node.meta["stack_trace"] = trace.replace(__file__, Path(__file__).name)
    torch.export.save(exported, path)


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    folder.mkdir(parents=True, exist_ok=True)
    graphs = {str(rank): f"rank{rank}.pt2" for rank in range(RANKS)}
    for rank, name in enumerate(graphs.values()):
        export(rank, folder / name)
    job = {"world_size": RANKS, "graphs": graphs, "groups": {"0": list(range(RANKS))}}
    (folder / "job.json").write_text(json.dumps(job) + "\n")

"""Train the Muon example three times, and plot how far commsat's losses are from Inductor's.

    python benches/loss_curves.py docs/loss.svg

Eager PyTorch and Inductor round differently too, so their distance is the noise to compare with.
Needs matplotlib.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib import pyplot

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "torchrun" / "muon.py"
COLORS = {"inductor": "#555555", "eager": "#0072b2", "commsat": "#d55e00"}


def train(backend: str) -> list[float]:
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "losses.json")
        arguments = [str(EXAMPLE), f"--backend={backend}", f"--losses={path}"]
        subprocess.run([sys.executable, "-m", *launcher, *arguments], check=True)
        return list(json.loads(path.read_text()))


def main() -> None:
    (output,) = sys.argv[1:] or sys.exit(__doc__)
    losses = {backend: train(backend) for backend in COLORS}
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (curves, gaps) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    curves.plot(losses["inductor"], color=COLORS["inductor"], linewidth=2.5, label="inductor")
    curves.plot(losses["commsat"], color=COLORS["commsat"], linewidth=1, label="commsat")
    for backend in ("eager", "commsat"):
        gap = [abs(a - b) for a, b in zip(losses[backend], losses["inductor"], strict=True)]
        gaps.plot(gap, color=COLORS[backend], linewidth=1, label=backend)
        print(f"{backend}: at most {max(gap):.1e} from Inductor's loss")
    curves.set(xlabel="step", ylabel="loss")
    gaps.set(xlabel="step", ylabel="distance from Inductor's loss")
    curves.legend()
    gaps.legend()
    figure.savefig(output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

"""Time `commsat optimize` as a whole process, reading included.

python benches/measure.py BINARY JOB ...
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUNS = 5


def run(binary: str, job: Path) -> tuple[float, float]:
    """Milliseconds of wall time, and the peak resident MB."""
    with tempfile.TemporaryDirectory() as folder:
        command = [binary, "optimize", str(job), "-o", str(Path(folder) / "plan.graph")]
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        milliseconds = (time.perf_counter() - start) * 1e3
    if status:
        sys.exit(f"optimize failed on {job}")
    return milliseconds, usage.ru_maxrss / 1e3


def measure(binary: str, job: Path) -> str:
    """The median time and the greatest memory."""
    times, sizes = zip(*(run(binary, job) for _ in range(RUNS)), strict=True)
    return f"{statistics.median(times):.0f} ms, {max(sizes):.0f} MB"


if __name__ == "__main__":
    program, *jobs = sys.argv[1:] or sys.exit(__doc__)
    for name in jobs:
        print(f"{name}: {measure(program, Path(name))}")

"""Measure the cost model against nccl-tests output: `collective_accuracy.py COMMSAT FOLDER`.

Each `.txt` file in FOLDER holds one run, and its name holds the collective and starts with the GPU,
as in `h100_1x8_all_reduce.txt`. Errors are medians of |predicted / measured - 1|, out of place.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

KIND = re.compile("all_reduce|all_gather|reduce_scatter|alltoall|broadcast")
TAG = re.compile(r"\[\d+,\d+\]<stdout>:")
ROW = re.compile(r"\s*(\d+)\s+\d+\s+[a-z]\w+\s+[a-z]+\s+-?\d+\s+([\d.]+)\s")
HOST = re.compile(r"Rank\s+\d+ .* on\s+(\S+)")


@dataclass
class Row:
    line: str
    size: int
    time_us: float


@dataclass
class Table:
    commsat: Path
    kind: str
    rank_lines: list[str]
    nodes: int
    rows: list[Row]

    @classmethod
    def read(cls, commsat: Path, path: Path) -> Table:
        lines = TAG.sub(" ", path.read_text()).splitlines()
        hosts = [(line, found[1]) for line in lines if (found := HOST.search(line))]
        rows = [Row(line, int(m[1]), float(m[2])) for line in lines if (m := ROW.match(line))]
        return cls(
            commsat,
            KIND.findall(path.name)[0],
            [line for line, _ in hosts],
            len({host for _, host in hosts}),
            [row for row in rows if row.size],
        )

    def run(self, *arguments: object) -> str:
        return subprocess.check_output([self.commsat, *map(str, arguments)], text=True)

    def error(self, cluster: str | Path, rows: list[Row]) -> float:
        group = ("--ranks", len(self.rank_lines), "--nodes", self.nodes, "--cluster", cluster)
        said = [self.run("cost", self.kind, "--bytes", row.size, "--json", *group) for row in rows]
        times = [float(json.loads(text)["time_us"]) for text in said]
        return statistics.median(
            abs(t / row.time_us - 1) for t, row in zip(times, rows, strict=True)
        )

    def calibrated_error(self, first: int) -> float:
        """Calibrate on every other row from `first` on, and test on the rest."""
        with tempfile.TemporaryDirectory() as folder:
            half, cluster = Path(folder, "half.txt"), Path(folder, "cluster.toml")
            half.write_text("\n".join(self.rank_lines + [row.line for row in self.rows[first::2]]))
            self.run("calibrate", half, "--kind", self.kind, "-o", cluster)
            return self.error(cluster, self.rows[1 - first :: 2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commsat", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    print("| table | preset | calibrated on odd rows | on even rows |\n| --- | --: | --: | --: |")
    for path in sorted(arguments.folder.glob("*.txt")):
        table = Table.read(arguments.commsat, path)
        preset = table.error(path.name.split("_")[0] + "-sxm", table.rows)
        errors = [preset, table.calibrated_error(0), table.calibrated_error(1)]
        print(f"| {path.stem} | " + " | ".join(f"{error:.1%}" for error in errors) + " |")


if __name__ == "__main__":
    main()

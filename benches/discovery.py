"""Takes a rule that a job needs away, and sees whether `rules discover` restores the job's gain.

    python benches/discovery.py BINARY JOB... [--every-rule]

A rule is needed if the plan sends more bytes without it, or as many in more launches. Each job
loses the rule that it needs most, or with `--every-rule` each needed rule in turn.
"""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import tempfile
from pathlib import Path
from typing import Any


def run(binary: Path, *arguments: object) -> None:
    command = [str(word) for word in (binary, *arguments, "--objective", "bytes")]
    subprocess.run(command, check=True, capture_output=True)


def report(binary: Path, job: Path, folder: Path, *options: object) -> Any:
    run(binary, "optimize", job, "--report", folder / "report.json", *options)
    return json.loads((folder / "report.json").read_text())


def traffic(report: Any) -> tuple[int, int]:
    return report["after"]["wire_bytes"], sum(report["after"]["collectives"].values())


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def rows(binary: Path, job: Path, folder: Path, every_rule: bool) -> list[tuple[bool, str]]:
    full, pack, found = report(binary, job, folder), folder / "found.rules", []
    lost = {rule: traffic(report(binary, job, folder, "--without", rule)) for rule in full["rules"]}
    needed = [rule for rule in sorted(lost) if lost[rule] > traffic(full)]
    needed.sort(key=lost.__getitem__, reverse=True)
    for rule in needed if every_rule else needed[:1]:
        start = cpu_seconds()
        run(binary, "rules", "discover", job, "--without", rule, "-o", pack)
        seconds = cpu_seconds() - start
        got = traffic(report(binary, job, folder, "--without", rule, "--rules", pack))
        cells = [job, rule, traffic(full), lost[rule], got, f"{seconds:.1f}"]
        found.append((got <= traffic(full), " | ".join(map(str, cells))))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("jobs", type=Path, nargs="+")
    parser.add_argument("--every-rule", action="store_true")
    arguments, restored = parser.parse_args(), []
    print("job | rule | (bytes, launches) with it | without it | after discovery | CPU seconds")
    for job in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder:
            for is_restored, row in rows(arguments.binary, job, Path(folder), arguments.every_rule):
                restored.append(is_restored)
                print(row, flush=True)
    print(f"restored {sum(restored)} of {len(restored)}")


if __name__ == "__main__":
    main()

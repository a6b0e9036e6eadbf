"""The command on the terminal that `srun --pty` gives its first task."""

import os
import subprocess
import sys

import pytest

STEP = "PROCID=0 LOCALID=0 STEP_NUM_TASKS=2 STEP_TASKS_PER_NODE=2 PTY_PORT=7"


# A shell with job control starts commands as an interactive one does. One without runs a script.
@pytest.mark.parametrize("shell, files", [("-mc", 2), ("-c", 0)])
def test_only_a_typed_command_runs_all_ranks(tmp_path, shell, files):
    (tmp_path / "job.graph").write_text("commsat graph 1\nworld 2\noutput iota(size=2)")
    command = '"$0" -m commsat run job.graph --inputs in --outputs out --timeout 1; exit $?'
    slurm = dict(f"SLURM_{pair}".split("=") for pair in STEP.split())
    on_terminal = "import pty, sys; pty.spawn(sys.argv[1:])"
    printed = subprocess.check_output(
        [sys.executable, "-c", on_terminal, "bash", shell, command, sys.executable],
        cwd=tmp_path,
        env=os.environ | slurm,
        stdin=subprocess.DEVNULL,
        text=True,
    )
    assert len(list(tmp_path.glob("out/*"))) == files, printed
    assert ("rank 1 never joined" in printed) == (files == 0)

"""The environment of the tests, and of the processes that they start."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

CACHE = tempfile.TemporaryDirectory()
os.environ["COMMSAT_CACHE"] = CACHE.name
# Calibration would make the plans depend on how busy the machine is.
os.environ["COMMSAT_CLUSTER"] = "h100-sxm"

# The gloo ranks are forked, and so cannot start CUDA.
VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def gpu(monkeypatch):
    """Shows the GPUs again to the processes that the test starts."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if VISIBLE is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE)
    probe = "import torch; exit(not torch.cuda.is_available())"
    if not shutil.which("nvidia-smi") or subprocess.run([sys.executable, "-c", probe]).returncode:
        give_up = pytest.fail if os.environ.get("COMMSAT_REQUIRE_GPU") else pytest.skip
        give_up("nothing was run on CUDA and NCCL: there is no GPU")

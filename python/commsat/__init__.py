"""Rewrites the collectives of multi-GPU PyTorch programs by checked rules.

`torch.compile(step, backend="commsat")` needs no import. Only the functions that handle tensors
load PyTorch.
"""

from commsat._calibrate import calibrate
from commsat._capture import capture
from commsat._check_operator import check_operator
from commsat._fsdp import fully_shard
from commsat._native import VERSION, Error
from commsat._options import Options
from commsat._plan import Plan, load, optimize
from commsat._replication import replicated
from commsat._report import report

__version__ = VERSION
__all__ = [
    "Error",
    "Options",
    "Plan",
    "calibrate",
    "capture",
    "check_operator",
    "fully_shard",
    "load",
    "optimize",
    "replicated",
    "report",
]

del VERSION

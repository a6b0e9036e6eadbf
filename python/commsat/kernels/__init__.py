"""commsat's CUDA kernels as the operators `torch.ops.commsat.*`, which importing this defines.

They run on the current stream, take their memory from PyTorch, and replay in a CUDA graph.
"""

from . import _collective, _product  # noqa: F401
from ._device import run_on

__all__ = ["run_on"]

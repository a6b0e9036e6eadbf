"""The versions of PyTorch that commsat is tested with."""

import functools
import warnings

TESTED = ("2.11", "2.16")


@functools.cache
def warn_if_untested(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in TESTED:
        tested = " and ".join(TESTED)
        warnings.warn(f"commsat is tested with PyTorch {tested}, not {version}", stacklevel=2)

"""Lets TorchRec import on a host without NVIDIA's driver.

TorchRec depends on FBGEMM's CUDA wheel, which links to `libnvidia-ml.so.1`. Once a library of
that soname is loaded, the link is satisfied and FBGEMM's CPU operators work.
"""

import ctypes
import importlib.util
import sys
import warnings


def provide_nvml() -> None:
    """Load NVIDIA's library, or else our stand-in. `import torch` calls this by entry point."""
    if sys.platform != "linux":
        return
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        stand_in = importlib.util.find_spec(f"{__name__}._nvml")
        if stand_in is not None:
            ctypes.CDLL(stand_in.origin)
        else:
            warnings.warn(
                "tpurec was built without a C compiler, so TorchRec cannot load FBGEMM's CUDA "
                "wheel on this host. Install gcc, then reinstall tpurec.",
                stacklevel=2,
            )

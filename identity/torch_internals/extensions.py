"""What we need of `torch.utils.cpp_extension` that is not public."""

import os
from types import ModuleType

# Both `load` and `BuildExtension` write their ninja file with this.
WRITE_FILE = "_maybe_write"


def nvcc(module: ModuleType) -> str | None:
    """The nvcc that it would run; None if there is none, or it builds for ROCm."""
    if module.IS_HIP_EXTENSION or not module.CUDA_HOME:
        return None
    return os.path.join(module.CUDA_HOME, "bin", "nvcc")

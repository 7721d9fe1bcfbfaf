"""What we need of `torch.utils.cpp_extension` that is not public."""

import os
from types import ModuleType

# Both `load` and `BuildExtension` call this, and it reads PYTORCH_NVCC.
WRITE_NINJA_FILE = "_write_ninja_file"


def nvcc(module: ModuleType) -> str | None:
    """The nvcc that it would run; None if there is none, or it builds for ROCm."""
    if module.IS_HIP_EXTENSION or not module.CUDA_HOME:
        return None
    return os.path.join(module.CUDA_HOME, "bin", "nvcc")

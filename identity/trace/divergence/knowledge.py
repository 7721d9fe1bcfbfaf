"""What is known of PyTorch's operations: what each depends on, and how to make it repeat."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from identity.trace.model import Operation, Role, Source

_MATMUL = r"mm_?$|mv_?$|matmul|dot$|linear|linalg|attention|_rnn|_tem_"
_CONVOLUTION = r"conv|cudnn|batch_norm"
_FOR_CPU = re.compile("mkldnn|nnpack|cpu_|num_threads|flush_denormal|qengine")
# For a setting or a library with one of these words, the operations that it can change. Any other
# may change them all.
_APPLIES = {
    re.compile(words): re.compile(operations)
    for words, operations in {
        "attention": "attention",
        "rnn": "rnn|lstm|gru",
        "conv|nnpack": _CONVOLUTION,
        "cudnn": f"{_CONVOLUTION}|rnn|attention|ctc",
        "matmul|blas|reduction|accumulation|carveout": f"{_MATMUL}|conv",
        "mkldnn": f"{_MATMUL}|{_CONVOLUTION}|gelu",
        "linalg|solver|magma": "linalg|cholesky|svd|lu_|solve",
        "nccl": "c10d",
        "cufft": "fft",
        "cusparse": "sparse|mm",
        "curand|cupti|nvrtc|nvJitLink|cufile|nvshmem": "^$",
        "qengine": "quant",
        "fill_uninitialized|warn_only": "empty",
    }.items()
}
# These follow the manual of torch.use_deterministic_algorithms.
_HAS_DETERMINISTIC_VERSION = re.compile(
    r"aten\._?(convolution|(unsafe_)?index_(add|put|copy)|put|scatter|cumsum|replication_pad"
    r"|upsample_bilinear|embedding_dense|(scaled_dot_product_)?(flash|efficient)_attention)"
)
_HAS_NONE = re.compile(
    r"aten\._?(avg_pool3d|adaptive_\w+pool|fractional_max|max_unpool|upsample_|reflection_pad"
    r"|nll_loss2d|ctc_loss|histc|bincount|median|grid_sampler|index_reduce)"
)
_SWITCH = "torch.use_deterministic_algorithms(True)"
_OF_KERNELS = {"device", "driver", "library", "framework", "host", "variable", "compiler"}


class Difference(NamedTuple):
    """One that the runs' reports show, and that can change results."""

    area: str
    subject: str


def is_on_cpu(operation: Operation) -> bool:
    kernels = operation.kernels or ()
    return operation.name.startswith("cpp_") or any(each.startswith("CPU") for each in kernels)


def applies(name: str, operation: str | None, on_cpu: bool) -> bool:
    """Whether a setting or a library can change an operation, or with None any operation."""
    if _FOR_CPU.search(name):
        if not on_cpu:
            return False
    elif on_cpu and re.search(
        "cudnn|^(conv|rnn|matmul)_precision|blas_|^(fp|bf)16|carveout|libcu", name
    ):
        return False
    if operation is None or not operation.startswith(("aten.", "c10d", "_c10d", "triton_", "cpp_")):
        return True
    limit = next((ops for words, ops in _APPLIES.items() if words.search(name)), None)
    return not limit or bool(limit.search(operation))


def settings_of(operation: Operation) -> dict[str, str]:
    has_float32 = any(
        "float32" in each.form or "complex64" in each.form for each in operation.having(Role.READ)
    )
    return {
        name: value
        for name, value in operation.settings.items()
        if applies(name, operation.name, is_on_cpu(operation))
        and (has_float32 or not re.search("(matmul|conv|rnn)_precision", name))
    }


def behind_kernels(differences: Iterable[Difference], operation: Operation | None) -> Iterator[str]:
    """The names of those that may have put another kernel in this one's place."""
    name, on_cpu = (operation.name, is_on_cpu(operation)) if operation else (None, False)
    for area, subject in differences:
        if area == "host" and operation and not on_cpu:
            continue
        if area in _OF_KERNELS and (area != "library" or applies(subject, name, on_cpu)):
            yield (
                f"the {area}"
                if area in ("device", "driver")
                else subject.partition(" ")[0].partition(".so")[0]
                if area != "host"
                else "the CPU"
            )


def how_to_repeat(operation: Operation) -> str:
    if operation.source == Source.COLLECTIVE:
        return "Fix the order of its sums, as with NCCL_ALGO and NCCL_PROTO."
    if not (operation.name.startswith("aten.") or operation.name.startswith(("triton_", "cpp_"))):
        return "Look in it for atomics, a race, or a read of memory that was never initialised."
    if operation.settings.get("deterministic") == "True":
        return f"{_SWITCH} is set, and does not cover it: use another operation."
    if operation.source == Source.COMPILED:
        return f"{_SWITCH} has Inductor compile it without atomics."
    if _HAS_DETERMINISTIC_VERSION.match(operation.name):
        return f"{_SWITCH} has a deterministic version."
    if _HAS_NONE.match(operation.name):
        return "PyTorch has no deterministic version of it: use another operation, or the CPU."
    return f"Try {_SWITCH}."

"""What is known of PyTorch's operations: what each depends on, and how to make it repeat."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from identity.trace.divergence.result import brief
from identity.trace.model import Operation, Role, Source

_MATMUL = r"mm_?$|mv_?$|matmul|dot$|linear|linalg|attention|_rnn|_tem_"
_CONVOLUTION = r"conv|cudnn|batch_norm"
_FOR_CPU = re.compile("mkldnn|nnpack|cpu_|num_threads|flush_denormal|qengine")
_FOR_GPU = re.compile("cudnn|^(conv|rnn|matmul)_precision|blas_|^(fp|bf)16|carveout|libcu")
_FOR_FLOAT32 = re.compile("(matmul|conv|rnn)_precision")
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


class Difference(NamedTuple):
    """A difference between the runs' reports that can change results."""

    area: str
    subject: str


def is_on_cpu(operation: Operation) -> bool:
    kernels = operation.kernels or ()
    return operation.name.startswith("cpp_") or any(each.startswith("CPU") for each in kernels)


def is_pytorchs(operation: str) -> bool:
    """An operation that is not PyTorch's own may depend on any setting or library."""
    return operation.startswith(("aten.", "c10d", "_c10d", "triton_", "cpp_"))


def applies(name: str, operation: str | None, on_cpu: bool) -> bool:
    """Whether a setting or a library can change an operation, or with None any operation."""
    if operation and not is_pytorchs(operation):
        return True
    if (_FOR_GPU if on_cpu else _FOR_CPU).search(name):
        return False
    limit = next((ops for words, ops in _APPLIES.items() if words.search(name)), None)
    return not (operation and limit) or bool(limit.search(operation))


def reads(operation: Operation, setting: str) -> bool:
    forms = (each.form for each in operation.having(Role.READ))
    if _FOR_FLOAT32.search(setting) and not any(
        f.startswith(("float32", "complex64")) for f in forms
    ):
        return False
    return applies(setting, operation.name, is_on_cpu(operation))


def behind_kernels(differences: Iterable[Difference], operation: Operation | None) -> Iterator[str]:
    """The names of the differences that may have given this operation another kernel."""
    name, on_cpu = (operation.name, is_on_cpu(operation)) if operation else (None, False)
    for area, subject in differences:
        first = subject.partition(" ")[0]
        if area == "library" and applies(subject, name, on_cpu):
            yield first.partition(".so")[0]
        elif area == "framework" and name and is_pytorchs(name):
            yield from {first} & {"torch", "triton"}
        elif area in ("framework", "variable", "compiler"):
            yield first
        elif area == "choice":
            yield from tunings([Difference(area, subject)], operation)
        elif area in ("device", "driver") and not on_cpu:
            yield f"the {area}"
        elif area == "host" and first == "cpu" and (on_cpu or not operation):
            yield "the CPU"


def tunings(differences: Iterable[Difference], operation: Operation | None) -> Iterator[str]:
    """The tuning choices that differ, and that can have changed this operation."""
    for name in (d.subject.rpartition(") ")[2] for d in differences if d.area == "choice"):
        # A name of two words, such as "mm padding", is that of a choice that shapes a whole graph.
        if (
            operation is None
            or operation.name == name
            or (" " in name and operation.source == Source.COMPILED)
            or (" " in name and re.search(f"{_MATMUL}|{_CONVOLUTION}", operation.name))
        ):
            yield f"the tuning of {brief(name)}"


def how_to_repeat(operation: Operation) -> str:
    if not is_pytorchs(operation.name):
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

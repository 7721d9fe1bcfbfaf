"""The variables that enter a report, and the form in which they do.

Whole families are taken by prefix, since any list of names falls behind. No secret may enter: what
is named like one is left out, and a value that we do not know is given only as a digest.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase

from identity.errors import InputError, warn
from identity.files import FileHashes

# The values of these are known to be no secrets. A report of version 1 holds no others.
AFFECT_RESULTS = frozenset(
    """
    NVIDIA_TF32_OVERRIDE CUDA_FORCE_PTX_JIT CUDA_DISABLE_PTX_JIT CUDA_FORCE_JIT CUDA_DISABLE_JIT
    CUDA_LAUNCH_BLOCKING CUDA_DEVICE_MAX_CONNECTIONS CUDA_MPS_ACTIVE_THREAD_PERCENTAGE
    CUBLAS_WORKSPACE_CONFIG CUBLASLT_WORKSPACE_SIZE CUBLAS_EMULATE_SINGLE_PRECISION
    CUBLAS_EMULATE_DOUBLE_PRECISION CUBLAS_EMULATION_STRATEGY CUDNN_CONV_WSCAP_DBG
    NCCL_ALGO NCCL_PROTO NCCL_NVLS_ENABLE NCCL_COLLNET_ENABLE NCCL_MIN_NCHANNELS
    NCCL_MAX_NCHANNELS NCCL_NTHREADS NCCL_BUFFSIZE NCCL_P2P_DISABLE NCCL_SHM_DISABLE
    NCCL_IB_DISABLE NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS
    TORCH_ALLOW_TF32_CUBLAS_OVERRIDE TORCH_BLAS_PREFER_CUBLASLT TORCH_LINALG_PREFER_CUSOLVER
    TORCH_CUDNN_V8_API_DISABLED TORCH_CUDNN_USE_HEURISTIC_MODE_B TORCH_CUDA_ARCH_LIST
    DISABLE_ADDMM_CUDA_LT PYTORCH_TUNABLEOP_ENABLED PYTORCH_TUNABLEOP_TUNING
    PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF TORCHDYNAMO_DISABLE TORCH_COMPILE_DISABLE
    TORCHINDUCTOR_MAX_AUTOTUNE TORCHINDUCTOR_MAX_AUTOTUNE_GEMM TORCHINDUCTOR_DETERMINISTIC
    TORCHINDUCTOR_MAX_AUTOTUNE_POINTWISE TORCHINDUCTOR_COORDINATE_DESCENT_TUNING
    TORCHINDUCTOR_EMULATE_PRECISION_CASTS TRITON_F32_DEFAULT TRITON_DEFAULT_FP_FUSION
    TRITON_INTERPRET CUPY_TF32 CUPY_ACCELERATORS CUPY_SEED JAX_ENABLE_X64
    JAX_DEFAULT_MATMUL_PRECISION XLA_FLAGS TF_DETERMINISTIC_OPS TF_CUDNN_DETERMINISTIC
    NVTE_ALLOW_NONDETERMINISTIC_ALGO NVTE_FLASH_ATTN NVTE_FUSED_ATTN VLLM_ATTENTION_BACKEND
    VLLM_BATCH_INVARIANT PYTHONHASHSEED OMP_NUM_THREADS MKL_NUM_THREADS
    """.split()  # noqa: SIM905
)

# The values of these are known to be no secrets either.
_SHOWN = AFFECT_RESULTS | frozenset(
    """
    ATEN_CPU_CAPABILITY MKL_CBWR MKL_ENABLE_INSTRUCTIONS ONEDNN_MAX_CPU_ISA DNNL_MAX_CPU_ISA
    ONEDNN_DEFAULT_FPMATH_MODE OPENBLAS_CORETYPE OPENBLAS_NUM_THREADS NPY_DISABLE_CPU_FEATURES
    NCCL_NET NCCL_P2P_LEVEL NCCL_NET_GDR_LEVEL NCCL_MIN_CTAS NCCL_MAX_CTAS PTXAS_OPTIONS
    CUBLAS_WORKSPACE_SIZE JAX_PLATFORMS JAX_DEFAULT_PRNG_IMPL
    """.split()  # noqa: SIM905
)

SELECT_DEVICES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")

# These variables select files whose content is in the report, so they only help to explain it.
PLACEMENT = frozenset(SELECT_DEVICES) | frozenset(
    """
    LD_LIBRARY_PATH LD_PRELOAD CUDA_HOME CUDA_PATH CUDA_TOOLKIT_PATH CUDA_MODULE_LOADING
    NVCC_CCBIN TRITON_PTXAS_PATH IDENTITY_NVRTC IDENTITY_NVCC IDENTITY_TILEIRAS
    IDENTITY_NO_COMPILER
    """.split()  # noqa: SIM905
)


def _any_of(patterns: str) -> "re.Pattern[str]":
    return re.compile("|".join(patterns.split()))


_FAMILIES = _any_of(
    r"""
    (CUDA|NVIDIA|NVCC|NVRTC|PTXAS|NCCL|NVSHMEM|NVTE|CUTLASS|CUTE)_
    (CUPY|NUMBA|FLASHINFER|FLASH_ATTENTION)_
    CU(BLAS|DNN|FFT|RAND|SOLVER|SPARSE|TENSOR)
    TRITON_ DISABLE_(PTXAS_OPT|LLVM_OPT|MMA_V|FAST_REDUCTION|ADDMM_)
    (PYTORCH|TORCH|TORCHDYNAMO|TORCHINDUCTOR|AOT_INDUCTOR|INDUCTOR|ATEN)_
    (XLA|JAX|TF)_
    (MKL|MKLDNN|ONEDNN|DNNL|OPENBLAS|GOTO|BLIS|FBGEMM|NPY|OMP|KMP|GOMP)_
    """
)
_SECRET = _any_of(
    r"""
    (TOKEN|KEYS?|AUTH|AUTHORIZATION|PASS|PWD|COOKIE|CERT|SIGNATURE|DSN)(_|$)
    SECRET PASSW PASSPHRASE CRED PRIVATE
    """
)
# These are known to be harmless, or to differ in every job. In order: where things are, and the
# labels of an image; addresses and ranks; logs and profiles; what only watches, caches or places.
_HARMLESS = _any_of(
    r"""
    _(DIR|DIRECTORY|HOME|ROOT|PATH|PREFIX|BUILD_ID|BUILD_NUMBER)$ ^[A-Z]+(_[A-Z]+)?_VERSION$
    ^NVIDIA_(VISIBLE_DEVICES|DRIVER_CAPABILITIES|REQUIRE_|PRODUCT_|BUILD_|CTK_|CUDA_END_OF_LIFE)

    _(ADDR|ADDRESS|HOST|HOSTID|PORT|URL|RANK|UUID|PID|SERVICE)(_|$) _(COMM|JOB|RUN|PROCESS)_ID$
    _IFNAME$ _HCA _GID_INDEX$ _VISIBLE_DEVICES$ ^TF_(CONFIG$|VAR_|WORKSPACE$|CLI_|BUILD$)
    ^JAX_(COORDINATOR_|LOCAL_DEVICE_IDS) ^NCCL_(RAS|OOB|SOCKET)_ ^CUDA_MPS_(PIPE|LOG)_

    _(LOG|LOGS|LOGGING|VLOG|VERBOSE|TRACE|PROFILER|WARNINGS|DUMP|COREDUMP|PROGRESS)(_|$)
    _LOG(INFO|DEST|LEVEL|ERR|WARN)
    NCCL_DEBUG ^TORCH_(DISTRIBUTED_DEBUG|SHOW_|DISABLE_ADDR2LINE|FR_|SYMBOLIZE_) ^TRITON_PRINT_
    ^JAX_TRACEBACK_ ^(OMP_DISPLAY_|KMP_SETTINGS)

    _TIMEOUT NCCL_(ASYNC_ERROR|BLOCKING_WAIT|DESYNC|ENABLE_MONITORING|ENABLE_TIMING) ^PYTORCH_NVML_
    ^CUDA_CACHE_ ^CUPY_CACHE_ ^JAX_(ENABLE_COMPILATION|COMPILATION|PERSISTENT)_CACHE
    ^TORCHINDUCTOR_(COMPILE_THREADS|WORKER_START|(FX_GRAPH|AUTOGRAD)(_REMOTE)?_CACHE)
    ^XLA_(PYTHON_)?CLIENT_ ^TF_FORCE_GPU_ALLOW_GROWTH _AFFINITY$ ^OMP_(PLACES|PROC_BIND|WAIT_POLICY)
    ^KMP_(BLOCKTIME|DUPLICATE_LIB_OK|INIT_AT_FORK) ^OPENBLAS_MAIN_FREE
    """
)
_SWITCHES = frozenset(["", "0", "1", "true", "false", "on", "off", "yes", "no"])
_LARGEST_FILE = 64 << 20

_hashes = FileHashes()


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name.upper()))


def is_recorded(name: str, patterns: Sequence[str] = ()) -> bool:
    """`patterns` are a site's own. The last that matches decides, and one with a ! leaves out."""
    if is_secret(name) or name in PLACEMENT:
        return False
    for pattern in reversed(patterns):
        if fnmatchcase(name, pattern.removeprefix("!")):
            return not pattern.startswith("!")
    return name in AFFECT_RESULTS or bool(_FAMILIES.match(name) and not _HARMLESS.search(name))


def as_recorded(name: str, value: str, root: str = "") -> str:
    """A value that names a file, such as NCCL's topology, stands for that file's content."""
    if name in _SHOWN or name in PLACEMENT or value.lower() in _SWITCHES:
        return value
    with contextlib.suppress(OSError, ValueError):
        path = root + value
        if os.path.isabs(value) and os.path.isfile(path) and os.path.getsize(path) < _LARGEST_FILE:
            return f"file:{_hashes.sha256(path)}"
    return f"sha256:{hashlib.sha256(os.fsencode(value)).hexdigest()}"


def recorded(
    variables: Mapping[str, str], patterns: Sequence[str] = (), root: str = ""
) -> dict[str, str]:
    """`root` leads to the "/" of the process that has these variables."""
    chosen = pick(variables, lambda name: is_recorded(name, patterns))
    return {name: as_recorded(name, value, root) for name, value in chosen.items()}


def placement(variables: Mapping[str, str]) -> dict[str, str]:
    return pick(variables, PLACEMENT.__contains__)


def pick(variables: Mapping[str, str], wanted: Callable[[str], bool]) -> dict[str, str]:
    return {name: variables[name] for name in sorted(filter(wanted, variables))}


def site_patterns() -> tuple[str, ...]:
    """Those of the project's rules. Rules that cannot be read must not stop a program."""
    from identity.policies import rules

    try:
        return rules.find().variables
    except (InputError, OSError) as error:
        warn(f"the variables that the rules add are not recorded: {error}", once=str(error))
        return ()

import pytest

from identity.audit.collect import environment

RECORDED = """
    CUDA_FORCE_PTX_JIT CUBLAS_NEW_MODE CUBLASLT_HEURISTICS_CACHE_CAPACITY CUDNN_ERRATA_JSON_FILE
    NCCL_NET NCCL_TOPO_FILE TRITON_FORCE_DISABLE_FP_FUSION PTXAS_OPTIONS DISABLE_PTXAS_OPT
    TORCH_CUDNN_SDPA_DEPRIORITIZED PYTORCH_TUNABLEOP_ENABLED TORCHINDUCTOR_FREEZING NVTE_FP8_DPA_BWD
    XLA_FLAGS JAX_THREEFRY_PARTITIONABLE MKL_CBWR ONEDNN_MAX_CPU_ISA OPENBLAS_CORETYPE
    ATEN_CPU_CAPABILITY TRITON_OVERRIDE_ARCH
"""
LEFT_OUT = """
    HF_TOKEN NCCL_AUTH_TOKEN CUDA_KEY NVIDIA_API_KEY TRITON_PASSWORD TORCH_DB_CREDENTIALS PATH
    TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR TORCH_HOME NCCL_DEBUG NCCL_DEBUG_FILE NCCL_COMM_ID
    NCCL_SOCKET_IFNAME NCCL_IB_HCA NCCL_HOSTID TORCHELASTIC_RUN_ID TORCH_LOGS TF_CPP_MIN_LOG_LEVEL
    NVIDIA_VISIBLE_DEVICES CUDA_VERSION CUDA_CACHE_PATH TORCH_NCCL_ASYNC_ERROR_HANDLING
"""


def test_families_are_recorded_less_what_is_secret_harmless_or_differs_in_every_job():
    variables = dict.fromkeys((RECORDED + LEFT_OUT).split(), "1")
    assert environment.recorded(variables).keys() == {*RECORDED.split()}


def test_all_that_the_first_release_recorded_is_still_recorded_as_it_is():
    variables = dict.fromkeys(environment.AFFECT_RESULTS, "some value")
    assert environment.recorded(variables) == variables


@pytest.mark.parametrize("value", ["hunter2", "https://user:hunter2@host", "/hunter2", "\udcff"])
def test_an_unknown_value_is_only_a_digest(value):
    assert environment.as_recorded("NCCL_NEW", value).startswith("sha256:")


def test_a_variable_that_names_a_file_stands_for_its_content(tmp_path):
    def recorded(name, text):
        (tmp_path / name).write_text(text)
        return environment.as_recorded("NCCL_TOPO_FILE", str(tmp_path / name))

    assert recorded("alice", "ring") == recorded("bob", "ring") != recorded("alice", "a tree")


def test_no_pattern_lets_a_secret_in():
    assert environment.recorded({"A": "1", "A_TOKEN": "1"}, ["*"]) == {"A": "1"}

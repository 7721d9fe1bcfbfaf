"""PyTorch's policy has every setting that matters, and reading it changes nothing."""

import json
import re
from contextlib import ExitStack

import attrs
import pytest

from identity import torch_internals
from identity.policies import declared, frameworks, numerics
from identity.policies.numerics import TorchNumerics
from identity.records import digest, to_json
from tests.support import finish, start

torch = pytest.importorskip("torch")
attention = pytest.importorskip("torch.nn.attention")

C, Backend = torch._C, attention.SDPBackend
FIRST_ORDER, CUDNN_FIRST = [1, 2, 0, 3, 4], [3, 1, 2, 0, 4]

# Each reason is followed by the setters that need no record because of it.
HARMLESS = {
    "It belongs to one thread or one block of the program, and so is part of its code": r"""
        set_autocast_\w+ _set_(fwd_)?grad_enabled _set_dispatch_mode _set_torch_function_state
        _set_skip_next_torch_function _dispatch_tls_set_\w+ _set_meta_in_tls_dispatch_include
        _set_multithreading_enabled _set_view_replay_enabled _set_graph_exec_group
        _set_only_lift_cpu_tensors _set_dtensor_allow_implicit_replication
        _set_grad_layout_enforcement_enabled _set_override_stale_capture_stream
        _(cuda|accelerator)_set(Device|DeviceIndex|Stream) _accelerator_hooks_set_current_device
    """,
    "It changes one tensor": r"""
        _set_(conj|neg|tensor_metadata|real_tensor) _set_fake_\w+ _set_storage_\w+_error_msg
        _set_\w+_on_mutable_data_ptr
    """,
    "It changes only checks, warnings, logs or names": r"""
        set_anomaly_enabled set_vital _set_warnAlways _set_backcompat_\w+ _set_thread_name
        _set_autograd_fallback_mode _set_check_sparse_tensor_invariants _logging_set_logger
        _set_print_stack_traces_on_fatal_signal _set_warn_on_accumulate_grad_stream_mismatch
        _cuda_set_sync_debug_mode _dispatch_set_report_error_callback _cuda_record_untuned_enable
    """,
    "It changes where memory comes from or when work runs": r"""
        _accelerator_setAllocatorSettings _cuda_cudaCachingAllocator_enable set_num_interop_threads
        _cuda_set(CheckpointPoolState|MemoryFraction|MemoryMetadata) _set_cached_tensors_enabled
        _set_default_mobile_cpu_allocator _cudnn_set_conv_benchmark_empty_cache _set_worker_\w+
    """,
    "It acts only under TunableOp, whose choices come from timings, and which is recorded": r"""
        _cuda_tunableop_set_(filename|max_tuning_\w+|rotating_buffer_size)
        _cuda_tunableop_set_(numerical_check_tolerances|cublaslt_requested_algo_count)
        _cuda_tunableop_wildcard_fallback_enable
    """,
    "It is for hardware other than NVIDIA's": r"""
        _(mps|mtia)_\w+ _set_miopen_immediate _set_rocm_fa_preferred_backend
        _set_onednn_allow_tf32 _set_sdp_use_overrideable
    """,
    "It is TorchScript's, which this product does not cover": r"""
        _jit_\w+ _tracer_set_\w+ _debug_set_\w+_inlining _set_(tracing_state|value_trace)
        _set_graph_executor_optimize _set_should_use_format_with_string_table
    """,
    "PyTorch keeps it for its own start and its own tests": r"""
        _set_generator_metaclass _set_native_aot_unconditional_masked
    """,
}


def unaccounted():
    """A setting is something that can be set, so the setters are listed and not the getters."""
    settings = {**numerics.changeable(), **frameworks.of_torch(torch)}
    recorded = {setter for setting in settings.values() for setter in setting.setters}
    harmless = re.compile("|".join(" ".join(HARMLESS.values()).split()))
    setters = {name for name in dir(C) if re.search(r"(^|_)set(_|[A-Z])|_enable$", name)}
    return sorted(name for name in setters - recorded if not harmless.fullmatch(name))


@pytest.fixture(autouse=True)
def found_afresh():
    """Tests here change what PyTorch seems to have."""
    order = C._get_sdp_priority_order()
    for cached in numerics._getters, torch_internals.setting:
        cached.cache_clear()
    yield
    for cached in numerics._getters, torch_internals.setting:
        cached.cache_clear()
    C._set_sdp_priority_order(order)


def test_every_setting_of_this_pytorch_is_recorded_or_known_to_be_harmless():
    assert unaccounted() == []
    assert numerics.problem() is None


def test_a_new_setting_is_noticed(monkeypatch):
    monkeypatch.setattr(C, "_set_cublas_allow_fp4", print, raising=False)
    assert unaccounted() == ["_set_cublas_allow_fp4"]


def test_a_default_policy_has_none_of_the_added_fields():
    code = """
        import json, torch
        from identity.policies import live
        print(json.dumps(list(live()[-1].fields)))
    """
    assert json.loads(finish(start(code)))[-2:] == ["cublas_workspace", "revision"]


def test_the_digest_of_a_stored_policy_is_what_it_was():
    fields = "ieee", "tf32", "tf32", (True, True), (True, True), False, False, True, False, False
    stored = TorchNumerics(*fields, True, True, True, True, False, "Cublas", None)
    assert digest(stored) == "3a5ab65b103005803be2382182ef1ae7df5e00241454662aae36a1ee00aacb0e"


def changed_by(change, restore):
    """The fields that differ after `change`. The guard's readers must see that they do."""
    before, readers = TorchNumerics.current(), numerics.readers()
    seen = [read() for read in readers]
    change()
    try:
        during, noticed = TorchNumerics.current(), [read() for read in readers] != seen
    finally:
        restore()
    assert noticed
    assert digest(during) != digest(before) == digest(TorchNumerics.current())
    return dict(attrs.asdict(during).items() - attrs.asdict(before).items())


@pytest.mark.filterwarnings("ignore:.*experimental feature")
@pytest.mark.parametrize(
    ("setter", "value", "default", "field", "shown"),
    [
        ("_set_sdp_use_fa3", True, False, "flash_attention_3", True),
        ("_set_sdp_use_fa4", True, False, "flash_attention_4", True),
        ("_cuda_set_cudnn_benchmark_limit", 0, 10, "cudnn_benchmark_limit", 0),
        ("_set_sm_carveout_experimental", 8, None, "sm_carveout", 8),
        ("_set_cudnn_depthwise_kernel", "native", "auto", "cudnn_depthwise_kernel", "native"),
        ("_set_cublaslt_prefer_grouped_gemm", True, False, "cublaslt_grouped_gemm", True),
        ("_set_native_aot_enabled", False, True, "native_aot", False),
        pytest.param(
            "_set_linalg_preferred_backend",
            C._LinalgBackend.Cusolver,
            C._LinalgBackend.Default,
            "linalg_library",
            "Cusolver",
            marks=pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build"),
        ),
    ],
)
def test_each_added_setting_is_seen(setter, value, default, field, shown):
    if not (put := getattr(C, setter, None)):
        pytest.skip("this PyTorch has no such setting")
    assert changed_by(lambda: put(value), lambda: put(default)) == {field: shown}


def test_a_precision_that_is_neither_tf32_nor_ieee_is_seen():
    if torch.__version__ < (2, 15) or not torch.version.cuda:
        pytest.skip("needs a CUDA build of PyTorch 2.15")
    put = C._set_fp32_precision_setter
    found = changed_by(lambda: put("cuda", "matmul", "bfx9"), lambda: put("cuda", "matmul", "none"))
    assert found == {"matmul_precision": "bfx9"}


def test_another_implementation_of_flash_attention_is_seen():
    class Handle:
        def remove(self):
            pass

    attention.register_flash_attention_impl("mine", register_fn=Handle)
    found = changed_by(
        lambda: attention.activate_flash_attention_impl("mine"),
        attention.restore_flash_attention_impl,
    )
    assert found == {"flash_implementation": "mine"}


@pytest.mark.parametrize(
    ("backends", "priority"),
    [
        ([Backend.MATH], ()),
        ([Backend.CUDNN_ATTENTION, Backend.FLASH_ATTENTION], ()),
        ([Backend.FLASH_ATTENTION, Backend.CUDNN_ATTENTION], ("flash", "cudnn", "math")),
        ([Backend.MATH, Backend.EFFICIENT_ATTENTION], ("math", "mem_efficient")),
    ],
)
@pytest.mark.parametrize("own", [FIRST_ORDER, CUDNN_FIRST])
def test_the_priority_is_the_programs_whichever_order_pytorch_has_taken(own, backends, priority):
    before = TorchNumerics.current()
    C._set_sdp_priority_order(own)
    assert TorchNumerics.current() == before
    with attention.sdpa_kernel(backends, set_priority=True):
        assert TorchNumerics.current().attention_priority == priority
    assert TorchNumerics.current() == before


@pytest.mark.parametrize("own", [FIRST_ORDER, CUDNN_FIRST])
def test_a_block_that_ends_by_moving_a_disabled_back_end_changes_nothing(own):
    C._set_sdp_priority_order(own)
    with attention.sdpa_kernel([Backend.EFFICIENT_ATTENTION, Backend.MATH]):
        before = TorchNumerics.current()
        with attention.sdpa_kernel([Backend.MATH], set_priority=True):
            pass
        assert C._get_sdp_priority_order() != own
        assert TorchNumerics.current() == before


def test_a_setting_that_the_build_lacks_has_its_default(monkeypatch):
    before = TorchNumerics.current()
    monkeypatch.delattr(C, "_get_fa3_sdp_enabled")
    monkeypatch.delattr(C, "_set_sdp_use_fa3")
    for cached in numerics._getters, torch_internals.setting:
        cached.cache_clear()
    assert (TorchNumerics.current(), numerics.problem()) == (before, None)


def test_a_setting_that_can_be_set_but_not_read_is_unknown_without_a_warning(monkeypatch, recwarn):
    monkeypatch.delattr(C, "_get_fa3_sdp_enabled")
    (policy,) = declared.known()
    assert (policy.digest, policy.fields["flash_attention_3"]) == (None, None)
    assert "fa3_sdp_enabled" in policy.problem
    assert not recwarn


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build")
def test_reading_starts_no_cuda_and_leaves_tunableops_variable_to_be_set_later():
    code = """
        import os, torch
        from identity.policies import declared, frameworks, numerics
        identity.install()
        declared.known(), declared.live(), frameworks.settings()
        [read() for read in numerics.readers()]
        assert not torch.cuda.is_initialized()
        os.environ["PYTORCH_TUNABLEOP_ENABLED"] = "1"
        print(declared.known()[-1].fields["tunable_op"], torch.cuda.tunable.is_enabled())
    """
    assert finish(start(code)) == "True True"


@pytest.mark.gpu
def test_a_child_can_use_cuda_after_its_parent_has_read_every_setting():
    code = """
        import os, torch
        from identity.policies import declared, frameworks, history
        identity.install()
        torch.cuda.tunable.tuning_enable(False)
        declared.known(), frameworks.settings(), history.values()
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        print(torch.ones(2, device="cuda").sum().item(), flush=True)
        os._exit(0)
    """
    assert finish(start(code)) == "2.0"


@pytest.mark.gpu
def test_the_first_attention_of_a_process_leaves_its_policy_and_its_graphs_as_they_were():
    code = """
        import torch
        from identity.policies import history, live
        identity.install()
        x, graph = torch.ones(1, 2, 128, 64, device="cuda").half(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 2
        before = live()
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
        graph.replay()
        print(live() == before, history.values())
    """
    assert finish(start(code)) == "True {}"


@pytest.mark.gpu
def test_tunableop_is_seen_without_install_once_cuda_is_in_use():
    torch.cuda.init()
    tunable = torch.cuda.tunable
    assert changed_by(tunable.enable, lambda: tunable.enable(False)) == {"tunable_op": True}
    with ExitStack() as undo:
        tunable.tuning_enable(False)
        undo.callback(tunable.tuning_enable, True)
        assert to_json(TorchNumerics.current())["tunable_op_tuning"] is False

"""Policies: declaring them, their identity, and what they refuse."""

import functools
from unittest import mock

import attrs
import pytest

import identity
from identity import PolicyError, policies
from identity.cuda import device
from identity.errors import InputError
from identity.policies import Candidate, Contracts, Route, declared
from identity.records import digest, from_json, to_json


@identity.record("test.dispatch")
class Dispatch:
    revision: int
    split_above: int


def test_a_declared_policy_is_part_of_the_live_identity_until_it_is_withdrawn():
    policies.declare("gemm", Dispatch(3, 512))
    live = policies.live()[0]
    assert (live.name, live.revision, live.digest) == ("gemm", 3, digest(Dispatch(3, 512)))
    assert from_json(policies.LivePolicy, to_json(live)) == live
    assert policies.get("gemm").split_above == live.fields["split_above"] == 512
    policies.withdraw("gemm")
    assert "gemm" not in [policy.name for policy in policies.live()]
    with pytest.raises(InputError, match="no policy is named 'gemm'"):
        policies.get("gemm")


def test_a_policy_can_depend_on_the_device(monkeypatch):
    h100 = device.Device("NVIDIA H100 80GB HBM3", "", (9, 0), 132, 80 << 30, 227 << 10, True)
    gpus = [h100, attrs.evolve(h100, multiprocessors=114)]
    monkeypatch.setattr(device, "describe", gpus.__getitem__)
    policies.declare("gemm", lambda gpu: Dispatch(1, 2 * gpu.multiprocessors))
    assert [policies.get("gemm", ordinal).split_above for ordinal in (0, 1)] == [264, 228]
    assert policies.live(0)[0].digest != policies.live(1)[0].digest


@identity.record("test.unrevised")
class Unrevised:
    tile: int


@pytest.mark.parametrize(
    ("name", "policy", "message"),
    [
        ("gemm", {"revision": 1}, "identity.record"),
        ("gemm", Unrevised(1), "a field `revision`"),
        ("gemm", Dispatch(1, object()), "cannot be part of an identity"),
        ("torch", Dispatch(1, 1), "a name of its own"),
    ],
)
def test_what_is_no_policy_is_refused(name, policy, message):
    with pytest.raises(InputError, match=message):
        policies.declare(name, policy)


def test_contracts_refuse_any_other_and_let_launches_without_a_route_pass():
    policies.declare("numerics", Contracts(["exact-fma", "fixed-order-split-k"]))

    def admit(route):
        declared.admit([Candidate("capture", "gemm", None, route)])

    admit(None)
    admit(Route("matmul", "exact-fma", conversion="input"))
    with pytest.raises(PolicyError, match="'numerics' refuses to capture gemm: matmul has the"):
        admit(Route("matmul", "tf32"))
    with pytest.raises(InputError, match="a list of contracts"):
        Contracts("tf32")


def test_a_route_takes_a_frameworks_own_types():
    torch = pytest.importorskip("torch")
    x = torch.ones(2, 3)
    route = Route("matmul", "tf32", [x.dtype], x.shape, x.stride(), [64, 64])
    assert route == Route("matmul", "tf32", ("float32",), (2, 3), (3, 1), (64, 64))


@pytest.mark.parametrize(
    ("field", "setting", "value"),
    [
        ("matmul_precision", "cuda.matmul.allow_tf32", True),
        ("matmul_precision", "cuda.matmul.fp32_precision", "tf32"),
        ("conv_precision", "cudnn.conv.fp32_precision", "ieee"),
        ("rnn_precision", "cudnn.rnn.fp32_precision", "ieee"),
        ("fp16_reduced_reduction", "cuda.matmul.allow_fp16_reduced_precision_reduction", False),
        ("bf16_reduced_reduction", "cuda.matmul.allow_bf16_reduced_precision_reduction", False),
        ("fp16_accumulation", "cuda.matmul.allow_fp16_accumulation", True),
        ("cudnn", "cudnn.enabled", False),
        ("cudnn_benchmark", "cudnn.benchmark", True),
        ("cudnn_deterministic", "cudnn.deterministic", True),
    ],
)
def test_each_of_pytorchs_settings_is_in_its_policy(field, setting, value):
    *path, name = setting.split(".")
    holder = functools.reduce(getattr, path, pytest.importorskip("torch").backends)
    from identity.policies.numerics import readers

    before, old, quick = policies.live()[-1], getattr(holder, name), readers()
    seen = [read() for read in quick]
    setattr(holder, name, value)
    during = policies.live()[-1]
    try:
        unnoticed = [read() for read in quick] == seen
    except RuntimeError:
        unnoticed = False
    setattr(holder, name, old)
    assert not unnoticed
    assert [name for name in before.fields if before.fields[name] != during.fields[name]] == [field]
    assert during.digest != before.digest == policies.live()[-1].digest


def test_attention_determinism_and_the_workspace_are_in_pytorchs_policy(monkeypatch):
    torch = pytest.importorskip("torch")
    from torch.nn.attention import SDPBackend, sdpa_kernel

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch._C._set_deterministic_algorithms(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            fields = policies.live()[-1].fields
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert (fields["cublas_workspace"], fields["deterministic"]) == (":4096:8", True)
    assert (fields["flash_attention"], fields["math_attention"]) == (False, True)


def test_the_workspace_is_the_one_that_pytorch_sees_whatever_os_environ_is(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with mock.patch("os.environ", {"CUBLAS_WORKSPACE_CONFIG": ":16:8"}):
        assert policies.live()[-1].fields["cublas_workspace"] == ":4096:8"

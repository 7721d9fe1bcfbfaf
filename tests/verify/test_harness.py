"""The harness on a real GPU, and what it says without one."""

import subprocess
import sys

import numpy as np
import pytest

import identity
from identity import policies
from identity.cuda import device
from identity.errors import DriverError, InputError
from identity.policies.ledger import file as ledger_file
from identity.verify import DTYPES, check
from tests.support import REPO, finish, start

gpu = pytest.mark.gpu
N = 4096
LAUNCH = {"grid": N // 256, "block": 256}
TYPES = dict(zip(DTYPES, ("float", "double", "__half", "__nv_bfloat16"), strict=True))
PASSED = {"bit-stable": "pass", "within-bound": "pass", "graph-replay": "pass"}


def kernel(body="y[i] = 2 * x[i];"):
    source = f"""__global__ void twice(float* x, float* y, int n) {{
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) {{ {body} }}
    }}"""
    return identity.compile(source).load()["twice"]


def probes(probe):
    return probe.normal(N), probe.output(N), N


def doubled(code, probes=probes, **keywords):
    return check(code, probes, **{"reference": lambda x, n: 2 * x, **LAUNCH, **keywords})


def outcomes(verdict):
    print(verdict)
    return {result.claim: result.outcome for result in verdict}


def skipped(verdict):
    print(verdict)
    return [result.claim for result in verdict if result.skipped]


def one_input(probe):
    return probe.normal(64, 96)


@gpu
def test_rotary_embedding_passes_in_all_four_dtypes():
    names = {dtype: f"rotary<{name}>" for dtype, name in TYPES.items()}
    module = identity.compile(REPO / "examples/rotary.cu", names=names.values()).load()

    def reference(x, width):
        angles = np.outer(np.arange(len(x)), 10000.0 ** (-np.arange(0, width, 2) / width))
        return (x.view(complex) * np.exp(1j * angles)).view(float)

    verdict = check(
        {dtype: module[name] for dtype, name in names.items()},
        lambda probe: (probe.normal(512, 128), probe.output(512, 128), 128),
        reference=reference,
        grid=512,
        block=64,
    )
    print(verdict)
    assert [(r.dtype, r.outcome) for r in verdict] == [(d, "pass") for d in DTYPES for _ in PASSED]


@gpu
def test_an_atomic_float_reduction_is_within_bound_but_not_bit_stable():
    n = 1 << 20
    verdict = check(
        kernel("atomicAdd(y, x[i]);"),
        lambda probe: (probe.normal(n), probe.inout([0.0]), n),
        reference=lambda x, y, n: y + x.sum(),
        atol=1,
        claims=["bit-stable", "within-bound"],
        grid=n // 256,
        block=256,
    )
    assert outcomes(verdict) == {"bit-stable": "fail", "within-bound": "pass"}
    with pytest.raises(identity.VerificationError, match=r"runs 1 and \d+ differ"):
        verdict.require()


@gpu
@pytest.mark.parametrize("body", ["if (i != 7) y[i] = 2 * x[i];", "y[i] += 2 * x[i];"])
def test_an_output_that_is_skipped_or_read_fails_every_claim(body):
    assert set(outcomes(doubled(kernel(body))).values()) == {"fail"}


@gpu
def test_inputs_are_restored_between_runs():
    assert outcomes(doubled(kernel("y[i] = x[i] *= 2;"))) == PASSED


@gpu
def test_without_a_reference_the_bound_is_neither_passed_nor_failed():
    verdict = doubled(kernel(), reference=None)
    assert verdict
    assert outcomes(verdict) == PASSED | {"within-bound": "no-reference"}


@gpu
def test_a_reference_may_take_inputs_of_its_own():
    verdict = doubled(
        kernel(),
        reference=lambda square: 2 * square.ravel(),
        reference_probes=lambda probe: probe.normal(64, 64),
    )
    assert outcomes(verdict) == PASSED


@gpu
def test_a_reference_that_raises_fails_the_claim_and_not_the_kernels_record(workdir):
    verdict = doubled(kernel(), reference=lambda x, n: 1 / 0, ledger="l.json")
    assert outcomes(verdict) == PASSED | {"within-bound": "fail"}
    assert "ZeroDivisionError at test_harness.py" in str(verdict)
    assert [entry.outcome for entry in ledger_file.read("l.json").entries] == ["pass", "pass"]


@gpu
def test_a_pass_is_skipped_until_forced_or_anything_in_its_key_changes(workdir):
    def again(code=None, **changes):
        return skipped(doubled(code or kernel(), ledger="l.json", **changes))

    assert again() == []
    written = (workdir / "l.json").read_bytes()
    assert again() == list(PASSED)
    assert (workdir / "l.json").read_bytes() == written
    assert again(force=True) == []
    assert again(kernel("y[i] = 4 * x[i] - 2 * x[i];")) == []
    assert again(grid=N // 128, block=128) == []
    assert again(shared_memory=16) == []
    assert again(seed=5) == []
    assert again(atol=0.5) == ["bit-stable", "graph-replay"]
    assert again(reference=lambda x, n: 2 * x + 1e-9) == ["bit-stable", "graph-replay"]


@gpu
def test_a_pass_does_not_hold_once_a_constant_of_the_module_has_changed(workdir):
    module = identity.compile("""__constant__ float factor = 2;
    __global__ void scale(const float* x, float* y, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        y[i] = factor * x[i];
    }""").load()
    assert outcomes(doubled(module["scale"], ledger="l.json")) == PASSED
    assert skipped(doubled(module["scale"], ledger="l.json")) == list(PASSED)
    module.variable("factor").write(np.float32([3]))
    assert outcomes(doubled(module["scale"], ledger="l.json"))["within-bound"] == "fail"


@gpu
def test_a_wrong_call_is_not_held_against_the_kernel(workdir):
    verdict = doubled(kernel(), one_input, reference=None, ledger="l.json")
    assert set(outcomes(verdict).values()) == {"fail"}
    assert "takes 3 arguments, not 1" in str(verdict)
    assert not (workdir / "l.json").exists()


@gpu
def test_a_failure_is_checked_again(workdir):
    for expected in ([], ["bit-stable", "graph-replay"]):
        assert skipped(doubled(kernel("y[i] = x[i];"), ledger="l.json")) == expected


@gpu
def test_a_callable_is_known_by_its_launch_set_and_what_it_gives(workdir):
    source = """struct Factor { float by; };
    __global__ void scale(const float* x, float* y, Factor f) {
        y[threadIdx.x] = f.by * x[threadIdx.x];
    }"""
    scale = identity.compile(source).load()["scale"]

    def again(factor, launches=1):
        def code(x, y, stream):
            for _ in range(launches):
                scale(x, y, np.float32(factor).tobytes(), grid=1, block=32, stream=stream)

        small = lambda probe: (probe.normal(32), probe.output(32))  # noqa: E731
        return check(code, small, reference=lambda x: 2 * x, arrays="plain", ledger="l.json")

    assert skipped(again(2)) == []
    assert skipped(again(2)) == list(PASSED)
    assert skipped(again(2, launches=2)) == []
    assert outcomes(again(3))["within-bound"] == "fail"  # a struct is not in the launch set


@gpu
def test_an_interrupted_run_keeps_the_claims_it_finished(workdir):
    def interrupt(x, n):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        doubled(kernel(), reference=interrupt, ledger="l.json")
    assert [entry.key.claim for entry in ledger_file.read("l.json").entries] == ["bit-stable"]


@gpu
def test_a_crashed_context_never_yields_a_pass(workdir):
    code = """
        from tests.verify.test_harness import doubled, kernel
        good, bad = kernel(), kernel("*(float*)8 = 1;")
        assert doubled(good, ledger="l.json")
        for code in bad, good:
            print(*(result.outcome for result in doubled(code, ledger="l.json")))
    """
    assert finish(start(code)).split() == ["fail"] * 6
    failures = [entry for entry in ledger_file.read("l.json").entries if entry.outcome == "fail"]
    assert len(failures) == 1  # the claim that crashed it; the rest never ran
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in failures[0].evidence


@gpu
def test_a_policy_admits_only_what_has_passed(workdir):
    good, wrong = kernel(), kernel("y[i] = x[i];")
    for code in good, wrong:
        doubled(code, ledger="l.json")
    policies.declare("verified", policies.Verified("l.json"))
    try:
        assert outcomes(doubled(kernel())) == PASSED  # loaded and captured
        with pytest.raises(identity.PolicyError, match=r"load .*has no pass of bit-stable"):
            kernel("y[i] = 0;")
        with pytest.raises(identity.PolicyError, match=r"capture .*failed within-bound"):
            doubled(wrong)
    finally:
        policies.withdraw("verified")


@gpu
def test_a_pytorch_callable_passes_in_all_four_dtypes(workdir):
    torch = pytest.importorskip("torch")

    def code(x):
        return {"softmax": torch.softmax(x, 1).T, "largest": x.abs().amax()}

    verdict = check(code, one_input, reference=code, dtypes=DTYPES, arrays="torch", ledger="l.json")
    print(verdict)
    assert [result.outcome for result in verdict] == ["pass"] * 12


@gpu
def test_a_module_with_weights_is_left_as_it_was():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(96, 8, device="cuda")
    weight = layer.weight.detach().clone()
    verdict = check(
        lambda x: (layer(x), layer.weight),
        one_input,
        reference=lambda x: (x.cpu() @ weight.double().T.cpu() + layer.bias.cpu(), weight),
        arrays="torch",
    )
    assert outcomes(verdict) == PASSED
    assert torch.equal(layer.weight, weight)


@gpu
@pytest.mark.parametrize("arrays", ["torch", "cupy"])
def test_what_a_callable_returns_is_poisoned_too(arrays):
    framework = pytest.importorskip(arrays)

    def forgetful(x):
        y = framework.empty_like(x)
        y[1:] = x[1:]
        return y

    verdict = check(forgetful, one_input, arrays=arrays, claims="bit-stable")
    assert outcomes(verdict) == {"bit-stable": "fail"}
    assert "poison" in str(verdict)


@gpu
def test_a_value_that_a_graph_bakes_in_fails_the_replay():
    torch = pytest.importorskip("torch")
    seen = {}

    def code(x):
        if not torch.cuda.is_current_stream_capturing():
            seen["scale"] = x.abs().max().item()
        return x / seen["scale"]

    verdict = check(code, one_input, arrays="torch", claims=["bit-stable", "graph-replay"])
    assert outcomes(verdict) == {"bit-stable": "pass", "graph-replay": "fail"}


@gpu
def test_code_of_unknown_identity_is_never_skipped(workdir):
    pytest.importorskip("torch")

    def waits(x):  # so it cannot be captured
        return x * x[0, 0].item()

    for _ in range(2):
        verdict = check(waits, one_input, reference=waits, arrays="torch", ledger="l.json")
        assert outcomes(verdict) == PASSED | {"graph-replay": "fail"}
        assert skipped(verdict) == []
    assert [entry.key.code for entry in ledger_file.read("l.json").entries] == [None] * 3


@gpu
def test_once_libraries_are_identified_a_pytorch_pass_holds_in_the_next_process(workdir):
    pytest.importorskip("torch")
    code = """
        identity.install()
        from tests.verify.test_harness import check, one_input
        code = lambda x: x.tanh() * float(sys.argv[1])
        verdict = check(code, one_input, reference=code, arrays="torch", ledger="l.json").require()
        print(sum(result.skipped for result in verdict))
    """
    assert [finish(start(code, factor)) for factor in (2, 2, 3)] == ["0", "3", "0"]


@gpu
def test_a_triton_launch_may_be_what_a_lambda_returns():
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")

    @triton.jit
    def twice(x, y):
        tl.store(y + tl.arange(0, 32), 2 * tl.load(x + tl.arange(0, 32)))

    verdict = check(
        lambda x, y: twice[(1,)](x, y),
        lambda probe: (probe.normal(32), probe.output(32)),
        reference=lambda x: 2 * x,
        arrays="torch",
    )
    assert outcomes(verdict) == PASSED


@gpu
def test_a_cupy_callable_passes(workdir):
    cupy = pytest.importorskip("cupy")

    def code(x):
        return cupy.tanh(x).T, cupy.abs(x).max()

    verdict = check(
        code, one_input, reference=code, dtypes=DTYPES[:3], arrays="cupy", ledger="l.json"
    )
    print(verdict)
    assert [result.outcome for result in verdict] == ["pass"] * 9


@gpu
def test_an_exception_is_a_fail_with_its_evidence(workdir):
    def broken(*_, stream):
        raise ValueError("no such tile")

    verdict = check(broken, probes, arrays="plain", ledger="l.json")
    assert set(outcomes(verdict).values()) == {"fail"}
    for entry in ledger_file.read("l.json").entries:
        assert entry.evidence.startswith("raised ValueError at test_harness.py:")
        assert entry.evidence.endswith(": no such tile")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"arrays": None}, "say what the code takes"),
        ({"claims": ["stable"]}, "one or more of bit-stable"),
        ({"claims": []}, "one or more of bit-stable"),
        ({"dtypes": ["int32"]}, "one or more of float32"),
        ({"dtypes": "f32"}, "f32 is not one of float32"),
        ({"atol": 1}, "need a reference"),
        ({"reference": abs, "rtol": float("nan")}, "rtol is a finite number"),
        ({"reference": abs, "atol": {"float16": 1}}, "atol has nothing for float32"),
        ({"grid": 1}, "grid is for a kernel"),
        ({"grid": 1.5}, "whole numbers"),
        ({"ledger": __file__}, "it is not JSON"),
    ],
)
def test_a_wrong_argument_is_refused_before_anything_runs(keywords, message):
    with pytest.raises(InputError, match=message):
        check(print, probes, **{"arrays": "plain", **keywords})


def test_without_a_gpu_nothing_is_judged():
    if device.devices():
        pytest.skip("needs a machine without a GPU")
    with pytest.raises(DriverError, match="needs a GPU"):
        check(print, probes, arrays="plain")


def test_no_framework_is_imported():
    modules = "identity.verify.harness, identity.verify.selftest, identity.bridge.server"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules or 'cupy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

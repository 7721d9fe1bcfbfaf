"""Batch invariance on a real GPU."""

import pytest

import identity
from identity import policies
from identity.policies.ledger import file as ledger_file
from identity.verify import DTYPES, check

pytestmark = pytest.mark.gpu

ROWS = 64
# One warp sums each row. SPLIT is how many of its lanes share the work.
ROW_SUM = """__global__ void row_sum(const float* x, float* y, int rows, int width) {
    int row = blockIdx.x, lane = threadIdx.x, lanes = SPLIT;
    if (row >= rows) return;
    float sum = 0;
    if (lane < lanes) for (int i = lane; i < width; i += lanes) sum += x[row * width + i];
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(0xffffffff, sum, step);
    if (lane == 0) y[row] = sum;
}"""


def checked(code, probes, **keywords):
    verdict = check(code, probes, claims="batch-invariant", **keywords)
    print(verdict)
    return [f"{result.outcome}: {result.evidence}" for result in verdict]


def row_sum(split):
    return identity.compile(ROW_SUM.replace("SPLIT", split)).load()["row_sum"]


def summed(kernel, width=1024, **keywords):
    probes = lambda probe: (probe.normal(ROWS, width), probe.output(ROWS), ROWS, width)  # noqa: E731
    (found,) = checked(kernel, probes, grid=ROWS, block=32, **keywords)
    return found


@pytest.mark.parametrize("width", [ROWS, 1024])
def test_a_kernel_that_sums_each_row_in_one_order_passes(width):
    found = summed(row_sum("32"), width)
    assert found.startswith("pass: 64 rows")
    assert found.endswith("sizes from 1 to 64; batched arguments: 0, 1, 2")


def test_a_kernel_that_splits_the_rows_of_a_small_batch_fails():
    found = summed(row_sum("(rows < 8 ? 32 : 1)"))
    assert found.startswith("fail: row")
    assert "depends on the batch's size" in found


def test_a_policy_can_require_the_claim(workdir):
    assert summed(row_sum("32"), ledger="l.json").startswith("pass")
    policies.declare("verified", policies.Verified("l.json", ["batch-invariant"]))
    try:
        row_sum("32")
        with pytest.raises(identity.PolicyError, match="has no pass of batch-invariant"):
            row_sum("16")
    finally:
        policies.withdraw("verified")


def test_an_atomic_sum_is_not_bit_stable():
    source = """__global__ void atomic_sum(const float* x, float* y, int width) {
        atomicAdd(y + blockIdx.y, x[blockIdx.y * width + blockIdx.x * 256 + threadIdx.x]);
    }"""
    width = 1 << 17
    (found,) = checked(
        identity.compile(source).load()["atomic_sum"],
        lambda probe: (probe.normal(8, width), probe.inout([0.0] * 8), width),
        grid=(width // 256, 8),
        block=256,
    )
    assert found.startswith("fail: not bit-stable")


def test_a_cublas_product_depends_on_the_batchs_size():
    pytest.importorskip("torch")
    probes = lambda probe: (probe.normal(256, 2048), probe.normal(2048, 256))  # noqa: E731
    (found,) = checked(lambda x, w: x @ w, probes, arrays="torch")
    assert found.startswith("fail: row")
    assert "depends on the batch's size" in found


def test_cpu_tensors_can_be_chosen_beside_a_gpu():
    weight = pytest.importorskip("torch").ones(8)
    probes = lambda probe: probe.normal(4, 8)  # noqa: E731
    (found,) = checked(lambda x: x * weight, probes, arrays="torch", on_cpu=True)
    assert found.startswith("pass: on the CPU, 4 rows")


@pytest.mark.parametrize(("arrays", "dtypes"), [("torch", DTYPES), ("cupy", DTYPES[:3])])
def test_an_elementwise_callable_passes_and_is_recorded_for_the_gpu(arrays, dtypes, workdir):
    pytest.importorskip(arrays)
    found = checked(
        lambda x, gain, residual: x * gain + residual,
        lambda probe: (probe.normal(ROWS, ROWS), probe.normal(ROWS), probe.normal(ROWS, ROWS)),
        arrays=arrays,
        dtypes=dtypes,
        ledger="l.json",
    )
    assert all(text.startswith("pass: 64 rows") and text.endswith(": 0, 2") for text in found)
    entries = ledger_file.read("l.json").entries
    assert len(entries) == len(dtypes)
    assert all(entry.key.platform.device != "CPU" for entry in entries)

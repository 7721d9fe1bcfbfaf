"""The harness on a driver whose memory is the host's, so that Python can play the kernel.

That driver cannot capture, so the code is of unknown identity. The rest needs a GPU.
"""

import ctypes
import gc
from types import SimpleNamespace

import numpy as np
import pytest

from identity.cuda import driver
from identity.policies.ledger import entries as ledger
from identity.policies.ledger import file as ledger_file
from identity.verify import check

CLAIMS = ["bit-stable", "within-bound"]
ILLEGAL_ADDRESS = driver.api().CUresult.CUDA_ERROR_ILLEGAL_ADDRESS


@pytest.fixture(autouse=True)
def host(monkeypatch, workdir):
    blocks, state = [], SimpleNamespace(status=0)

    def allocate(size):
        blocks.append(ctypes.create_string_buffer(size))
        return 0, ctypes.addressof(blocks[-1])

    def succeeding(function):
        return lambda *arguments: (0, function(*arguments))

    answers = {
        **dict.fromkeys(["cuInit", "cuDeviceGet", "cuCtxGetDevice", "cuStreamCreate"], 0),
        **dict.fromkeys(["cuDeviceGetCount", "cuCtxGetCurrent", "cuDeviceGetAttribute"], 1),
        **dict.fromkeys(["cuMemFree", "cuStreamDestroy"]),
        "cuDeviceGetName": b"Host",
        "cuDeviceGetUuid": SimpleNamespace(bytes=bytes(16)),
        "cuDeviceTotalMem": 1 << 30,
        "cuDriverGetVersion": 13000,
    }
    functions = {name: succeeding(lambda *_, a=answer: a) for name, answer in answers.items()} | {
        "cuMemAlloc": allocate,
        "cuMemcpyHtoD": succeeding(ctypes.memmove),
        "cuMemcpyDtoH": succeeding(ctypes.memmove),
        "cuMemsetD8": succeeding(ctypes.memset),
        "cuCtxSynchronize": lambda: (state.status,),
        "cuStreamBeginCapture": lambda *_: (ILLEGAL_ADDRESS,),
    }
    for name, function in functions.items():
        monkeypatch.setattr(driver.api(), name, function)
    ledger.platform.cache_clear()
    yield state
    gc.collect()  # so that this driver is the one to free what it gave
    ledger.platform.cache_clear()


def checked(body, **keywords):
    def code(*arrays, stream):
        body(*(np.ctypeslib.as_array((ctypes.c_float * 8).from_address(a.address)) for a in arrays))

    defaults = {"reference": lambda x: 2 * x, "claims": CLAIMS, "ledger": "l.json"}
    probes = lambda probe: (probe.normal(8), probe.output(8))  # noqa: E731
    verdict = check(code, probes, arrays="plain", **defaults | keywords)
    print(verdict)
    return [result.outcome for result in verdict]


def twice(x, y):
    x *= 2
    y[:] = x


def recorded():
    return [(entry.key.claim, entry.outcome) for entry in ledger_file.read("l.json").entries]


@pytest.mark.parametrize(
    ("body", "outcomes"),
    [
        (twice, ["pass", "pass"]),
        (lambda x, y: twice(x + 1, y), ["pass", "fail"]),
        (lambda x, y: twice(x[1:], y[1:]), ["fail", "fail"]),
        (lambda x, y: 1 / 0, ["fail", "fail"]),
    ],
)
def test_results_are_returned_and_recorded(body, outcomes):
    assert checked(body) == outcomes
    assert recorded() == list(zip(CLAIMS, outcomes, strict=True))


@pytest.mark.parametrize("keywords", [{}, {"reference": None}])
def test_the_same_results_again_leave_the_file_alone_unless_forced(keywords, workdir):
    checked(twice, **keywords)
    (workdir / "first").hardlink_to("l.json")
    checked(twice, **keywords)
    assert (workdir / "first").samefile("l.json")
    checked(twice, force=True, **keywords)
    assert not (workdir / "first").samefile("l.json")


@pytest.mark.parametrize("reference", [lambda x: None, lambda x: x * np.nan])
def test_a_reference_that_shows_nothing_gives_no_pass_and_no_entry(reference):
    assert checked(lambda x, y: y.fill(np.nan), reference=reference) == ["pass", "fail"]
    assert recorded() == [("bit-stable", "pass")]


def test_a_result_is_in_the_file_before_the_next_claim_begins():
    seen = []
    checked(twice, reference=lambda x: seen.extend(recorded()) or 2 * x)
    assert seen == [("bit-stable", "pass")]


def test_a_crash_after_the_right_answer_is_no_pass(host):
    def crashes(x, y):
        twice(x, y)
        host.status = ILLEGAL_ADDRESS

    assert checked(crashes) == checked(twice, name="later") == ["fail", "fail"]
    assert recorded() == [("bit-stable", "fail")]

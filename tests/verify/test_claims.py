"""The judging, which needs no GPU."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from identity.artifacts import ArtifactIdentity, Kind
from identity.errors import InputError, VerificationError
from identity.graph.launches import Child, KernelLaunch, LaunchSet, Other
from identity.libraries import Binary
from identity.policies.ledger.entries import Bound, Outcome
from identity.verify import DTYPES, Probe, Verdict, claims
from identity.verify.probes import HostArray, digest_of, draw
from identity.verify.trial import changed, identify
from identity.verify.verdict import Result

NAN, INF = np.nan, np.inf


def run(values, dtype="float32"):
    return [HostArray.rounded(values, dtype)]


def bounded(got, want, dtype="float32", rtol=0.0, atol=0.0):
    expected = run(want, "float64" if dtype in DTYPES else dtype)
    return claims.within_bound([run(got, dtype)], expected, Bound(rtol, atol, ""))


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_bit_in_the_last_run_is_instability(dtype):
    runs = [run([1.0, 0.0, NAN], dtype) for _ in range(16)]
    assert claims.bit_stable(runs) == ("pass", "16 runs gave the same 3 values")
    runs[-1] = run([1.0, -0.0, NAN], dtype)
    evidence = "runs 1 and 16 differ: 1 of 3 values of output 0; at [1], 0.0 and -0.0"
    assert claims.bit_stable(runs) == ("fail", evidence)


def test_equal_bits_in_another_shape_are_a_difference():
    assert claims.replay_matches(run([1, 1]), run([1, 1])).outcome == "pass"
    assert claims.replay_matches(run([1, 1]), run([[1, 1]])).outcome == "fail"


@pytest.mark.parametrize(
    ("got", "want", "bound", "outcome"),
    [
        (2.5, 2, {"atol": 0.5}, "pass"),
        (2.5, 2, {"atol": 0.49}, "fail"),
        (-2.5, -2, {"rtol": 0.25}, "pass"),
        (-2.5, -2, {"rtol": 0.2}, "fail"),
        ([NAN, INF], [NAN, INF], {}, "pass"),
        ([NAN], [1], {"atol": 1e30}, "fail"),
        ([1], [NAN], {"atol": 1e30}, "fail"),
        ([1], [INF], {"rtol": 1}, "fail"),
        ([-INF], [INF], {"rtol": 1}, "fail"),
        ([INF], [1e308], {"rtol": 10}, "fail"),
        ([1, 1], [1], {"atol": 1}, "fail"),
        ([2**60 + 1], [2**60], {"dtype": "int64", "rtol": 1}, "fail"),
        ([True, False], [True, False], {"dtype": "bool"}, "pass"),
    ],
)
def test_the_bound_is_as_stated(got, want, bound, outcome):
    assert bounded(got, want, **bound).outcome == outcome


def test_the_evidence_names_the_worst_element():
    assert bounded([[1, 2], [9, 5]], [[1, 2], [3, 4]], atol=0.5).evidence == (
        "output 0 has 2 of 4 values outside rtol 0, atol 0.5; "
        "at [1, 0] it is 9.0, the reference 3.0"
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_poison_is_no_answer_even_where_nan_is_right(dtype):
    runs = [[HostArray.zeros([1], dtype)] for _ in claims.POISONS]
    for (output,), poison in zip(runs, claims.POISONS, strict=True):
        output.stored.view(np.uint8)[:] = poison
    outcome, evidence = claims.within_bound(runs, run([NAN]), Bound(0, 0, ""))
    assert outcome == "fail"
    assert "never written" in evidence


@given(st.lists(st.floats(width=32), min_size=1))
def test_bfloat16_is_rounded_as_pytorch_rounds_it(values):
    torch = pytest.importorskip("torch")
    values = [*values, 1 + 2**-8, 1 + 3 * 2**-8]  # ties
    expected = torch.tensor(values).bfloat16().double().numpy()
    np.testing.assert_array_equal(HostArray.rounded(values, "bfloat16").values, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_probes_round_floats_and_keep_integers(dtype):
    probe = Probe(dtype, 0)
    arrays = probe.normal(), probe.inout([0.5]), probe.input([3]), probe.output(2, dtype=np.int8)
    assert [array.dtype for array in arrays] == [dtype, dtype, "int64", "int8"]
    assert arrays[0].values.shape == arrays[0].bits.shape == ()
    transposed = probe.input(np.array([[1.0, 2], [3, 4]]).T)
    assert transposed.stored.flags.c_contiguous
    assert transposed.values.tolist() == [[1, 3], [2, 4]]


def test_any_change_in_the_probes_changes_their_fingerprint():
    def of(probes, dtype="float32", seed=0):
        return digest_of(draw(probes, dtype, seed))

    variants = [
        of(lambda p: (p.normal(4), 1)),
        of(lambda p: (p.normal(4), 1), seed=1),
        of(lambda p: (p.normal(4), 1), dtype="float16"),
        of(lambda p: (p.normal(2, 2), 1)),
        of(lambda p: (p.inout(p.normal(4)), 1)),
        of(lambda p: (p.normal(4), 1.0)),
        of(lambda p: (p.normal(4), np.int8(1))),
    ]
    assert len(set(variants)) == len(variants)
    assert of(lambda p: [p.normal(4), 1]) == variants[0]


def test_a_bare_numpy_array_is_refused():
    with pytest.raises(InputError, match="argument 0 of the probes is a ndarray"):
        draw(lambda probe: np.ones(2), "float32", 0)


def test_a_replay_gets_new_arrays_and_the_old_numbers():
    def draws(probes):
        return [draw(probes, "float32", seed) for seed in (0, 1)]

    first, second = draws(lambda p: (p.normal(2), p.rng.random()))
    assert changed(first, second) == (second[0], first[1])
    with pytest.raises(InputError, match="the same inputs"):
        changed(*draws(lambda p: p.input([1.0])))
    with pytest.raises(InputError, match="other shapes"):
        changed(*draws(lambda p: p.normal(p.rng.integers(1000))))


def test_a_launch_set_with_anything_unknown_in_it_identifies_nothing():
    def launch(code):
        return KernelLaunch("k", "k", (), (1, 1, 1), (1, 1, 1), None, 0, (), code)

    ours = launch(ArtifactIdentity(None, Kind.CUBIN, "abc"))
    known = LaunchSet((ours, launch(Binary("lib", "def"))))
    assert identify(known) == (known.digest, (("k", "abc"),), None)
    for node in launch(None), launch(Binary("lib", None)), Other("host", (), opaque=True):
        assert identify(LaunchSet((ours, Child("child", (), (node,))))).code is None


@pytest.mark.parametrize("outcomes", [["pass", "fail"], ["no-reference"]])
def test_a_verdict_needs_a_pass_and_no_failure(outcomes):
    results = tuple(Result("float32", "bit-stable", Outcome(o), "because") for o in outcomes)
    with pytest.raises(VerificationError, match=r"k did not pass verification\n.*because"):
        Verdict("k", results).require()

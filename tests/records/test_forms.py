import json
import math
from collections.abc import Mapping

import pytest

from identity.artifacts import ArtifactIdentity, ArtifactSet, Kind
from identity.errors import InputError
from identity.libraries import Binary
from identity.records import diff, digest, from_json, record, replace, to_json


@record("test.machine")
class Machine:
    libraries: tuple[Binary, ...] = ()
    capability: tuple[int, int] = (9, 0)
    kind: Kind | None = None
    blob: bytes = b""
    bounds: Mapping[str, float] | None = None


BLAS, NCCL = Binary("blas", "aa", path="/a"), Binary("nccl", "bb")


def test_a_record_survives_strict_json():
    machine = Machine((BLAS,), (8, 6), Kind.PTX, b"\xff", {"top": math.inf, "low": 1.0})
    assert from_json(Machine, json.loads(json.dumps(to_json(machine), allow_nan=False))) == machine


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "Machine should be Machine"),
        ({"colour": 1}, "unknown field, 'colour'"),
        ({"capability": [9]}, "Machine.capability should be"),
        ({"capability": [9, True]}, r"capability\[1\] should be int"),
        ({"kind": "exe"}, "kind should be Kind, not 'exe'"),
        ({"blob": "xyz"}, "blob should be bytes"),
        ({"libraries": [{"name": "a"}]}, r"libraries\[0\] is incomplete.*sha256"),
    ],
)
def test_json_that_does_not_fit_names_the_field(data, message):
    with pytest.raises(InputError, match=message):
        from_json(Machine, data)


def test_diff_pairs_records_by_label_and_says_what_matters():
    after = Machine((Binary("cudnn", "cc"), replace(BLAS, path="/b"), replace(NCCL, sha256="dd")))
    changes = {".".join(change.path): change for change in diff(Machine((BLAS, NCCL)), after)}
    assert {path: change.matters for path, change in changes.items()} == {
        "libraries.blas.path": False,
        "libraries.nccl.sha256": True,
        "libraries.cudnn": True,
    }
    assert str(changes["libraries.nccl.sha256"]) == "libraries.nccl.sha256: bb -> dd"


def test_diff_sees_order_and_repeats():
    assert [c.path for c in diff(Machine((BLAS, NCCL)), Machine((NCCL, BLAS)))] == [
        ("libraries", "order")
    ]
    assert [c.path for c in diff(Machine((BLAS,)), Machine((BLAS, BLAS)))] == [
        ("libraries", "blas#2")
    ]


def test_two_unknowns_are_never_the_same():
    (change,) = diff(Binary("a", None), Binary("a", None))
    assert change.unknown
    assert str(change) == "sha256: unknown -> unknown"


def test_an_unknown_is_seen_inside_plain_containers():
    nested = [1, {"used": [("blas", Binary("a", None))]}]
    assert [str(c) for c in diff(nested, nested)] == ["1.used.0.1.sha256: unknown -> unknown"]


def test_an_artifact_set_is_ordered_and_has_no_duplicates():
    a, b = (
        ("a", ArtifactIdentity("1", Kind.PTX, "2")),
        ("b", ArtifactIdentity("3", Kind.PTX, "4")),
    )
    assert digest(ArtifactSet.of(a, b)) != digest(ArtifactSet.of(b, a))
    with pytest.raises(InputError, match="2 artifacts named 'a'"):
        ArtifactSet.of(a, b, a)

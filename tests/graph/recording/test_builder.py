"""The builder's decisions, on graphs that a real driver described (fixtures/graphs)."""

import gzip
import json
import struct
from functools import cache

import attrs
import pytest

from identity import CaptureError
from identity.artifacts import ArtifactIdentity
from identity.cuda.demangling import Type
from identity.cuda.nodes import Function, RawChild, RawKernel, RawNode, RawOther, RawTransfer
from identity.errors import InputError
from identity.graph import LaunchSet, Manifest
from identity.graph.guard.guard import Guard
from identity.graph.launches import Pointer
from identity.graph.memory import allocations
from identity.graph.memory.allocations import OWN
from identity.graph.recording.builder import Builder, blind_spots
from identity.graph.recording.eager import require_match
from identity.policies import Route
from identity.records import from_json
from identity.runtime.kernels import Note
from tests.support import REPO

FIXTURES = REPO / "fixtures/graphs"
SAVED = FIXTURES / "launch-set-v1.json"


def raw_node(number, node, notes):
    if "transfer" in node:
        extent, pitches, target, source, pattern = node["transfer"]
        pattern = pattern and bytes.fromhex(pattern)
        raw = RawTransfer(tuple(extent), tuple(pitches), target, source, pattern)
    else:
        function, grid, block, cluster, shared, arguments, types, route = node["kernel"]
        raw = RawKernel(
            Function(*function),
            *(shape and tuple(shape) for shape in (grid, block, cluster)),
            shared,
            [(offset, bytes.fromhex(data)) for offset, data in arguments],
            number,
        )
        notes[number] = Note(tuple(map(Type, types)), route and from_json(Route, route))
    return RawNode(tuple(node["after"]), raw)


def recorded(shift=0):
    """One layer's training step under AdamW, then a kernel of ours."""
    document = json.loads(gzip.decompress((FIXTURES / f"training-{shift}.json.gz").read_bytes()))
    notes = {}
    raws = [raw_node(*numbered, notes) for numbered in enumerate(document["nodes"])]

    @cache
    def allocation(start, size, pooled, vacant):
        return allocations.flagged(start, size, "a tensor", pooled=pooled, vacant=vacant)

    found = {
        int(address): OWN if where == "own" else allocation(*where)
        for address, where in document["addresses"].items()
    }
    code = {
        raw.function: from_json(ArtifactIdentity, document["code"][raw.function.symbol])
        for _, raw in raws
        if isinstance(raw, RawKernel) and raw.function.symbol in document["code"]
    }
    names = {int(address): name for address, name in document["names"].items()}
    return raws, Builder(raws, found.get, names, code, {}, notes)


def test_two_processes_with_other_addresses_and_padding_have_one_digest():
    (raws, first), (other_raws, second) = recorded(0), recorded(25)
    assert [raw for _, raw in raws] != [raw for _, raw in other_raws]
    assert first.launches.diff(second.launches) == ()
    assert first.launches.digest == second.launches.digest


@pytest.mark.parametrize("shift", [0, 25])
def test_every_weight_and_all_its_state_is_bound_and_the_decoy_is_not(shift):
    builder = recorded(shift)[1]
    names = {binding.name for binding in builder.bindings.values()}
    weights = {name for name in names if name and name.startswith("encoder.")}
    assert len(weights) == 12
    for state in ("step", "exp_avg", "exp_avg_sq"):
        assert {f"optimizer {state} of {weight}" for weight in weights} <= names
    assert "decoy" in builder._names.values()
    assert "decoy" not in names
    # cuBLAS passes the host addresses of alpha and beta, beside their values.
    users = {name.partition("<")[0] for name in builder.unbound.values()}
    assert users == {"scal_kernel", "sgemm_largek_lds64", "cublasLt::splitKreduce_kernel"}


def test_pytorchs_tables_give_their_pointers_and_none_of_their_stale_words():
    raws, builder = recorded()
    bindings = {binding.name: binding for binding in builder.bindings.values()}
    for kind, uses in [("step", 3), ("exp_avg", 2), ("exp_avg_sq", 3)]:
        states = [b for name, b in bindings.items() if f"optimizer {kind} of" in (name or "")]
        assert {(b.certain, len(b.users)) for b in states} == {(True, uses)}
    # A table that is not laid out as expected is searched whole instead.
    table = next(n for n in raws if "multi_tensor_apply" in getattr(n.what, "function", "   ")[2])
    (_, data), *others = table.what.arguments
    longer = table.what._replace(arguments=[(0, data + bytes(8)), *others])
    assert not any(b.certain for b in record(RawNode((), longer)).bindings.values())


def test_a_freed_weight_is_reported_with_the_kernels_that_use_it():
    builder = recorded()[1]
    guard = Guard(builder.launches, list(builder.bindings.values()), place="", locator=None)
    assert guard.changes() == ()
    (weight,) = (b for b in guard.bindings if b.name == "encoder.layers.0.linear1.weight")
    allocations.end(weight.allocation)
    (change,) = guard.changes()
    assert (change.subject, change.what, change.certain) == (weight.name, "was freed", True)
    assert "gemm" in change.launches[0]
    assert "multi_tensor_apply_kernel" in change.launches[-1]


def test_our_kernel_has_its_values_code_and_route_and_others_say_what_was_not_compared():
    launches = recorded()[1].launches
    *_, other, ours = launches.kernels
    out, source, by, count = ours.arguments
    assert (out.pointers[0].name, out.pointers[0].offset) == ("scaled", 16)
    assert (source.pointers, by.value, count.value) == ((Pointer("pool"),), 0.5, 1)
    assert (ours.code.kind, ours.route.contract, other.code) == ("cubin", "exact-fma", None)
    assert "bytes, not compared>" in str(launches)
    assert str(launches).endswith("scale<<<(1, 1, 1), (32, 1, 1)>>>(scaled+16, pool, 0.5, 1)")


def test_a_launch_set_survives_saving(tmp_path):
    launches = recorded()[1].launches
    launches.save(tmp_path / "step.json")
    loaded = LaunchSet.load(tmp_path / "step.json")
    assert (loaded, loaded.digest) == (launches, launches.digest)


def test_version_1_opens_as_people_save_it(tmp_path):
    launches = LaunchSet.load(SAVED)
    assert [node.name for node in launches][1:] == ["copy", "scale"]
    windows = b"\xef\xbb\xbf" + SAVED.read_bytes().replace(b"\n", b"\r\n")
    (tmp_path / "step.json").write_bytes(windows)
    assert LaunchSet.load(tmp_path / "step.json") == launches


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "step.json"),
        (lambda text: "[]", "some other JSON file"),
        (lambda text: "[" * 100_000, "step.json"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2, and this release"),
        (lambda text: text.replace('"shared_memory": 0', '"shared_memory": "0"'), "shared_memory"),
    ],
)
def test_a_damaged_foreign_or_newer_file_is_refused(damage, message, tmp_path):
    (tmp_path / "step.json").write_text(damage(SAVED.read_text()))
    with pytest.raises(InputError, match=message):
        LaunchSet.load(tmp_path / "step.json")


def test_one_more_kernel_is_one_difference():
    launches = recorded()[1].launches
    extra = attrs.evolve(launches.kernels[-1], symbol="extra")
    longer = LaunchSet((*launches.nodes[:5], extra, *launches.nodes[5:]))
    assert [difference.path for difference in launches.diff(longer)] == [("nodes", "extra")]
    with pytest.raises(CaptureError, match=r"nodes.extra: absent -> "):
        require_match(launches, longer)


def test_an_eager_run_must_have_the_same_kernels_in_any_order():
    launches = recorded()[1].launches
    ran = [(kernel.symbol, kernel.grid, kernel.block) for kernel in launches.kernels]
    require_match(Manifest(tuple(reversed(ran))), launches)
    with pytest.raises(CaptureError, match=r"1 x scale.* ran eagerly but not in the graph"):
        require_match(Manifest((*ran, ran[-1])), launches)
    with pytest.raises(CaptureError, match=r"1 x scale.* did not run eagerly"):
        require_match(Manifest(tuple(ran[:-1])), launches)
    with pytest.raises(CaptureError, match="has not ended"):
        require_match(Manifest(), launches)


BIG = allocations.flagged(0x7FB0_9A20_0000, 13 << 30, "a tensor")


# `launch` numbers each node by the type of its one argument.
NOTES = {kind: Note((kind,), None) for kind in Type}


def launch(word, kind=Type.OPAQUE, size=16, symbol="k"):
    arguments = [(0, word.to_bytes(size, "little"))]
    raw = RawKernel(Function(1, 1, symbol), (1, 1, 1), (1, 1, 1), None, 0, arguments, kind)
    return RawNode((), raw)


def record(*raws, allocation=BIG, departed=None):
    return Builder(raws, lambda address: allocation, {}, {}, departed or {}, NOTES)


def as_float(number):
    return 0x7FB1_0000_0000 + int.from_bytes(struct.pack("<f", number), "little")


@pytest.mark.parametrize(
    "word",
    [0x7FB1_0000_0040, 0x7FB1_0000_03E7, 0x7FB1_F97F_FE01, 0x7FB1_FFFF_FFFC, 0x7FB1_0B0A_0908]
    + [as_float(number) for number in (1, 1 / 0.9, 0.75, 1000, -1e-3, 1e-8)],
    ids=hex,
)
def test_a_half_overwritten_pointer_binds_nothing(word):
    assert record(launch(word, symbol="_Z1k1S")).bindings == {}
    assert record(launch(word, size=8, symbol="_Z1k1S")).bindings == {}
    assert record(launch(word, Type.POINTER, 8)).bindings[BIG].certain
    assert not record(launch(word, size=8)).bindings[BIG].certain


@pytest.mark.parametrize("offset", [0, 4, 259 * 1024, 1 << 20, 0xA500_0000])
def test_a_view_in_an_opaque_argument_is_a_possible_binding(offset):
    assert not record(launch(BIG.start + offset)).bindings[BIG].certain


def test_memory_that_was_already_free_counts_only_if_it_is_certain():
    hole = allocations.Allocation(BIG.start, 0, "a tensor", vacant=True)
    assert record(launch(BIG.start), allocation=hole).bindings == {}
    (bound,) = record(launch(BIG.start, Type.POINTER, 8), allocation=hole).bindings
    assert bound.fate() == "was freed before the capture ended"


def test_memory_that_the_capture_freed_counts_only_in_the_nodes_before():
    raws = [launch(BIG.start)] * 3
    builder = record(*raws, allocation=None, departed={BIG.start: (BIG, 2)})
    assert list(builder.bindings[BIG].users) == [0, 1]


def test_a_tensor_that_the_capture_dropped_from_a_graphs_pool_is_not_missed():
    departed = {BIG.start: (BIG, 1)}
    assert record(launch(BIG.start), allocation=OWN, departed=departed).bindings == {}


def test_an_address_that_is_passed_as_a_number_stays_out_of_the_digest():
    (argument,) = record(launch(BIG.start + 8, Type.UNSIGNED, 8)).launches.kernels[0].arguments
    assert (argument.value, argument.pointers) == (None, (Pointer("#0", 8),))


def test_what_cannot_be_seen_or_bound_is_reported_inside_child_graphs_too(tmp_path):
    inner = [launch(0x5555_0000_0000, Type.POINTER, 8), RawNode((1,), RawOther("host", True))]
    builder = record(RawNode((), RawChild(inner)), allocation=None)
    codes = [finding.code for finding in blind_spots(builder)]
    assert codes == ["graph-unbound-address", "graph-opaque-node"]
    builder.launches.save(tmp_path / "step.json")
    assert LaunchSet.load(tmp_path / "step.json") == builder.launches

"""On reports that were recorded on a GPU."""

import functools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from identity import audit
from identity.audit import document
from identity.audit.comparison import groups
from identity.audit.comparison.alignment import Status, align
from identity.audit.model import Report
from identity.errors import InputError
from identity.graph.launches import Child, LaunchSet, Other
from identity.records import from_json, replace, to_json
from tests.audit.support import recorded, with_runtime


def lines(before, after):
    return [str(change) for change in audit.compare(before, after) if not change.unknown]


def with_library(report, name, **changes):
    libraries = report.runtime.libraries
    changed = (replace(lib, **changes) if lib.name == name else lib for lib in libraries)
    return with_runtime(report, libraries=tuple(changed))


def with_nodes(report, nodes):
    live = report.runtime.live
    graph = replace(live.graphs[0], launches=LaunchSet(tuple(nodes)))
    return with_runtime(report, live=replace(live, graphs=(graph,)))


def test_tf32_comes_first_and_then_the_kernels_that_it_changed():
    first, second, *_ = audit.compare(recorded("fp32"), recorded("tf32"))
    assert str(first) == "policy torch matmul_precision: ieee -> tf32"
    assert (second.area, "replaced" in second.subject) == ("kernel", True)
    assert "tf32" in second.after or "tensorop" in second.after


def test_what_can_change_results_ranks_above_what_cannot():
    before = recorded("outside")
    old = next(lib for lib in before.runtime.libraries if lib.name == "libcublas")
    after = with_library(before, "libcublas", sha256="ab" * 32, version="99.0", path="/new")
    host, gpu = before.runtime.host, before.runtime.devices[0]
    after = with_runtime(after, host=replace(host, name="b"), devices=(replace(gpu, uuid="GPU-b"),))
    assert lines(before, after) == [
        f"library libcublas: {old.version} ({old.sha256:.12}) -> 99.0 (abababababab)",
        f"library libcublas path: {old.path} -> /new",
        f"device 0 uuid: {gpu.uuid} -> GPU-b",
        f"host name: {host.name} -> b",
    ]
    assert [change.matters for change in audit.compare(before, after)] == [True] + [False] * 3


def test_the_odd_report_among_many_is_named_even_if_it_comes_first():
    usual = recorded("outside")
    odd = with_library(usual, "libnccl", sha256="ab" * 32)
    ranks = {"0": odd} | {str(n): replace(usual, pid=n) for n in range(1, 8)}
    result = groups.group(ranks)
    assert (result.same, result.odd) == (False, ("0",))
    assert [change.subject for change in result.groups[1].changes] == ["libnccl"]
    assert "no majority" in groups.group({"a": odd, "b": odd, "c": usual, "d": usual}).verdict


@pytest.mark.parametrize("count", [2, 3])
def test_unknown_code_is_never_the_same_even_as_itself(count):
    job, machine = recorded("fp32"), recorded("machine")
    kernel = job.runtime.live.graphs[0].launches.kernels[0]
    for report in (
        with_library(recorded("outside"), "libcublas", sha256=None),
        replace(machine, sources=(replace(machine.sources[0], key=None),)),
        with_nodes(job, [replace(kernel, code=None)]),
        with_nodes(job, [Other("host function", (), opaque=True)]),
    ):
        result = groups.group({str(n): report for n in range(count)})
        assert not result.same
        assert "cannot be called the same" in result.verdict
        assert all(change.remedy for change in result.groups[0].changes)


def test_a_view_from_outside_says_what_it_could_not_compare():
    outside = recorded("outside")
    assert "were not compared" in groups.group({"a": outside, "b": outside}).verdict
    [change] = audit.compare(outside, recorded("fp32"))  # two views of one process
    assert (change.area, change.unknown) == ("process", True)


def test_an_inserted_launch_does_not_make_those_after_it_differ():
    launches = recorded("fp32").runtime.live.graphs[0].launches
    nodes = (*launches.nodes[:5], Other("join", (1,), opaque=False), *launches.nodes[5:])
    steps = align(launches, LaunchSet(nodes))
    alike = (Status.SAME, Status.UNKNOWN)
    assert [(at, s.status) for at, s in enumerate(steps) if s.status not in alike] == [
        (5, Status.ADDED)
    ]


def test_a_layer_is_compared_with_itself_and_not_with_one_like_it():
    fp32, tf32 = (recorded(name).runtime.live.graphs[0].launches.nodes for name in ("fp32", "tf32"))
    after = [*fp32 * 10, *tf32 * 8, *fp32 * 10]
    del after[100:104]
    after.insert(700, Other("join", (1,), opaque=False))
    totals = Counter(step.status for step in align(LaunchSet(fp32 * 28), LaunchSet(tuple(after))))
    assert [totals[s] for s in (Status.REPLACED, Status.REMOVED, Status.ADDED)] == [8 * 8, 4, 1]


@given(st.text("abc", max_size=7), st.text("abc", max_size=7))
def test_an_alignment_loses_no_node_and_has_no_needless_edit(a, b):
    @functools.cache
    def least(a, b):
        if not (a and b):
            return 2 * len(a + b)
        gaps = 2 + min(least(a[1:], b), least(a, b[1:]))
        return min(gaps, 3 * (a[0] != b[0]) + least(a[1:], b[1:]))

    steps = align(*(LaunchSet(tuple(Other(n, (), False) for n in names)) for names in (a, b)))
    assert ["".join(s[side].name for s in steps if s[side]) for side in (0, 1)] == [a, b]
    costs = {Status.SAME: 0, Status.ADDED: 2, Status.REMOVED: 2, Status.REPLACED: 3}
    assert sum(costs[step.status] for step in steps) == least(a, b)


def test_a_kernel_that_is_launched_differently_is_named_with_the_field():
    job = recorded("fp32")
    ours = next(k for k in job.runtime.live.graphs[0].launches.kernels if k.symbol == "scale")
    before, after = (
        with_nodes(job, [ours] * 3),
        with_nodes(job, [replace(ours, grid=(2, 1, 1))] * 3),
    )
    assert lines(before, after) == [
        "kernel graph 1, 3 launches of scale: grid: [1, 1, 1] -> [2, 1, 1]"
    ]


def test_long_names_are_shown_where_they_differ():
    job = recorded("fp32")
    kernel = job.runtime.live.graphs[0].launches.kernels[0]
    names = (f"apply<{'Wrapper<' * 30}{dtype}>" for dtype in ("float", "half"))
    [change] = audit.compare(*(with_nodes(job, [replace(kernel, name=n, symbol=n)]) for n in names))
    assert (change.before[-6:], change.after[-5:]) == ("float>", "half>")


def test_the_same_nodes_in_another_nesting_differ():
    job, node = recorded("fp32"), Other("join", (), opaque=False)
    inside = with_nodes(job, [Child("child", (), (node,))])
    [change] = audit.compare(inside, with_nodes(job, [Child("child", (), ()), node]))
    assert change.matters


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))
    elif value is not None:
        yield path


@pytest.mark.parametrize("name", ["machine", "outside", "fp32"])
def test_a_change_of_any_value_matters_exactly_if_it_changes_the_identity(name):
    report = recorded(name)
    if live := report.runtime.live:
        report = with_nodes(report, live.graphs[0].launches.nodes[-6:])

    @given(st.sampled_from(list(leaves(to_json(report)))))
    def check(path):
        holder = fields = to_json(report)
        for key in path[:-1]:
            holder = holder[key]
        old = holder[path[-1]]
        holder[path[-1]] = not old if isinstance(old, bool) else old + type(old)(1)
        try:
            changed = from_json(Report, fields)
        except InputError:  # no longer a kind or a severity
            return
        matters = any(c.matters and not c.unknown for c in audit.compare(report, changed))
        assert matters == (changed.digest != report.digest)
        assert document.from_document(document.to_document(changed), "it") == changed

    check()

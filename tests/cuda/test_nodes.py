from hypothesis import given
from hypothesis import strategies as st

from identity.cuda import nodes


@given(st.permutations(range(7)), st.sets(st.tuples(st.integers(0, 6), st.integers(0, 6))))
def test_nodes_come_after_those_they_wait_for_and_keep_every_edge(numbers, pairs):
    edges = {(numbers[a], numbers[b]) for a, b in pairs if a < b}
    ordered = nodes.order(7, sorted(edges))
    assert sorted(node for node, _ in ordered) == list(range(7))
    kept = {(ordered[at - back][0], n) for at, (n, after) in enumerate(ordered) for back in after}
    assert kept == edges
    assert all(back > 0 for _, after in ordered for back in after)

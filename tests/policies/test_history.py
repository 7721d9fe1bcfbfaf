from contextlib import ExitStack

import pytest

from identity import policies, record
from identity.policies import history
from tests.support import finish, start


@record("tests.threshold")
class Threshold:
    revision: int


@pytest.fixture
def started():
    with ExitStack() as undo:
        history.start(undo)
        yield


def test_a_policy_that_was_replaced_or_withdrawn_counts_until_it_is_back(started):
    policies.declare("gemm", Threshold(1))
    assert history.values() == {}
    first = f"revision 1 {policies.live()[0].digest:.12}"
    policies.withdraw("gemm")
    assert history.values() == {"policy gemm": (first,)}
    policies.declare("gemm", Threshold(1))
    assert history.values() == {}
    policies.declare("gemm", Threshold(2))
    assert history.values() == {"policy gemm": (first,)}


def test_nothing_is_kept_without_install():
    policies.declare("gemm", Threshold(1))
    policies.withdraw("gemm")
    assert history.values() == {}


def test_the_revision_grows_with_a_new_value_and_not_with_a_repeat(started):
    revisions = [history.revision()]
    for number in 1, 1, 2:
        policies.declare("gemm", Threshold(number))
        policies.withdraw("gemm")
        revisions.append(history.revision())
    assert revisions[0] < revisions[1] == revisions[2] < revisions[3]


def test_a_sweep_leaves_only_its_first_values(started):
    for number in range(100):
        policies.declare("gemm", Threshold(number))
    assert len(history.values()["policy gemm"]) == 10


def test_it_is_cheap_to_import():
    code = """
        import subprocess
        line = "import sys, identity.policies.history; print({'attrs', 'torch'} & set(sys.modules))"
        subprocess.run([sys.executable, "-c", line], cwd=REPO, check=True)
    """
    assert finish(start(code)) == "set()"

import pytest

from identity.policies import declared


@pytest.fixture(autouse=True)
def no_policies(monkeypatch):
    monkeypatch.setattr(declared, "_declared", {})


@pytest.fixture
def simulator(recorded_driver, monkeypatch):
    pytest.importorskip("torch")
    from tests.graph.torch.simulator import Simulator

    return Simulator(recorded_driver, monkeypatch)

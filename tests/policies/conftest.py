import pytest

from identity.policies import declared


@pytest.fixture(autouse=True)
def no_policies(monkeypatch):
    monkeypatch.setattr(declared, "_declared", {})

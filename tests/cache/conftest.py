import pytest

from tests.cache.fleet import Fleet


@pytest.fixture
def fleet(workdir, monkeypatch):
    fleet = Fleet(workdir, monkeypatch)
    fleet.new_machine(signs="ci")
    return fleet

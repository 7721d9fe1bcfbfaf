import gc
import os

import pytest
from hypothesis import settings

from identity import errors
from identity.cuda import device, driver

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not device.devices():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def store_dir(tmp_path_factory, monkeypatch):
    """Every test has an empty store of its own, default settings, and has not been warned yet."""
    for name in [name for name in os.environ if name.startswith("IDENTITY_")]:
        monkeypatch.delenv(name)
    path = tmp_path_factory.mktemp("cache") / "store"
    monkeypatch.setenv("IDENTITY_CACHE_DIR", str(path))
    monkeypatch.setattr(errors, "_warned", set())
    return path


@pytest.fixture
def recorded_driver(monkeypatch):
    from tests.cuda.recorded import RecordedDriver

    if device.devices():
        pytest.skip("real graphs of other tests would get the recorded answers; hide the GPU")
    if not driver.newest("cuGraphGetEdges", "_v2").endswith("Edges"):
        pytest.skip("the recording has the calls of CUDA 13")
    yield RecordedDriver(monkeypatch)
    gc.collect()  # A graph that is left must be destroyed by the driver that made it.


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def lean_nvcc(monkeypatch):
    """nvcc skips the runtime's 180 headers, which are most of the time of a small compile."""
    spaces = [f"-D__{space}__=__attribute__(({space}))" for space in ("global", "device")]
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", " ".join(["-D__CUDA_RUNTIME_H__", *spaces]))

import pytest

from identity.cache.local import store
from identity.toolchain import nvcc as toolchain
from tests.launcher.support import nvcc


@pytest.fixture(scope="session")
def known_files():
    return {}


@pytest.fixture(autouse=True)
def project(workdir, known_files):
    """The store starts with the hashes of the compiler's files, which take longer than a test."""
    nvcc()
    hashes = store.current().hashes
    for stamp, sha256 in known_files.items():
        hashes.remember(stamp, sha256)
    assert toolchain.Nvcc(toolchain.find(), hashes, objects=True).compiler.known
    known_files.update(hashes._known)

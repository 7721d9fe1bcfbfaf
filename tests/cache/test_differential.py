import json
import subprocess
import sys

import pytest

from tests.support import REPO


# Seed 7 is one of those that use nvcc, which takes most of the time.
@pytest.mark.parametrize(("first", "count"), [(0, 4), (7, 1)], ids=["nvrtc", "nvcc"])
def test_every_result_is_what_a_fresh_compile_gives(first, count):
    command = [sys.executable, "-m", "tests.cache.differential", str(first), str(count)]
    done = subprocess.run(command, cwd=REPO, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert counts.get("nvrtc hit", 0) + counts.get("nvcc hit", 0) >= count

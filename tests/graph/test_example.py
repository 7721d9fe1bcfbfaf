import subprocess
import sys

import pytest

from tests.support import REPO


@pytest.mark.gpu
def test_the_example_trains_to_the_same_losses_and_then_is_refused():
    command = [sys.executable, REPO / "examples/guarded_training.py"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "the same losses as without the graph: True" in output
    assert "StaleGraphError: the graph cannot be replayed: 3 things changed" in output
    assert "layers.3.linear1.weight  was replaced" in output

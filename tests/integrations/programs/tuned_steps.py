"""Steps with the tuned sum. One block size is fastest in the first run, and another later."""

import os
from pathlib import Path

import tuned_sum

import identity

os.environ["FASTEST"] = "1024" if Path("has-run").exists() else "128"
Path("has-run").touch()
for _ in range(2):
    identity.trace.note("sums", tuned_sum.run())
    identity.trace.step()

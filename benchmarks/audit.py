"""A warm audit with no sources, beside a process that only starts Python and the driver."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.running import REPO, table

RUNS = 7
COMMANDS = {
    "start Python and list the devices": [
        "-c",
        "from identity.cuda.device import devices; devices()",
    ],
    "`identity audit`": ["-m", "identity", "audit"],
}


def seconds(arguments, environment):
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments], cwd=REPO, env=environment, capture_output=True, check=True
    )
    return time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {
            "IDENTITY_CACHE_DIR": f"{scratch}/store",
            "PYTHONPYCACHEPREFIX": f"{scratch}/bytecode",
            "PYTHONDONTWRITEBYTECODE": "",
        }
        rounds = [[seconds(c, environment) for c in COMMANDS.values()] for _ in range(1 + RUNS)]
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    rows = zip(COMMANDS, medians, strict=True)
    table(("warm", "time", "ratio"), [(n, f"{t:.2f} s", f"{t / medians[0]:.1f}") for n, t in rows])


if __name__ == "__main__":
    main()

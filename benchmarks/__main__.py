"""Every benchmark that can run here, each in a process of its own."""

import importlib.util
import subprocess
import sys

from identity.cuda import device

names = ["speed", "stale", "wrap", "growth", "audit", "reports", "fleet"]
if device.devices() and importlib.util.find_spec("torch"):
    names += ["guard", "many_graphs", "trace", "tuning"]
    names += ["decoding"] if importlib.util.find_spec("transformers") else []
for name in names:
    print(f"## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)

"""The driver and the devices, without initialising CUDA in a process that has not done so.

That would map more libraries, fix CUDA_VISIBLE_DEVICES for good, and break a later fork.
"""

import contextlib
import glob
import os
from collections.abc import Mapping

from identity.audit.collect import child, stubs
from identity.audit.collect.environment import SELECT_DEVICES
from identity.audit.collect.process import Process, this
from identity.cache.local import store as stores
from identity.cuda import device
from identity.files import stamp
from identity.records import from_json, record, to_json


@record("identity.hardware")
class Hardware:
    driver: device.Driver | None
    devices: tuple[device.Device, ...]
    stubs: tuple[str, ...] = ()  # what the loader found in place of a driver


# What a child last saw on behalf of this process, after the circumstances in which it did.
_last: tuple[object, Hardware] | None = None


def here() -> Hardware:
    """Initialises CUDA."""
    devices = device.devices()
    driver = device.driver(stores.for_compiling().hashes)
    return Hardware(driver, devices, () if devices else stubs.mapped_by(this(patterns=())))


def seen_by(process: Process) -> Hardware:
    if process.pid != os.getpid():
        return with_variables(process.environment)
    if _is_initialised(process):
        return here()
    # agree() may be called at every step, and a child process takes tenths of a second.
    global _last
    if not (_last and _last[0] == _circumstances(_last[1])):
        seen = with_variables(process.environment)
        _last = _circumstances(seen), seen
    return _last[1]


def _circumstances(seen: Hardware) -> object:
    """The variables and files that decide which driver a child loads, and which GPUs it sees."""
    variables = {k: v for k, v in os.environ.items() if k.startswith(("CUDA_", "NVIDIA_", "LD_"))}
    folders = variables.get("LD_LIBRARY_PATH", "").split(":")
    paths = ["/etc/ld.so.cache", *(os.path.join(folder, "libcuda.so.1") for folder in folders)]
    paths += filter(None, [seen.driver.libcuda_path if seen.driver else None, *seen.stubs])
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError):
            stamps[path] = stamp(os.stat(path))
    return variables, stamps, sorted(glob.glob("/dev/nvidia[0-9]*"))


def stubs_of(process: Process, seen: Hardware) -> tuple[str, ...]:
    """The stub drivers that a process has loaded, or that this one would load."""
    # `seen` was found with our own search path, which says nothing of another process's.
    return stubs.mapped_by(process) or (seen.stubs if process.pid == os.getpid() else ())


def _is_initialised(process: Process) -> bool:
    return any("/libcuda.so" in file.path for file in process.mapped) and device.is_initialised()


def with_variables(variables: Mapping[str, str]) -> Hardware:
    """What a process with these variables would see."""
    ours = {name: value for name, value in os.environ.items() if name not in SELECT_DEVICES}
    theirs = {name: variables[name] for name in SELECT_DEVICES if name in variables}
    return from_json(Hardware, child.call(_answer, environment=ours | theirs, timeout=120))


def _answer() -> object:
    return to_json(here())

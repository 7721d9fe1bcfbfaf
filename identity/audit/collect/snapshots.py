"""What each process of a job says of itself, and the private folder in which it says it.

KEY.json       the snapshot
KEY.N.graph    a captured graph, saved once
KEY.signal     held open by the process; not empty once SIGTERM has reached it; its time is
               that of the last `wanted` that the snapshot answers
wanted         touched by whoever wants current snapshots
socket         on which the monitor is asked for the report
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from identity.audit import packing
from identity.audit.collect.process import Process, root_of, start_ticks
from identity.audit.model import Graph, Live
from identity.files import Stamp, stamp
from identity.libraries import Mapped
from identity.records import from_json, replace, to_json
from identity.toolchain.job import Compiler

_SIGNAL_FILE = re.compile(r"(/.*/identity-\w+-\w+)/(\d+-\d+)\.signal")
_PATIENCE = 2  # for a snapshot, in seconds; a call into C can keep a process from answering


class Snapshot(NamedTuple):
    key: str  # the pid, and the time at which this program began in it
    ticks: int | None  # when the process started
    role: str
    is_main: bool  # whether it is the process that `identity run` became
    process: Process
    live: Live
    compilers: tuple[Compiler, ...]
    versions: dict[str, str]  # of the frameworks that it imported
    directory: str
    settings: dict[str, str]  # the variables that lead to its store and ledger
    is_final: bool
    trace: str | None = None  # as a report has it


class Folder:
    def __init__(self, path: str, root: str = "") -> None:
        """`root` leads from here to the job's "/"."""
        self.path, self._root = Path(root + path), root
        self._snapshots: dict[str, tuple[Stamp, Snapshot]] = {}
        self._graphs: dict[tuple[str, int], Graph] = {}

    @classmethod
    def of(cls, pid: int) -> "tuple[Folder, str] | None":
        """The folder of the job that a process is in, and the key of its snapshots."""
        with contextlib.suppress(OSError):
            for descriptor in os.scandir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if match := _SIGNAL_FILE.fullmatch(os.readlink(descriptor)):
                        return cls(match[1], root_of(pid)), match[2]
        return None

    def signal_file(self, key: str) -> Path:
        return self.path / f"{key}.signal"

    def save(self, snapshot: Snapshot, graphs_saved: int) -> None:
        """The first `graphs_saved` of its graphs are here already. Raises OSError."""
        graphs = snapshot.live.graphs
        for number, graph in enumerate(graphs[graphs_saved:], graphs_saved):
            packer = packing.Packer()
            nodes = packer.pack(map(packing.split, graph.launches))
            self._put(f"{snapshot.key}.{number}.graph", [graph.place, nodes, packer.parts()])
        process = snapshot.process._asdict() | {
            "mapped": [
                (*f[:3], f.spans[0].start, f.spans[0].stop) for f in snapshot.process.mapped
            ],
            "with_device_code": sorted(snapshot.process.with_device_code),
        }
        fields = {"process": process, "live": replace(snapshot.live, graphs=())}
        self._put(f"{snapshot.key}.json", [to_json(snapshot._asdict() | fields), len(graphs)])

    def confirm(self, key: str, wanted_at: int) -> None:
        os.utime(self.signal_file(key), ns=(wanted_at, wanted_at))

    def wanted_at(self) -> int:
        return (self.path / "wanted").stat().st_mtime_ns

    def refresh(self) -> list[Snapshot]:
        """Has the processes that still run bring their snapshots up to date; returns the late."""
        asked, deadline = time.time_ns(), time.monotonic() + _PATIENCE
        os.utime(self.path / "wanted", ns=(asked, asked), follow_symlinks=False)
        asked = self.wanted_at()  # The file system may have rounded it.
        while True:
            running = (s for s in self.read() if not s.is_final and self.is_alive(s))
            late = [s for s in running if self.signal_file(s.key).stat().st_mtime_ns < asked]
            if not late or time.monotonic() > deadline:
                return late
            time.sleep(0.02)

    def is_alive(self, snapshot: Snapshot) -> bool:
        return start_ticks(f"{self._root}/proc/{snapshot.process.pid}") == snapshot.ticks

    def read(self) -> list[Snapshot]:
        """The snapshots, oldest process first. One that has not changed is the same object."""
        known, self._snapshots = self._snapshots, {}
        for path in self.path.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):  # The monitor removes those that repeat.
                now, before = stamp(path.stat()), known.get(path.stem)
                is_same = before is not None and before[0] == now
                self._snapshots[path.stem] = known[path.stem] if is_same else (now, self._get(path))
        found = (snapshot for _, snapshot in self._snapshots.values())
        return sorted(found, key=lambda snapshot: int(snapshot.key.partition("-")[2]))

    def remove(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            for path in self.path.glob(f"{snapshot.key}.*"):
                path.unlink()

    def _put(self, name: str, value: object) -> None:
        draft = self.path / f"{name}.draft"
        draft.write_text(json.dumps(value))
        draft.replace(self.path / name)

    def _get(self, path: Path) -> Snapshot:
        fields, graphs = json.loads(path.read_bytes())
        process = fields["process"]
        process |= {
            "mapped": [
                Mapped(path, inode, deleted, [range(start, stop)], is_code=True)
                for path, inode, deleted, start, stop in process["mapped"]
            ],
            "with_device_code": frozenset(process["with_device_code"]),
            "patterns": tuple(process["patterns"]),
            "proc": f"{self._root}/proc/{process['pid']}",
            "root": self._root,
        }
        captured = tuple(self._graph(fields["key"], number) for number in range(graphs))
        fields |= {
            "process": Process(**process),
            "live": replace(from_json(Live, fields["live"]), graphs=captured),
            "compilers": tuple(from_json(Compiler, compiler) for compiler in fields["compilers"]),
        }
        return Snapshot(**fields)

    def _graph(self, key: str, number: int) -> Graph:
        if (key, number) not in self._graphs:
            place, nodes, parts = json.loads((self.path / f"{key}.{number}.graph").read_bytes())
            self._graphs[key, number] = Graph(packing.Unpacker(parts).unpack(nodes), place)
        return self._graphs[key, number]

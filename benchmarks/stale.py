"""What each cache serves after the world changes, judged by what it gives with an empty cache."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.running import Refused, call, peers, table

KERNEL = '\nextern "C" __global__ void k(int* o) { *o = V; }\n'
ENTRIES = {"identity": "*.artifact", "cuda_core": "entries/*/*", "ccache": "*R", "cupy": "*.cubin"}
PROBE = "#if __has_include(<new.h>)\n#define V 2\n#else\n#define V 1\n#endif"


class Scene:
    def __init__(self, folder, peer, prelude):
        self.peer, self.folder, self.source = peer, folder, folder / "value.cu"
        self.includes = ["first", "second"] if "<" in prelude else []
        self.write("value.cu", prelude + KERNEL)
        self.write("first/other.h", "")
        self.write("second/v.h", "#define V 1")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def get(self, cache="cache", source=None):
        time.sleep(1.1)  # ccache does not trust a file that was written just now
        return call(self.peer, self.folder / cache, source or self.source, 0, self.includes)[
            "result"
        ]

    def entries(self):
        return set((self.folder / "cache").rglob(ENTRIES[self.peer]))


def edit_keeping_times(scene):
    before = (scene.folder / "second/v.h").stat()
    scene.write("second/v.h", "#define V 2")
    os.utime(scene.folder / "second/v.h", ns=(before.st_atime_ns, before.st_mtime_ns))


def swap(scene):
    """Put the entry of another kernel in the place of ours."""
    (ours,) = [entry for entry in scene.entries() if is_ours(scene, entry)]
    known = scene.entries()
    scene.write("other/value.cu", "#define V 2" + KERNEL)
    scene.get(source=scene.folder / "other/value.cu")
    (theirs,) = scene.entries() - known
    ours.write_bytes(theirs.read_bytes())


def truncate(scene):
    for entry in scene.entries():
        if is_ours(scene, entry):
            os.truncate(entry, entry.stat().st_size // 2)


def is_ours(scene, entry):
    """CuPy caches kernels of its own too; ours is written last."""
    return entry == max(scene.entries(), key=lambda path: path.stat().st_mtime_ns)


SITUATIONS = {
    "header edited": ("#include <v.h>", lambda s: s.write("second/v.h", "#define V 22")),
    "header edited, size and mtime kept": ("#include <v.h>", edit_keeping_times),
    "new header shadows it": ("#include <v.h>", lambda s: s.write("first/v.h", "#define V 2")),
    "`__has_include` target appears": (PROBE, lambda s: s.write("first/new.h", "")),
    "entry swapped for another": ("#define V 1", swap),
    "entry truncated": ("#define V 1", truncate),
}


def outcome(situation, peer):
    prelude, change = SITUATIONS[situation]
    with tempfile.TemporaryDirectory() as folder:
        scene = Scene(Path(folder), peer, prelude)
        try:
            scene.get()
        except Refused as refusal:
            if "extra_digest" not in str(refusal):
                raise
            return "refuses to cache"
        change(scene)
        try:
            return "right" if scene.get() == scene.get(cache="empty") else "**wrong**"
        except Refused:
            return "fails"


def main():
    with ThreadPoolExecutor(2 * os.cpu_count()) as pool:
        rows = {s: [pool.submit(outcome, s, peer) for peer in peers()] for s in SITUATIONS}
    table(["situation", *peers()], [[s, *(f.result() for f in row)] for s, row in rows.items()])


if __name__ == "__main__":
    main()

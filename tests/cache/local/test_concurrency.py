"""Many users of one store, some of whom die."""

import errno
import fcntl
import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from identity import IdentityWarning, toolchain
from identity.cache import get_or_build
from identity.cache.local import maintenance, store
from tests.support import build, finish, forget, start

fork = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def test_one_process_compiles_and_the_others_wait():
    processes = [start("print(flush=True); input(); print(build().origin)") for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert sorted(map(finish, processes)) == ["compiled", *["disk"] * 7]


def test_one_thread_compiles_and_the_others_wait():
    with ThreadPoolExecutor(8) as pool:
        origins = list(pool.map(lambda _: build().origin, range(8)))
    assert origins.count("compiled") == 1


def test_nobody_queues_for_a_kernel_that_cannot_be_cached(monkeypatch):
    tools = toolchain.select("nvrtc", store.current().hashes)
    real, together = tools.compile, threading.Barrier(2, timeout=30)
    monkeypatch.setattr(tools, "compile", lambda job: (together.wait(), real(job))[1])
    with pytest.warns(IdentityWarning), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: build("#define V __TIME__[7]").key, "ab")) == [None, None]


HOLDER = """
    import os
    def hold():
        child = os.fork()
        print(child, flush=True) if child else None
        time.sleep(100)
    identity.cache.get_or_build({}, hold)
"""


@pytest.fixture
def holder():
    """A process that holds the lock, and has forked a worker while it did."""
    with start(HOLDER) as process:
        worker = int(process.stdout.readline())
        yield process
        process.kill()
        os.kill(worker, signal.SIGKILL)


def test_a_killed_holder_releases_the_lock_though_its_fork_lives(holder):
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(get_or_build, {}, lambda: b"mine")
        time.sleep(0.2)
        assert not waiter.done()
        holder.kill()
        assert waiter.result(timeout=30).data == b"mine"


def test_a_stuck_holder_is_waited_for_only_so_long(holder, monkeypatch):
    monkeypatch.setenv("IDENTITY_LOCK_TIMEOUT", "0.1")
    assert get_or_build({}, lambda: b"mine").data == b"mine"


def test_a_file_system_without_locks_still_caches(monkeypatch):
    def no_locks(descriptor, command, *rest, plain=fcntl.fcntl):
        if command == fcntl.F_OFD_SETLK:
            raise OSError(errno.ENOLCK, "No locks available")
        return plain(descriptor, command, *rest)

    monkeypatch.setattr(fcntl, "fcntl", no_locks)
    build()
    forget()
    assert build().origin == "disk"


def payload(number):
    return random.Random(number).randbytes(20_000)


def churn(seed, rounds):
    chance = random.Random(seed)
    for _ in range(rounds):
        forget()
        number = chance.randrange(24)
        assert get_or_build({"n": number}, lambda n=number: payload(n)).data == payload(number)
        if chance.random() < 0.1:
            maintenance.prune(store.current(), chance.choice([0, 100_000]))


def test_32_processes_read_write_and_prune_at_once(monkeypatch):
    monkeypatch.setenv("IDENTITY_CACHE_SIZE", "300K")
    workers = [fork.Process(target=churn, args=(seed, 20)) for seed in range(32)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert {worker.exitcode for worker in workers} == {0}
    assert not maintenance.check(store.current()).damaged


def test_writers_killed_at_random_leave_nothing_to_clean_by_hand(store_dir):
    chance = random.Random(0)
    for seed in range(25):
        worker = fork.Process(target=churn, args=(seed, 10**6))
        worker.start()
        time.sleep(chance.uniform(0.005, 0.05))
        worker.kill()
        worker.join()
        assert worker.exitcode == -signal.SIGKILL
    assert not maintenance.check(store.current()).damaged
    churn(0, 50)
    for path in store_dir.glob("*.tmp"):
        os.utime(path, (0, 0))
    maintenance.prune(store.current())
    assert not list(store_dir.glob("*.tmp"))

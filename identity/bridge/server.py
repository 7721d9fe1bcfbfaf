"""The polling loop. Whatever a job holds, it gets a done record and the bridge goes on."""

import errno
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from identity.bridge import transport, wire
from identity.bridge.transport import Files, Ram
from identity.bridge.wire import Done, Job, JobError, Opcode, Status, Work
from identity.cuda import buffers
from identity.cuda.buffers import DeviceArray
from identity.errors import DriverError
from identity.runtime.modules import Module
from identity.verify import known_answers

# Fills the output from the inputs, and returns the kernel's nanoseconds.
Execute = Callable[[Work, Sequence[known_answers.Floats], NDArray[Any]], int]


def on_gpu(
    module: Module, work: Work, inputs: Sequence[known_answers.Floats], output: NDArray[Any]
) -> int:
    """The kernel sees only buffers of this job's own, so it cannot reach the client's memory."""
    *operands, result = arrays = [DeviceArray(a.shape, a.dtype) for a in (*inputs, output)]
    for operand, values in zip(operands, inputs, strict=True):
        buffers.upload(operand.address, values)
    buffers.fill(result.address, 0xFF, result.nbytes)
    nanoseconds = known_answers.timed(module[work.opcode.name.lower()], arrays, work.n, work.shape)
    buffers.download(result.address, output)
    return nanoseconds


class Bridge:
    def __init__(
        self, files: Ram | Files, execute: Execute, device: str, log: Callable[[str], None]
    ) -> None:
        self._files, self._execute, self._device, self._log = files, execute, device, log
        self._last: int | None = None
        self._undelivered: bytes | None = None

    def serve(self, interval: float, once: bool = False) -> None:
        """Poll for ever; with `once`, until one job is done or a record's file fails."""
        complaint = None
        while True:
            try:
                if self.poll() and once:
                    return
                complaint = None
            except OSError as error:
                if once:
                    raise
                if complaint != str(error):
                    self._log(f"{error}; trying again")
                complaint = str(error)
            time.sleep(interval)

    def poll(self) -> bool:
        """Whether a job was finished. Raises OSError if the job or done file cannot be used."""
        # If a done record is still undelivered, we only retry that, so that no job runs twice.
        if self._undelivered is None:
            job = transport.pending(self._files)
            if job is None or not wire.is_new(job, self._last):
                return False
            self._last, start = job.seq, time.perf_counter_ns()
            done = self._attempt(job)
            host_ns = time.perf_counter_ns() - start
            self._undelivered = wire.done_record(job, done, self._device, host_ns)
        self._files.finish(self._undelivered)
        self._undelivered = None
        return True

    def _attempt(self, job: Job) -> Done:
        try:
            done = self._run(job)
            remark = f"n {job.n}, bad {done.bad}, checksum {done.checksum}"
        except JobError as error:
            done, remark = Done(error.status, error.code), str(error)
        except DriverError as error:
            done, remark = Done(Status.CUDA_ERROR, error.code or 0), str(error)
        except OSError as error:
            done, remark = Done(Status.IO_ERROR, error.errno or errno.EIO), str(error)
        except MemoryError:
            done, remark = Done(Status.IO_ERROR, errno.ENOMEM), "the host is out of memory"
        self._log(f"job {job.seq}, opcode {job.opcode}: status {done.status}; {remark}")
        return done

    def _run(self, job: Job) -> Done:
        work, data = self._files.accept(job)
        inputs = [np.frombuffer(operand, np.float32) for operand in data]
        output: NDArray[Any] = np.empty(
            work.n, np.uint8 if work.opcode is Opcode.MAIL else np.float32
        )
        kernel_ns = self._execute(work, inputs, output)
        if work.opcode is Opcode.MAIL:
            bad, checksum = known_answers.wrong_letters(output), 0.0
        else:
            bad, checksum = (
                known_answers.wrong_sums(inputs[0], inputs[1], output),
                known_answers.checksum(output),
            )
        self._files.deliver(work, output.data.cast("B"))
        return Done(Status.OK, 0, bad, checksum, kernel_ns, output.nbytes)

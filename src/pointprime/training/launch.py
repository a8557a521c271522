"""Runs a function on several ranks: torchrun's processes, or workers that this process starts."""

import atexit
import itertools
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from pointprime.distributed import abort_collectives, join_process_group
from pointprime.errors import PointprimeError, Stopped
from pointprime.subprocesses import (
    repeat_registrations,
    serialise_for_subprocess,
    serialise_registrations,
)
from pointprime.training.device import get_device_type
from pointprime.training.failures import FailureChannel, is_connection_error, monitor_ranks

_FAILURE_KEY = "pointprime/failure"
_is_in_job: ContextVar[bool] = ContextVar("is_in_job", default=False)
_workers_lock = threading.Lock()  # held while this process has workers, and so a process group


@contextmanager
def _mark_job() -> Iterator[None]:
    token = _is_in_job.set(True)
    try:
        yield
    finally:
        _is_in_job.reset(token)


class _TorchrunGroup:
    """Membership of torchrun's process group. It lasts until exit, as ranks join only once."""

    def __init__(self, device_type: str) -> None:
        store, self._rank, world_size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the store outlives restarts
        self._store = dist.PrefixStore(f"attempt{attempt}", store)
        self._job_numbers = itertools.count()
        self._has_failed = False
        self._stack = ExitStack()
        self._stack.enter_context(
            join_process_group(self._store, self._rank, world_size, device_type)
        )
        atexit.register(self._leave_group)

    def run_job[Result](self, job: Callable[[], Result]) -> Result:
        channel = FailureChannel(self._store, f"{_FAILURE_KEY}/{next(self._job_numbers)}")
        self._has_failed = True
        try:
            with _mark_job(), monitor_ranks(channel.read_message):
                result = job()
        except Exception as error:
            channel.publish_error(error, self._rank)
            raise
        self._has_failed = False
        return result

    def _leave_group(self) -> None:
        if self._has_failed:
            abort_collectives()
        self._stack.close()


_torchrun_group: _TorchrunGroup | None = None


def run_on_all_ranks[Result](
    job: Callable[[], Result], worker_job: Callable[[], object], device: str, device_count: int
) -> Result:
    """Call `job` in this process, as one rank of all that share it.

    Outside torchrun, `device_count - 1` workers are started, and each calls `worker_job`, which
    must be picklable. `device` is the value of `--device`.
    """
    global _torchrun_group
    if _is_in_job.get():
        return job()
    if _workers_lock.locked():
        raise PointprimeError(
            "Another thread is running a job with devices > 1, which needs the process to itself. "
            "Wait for it to end, or start this job in another process."
        )
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        _torchrun_group = _TorchrunGroup(get_device_type(device))
    if _torchrun_group:
        return _torchrun_group.run_job(job)
    if dist.is_initialized() or device_count == 1:
        return job()
    device_type = get_device_type(device)
    if ":" in device:
        raise PointprimeError(
            f"--device {device} is one device, and --devices is {device_count}. "
            "Choose several GPUs with CUDA_VISIBLE_DEVICES."
        )
    if device_type == "cuda" and device_count > torch.cuda.device_count():
        raise PointprimeError(
            f"--devices is {device_count}, but this machine has {torch.cuda.device_count()} GPUs."
        )
    with _workers_lock, _mark_job(), tempfile.TemporaryDirectory() as directory:
        return _run_with_workers(job, worker_job, device_type, device_count, Path(directory))


def _run_with_workers[Result](
    job: Callable[[], Result],
    worker_job: Callable[[], object],
    device_type: str,
    world_size: int,
    directory: Path,
) -> Result:
    """This process is rank 0, so that its progress, messages and result reach the caller."""
    thread_count = torch.get_num_threads()
    threads_per_rank = max(thread_count // world_size, 1)
    pickled_job = serialise_for_subprocess(
        worker_job, "An argument", "Define its class in a module, or use one device."
    )
    call = (serialise_registrations(), pickled_job, device_type, world_size, threads_per_rank)
    (directory / "call").write_bytes(pickle.dumps(call))
    store = dist.FileStore(str(directory / "store"), world_size)
    channel = FailureChannel(store, _FAILURE_KEY)
    workers = [_start_worker(directory, rank) for rank in range(1, world_size)]

    def get_failure_message() -> str | None:
        statuses = [worker.poll() for worker in workers]  # a worker publishes before it exits
        return channel.read_message() or _describe_exit_statuses(statuses)

    def kill_workers() -> None:
        for worker in workers:
            worker.kill()

    try:
        if not all(worker.stdout and worker.stdout.readline() for worker in workers):
            raise PointprimeError("A process for one of the --devices failed to start.")
        torch.set_num_threads(threads_per_rank)
        with (
            join_process_group(store, 0, world_size, device_type),
            monitor_ranks(get_failure_message, kill_workers),
        ):
            return job()
    finally:
        torch.set_num_threads(thread_count)
        kill_workers()
        for worker in workers:
            worker.communicate()


def _start_worker(directory: Path, rank: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as m; m.run_worker()", directory],
        env=os.environ | {"LOCAL_RANK": str(rank), "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for rank 0, which tells the others
    )


def _describe_exit_statuses(statuses: list[int | None]) -> str | None:
    for rank, status in enumerate(statuses, 1):
        if status:
            cause = (
                f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            )
            return (
                f"The process of device {rank} {cause}. "
                "To continue, repeat the command, with --resume if it trains."
            )
    return None


def _exit_with_parent() -> NoReturn:
    """Rank 0 holds the output directory's lock, so a worker must not write after it has ended."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def run_worker() -> None:
    """The entry point of a worker. Its one argument is the directory that rank 0 has prepared."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    directory = Path(sys.argv[1])
    rank = int(os.environ["LOCAL_RANK"])
    call = pickle.loads((directory / "call").read_bytes())
    registrations, pickled_job, device_type, world_size, thread_count = call
    repeat_registrations(registrations)
    job = pickle.loads(pickled_job)
    torch.set_num_threads(thread_count)
    logging.getLogger("pointprime").addHandler(logging.NullHandler())
    store = dist.FileStore(str(directory / "store"), world_size)
    os.write(sys.stdout.fileno(), b"ready\n")
    with join_process_group(store, rank, world_size, device_type), _mark_job():
        try:
            job()
        except Stopped:
            pass
        except Exception as error:
            if is_connection_error(error):  # another rank has failed, and reports the cause
                os._exit(0)
            if not isinstance(error, PointprimeError | OSError):
                traceback.print_exc()
            FailureChannel(store, _FAILURE_KEY).publish_error(error, rank)
            os._exit(1)  # leaving an NCCL group in order would wait for the other ranks

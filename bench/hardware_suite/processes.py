"""Runs each measurement in a process of its own, so that a crash or a hang costs only that one."""

import multiprocessing
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Children are forked from a server that has imported PyTorch, which saves seconds for each. The
# server never uses a GPU or a thread pool, so it is safe to fork.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["torch"])


class Failure(Exception):
    """A measurement that gave no result, with the reason in one line."""


@dataclass
class Finished:
    """What a command printed. Each line of its progress comes with the time that it arrived."""

    output: str
    progress: list[tuple[float, str]]


class Supervisor:
    """Starts processes, and ends each at its own time limit or at the deadline of them all."""

    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.running: set[int] = set()

    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    def stop(self) -> None:
        self.deadline = 0
        for pid in list(self.running):
            kill(pid)

    def command(self, arguments: list[str], environment: dict[str, str], limit: float) -> Finished:
        """Runs a program. It has failed if it prints no result, whatever its exit status."""
        with (
            tempfile.TemporaryFile("w+") as output,
            subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                env=os.environ | environment,
                errors="replace",
                process_group=0,
            ) as process,
            self.watching(process.pid, limit),
        ):
            progress = [(time.monotonic(), line.strip()) for line in process.stderr or []]
            status = process.wait()
            output.seek(0)
            result = output.read()
            if status < 0 or not result:
                # A panic's last line only tells how to get a backtrace.
                lines = [line for _, line in progress if line and not line.startswith("note:")]
                raise Failure(": ".join([describe_exit(status), *lines[-1:]]))
        return Finished(result, progress)

    def call(self, function: Callable[[], T], limit: float) -> T:
        """Calls a function in a child process. The function and its result must be picklable."""
        receiver, sender = FORK_SERVER.Pipe(duplex=False)
        process = FORK_SERVER.Process(target=serve, args=(function, sender))
        process.start()
        sender.close()
        assert process.pid is not None
        with receiver, self.watching(process.pid, limit):
            # The child's own workers may keep the pipe open after it has crashed.
            multiprocessing.connection.wait([receiver, process.sentinel])
            with suppress(EOFError):
                if receiver.poll():
                    result: T | Failure = receiver.recv()
                    if isinstance(result, Failure):
                        raise result
                    return result
            process.join()
            raise Failure(describe_exit(process.exitcode or 0))

    @contextmanager
    def watching(self, pid: int, limit: float) -> Iterator[None]:
        """Kills a process and its children when its time is up, or else at the end of the block."""
        seconds = max(min(limit, self.deadline - time.monotonic()), 0)
        timer, start = threading.Timer(seconds, kill, [pid]), time.monotonic()
        self.running.add(pid)
        timer.start()
        try:
            yield
        except Failure:
            if time.monotonic() - start >= seconds:
                raise Failure(f"stopped after {seconds:.0f} s") from None
            raise
        finally:
            timer.cancel()
            kill(pid)
            self.running.discard(pid)


def serve(function: Callable[[], object], sender: Connection) -> None:
    """The body of a child process. What libraries print would bury the table, so it is dropped."""
    os.setpgid(0, 0)
    with Path(os.devnull).open("w") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    try:
        sender.send(function())
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        sender.send(Failure(f"{type(error).__name__}: {first_line}"))


def kill(pid: int) -> None:
    """Kills a child's process group, or the child alone if it has yet to make its group."""
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
        return
    with suppress(ProcessLookupError):
        if os.getpgid(pid) == os.getpgid(0):
            os.kill(pid, signal.SIGKILL)


def describe_exit(status: int) -> str:
    return f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"

"""Runs one function in another process or thread, and hands back its result."""

import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any, TypeVar

_T = TypeVar("_T")
Result = Callable[[], Any]
"""Waits for the function's result. Gives None if the process failed in any way."""

_NEW_INTERPRETER = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "pickle.dump(pickle.load(sys.stdin.buffer)(), sys.stdout.buffer, protocol=5)"
)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def can_fork() -> bool:
    """Forking is quick, but safe only on Linux and while no other Python thread holds a lock."""
    return sys.platform == "linux" and threading.active_count() == 1


def in_background(function: Callable[[], Any]) -> AbstractContextManager[Result]:
    """The process is killed on leaving, and dies with its pipe if this one goes first."""
    return _forked(function) if can_fork() else _spawned(function)


def in_thread(function: Callable[[], _T]) -> Callable[[], _T]:
    """Starts the function. What is returned waits for its result, or raises what it raised."""
    results: list[_T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(function())
        except Exception as error:
            errors.append(error)

    def result() -> _T:
        thread.join()
        if errors:
            raise errors[0]
        return results[0]

    thread = threading.Thread(target=run, daemon=True)  # An executor would take 8 ms to import.
    thread.start()
    return result


def _received(pipe: IO[bytes] | None) -> Any:
    with suppress(EOFError, pickle.UnpicklingError):
        return pickle.load(pipe) if pipe else None
    return None


@contextmanager
def _forked(function: Callable[[], Any]) -> Iterator[Result]:
    import fcntl

    reading, writing = os.pipe()
    with suppress(OSError):  # With the usual 64 KiB, the two would take hundreds of turns.
        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 1 << 20)
    with warnings.catch_warnings():  # Native threads, such as OpenBLAS's, are not touched.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        try:
            os.close(reading)
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(function(), pipe, protocol=5)
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with os.fdopen(reading, "rb") as answer:
            yield lambda: _received(answer)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


@contextmanager
def _spawned(function: Callable[[], Any]) -> Iterator[Result]:
    """Unlike multiprocessing's spawn, this does not import the user's main script again."""
    from subprocess import DEVNULL, PIPE, Popen

    command = [sys.executable, "-I", "-c", _NEW_INTERPRETER]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment) as process:
        try:
            assert process.stdin
            with suppress(BrokenPipeError), process.stdin as request:
                request.write(pickle.dumps(sys.path) + pickle.dumps(function))
            yield lambda: _received(process.stdout)
        finally:
            process.kill()

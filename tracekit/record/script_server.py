"""The process that runs scripts' opening once, and forks an isolated process for each run.

Each request comes over a socket with the run's standard input. The answers are its process id, and
then its exit code. A forked process goes on exactly as `script_main` does in a fresh one.
"""

import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from tracekit.record import script_main
from tracekit.record.forks import Preload
from tracekit.record.isolator import enter, prepare_entering
from tracekit.record.messages import Fork
from tracekit.record.preloading import preloading, run_statements
from tracekit.record.processes import end_with_parent
from tracekit.record.source import holds_module

_LONGEST_REQUEST = 1 << 20
_RECORDER = "import tracekit.record.live.script, tracekit.record.cost"
# What a library imports only on first use, and nearly every script then waits for.
_SOON_NEEDED = {"torch": "torch._dynamo", "transformers": "transformers.modeling_utils"}


def main() -> None:
    end_with_parent()
    channel = socket.socket(fileno=int(sys.argv[1]))
    preload = msgspec.json.decode(sys.argv[2], type=Preload)
    settled: set[str] = set()
    at_start = set(sys.modules)
    with preloading():
        run_statements(preload.statements)
        if "torch" in sys.modules:
            run_statements([_RECORDER])
        if preload.ahead_of_need and "torch" in sys.modules:
            with _noting_reads(settled):
                run_statements(f"import {m}" for by, m in _SOON_NEEDED.items() if by in sys.modules)
    if _hides_own_module(sys.modules.keys() - at_start, preload.folders) or not _can_fork():
        os._exit(0)
    with channel:
        request = _serve(channel)
    enter(request.entrance)
    _give_up_on_changes(settled, Path(request.too_late))
    sys.argv[1:] = request.arguments
    script_main.main()


def _hides_own_module(loaded: set[str], folders: list[str]) -> bool:
    """Such as the script's own `datasets.py`, where a library has imported the package."""
    packages = (name for name in loaded if "." not in name)
    return any(holds_module(Path(folder), name) for name in packages for folder in folders)


def _can_fork() -> bool:
    """Neither a thread nor a GPU that a library has started would work in a fork."""
    if threading.active_count() > 1:
        return False
    if "torch" not in sys.modules:
        return True
    from tracekit.record.machine import cuda_is_out_of_reach

    if (pid := os.fork()) == 0:
        os._exit(int(cuda_is_out_of_reach()))
    return os.waitpid(pid, 0)[1] == 0


def _serve(channel: socket.socket) -> Fork:
    """Returns only in a forked process."""
    while True:
        text, inputs, _, _ = socket.recv_fds(channel, _LONGEST_REQUEST, 1)
        if not text:
            os._exit(0)
        request = msgspec.json.decode(text, type=Fork)
        prepare_entering(request.entrance)
        if (pid := os.fork()) == 0:
            os.setsid()
            end_with_parent()
            os.dup2(inputs[0], 0)
            os.close(inputs[0])
            return request
        os.close(inputs[0])
        channel.send(b"%d" % pid)
        channel.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


@contextmanager
def _noting_reads(names: set[str]) -> Iterator[None]:
    """Gathers the environment variables that are looked up."""
    plain: Any = type(os.environ)

    class Noting(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            names.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Noting
    try:
        yield
    finally:
        os.environ.__class__ = plain


def _give_up_on_changes(settled: set[str], sign: Path) -> None:
    """End the run if it changes a variable that was read before it could, and leave a sign."""
    pid, put, unset = os.getpid(), os.putenv, os.unsetenv
    values = {name: os.environ.get(name) for name in settled}

    def check(name: Any, value: str | None) -> None:
        if values.get(os.fsdecode(name), value) != value and os.getpid() == pid:
            sign.touch()
            os._exit(1)

    def putenv(name: Any, value: Any, /) -> None:
        check(name, os.fsdecode(value))
        put(name, value)

    def unsetenv(name: Any, /) -> None:
        check(name, None)
        unset(name)

    os.putenv, os.unsetenv = putenv, unsetenv

"""The process that loads torch once, and forks a fresh worker for each job.

Jobs arrive on standard input, and messages leave on standard output. The end of the input
means that the recorder is gone, and takes the running worker with it.
"""

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

import msgspec

from tracekit.record.isolator import enter, prepare_entering
from tracekit.record.messages import Exited, Job, Message, Started
from tracekit.record.preloading import flush_output, preloading, run_statements, silenced
from tracekit.record.processes import end_with_parent, family, kill

# Optimizers and the profiler import dynamo on first use, which takes half as long as torch.
_ALWAYS_PRELOADED = ["import torch._dynamo", "import tracekit.record.worker, tracekit.record.cost"]
_SECONDS_TO_REMOVE_FILES = 30


def main() -> None:
    jobs = os.fdopen(os.dup(0), "rb")
    channel = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # Standard output is for results, so what a scenario prints joins the progress.

    def send(message: Message) -> None:
        # The first newline ends whatever a killed worker left half said.
        with open(channel, "wb", closefd=False) as file:
            file.write(b"\n" + msgspec.json.encode(message) + b"\n")

    def work(job: Job) -> NoReturn:
        try:
            send(Started(os.getpid()))
            if job.entrance:
                enter(job.entrance)
            if job.trial:
                from tracekit.record.trial.main import do
            else:
                from tracekit.record.worker import do

            do(job, send)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            flush_output()
            os._exit(0)

    def reap(pid: int) -> None:
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        _kill_group(pid)
        with suppress(BrokenPipeError):
            send(Exited(code))

    statements = msgspec.json.decode(sys.argv[1], type=list[str] | None)
    if statements is not None:
        with preloading():
            run_statements(_ALWAYS_PRELOADED + statements)
    line = jobs.readline()
    while line:
        job = msgspec.json.decode(line, type=Job)
        if not hasattr(os, "fork"):
            work(job)
        if job.ahead:
            os.environ.update(job.variables)
            with preloading(), silenced():
                run_statements(job.ahead)
        if job.entrance:
            prepare_entering(job.entrance)
        pid = os.fork()
        if pid == 0:
            os.setpgid(0, 0)
            end_with_parent()
            work(job)
        reaper = threading.Thread(target=reap, args=(pid,))
        reaper.start()
        line = jobs.readline()
        if not line and reaper.is_alive() and job.entrance:
            kill(family(pid)[1:])  # The first is its supervisor, which then removes its files.
            reaper.join(_SECONDS_TO_REMOVE_FILES)
        if not line and reaper.is_alive():
            _kill_group(pid)
        reaper.join()
    os._exit(0)


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)

"""Starting tracekit's own processes, and making sure that they end."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path
from types import TracebackType

import psutil

import tracekit

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HIGHEST_MMAP_THRESHOLD = 32 << 20
_SPARE_BLOCKS, _SPARE_BLOCK_BYTES = 4, 16 << 20


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs a module's `main` from this very tracekit, whatever the working directory holds."""
    package = Path(tracekit.__file__).parent.parent
    code = (
        "import sys; sys.path[:] = filter(None, sys.path); sys.path.insert(0, sys.argv.pop(1)); "
        f"import tracekit; del sys.path[0]; from {module} import main; main()"
    )
    return [sys.executable, "-c", code, str(package), *arguments]


def end_with_parent() -> None:
    """Have Linux kill this process if its parent dies, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def keep_freed_memory() -> None:
    """glibc gives it back, or not, by the luck of the heap's layout, which the profiler's own
    allocations change. The page faults that follow are then blamed on innocent operators.

    Those allocations also split freed blocks, so that the heap grows by a tensor or two a step.
    It is given room for that in advance.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_MMAP_THRESHOLD, _HIGHEST_MMAP_THRESHOLD)
        spare = [b"\1" * _SPARE_BLOCK_BYTES for _ in range(_SPARE_BLOCKS)]
        del spare


def family(pid: int) -> list[psutil.Process]:
    """A process and its descendants."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback that the user's code would have had without tracekit around it."""
    ours = f"{Path(tracekit.__file__).parent}{os.sep}"
    kept: list[TracebackType] = []
    while traceback:
        file = traceback.tb_frame.f_code.co_filename
        if not file.startswith(ours) and (kept or file != contextlib.__file__):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def explain_exit(code: int) -> str:
    """How a process ended, to follow its name in a sentence."""
    if code >= 0:
        return f"exited with code {code}"
    hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"

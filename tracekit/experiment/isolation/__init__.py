"""Running a script on a view of the user's files that is thrown away afterwards.

Linux holds the run's file calls (seccomp.py) until a supervisor (supervisor.py, dispatch.py) has
answered them (answers.py) from the run's view. Where there are namespaces, the view is made of
overlay mounts (overlays.py), and only changes are held. Elsewhere it is a table in the supervisor
(view.py, edits.py), which needs no privilege at all, and reads are held too.
"""

import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import msgspec

from tracekit.errors import TracekitError
from tracekit.experiment.isolation.caches import cache_folders
from tracekit.record.isolator import Isolated, Isolator
from tracekit.record.messages import Entrance, Stopped
from tracekit.record.options import Options

_OLDEST_LINUX = (5, 9)  # The first in which a supervisor can hand over an open file.
_OPTION = "Pass --allow-writes to let such runs write to your files"
_TRIAL = "import sys; open(sys.argv[1], 'x').close(); open(sys.argv[1]).close()"


def isolator_for(options: Options) -> Isolator | None:
    """None if the user does without. Raises where nothing can be isolated."""
    if options.allow_writes:
        return None
    overlays = not _obstacle(overlays=True) and not _may_read_a_named_pipe(options)
    if not overlays and (obstacle := _obstacle(overlays=False)):
        raise TracekitError(
            "The script would be repeated or cut short, and here it cannot be kept from your "
            f"files: {obstacle}. Nothing was run. {_OPTION}, for example in a copy of your project."
        )
    return Diversion(overlays)


class Diversion:
    """The `Isolator` of Linux. It gives up `overlays` for good once a run has outgrown them."""

    def __init__(self, overlays: bool) -> None:
        self.overlays = overlays

    @contextmanager
    def isolate(
        self, writable: Sequence[Path], users_own: Sequence[Path], job: str | None = None
    ) -> Iterator[Isolated]:
        import fcntl

        # Not at the top: a supervisor imports this package, and NumPy would give it threads.
        from tracekit.experiment.isolation.scratch import Scratch
        from tracekit.record.folders import scratch_file

        with scratch_file("view") as view, ExitStack() as stack:
            notes = view.parent.resolve()
            view = notes.with_name(f"tracekit-{job}") if job else notes / view.name
            view.mkdir(mode=0o700, exist_ok=True)
            shared = [str(path.resolve()) for path in (*writable, *cache_folders(users_own))]
            in_common = job is not None  # Overlays cannot share what is written to them.
            overlays = self.overlays and not in_common
            scratch = Scratch(str(view), str(notes), shared, in_common, overlays)
            stack.callback(scratch.clear)
            in_use = os.open(view, os.O_RDONLY)
            stack.callback(os.close, in_use)
            fcntl.flock(in_use, fcntl.LOCK_SH)
            entrance = Entrance(f"{__name__}.supervisor", msgspec.json.encode(scratch).decode())
            yield Isolated(entrance, lambda: _explain(scratch.refusal()), scratch.must_repeat)
            if scratch.must_repeat():
                self.overlays = False


def _may_read_a_named_pipe(options: Options) -> bool:
    """With overlays no read is seen, so this could not be stopped."""
    named = [argument.rpartition("=")[2] for argument in options.arguments]
    for path in (*map(Path, named), *Path().glob("*")):
        with suppress(OSError):
            if path.is_fifo():
                return True
    return False


def _explain(refusal: tuple[str, str] | None) -> Stopped | None:
    if refusal is None:
        return None
    what, path = refusal
    reason = f"tracekit stopped the run to protect your files: it {what}"
    where = f" ({path})" if path else ""
    return Stopped("failed", reason, f"{reason}{where}. {_OPTION}.")


@cache
def _obstacle(overlays: bool) -> str | None:
    """Found by trying: a container or a security module can forbid any of the parts."""
    if sys.platform != "linux":
        return "that needs Linux"
    from tracekit.experiment.isolation.syscalls import MACHINES

    if platform.machine() not in MACHINES or sys.maxsize < 2**32:
        return f"that needs a 64-bit Python on {' or '.join(MACHINES)}"
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < _OLDEST_LINUX:
        return "that needs Linux {}.{} or later".format(*_OLDEST_LINUX)
    with tempfile.TemporaryDirectory() as folder, Diversion(overlays).isolate([], []) as isolated:
        file = Path(folder, "trial")
        command = isolated.command([sys.executable, "-I", "-S", "-c", _TRIAL, str(file)])
        trial = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if trial.returncode == 0 and not file.exists():
            return None
    cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    forbidden = "this system does not let one process supervise another's calls with seccomp"
    return f"{forbidden} ({cause})" if cause else forbidden

"""What a recorder needs to keep a process from the user's files. experiment/ provides it."""

import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Protocol

from tracekit.record.messages import Entrance, Stopped
from tracekit.record.processes import python_command


class Isolated(NamedTuple):
    """A fresh view of the files, for one process and its descendants.

    Once the process has ended, `refusal` says whether it was stopped, and for what, and
    `must_repeat` whether it was ended only so as to start again in a view of another kind.
    """

    entrance: Entrance
    refusal: Callable[[], Stopped | None]
    must_repeat: Callable[[], bool]

    def command(self, command: Sequence[str]) -> list[str]:
        """A command that runs `command` in the view."""
        return python_command(__name__, self.entrance.module, self.entrance.argument, *command)


class Isolator(Protocol):
    def isolate(
        self, writable: Sequence[Path], users_own: Sequence[Path], job: str | None = None
    ) -> AbstractContextManager[Isolated]:
        """Writes under `writable` are real. No folder that holds any of `users_own` counts as a
        cache. Processes on one machine that name the same `job` see each other's writes."""


def prepare_entering(entrance: Entrance) -> None:
    """Load what `enter` needs, once for all the processes that are forked from this one."""
    import_module(entrance.module)


def enter(entrance: Entrance) -> None:
    """Go on inside the view. This process must have a single thread."""
    import_module(entrance.module).enter(entrance.argument)


def main() -> None:
    _, module, argument, *command = sys.argv
    enter(Entrance(module, argument))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)

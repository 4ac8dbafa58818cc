"""The recorder's end of `script_server`: runs of a script that need not wait for its imports."""

import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from tracekit.record.messages import Fork
from tracekit.record.processes import python_command

_LONGEST_ANSWER = 32


class Preload(msgspec.Struct):
    """What a server runs before it forks. `folders` hold the scripts' own modules.

    With `ahead_of_need` it also imports what the libraries would on first use.
    """

    statements: list[str]
    folders: list[str]
    ahead_of_need: bool = True


class Forked:
    """As much of `subprocess.Popen` as a recorder uses."""

    def __init__(self, channel: socket.socket, pid: int) -> None:
        self.pid = pid
        self._channel = channel
        self._code: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        if self._code is None:
            if not select.select([self._channel], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("the script", timeout or 0)
            # No answer means that the server was killed, which takes its run with it.
            self._code = int(self._channel.recv(_LONGEST_ANSWER) or -signal.SIGKILL)
        return self._code

    def send_signal(self, number: int) -> None:
        if self._code is None:
            os.kill(self.pid, number)


class Forks:
    """Has a server for each environment and working directory that runs are asked for in.

    Two scripts that share it also share whatever luck there is in a process's memory layout.
    """

    def __init__(self, preload: Preload) -> None:
        self._preload = preload
        self._channels: dict[tuple[str | None, frozenset[tuple[str, str]]], socket.socket] = {}
        self._servers = ExitStack()

    def prepare(self, variables: dict[str, str], directory: str | None) -> socket.socket:
        """The way to the server, which loads in the background if it is new."""
        key = directory, frozenset(variables.items())
        if key not in self._channels:
            self._channels[key] = self._serve(variables, directory)
        return self._channels[key]

    def start(
        self, request: Fork, variables: dict[str, str], directory: str | None, stdin: int | None
    ) -> Forked | None:
        """None if the server has given up. A fresh process then shows why, or does not fail."""
        channel = self.prepare(variables, directory)
        with suppress(OSError), Path(os.devnull).open("rb") as nothing:
            source = nothing.fileno() if stdin in (None, subprocess.DEVNULL) else stdin
            socket.send_fds(channel, [msgspec.json.encode(request)], [source])
            if pid := channel.recv(_LONGEST_ANSWER):
                return Forked(channel, int(pid))
        return None

    def load_nothing_ahead(self) -> None:
        """For scripts that set variables which those imports read."""
        self.close()
        self._preload.ahead_of_need = False

    def close(self) -> None:
        self._servers.close()
        self._channels.clear()

    def _serve(self, variables: dict[str, str], directory: str | None) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._servers.enter_context(ours)
        arguments = str(theirs.fileno()), msgspec.json.encode(self._preload).decode()
        with theirs:
            server = subprocess.Popen(
                python_command("tracekit.record.script_server", *arguments),
                env=variables,
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._servers.callback(server.wait)
        self._servers.callback(server.kill)
        return ours

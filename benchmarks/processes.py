"""Times whole processes, and follows the memory of a process together with its children."""

import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

Command = list[str | Path]


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float


def wall_time(command: Command) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - began


def peak_megabytes(command: Command) -> float:
    """The highest sum of proportional set sizes, in which shared pages count once."""
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
    return peak / 1e6


def side_by_side(commands: dict[str, Command], repeats: int) -> dict[str, Measured]:
    """The median time of interleaved runs. Memory has its own run: watching it takes a core."""
    memory = {name: peak_megabytes(command) for name, command in commands.items()}
    rounds = [
        {name: wall_time(command) for name, command in commands.items()} for _ in range(repeats)
    ]
    return {
        name: Measured(sorted(times[name] for times in rounds)[repeats // 2], memory[name])
        for name in commands
    }

"""What a recording can be asked to do."""

from typing import Literal

from msgspec import Struct


class Options(Struct, kw_only=True, frozen=True):
    """The options of `tracekit record`. None leaves a choice to the recorder.

    `settings` holds the NAME and VALUE of each `--set`, and `scenarios` the functions to record
    (all, when empty). `directory` is the working directory of the script. `allow_writes` lets
    the runs that are repeated or cut short write to the user's files. `lines` follows the
    user's lines, and those of the installed packages in `lines_in`. `keep_freed_memory` spares the
    steps the page faults that glibc's handing memory back would cause.

    The rest concern unmodified scripts. `loop` says which to measure: by default the training, if
    there is any; with "none" the whole script is one region. `seed` seeds Python, NumPy and
    torch before the script can. `from_step` is the first step to trace.
    """

    device: Literal["auto", "cpu", "cuda"] = "auto"
    size: Literal["small", "full"] | None = None
    settings: tuple[tuple[str, str], ...] = ()
    scenarios: tuple[str, ...] = ()
    warmups: int | None = None
    samples: int | None = None
    steps: int = 3
    time_limit: float | None = None
    arguments: tuple[str, ...] = ()
    stop_early: bool = False
    allow_writes: bool = False
    output_to_stderr: bool = False
    loop: Literal["training", "inference", "none"] | None = None
    from_step: int | None = None
    seed: int | None = None
    directory: str | None = None
    lines: bool = True
    lines_in: tuple[str, ...] = ()
    keep_freed_memory: bool = False

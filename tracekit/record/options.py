"""What a recording can be asked to do."""

from typing import Literal

from msgspec import Struct


class Options(Struct, kw_only=True, frozen=True):
    """The options of `tracekit record`. None leaves a choice to the recorder.

    `settings` holds the NAME and VALUE of each `--set`, and `scenarios` the functions to record
    (all, when empty). `arguments`, `stop_early` and `output_to_stderr` concern unmodified
    scripts. `directory` is the working directory of the script.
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
    output_to_stderr: bool = False
    directory: str | None = None

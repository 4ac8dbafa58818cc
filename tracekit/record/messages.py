"""What the recorder and its workers say to each other: one line of JSON a message."""

from typing import Literal

from msgspec import Struct

from tracekit.record.options import Options
from tracekit.record.plan import Plan
from tracekit.store.case import Timing


class Entrance(Struct):
    """How a process isolates itself: by calling `enter(argument)` of this module."""

    module: str
    argument: str


class Job(Struct, kw_only=True):
    """Plan a script, or time its case `case`. Given a `folder`, also trace and store it there.

    `module` is the script's dotted name, if it was given by that. With `trial`, a folder, run
    the script or the case as the trial in that folder asks. The server first runs the statements
    `ahead`, for this job and all later ones.
    """

    script: str
    module: str | None = None
    options: Options
    case: str | None = None
    folder: str | None = None
    variables: dict[str, str] = {}
    among_ranks: bool = False
    preloaded: bool = False
    entrance: Entrance | None = None
    trial: str | None = None
    ahead: list[str] = []


class ScriptJob(Struct):
    """Run an unmodified script as the case of `run`, or with None only time it.

    With `module`, the script's place in `argv` holds a dotted name, to run as `python -m` would.
    """

    options: Options
    case: str
    run: str | None
    started: str
    report: str
    module: bool = False


class Fork(Struct):
    """Run `script_main` with these arguments, in a process forked from one that has loaded torch.

    It makes the file `too_late` and ends, if the script sets what has been read already.
    """

    arguments: tuple[str, ...]
    entrance: Entrance
    too_late: str


class ScriptReport(Struct):
    """What a script's process leaves in the file `report` as it ends."""

    timing: Timing | None = None
    problem: str | None = None
    finished: bool = True


class Started(Struct, tag=True):
    pid: int


class Stage(Struct, tag=True):
    name: str


class Planned(Struct, tag=True):
    """`options` has the device and size that the defaults came to."""

    plan: Plan
    options: Options


class Measured(Struct, tag=True):
    timing: Timing


class Stopped(Struct, tag=True):
    """A job with no result. `reason` is fit to be stored; `details` is for the terminal only."""

    status: Literal["skipped", "failed"]
    reason: str
    details: str = ""
    exit_code: int = 1


class Unforkable(Struct, tag=True):
    """Something that the server preloaded has started CUDA, so its children cannot."""


class Exited(Struct, tag=True):
    code: int


Reply = Planned | Measured | Stopped | Unforkable
Message = Started | Stage | Reply | Exited

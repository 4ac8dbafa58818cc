"""The stored format: `run.json` and `case.json`. Times are microseconds; None means unknown."""

from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from tracekit.errors import FileError
from tracekit.store.files import Location, open_binary
from tracekit.store.lines import Compilation, Loading, SourceLine
from tracekit.store.names import without_keys
from tracekit.store.out_of_memory import OutOfMemory

FORMAT = 1
RUN_FILE = "run.json"
CASE_FILE = "case.json"
TRACE_FILE = "trace.json.gz"
CAPTURE_FILE = "graph-capture-{}.json.gz"


class Loop(Struct, kw_only=True):
    """Which loop was measured. Only loops of one `kind` may be pooled or compared.

    `kind` says what ended a step: the return of a scenario's step, an optimizer's update, a
    backward pass with no optimizer, a model call with neither, or `recording.step()`. `name` is
    the class of that optimizer or model. `traced` and `timed` hold the first and last step,
    counted from 0. `may_train` marks model calls in a script that was stopped before it could
    show whether training follows. `optimizers` counts those that update in a step, if several do.
    """

    kind: Literal["scenario", "optimizer", "backward", "model", "user"]
    name: str | None = None
    traced: tuple[int, int] | None = None
    timed: tuple[int, int] | None = None
    may_train: bool = False
    optimizers: int | None = None


class Timing(Struct, kw_only=True):
    """One process's clock readings. Each sample is the mean of `loops` steps.

    `starved_share` is how much of that time a thread spent waiting for a free core. `loop` is
    None in runs from before it was stored. `trace_is_typical` is False where the traced steps
    took longer than profiling explains, however often they were traced. `passed_over_us` is what
    recurring calls without gradients, such as an agent's rollouts, add to the mean step.
    """

    step_us: list[float]
    loops: int = 1
    first_call_us: float | None = None
    compile_us: float | None = None
    phase_us: dict[str, list[float]] = {}
    profiled_step_us: list[float] = []
    starved_share: float | None = None
    trace_is_typical: bool = True
    passed_over_us: float | None = None
    loop: Loop | None = None


class Environment(Struct, kw_only=True):
    """What affects speed, and nothing that identifies the machine or its user."""

    torch: str
    python: str
    platform: str
    cpu: str
    threads: int
    cores: int | None = None
    gpu: str | None = None
    cuda: str | None = None
    variables: dict[str, str] = {}


class Cost(Struct, kw_only=True):
    """Size and arithmetic of a module with its children, for one step."""

    parameters: int
    trainable_parameters: int
    forward_macs: int | None = None
    forward_flops: int | None = None
    backward_macs: int | None = None
    backward_flops: int | None = None


class ModelCost(Cost, kw_only=True):
    """The whole step's cost. `modules` has the paths of the trace's module marks as keys."""

    modules: dict[str, Cost] = {}
    uncounted_operators: dict[str, int] = {}


class Resident(Struct, array_like=True):
    """A storage that was alive when the traced steps began."""

    device: str
    address: int
    bytes: int
    role: Literal["parameters", "buffers", "gradients", "optimizer"]
    name: str


class Trigger(Struct):
    """What happened at `step` to call for a further trace of a loop.

    For "memory", what was held between steps rose from `before_bytes` to `after_bytes`.
    """

    kind: Literal["slowdown", "memory", "request", "out-of-memory"]
    step: int
    before_bytes: int | None = None
    after_bytes: int | None = None


class Case(Struct, kw_only=True):
    """One combination of a scenario's parameters, as recorded.

    `timings` has an entry per process, the traced one first. `baseline` holds the axis values
    of the sibling that speed-ups refer to. `counts_all_cpu_memory` says that the trace's CPU
    totals include what was held before it began, such as the weights. `held_bytes`
    was allocated on the device as the traced steps began. `origin` tells scripts of one name apart:
    digests of the script's paths from `--out` and from the working directory, with a space between.
    Two cases are of one script if either agrees. `source` has the text of the lines with a cost,
    and `classes` the class of each module's path.
    """

    format: int = FORMAT
    script: str
    scenario: str
    params: dict[str, Any] = {}
    axes: list[str] = []
    baseline: dict[str, Any] | None = None
    position: int = 0
    device: str
    environment: Environment
    timings: list[Timing] = []
    model: ModelCost | None = None
    resident: list[Resident] = []
    counts_all_cpu_memory: bool = False
    held_bytes: int | None = None
    loop: Loop | None = None
    origin: str | None = None
    trigger: Trigger | None = None
    out_of_memory: OutOfMemory | None = None
    source: list[SourceLine] = []
    classes: dict[str, str] = {}
    loading: list[Loading] = []
    compilation: Compilation | None = None
    warnings: list[str] = []

    def __post_init__(self) -> None:
        self.warnings = list(map(without_keys, self.warnings))

    @property
    def is_scenario(self) -> bool:
        """Before loops were stored, only a scenario had its first call timed."""
        if self.loop:
            return self.loop.kind == "scenario"
        return any(timing.first_call_us is not None for timing in self.timings)


class Outcome(Struct, kw_only=True):
    """What became of a planned case. One that stays `pending` was interrupted or is running."""

    case: str
    status: Literal["pending", "recorded", "skipped", "failed"] = "pending"
    reason: str | None = None

    def __post_init__(self) -> None:
        self.reason = self.reason and without_keys(self.reason)


class Run(Struct, kw_only=True):
    """One recording of one script. `started` is an ISO 8601 time in UTC, to the microsecond."""

    format: int = FORMAT
    started: str
    cases: list[Outcome] = []


class _Versioned(Struct):
    format: int


Stored = TypeVar("Stored", bound=Struct)


def read_stored(path: Location, kind: type[Stored]) -> Stored:
    """Read a `case.json`, a `run.json` or a `history.json`."""
    try:
        with open_binary(path) as file:
            text = file.read().decode("utf-8-sig")
        version = msgspec.json.decode(text, type=_Versioned).format
        if version > FORMAT:
            raise FileError(
                path, f"has format {version}, and this tracekit reads {FORMAT}. Upgrade tracekit."
            )
        return msgspec.json.decode(text, type=kind)
    except (OSError, UnicodeError, msgspec.DecodeError, RecursionError) as error:
        raise FileError(path, f"cannot be read ({error}). Restore it, or record again.") from error

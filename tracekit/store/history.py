"""The stored `history.json`: every step of someone else's loop, in bounded space.

Times are microseconds, and steps are counted from 0.
"""

from typing import Literal

from msgspec import Struct

from tracekit.store.case import FORMAT

HISTORY_FILE = "history.json"
# A running job takes a trace when it finds a file of this name in its run's folder.
REQUEST_FILE = "trace-request"

MarkKind = Literal["epoch", "evaluation", "compilation", "trace"]
StallCause = Literal["epoch", "data", "compilation", "busy-machine", "other"]
MemoryBasis = Literal["allocator", "heap", "resident"]


class Spent(Struct, kw_only=True):
    """The run's time. `recorder_us` is tracekit's own, and `after_us` follows the last step."""

    startup_us: float = 0
    warmup_us: float = 0
    steps_us: float = 0
    evaluation_us: float = 0
    stalls_us: float = 0
    recorder_us: float = 0
    after_us: float = 0


class Mark(Struct):
    """Something that happened in a step, or since the one before it."""

    kind: MarkKind
    step: int
    us: float | None = None


class Stall(Struct):
    """A step that took `lost_us` longer than those around it."""

    step: int
    lost_us: float
    cause: StallCause


class Level(Struct, kw_only=True):
    """Steps that ran at one pace. `steps` counts those that the pace was taken from.

    A level that is a slowdown has the earlier one's figures in `before_us` and `before_data_us`.
    `starved_us` is the part of a step that was spent waiting for a free core.
    """

    first_step: int
    last_step: int
    steps: int
    step_us: float
    data_us: float
    starved_us: float = 0
    before_us: float | None = None
    before_data_us: float | None = None
    before_starved_us: float | None = None

    @property
    def own_us(self) -> float:
        return self.step_us - self.starved_us

    @property
    def own_before_us(self) -> float | None:
        return self.before_us and self.before_us - (self.before_starved_us or 0)


class Generation(Struct, kw_only=True):
    """A loop that produces a token a step for each of `batch` sequences, after reading a prompt.

    `first_token_us` and `token_us` are medians. `first_token_profiled` says that every prefill
    ran under the profiler. The cache's figures are for the whole batch.
    """

    prompts: int
    batch: int
    prompt_tokens: int
    decode_steps: int
    prefill_us: float
    decode_us: float
    first_token_us: float
    first_token_profiled: bool
    token_us: float
    cache_bytes: int | None
    cache_bytes_a_token: int | None


class StoredHistory(Struct, kw_only=True):
    """Each entry of the three curves stands for `steps_an_entry` steps, and the last may for fewer.

    `step_us` and `data_us` are then means, and `allocated_bytes` is the most held as a step ended.
    `marks` and `stalls` are bounded, and the counts beside them are of all that there were.
    `written` is in seconds since 1970. `starved_us` was spent waiting for a free core. `killed` is
    set by the process that started the script, if it saw it die.
    """

    format: int = FORMAT
    script: str
    scenario: str
    written: float
    ended: bool
    killed: bool = False
    trains: bool
    steps: int
    steps_an_entry: int = 1
    step_us: list[float]
    data_us: list[float]
    allocated_bytes: list[int]
    memory_device: str = "cpu"
    memory_basis: MemoryBasis = "heap"
    loader_workers: int = 0
    spent: Spent
    starved_us: float | None = None
    levels: list[Level] = []
    marks: list[Mark] = []
    mark_counts: dict[MarkKind, int] = {}
    stalls: list[Stall] = []
    stall_count: int = 0
    generation: Generation | None = None

"""What `compare --format json` prints. Times are microseconds a step; None means unknown."""

from typing import Any, Literal

from msgspec import Struct

from tracekit.store.discover import Skipped
from tracekit.summary.loop import MeasuredLoop

Verdict = Literal["slower", "faster", "same", "inconclusive"]
Clock = Literal["host", "device"]
Basis = Literal["unprofiled", "profiled steps", "whole trace"]


class Change(Struct, kw_only=True):
    """One phase, module, operator or kernel on one clock. Times leave out its children's."""

    name: str
    clock: Clock
    before_us: float
    after_us: float
    delta_us: float
    before_calls: float | None
    after_calls: float | None
    status: Literal["changed", "appeared", "vanished"]


class LineChange(Change, kw_only=True):
    """A line of the user's code. `before_line` is where it stood before the edit, as "a.py:9"."""

    file: str | None
    line: int | None
    text: str | None
    before_line: str | None
    before_text: str | None


class ModuleChange(Change, kw_only=True):
    """`name` is its path, `parent` that of the module around it, and `kind` its class."""

    parent: str | None = None
    kind: str | None = None


class MemoryPart(Struct):
    """What one role, such as `activations`, holds at the peak."""

    name: str
    before_bytes: int
    after_bytes: int
    delta_bytes: int


class MemoryChange(Struct, kw_only=True):
    """`measure` is `growth`, the peak over the baseline, where a side's true peak is unknown.

    `shapes_vary` says that the sides' steps had inputs of different sizes, so that `ratio` is
    partly chance. `least_ratio` is what it surely is at least, and what the gate judges.
    """

    device: str
    measure: Literal["peak", "growth"]
    before_bytes: int
    after_bytes: int
    delta_bytes: int
    ratio: float | None
    least_ratio: float | None
    shapes_vary: bool = False
    parts: list[MemoryPart]


class CaseSide(Struct, kw_only=True):
    """`process_us` has one step time for each process. `path` is None for a discarded trace.

    Where long waits for a core were taken off, `with_waits_us` is those processes' mean with them.
    """

    label: str
    path: str | None
    step_us: float | None
    process_us: list[float]
    steps: int | None
    loop: MeasuredLoop | None
    captured_in: list[str] = []
    with_waits_us: float | None = None


class CaseComparison(Struct, kw_only=True):
    """`ratio` is step time after ÷ before, and `basis` says which clock readings it is from.

    `spread` says whether the interval rests on how much the processes were seen to differ, or on
    an allowance for that. `remedy` says what would settle an inconclusive verdict. Changes come
    largest first. `memory_only` marks two memory snapshots, which have no times to judge.
    """

    label: str
    scenario: str | None
    params: dict[str, Any]
    rank: int | None
    ratio: float | None
    interval: tuple[float, float] | None
    spread: Literal["measured", "assumed"] | None
    same_loop: bool
    verdict: Verdict
    basis: Basis | None
    remedy: str | None
    before: CaseSide
    after: CaseSide
    differences: list[str]
    notes: list[str]
    phases: list[Change]
    lines: list[LineChange] = []
    modules: list[ModuleChange]
    operators: list[Change]
    kernels: list[Change]
    memory: list[MemoryChange]
    memory_only: bool = False


class Gate(Struct, kw_only=True):
    """The outcome of `--fail-above`. A regression fails it even if other cases are unjudged."""

    percent: float
    outcome: Literal["passed", "failed", "cannot judge"]
    regressions: list[str]
    unjudged: list[str]
    notes: list[str]


class Comparison(Struct, kw_only=True):
    """`confidence` holds for all the intervals at once. It and `tolerance` are shares of 1.

    `skipped` lists the files that could not be read, and the cases that failed to record.
    """

    schema: int = 1
    before: str
    after: str
    confidence: float
    tolerance: float
    interleaved: bool
    cases: list[CaseComparison]
    only_before: list[str]
    only_after: list[str]
    skipped: list[Skipped]
    notes: list[str]
    gate: Gate | None = None

"""Keeps the history of a loop, and writes it out as the loop goes."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from time import perf_counter_ns

import msgspec

from tracekit.record.history.clock import Lap, StepClock
from tracekit.record.history.curves import Curves
from tracekit.record.history.gauges import MemoryGauge, MemoryRises, Starvation
from tracekit.record.history.generation import Generating
from tracekit.record.history.levels import Levels
from tracekit.record.history.pacing import Chore
from tracekit.record.history.stalls import Block, Stalls
from tracekit.store.case import Trigger
from tracekit.store.history import HISTORY_FILE, Mark, MarkKind, Spent, Stall, StoredHistory
from tracekit.store.writing import replacing

# Together a tenth of the 1% that watching may cost.
_SHARE_FOR_WRITING, _SHARE_FOR_MEMORY = 0.0005, 0.0005
_GROWTH_A_WRITE = 1.25
_MOST_MARKS_OF_A_KIND = 256
_RECENT_BLOCKS = 2


class HistoryFile:
    """`began_ns` is when the script or the block began, on the clock of `perf_counter_ns`."""

    def __init__(self, folder: Path, script: str, scenario: str, began_ns: int) -> None:
        self.path = folder / HISTORY_FILE
        self.script, self.scenario, self.began_ns = script, scenario, began_ns
        self.chore = Chore(_SHARE_FOR_WRITING)


class History:
    """The steps that one kind of evidence ends. `on_trigger` hears what is worth another trace.

    The first `warmups` steps, and those that the recorder or a compiler disturbed, are in the
    curves but not in the levels. Nor are the batches that a loader's workers prepared meanwhile.
    """

    def __init__(
        self,
        file: HistoryFile,
        clock: StepClock,
        gauge: MemoryGauge,
        trains: bool,
        warmups: int,
        on_trigger: Callable[[Trigger], None],
    ) -> None:
        self.steps = 0
        self.generating: Generating | None = None
        self._file, self._clock, self._gauge = file, clock, gauge
        self._trains, self._warmups, self._on_trigger = trains, warmups, on_trigger
        self._curves, self._starvation, self._rises = Curves(), Starvation(), MemoryRises()
        self._levels = Levels(lambda step: on_trigger(Trigger("slowdown", step)))
        self._stalls = Stalls(self._add_block, self._starvation.share)
        self._recent: deque[Block] = deque(maxlen=_RECENT_BLOCKS)
        self._marks: dict[MarkKind, deque[Mark]] = defaultdict(
            lambda: deque(maxlen=_MOST_MARKS_OF_A_KIND)
        )
        self._mark_counts: Counter[MarkKind] = Counter()
        self._reading = Chore(_SHARE_FOR_MEMORY)
        self._held = self._ready_batches = self._steps_written = 0
        self._ordinary_from = warmups
        self._warmup_us = self._steps_us = self._evaluation_us = 0.0

    def expect_loader(self, workers: int, ready_batches: int) -> None:
        self._stalls.expect_rounds(workers)
        self._ready_batches = ready_batches

    def add(self, lap: Lap, compile_us: float, disturbed: bool) -> None:
        us, data_us, evaluation_us, new_epoch = lap
        step = self.steps
        self.steps += 1
        self._steps_us += us
        if evaluation_us or new_epoch or compile_us or disturbed or step < self._warmups:
            self._note_unusual(step, lap, compile_us, disturbed)
        is_ordinary = step >= self._ordinary_from
        if (generating := self.generating) and generating.is_sure:
            # Both the time and the memory of a token grow with the text, as they should.
            self._levels.finds_slowdowns = False
            self._rises.forget()
            is_ordinary &= not generating.holds_prefill
        if (now := perf_counter_ns()) >= self._reading.due_ns:
            self._read_memory(step, now)
        self._curves.add(us, data_us, self._held)
        if is_ordinary:
            self._stalls.add((step, us, data_us, new_epoch))

    def add_put_off(self, times_ns: list[tuple[int, int]], disturbed: bool) -> None:
        """As the clock has noted them. They get the latest reading of the memory."""
        steps = [
            (step, ns / 1000, data_ns / 1000, False)
            for step, (ns, data_ns) in enumerate(times_ns, self.steps)
        ]
        self.steps += len(steps)
        for _, us, data_us, _ in steps:
            self._steps_us += us
            self._curves.add(us, data_us, self._held)
        if not disturbed:
            self._stalls.add_put_off([step for step in steps if step[0] >= self._ordinary_from])

    def _note_unusual(self, step: int, lap: Lap, compile_us: float, disturbed: bool) -> None:
        us, _, evaluation_us, new_epoch = lap
        if new_epoch:
            self.mark("epoch", step)
        if evaluation_us:
            self._evaluation_us += evaluation_us
            self.mark("evaluation", step, evaluation_us)
        if compile_us:
            self.mark("compilation", step, compile_us)
        if step < self._warmups:
            self._warmup_us += us
        elif compile_us and not evaluation_us:
            self._stalls.note(Stall(step, min(compile_us, us), "compilation"))
        if disturbed or step < self._warmups:
            self._rises.forget()
        if disturbed or compile_us or step < self._warmups:
            # The step after a pause finds the caches cold.
            self._ordinary_from = max(step + 2 + self._ready_batches, self._warmups)

    def _read_memory(self, step: int, began_ns: int) -> None:
        self._held = self._gauge.read()
        if step >= self._ordinary_from and (rise := self._rises.add(step, self._held)):
            self._on_trigger(Trigger("memory", *rise))
        self._reading.done(began_ns)

    def _add_block(self, block: Block) -> None:
        self._recent.append(block)
        self._levels.add(block)

    def mark(self, kind: MarkKind, step: int, us: float | None = None) -> None:
        self._marks[kind].append(Mark(kind, step, us))
        self._mark_counts[kind] += 1

    def recent_rounds(self) -> tuple[list[float], int]:
        """The latest ordinary steps' times, each the mean of a loader's round, and its length."""
        times = [step[1] for block in self._recent for step in block.steps]
        loops = max(self._stalls.loader_workers, 1)
        ends = range(loops, len(times) + 1, loops)
        return [sum(times[end - loops : end]) / loops for end in ends], loops

    def write_if_due(self) -> None:
        """A run that is killed while young keeps most of its steps too."""
        now_ns = perf_counter_ns()
        if now_ns >= self._file.chore.due_ns or self.steps > _GROWTH_A_WRITE * self._steps_written:
            self._steps_written = self.steps
            self._write(ended=False)
            self._file.chore.done(now_ns)

    def finish(self) -> None:
        self._stalls.finish()
        self._levels.finish()
        after_us = self._clock.since_step_ns / 1000
        if self._trains and self._clock.unusual_calls > 0:
            evaluation_us = min(self._clock.evaluation_ns / 1000, after_us)
            self._evaluation_us, after_us = (
                self._evaluation_us + evaluation_us,
                after_us - evaluation_us,
            )
            self.mark("evaluation", self.steps, evaluation_us)
        self._write(ended=True, after_us=after_us)

    def _write(self, ended: bool, after_us: float = 0) -> None:
        file, (step_us, data_us, held) = self._file, self._curves.read()
        history = StoredHistory(
            script=file.script,
            scenario=file.scenario,
            written=time.time(),
            ended=ended,
            trains=self._trains,
            steps=self.steps,
            steps_an_entry=self._curves.steps_an_entry,
            step_us=step_us,
            data_us=data_us,
            allocated_bytes=held,
            memory_device=self._gauge.device,
            memory_basis=self._gauge.basis,
            loader_workers=self._stalls.loader_workers,
            spent=self._spent(after_us),
            starved_us=self._starvation.total_us,
            levels=self._levels.read(),
            marks=[mark for marks in self._marks.values() for mark in marks],
            mark_counts=dict(self._mark_counts),
            stalls=self._stalls.kept,
            stall_count=self._stalls.count,
            generation=self.generating.read() if self.generating else None,
        )
        # What the kernel has been given outlives a killed process, and the disk is slow.
        with replacing(file.path, durable=ended) as stream:
            stream.write(msgspec.json.encode(history))

    def _spent(self, after_us: float) -> Spent:
        clock = self._clock
        before_ns = (clock.first_step_ns or 0) - self._file.began_ns
        return Spent(
            startup_us=max(before_ns - clock.evaluation_before_ns, 0) / 1000,
            warmup_us=self._warmup_us,
            steps_us=max(self._steps_us - self._warmup_us - self._stalls.lost_us, 0),
            evaluation_us=self._evaluation_us + clock.evaluation_before_ns / 1000,
            stalls_us=self._stalls.lost_us,
            recorder_us=clock.paused_ns / 1000,
            after_us=after_us,
        )

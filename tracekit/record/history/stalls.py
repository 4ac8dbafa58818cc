"""Tells single slow steps from the pace around them, a block of steps at a time."""

import heapq
import math
from collections.abc import Callable
from typing import NamedTuple

from tracekit.store.history import Stall, StallCause

_BLOCK_STEPS = 8
_MOST_KEPT = 512
# A scheduler's time slice is a few milliseconds, so shorter delays befall any process.
_LEAST_LOST_US = 5000
_SHORTEST_TIME_SLICE_US = 1000
# Of eight normal values, the third and the sixth are this many standard deviations apart.
_QUARTILES_APART = 0.95
_MOSTLY = 0.8

# A step's number, its time, its wait for data, and whether it began an epoch.
Step = tuple[int, float, float, bool]


class Block(NamedTuple):
    """Consecutive ordinary steps. The times are means, with a stall counted as a usual step.

    `unhindered_us` leaves out the wait for a free core, which is no doing of the script's.
    `spread_us` is the steps' standard deviation, as their quartiles give it.
    """

    steps: list[Step]
    step_us: float
    data_us: float
    unhindered_us: float
    spread_us: float


class _Unjudged(NamedTuple):
    steps: list[Step]
    times: list[float]  # in order of size
    starved_share: float

    @property
    def upper_quartile_us(self) -> float:
        return self.times[(len(self.times) - 1) * 3 // 4]


class Stalls:
    """A stall is a step that takes twice the upper quartile of the blocks on both sides.

    So the first steps of a lasting slowdown are none. Each block goes to `on_block` once judged.
    `starved_share` gives the part of the time since it was last called that was spent coreless.
    """

    def __init__(
        self, on_block: Callable[[Block], None], starved_share: Callable[[], float]
    ) -> None:
        self.kept: list[Stall] = []
        self.count = 0
        self.lost_us = 0.0
        self.loader_workers = 0
        self._on_block, self._starved_share = on_block, starved_share
        self._block_steps = _BLOCK_STEPS
        self._filling: list[Step] = []
        self._before: _Unjudged | None = None
        self._waiting: _Unjudged | None = None

    def expect_rounds(self, loader_workers: int) -> None:
        """Workers deliver in rounds: one long wait, then none. A block holds whole rounds."""
        self.loader_workers, round_steps = loader_workers, max(loader_workers, 1)
        self._block_steps = math.ceil(_BLOCK_STEPS / round_steps) * round_steps

    def add_put_off(self, steps: list[Step]) -> None:
        """They share a block with the next step, as only their joint wait for a core is known."""
        self._filling += steps

    def add(self, step: Step) -> None:
        self._filling.append(step)
        if (count := len(self._filling)) >= self._block_steps:
            self._close_block(count - count % max(self.loader_workers, 1))

    def finish(self) -> None:
        if self._filling:
            self._close_block(len(self._filling))
        if self._waiting:
            self._judge(self._waiting, [self._before or self._waiting])
            self._waiting = None

    def note(self, stall: Stall) -> None:
        self.count += 1
        self.lost_us += stall.lost_us
        self.kept.append(stall)
        if len(self.kept) > _MOST_KEPT:  # The latest show a period, and the longest matter most.
            older, latest = self.kept[: -_MOST_KEPT // 4], self.kept[-_MOST_KEPT // 4 :]
            longest = heapq.nlargest(_MOST_KEPT // 4, older, key=lambda one: one.lost_us)
            self.kept = sorted(longest, key=lambda one: one.step) + latest

    def _close_block(self, count: int) -> None:
        steps, self._filling = self._filling[:count], self._filling[count:]
        after = _Unjudged(steps, sorted([step[1] for step in steps]), self._starved_share())
        if self._waiting:
            self._judge(self._waiting, [self._before, after] if self._before else [after])
        self._before, self._waiting = self._waiting, after

    def _judge(self, block: _Unjudged, neighbours: list[_Unjudged]) -> None:
        steps = block.steps
        total_us, data_us = sum(block.times), sum([step[2] for step in steps])
        starved_us = block.starved_share * total_us
        if block.times[-1] - block.times[0] > _LEAST_LOST_US or len(steps) == 1:
            lost_us, lost_data_us = self._take_out_stalls(steps, neighbours, starved_us)
            total_us, data_us = total_us - lost_us, data_us - lost_data_us
            starved_us = max(starved_us - lost_us, 0)
        # Only the last block can be short, and part of a round says nothing of the pace.
        if len(steps) >= self._block_steps:
            step_us = total_us / len(steps)
            unhindered_us = step_us - starved_us / len(steps)
            spread_us = (
                block.times[-1 - len(steps) // 4] - block.times[len(steps) // 4]
            ) / _QUARTILES_APART
            # Steps that wait for a core differ by that too, which `unhindered_us` is free of.
            spread_us = max(spread_us - 2 * starved_us / len(steps), 0)
            self._on_block(Block(steps, step_us, data_us / len(steps), unhindered_us, spread_us))

    def _take_out_stalls(
        self, steps: list[Step], neighbours: list[_Unjudged], starved_us: float
    ) -> tuple[float, float]:
        """Returns the time that they lost, and how much of that was a wait for data."""
        slower = max(neighbours, key=lambda block: block.upper_quartile_us)
        usual_us = slower.times[len(slower.times) // 2]
        waits = [sorted(step[2] for step in block.steps) for block in neighbours]
        usual_data_us = max(block[len(block) // 2] for block in waits)
        round_us = max(block[-1] for block in waits) if self.loader_workers > 1 else 0
        limit_us = max(2 * slower.upper_quartile_us, usual_us + _LEAST_LOST_US)
        delays = (step[1] - usual_us for step in steps)
        delayed_us = sum(us for us in delays if us > _SHORTEST_TIME_SLICE_US)
        lost_us = lost_data_us = 0.0
        for number, us, data_us, new_epoch in steps:
            if us - min(data_us, 2 * round_us) > limit_us:
                lost, waited = us - usual_us, max(data_us - usual_data_us, 0)
                cause: StallCause = "other"
                if waited > lost / 2:
                    cause = "epoch" if new_epoch else "data"
                # The block's other delays may account for its wait, as beside a checkpoint.
                if starved_us > _MOSTLY * lost and starved_us > delayed_us - lost / 2:
                    cause = "busy-machine"
                self.note(Stall(number, lost, cause))
                lost_us, lost_data_us = lost_us + lost, lost_data_us + min(waited, lost)
        return lost_us, lost_data_us

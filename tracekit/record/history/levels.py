"""Finds the paces at which a loop runs, and the steps at which one gives way to another."""

import math
from bisect import insort
from collections.abc import Callable
from statistics import median

import torch

from tracekit.record.history.stalls import Block, Step
from tracekit.store.history import Level

# A slowdown of 30% must be caught. So a block stands out at half of that, and a run of blocks
# that do is a new pace at two thirds of it.
_STANDS_OUT = 1.15
_SHIFT = 1.2
_PLAINLY_SLOWER, _GLARING = 1.5, 3
_FEWEST_BLOCKS, _FEWEST_IF_GLARING = 4, 2
# What a shift must have cost. At 30% that takes half a second, longer than most disturbances.
_LEAST_DIFFERENCE_US = 120_000
# The longer a pace has held, the more chances noise has had, so the longer a new one must hold.
_SHARE_OF_THE_LEVEL, _LONGEST_PROOF_US = 0.05, 30e6
# Batches vary, and a run of a million steps gives chance a hundred thousand tries.
_STANDARD_ERRORS = 5
_CROWDED_SHARE = 0.1
_MOST_SAMPLES = 256
_MOST_LEVELS = 64


class _Pace:
    """The blocks of one level, sampled evenly once there are many."""

    def __init__(self, first_step: int) -> None:
        self.first_step = self.last_step = first_step
        self.steps = self.blocks = 0
        self.total_us = self._data_us = self.spreads_us = 0.0
        self.before: Level | None = None
        self._stride = 1
        self._times: list[float] = []
        self._unhindered: list[float] = []

    def add(self, block: Block) -> None:
        self.last_step = block.steps[-1][0]
        self.steps += len(block.steps)
        self.total_us += block.step_us * len(block.steps)
        self._data_us += block.data_us * len(block.steps)
        self.blocks += 1
        self.spreads_us += block.spread_us
        if self.blocks % self._stride == 0:
            insort(self._times, block.step_us)
            insort(self._unhindered, block.unhindered_us)
            if len(self._times) == _MOST_SAMPLES:
                del self._times[::2], self._unhindered[::2]
                self._stride *= 2

    @property
    def unhindered_us(self) -> float:
        return self._unhindered[len(self._unhindered) // 2]

    def side_of(self, block: Block) -> int:
        """1 if it is slower than is usual here, -1 if it is quicker, and else 0."""
        us, usual_us, fifth = block.unhindered_us, self.unhindered_us, len(self._unhindered) // 5
        if us > usual_us * _STANDS_OUT and us > self._unhindered[-1 - fifth]:
            return 1
        return -1 if us < usual_us / _STANDS_OUT and us < self._unhindered[fifth] else 0

    def figures(self) -> tuple[float, float]:
        """A step's time, and its wait for data."""
        step_us = (
            self._times[(len(self._times) - 1) // 2] + self._times[len(self._times) // 2]
        ) / 2
        return step_us, step_us * self._data_us / (self.total_us or 1)

    def level(self) -> Level:
        step_us, data_us = self.figures()
        before = self.before
        return Level(
            first_step=self.first_step,
            last_step=self.last_step,
            steps=self.steps,
            step_us=step_us,
            data_us=data_us,
            starved_us=max(step_us - median(self._unhindered), 0),
            before_us=before.step_us if before else None,
            before_data_us=before.data_us if before else None,
            before_starved_us=before.starved_us if before else None,
        )


class Levels:
    """`on_slowdown` is told the first step of each pace that is slower than the run had been."""

    def __init__(self, on_slowdown: Callable[[int], None]) -> None:
        self.finds_slowdowns = True
        self._on_slowdown = on_slowdown
        self._paces: list[_Pace] = []
        self._last_usual: list[Step] = []
        self._unusual: list[Block] = []
        self._unusual_us = 0.0
        self._side = self._exceptions = 0

    def read(self) -> list[Level]:
        return [pace.level() for pace in self._paces]

    def add(self, block: Block) -> None:
        if not self._paces:
            self._paces.append(_Pace(block.steps[0][0]))
        pace = self._paces[-1]
        side = pace.side_of(block) if pace.blocks >= _FEWEST_IF_GLARING else 0
        if self._unusual and side != self._side:
            self._exceptions += 1
            if self._exceptions * _FEWEST_BLOCKS > len(self._unusual):
                self.finish()
        if not self._unusual:
            self._side = side
        if self._side:
            self._unusual.append(block)
            self._unusual_us += block.step_us * len(block.steps)
            if side == self._side and self._has_shifted(pace):
                self._shift(pace)
            else:
                self._drop_mild_beginning()
        else:
            pace.add(block)
            self._last_usual = block.steps

    def finish(self) -> None:
        """The blocks that stood out have proved no new pace, and so belong to the old one."""
        for block in self._unusual:
            self._paces[-1].add(block)
            self._last_usual = block.steps
        self._unusual, self._unusual_us, self._exceptions = [], 0.0, 0

    def _drop_mild_beginning(self) -> None:
        """Blocks that stood out a little must not water down a plain shift that follows them."""
        mild, latest = self._unusual[:-_FEWEST_BLOCKS], self._unusual[-_FEWEST_BLOCKS:]
        if not 0 < len(mild) <= _MOST_SAMPLES:
            return
        usual_us = median(block.unhindered_us for block in mild)
        if all(block.unhindered_us >= _PLAINLY_SLOWER * usual_us for block in latest):
            self._unusual = mild
            self.finish()
            self._unusual, self._side = latest, 1
            self._unusual_us = sum(block.step_us * len(block.steps) for block in latest)

    def _has_shifted(self, pace: _Pace) -> bool:
        blocks = self._unusual
        if self._unusual_us < min(_SHARE_OF_THE_LEVEL * pace.total_us, _LONGEST_PROOF_US):
            return False
        if len(blocks) > _MOST_SAMPLES and len(blocks) % _MOST_SAMPLES:
            return False  # The median of many costs too much to take for each.
        low, high = sorted([median(block.unhindered_us for block in blocks), pace.unhindered_us])
        steps = sum(len(block.steps) for block in blocks)
        if (high - low) * steps < _LEAST_DIFFERENCE_US:
            return False
        spreads = pace.spreads_us / pace.blocks, median(block.spread_us for block in blocks)
        chance_us = math.sqrt(spreads[0] ** 2 / pace.steps + spreads[1] ** 2 / steps)
        if high < _SHIFT * low or high - low < _STANDARD_ERRORS * chance_us:
            if len(blocks) >= _MOST_SAMPLES:
                self.finish()
            return False
        return len(blocks) >= (_FEWEST_IF_GLARING if high >= _GLARING * low else _FEWEST_BLOCKS)

    def _shift(self, old: _Pace) -> None:
        new_us = median(block.step_us for block in self._unusual)
        around = [*self._last_usual, *self._unusual[0].steps, *self._unusual[1].steps]
        new = _Pace(_first_at_new_pace(around, old.figures()[0], new_us))
        old.last_step = max(new.first_step - 1, old.first_step)
        # Coming back from a spell of quick steps is no slowdown.
        longest = max(self._paces, key=lambda pace: pace.steps)
        usual = max(old, longest, key=lambda pace: pace.unhindered_us)
        if len(self._paces) == _MOST_LEVELS:
            self._paces.remove(min(self._paces, key=lambda pace: pace.total_us))
        self._paces.append(new)
        self.finish()
        # Torch's other threads spin while one waits for a core, which no clock tells from work.
        is_crowded = new.unhindered_us < (1 - _CROWDED_SHARE) * new.figures()[0]
        if is_crowded and torch.get_num_threads() > 1:
            return
        if self.finds_slowdowns and new.unhindered_us >= _SHIFT * usual.unhindered_us:
            new.before = usual.level()
            self._on_slowdown(new.first_step)


def _first_at_new_pace(steps: list[Step], old_us: float, new_us: float) -> int:
    """The split that leaves most steps on their own side of the paces' geometric mean."""
    middle = math.sqrt(old_us * new_us)
    best = score = first = 0
    for index, (_, us, _, _) in enumerate(steps[:-1], 1):
        score += -1 if (us > middle) == (new_us > old_us) else 1
        if score >= best:
            best, first = score, index
    return steps[first][0]

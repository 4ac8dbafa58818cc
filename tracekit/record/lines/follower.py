"""Follows the user's lines through Python's hooks, and samples them where hooks cost too much.

A hook takes several times as long as a line of plain Python. So where events come that quickly,
the hooks are let go until the busy code is left, and a second thread looks at it meanwhile.
"""

import sys
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from operator import sub
from time import perf_counter_ns
from types import FrameType
from typing import NamedTuple

from tracekit.record.lines.frames import frame_of
from tracekit.record.lines.trail import OwnFiles, Place, Trail

WINDOW = 256  # Events between two looks at their pace.
# Under the profiler, the quickest operator takes as long as this many calls of an empty function.
_CALLS_AN_OPERATOR = 100
_MOST_HICCUPS = 2  # In a window: a page fault, a collection, another thread's turn.
_MOST_MOVES = 1_000_000  # Of a thread, at 16 bytes each. Beyond these it is only sampled.
_SHORTEST_PAUSE_SECONDS = 0.0002
_LONGEST_PAUSE_SECONDS = 0.02  # In a library call, each look takes a turn from the step.


class Unfollowed(NamedTuple):
    """Where a thread is expected to stay: in busy code of the user's, or in one library call."""

    places: set[Place]
    is_busy: bool


class Follower(ABC):
    """Follows the threads that `join`, until `stop`. `step` counts those that have ended."""

    def __init__(self, own: OwnFiles) -> None:
        self.own = own
        self.root = Place(None, None, 0)
        self.trails: list[Trail] = []
        self.step = 0
        self.is_stopped = False
        self.was_displaced = False
        self._operator_ns = _CALLS_AN_OPERATOR * _empty_call_ns()
        self._unfollowed: dict[Trail, Unfollowed] = {}
        self._wanted = threading.Event()
        self._sampler: threading.Thread | None = None

    @abstractmethod
    def trail(self) -> Trail:
        """That of this thread."""

    @abstractmethod
    def join(self) -> None:
        """Follow this thread from here on, also if it has stepped aside or is being sampled."""

    @abstractmethod
    def step_aside(self) -> None:
        """Until this thread joins again, it stays at its present line and no hook runs."""

    @abstractmethod
    def _has_moved_on(self, trail: Trail) -> None:
        """Called on the sampler's thread, for a thread that is to be followed again."""

    def stop(self, in_child: bool = False) -> None:
        self.is_stopped = True
        self._unfollowed.clear()
        if not in_child:  # There the sampler is gone, and may have held the event's lock.
            self._wanted.set()

    def _new_trail(self) -> Trail:
        self.trails.append(trail := Trail(self.root))
        return trail

    def _locate(self, trail: Trail, frame: FrameType | None) -> None:
        trail.move(self.root.reached_by(frame, self.own))

    def _is_busy(self, trail: Trail, first_move: int) -> bool:
        """Whether there have been many moves since that one, with no time for operators."""
        times = trail.times[first_move:]
        if len(times) < WINDOW // 8 or len(trail.times) > _MOST_MOVES:
            return len(trail.times) > _MOST_MOVES
        gaps: list[int] = sorted(map(sub, times[1:], times))
        return gaps[-1 - _MOST_HICCUPS] < self._operator_ns

    def _leave_unfollowed(self, trail: Trail, busy: Collection[Place] = ()) -> None:
        """While it stays at its present place, or among the `busy` ones."""
        places = {trail.place, *busy}
        if busy:
            # Python switches threads where a loop turns, so samples too find its last line.
            counts = Counter(busy)
            often = (place for place in counts if 2 * counts[place] >= max(counts.values()))
            trail.samples.append((perf_counter_ns(), max(often, key=lambda place: place.line)))
        self._unfollowed[trail] = Unfollowed(places, bool(busy))
        if self._sampler is None:
            self._sampler = threading.Thread(target=self._sample, name="tracekit", daemon=True)
            with suppress(RuntimeError):  # Python is shutting down, or has no room for a thread.
                self._sampler.start()
        if busy:
            self._wanted.set()

    def _end_sampling(self, trail: Trail) -> None:
        if self._unfollowed.pop(trail, None):
            trail.place = Place(None, None, 0)  # So that the next move is noted, wherever to.

    def _sample(self) -> None:
        """Busy code keeps this thread waiting until Python switches, or an operator begins."""
        pause = _LONGEST_PAUSE_SECONDS
        while not self.is_stopped:
            slept_from = perf_counter_ns()
            if self._wanted.wait(pause):
                self._wanted.clear()
                pause = _SHORTEST_PAUSE_SECONDS
                continue
            waited = (perf_counter_ns() - slept_from) / 1e9 - pause
            is_busy = self._look() and waited > sys.getswitchinterval() / 2
            pause = _SHORTEST_PAUSE_SECONDS if is_busy else min(4 * pause, _LONGEST_PAUSE_SECONDS)

    def _look(self) -> bool:
        """True if some thread is in busy code."""
        any_is_busy = False
        for trail, (places, is_busy) in list(self._unfollowed.items()):
            now, frame = perf_counter_ns(), frame_of(trail.ident)
            place = self.root.reached_by(frame, self.own)
            if frame is None:
                self._end_sampling(trail)
            elif trail in self._unfollowed and (is_busy or place not in places):
                trail.samples.append((now, place))
                any_is_busy |= is_busy
                if place not in places:
                    self._has_moved_on(trail)
        return any_is_busy


@cache
def _empty_call_ns() -> float:
    def empty() -> None:
        pass

    def timed(calls: int) -> float:
        began = perf_counter_ns()
        for _ in range(calls):
            empty()
        return (perf_counter_ns() - began) / calls

    return min(timed(100) for _ in range(10))

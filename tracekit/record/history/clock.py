"""Divides the time between two steps' ends: waiting for data, evaluating, and the step itself."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from torch import is_grad_enabled

from tracekit.record.watch.activities import Activity, Arguments, Listener

# These are compared in every step, and looking a member up in its class is slow.
_MODEL, _BATCH, _EPOCH = Activity.MODEL, Activity.BATCH, Activity.EPOCH
_FETCHING = (_BATCH, _EPOCH)
_LEARNING = (Activity.BACKWARD, Activity.UPDATE)
# A step leaves the processor's caches cold, and to keep it at once then takes up to 50 µs.
_QUICK_STEP_NS = 10_000_000
_STEPS_TO_BE_USUAL = 4

# A step's microseconds, its wait for data, the evaluation before it, and whether it began an epoch.
Lap = tuple[float, float, float, bool]


class StepClock(Listener):
    """Its time stands still while the recorder is at work. `on_raised` hears of each failure.

    Calls without gradients are an evaluation, unless every step makes as many, as of a teacher.
    """

    def __init__(self, on_raised: Callable[[Activity, BaseException], None]) -> None:
        self.paused_ns = 0
        self.first_step_ns: int | None = None
        self.evaluation_before_ns = 0
        self.calls_without_gradients = 0
        self._recent_calls: deque[int] = deque(maxlen=_STEPS_TO_BE_USUAL)
        self.put_off: list[tuple[int, int]] = []  # Each step's time and its wait for data, in ns.
        self._room = self._room_until_ns = 0
        self._on_raised = on_raised
        self._thread = get_ident()
        self._paused_at_ns = 0
        self._has_learned = self._is_evaluating = False
        self._step_ns = self._data_ns = self._first_data_ns = self._earlier_data_ns = 0
        self._first_began_epoch = False
        self._fetches_open = self._fetch_ns = 0
        self._epoch_ns: int | None = None
        # Each of these is a time, and the wait for data up to it.
        self._fetching_from: tuple[int, int] | None = None
        self._evaluating_from = self._evaluating_to = 0, 0

    def now_ns(self) -> int:
        return (self._paused_at_ns or perf_counter_ns()) - self.paused_ns

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._paused_at_ns:
            yield
            return
        self._paused_at_ns = began = perf_counter_ns()
        try:
            yield
        finally:
            self.paused_ns += perf_counter_ns() - began
            self._paused_at_ns = 0

    def began(self, activity: Activity, source: Any, arguments: Arguments) -> None:
        self._room = 0
        if activity is _MODEL:
            if not is_grad_enabled():
                self._begin_call_without_gradients()
            elif not self._has_learned:
                self._begin_learning()
            self._fetching_from = None
        elif activity is _BATCH or activity is _EPOCH:
            # A loader on another thread holds nobody up.
            if get_ident() == self._thread:
                self._fetches_open += 1
                if self._fetches_open == 1:
                    self._fetch_ns = now = perf_counter_ns() - self.paused_ns
                    self._fetching_from = self._fetching_from or (now, self._data_ns)
                    if activity is _EPOCH:
                        self._epoch_ns = now
        elif not self._has_learned and activity in _LEARNING:
            self._begin_learning()

    def ended(self, activity: Activity, source: Any, result: Any) -> None:
        if activity is _MODEL:
            if self._is_evaluating:
                self._is_evaluating = False
                self._evaluating_to = self.now_ns(), self._data_ns
        elif self._fetches_open and activity in _FETCHING and get_ident() == self._thread:
            self._fetches_open -= 1
            if not self._fetches_open:
                self._data_ns += perf_counter_ns() - self.paused_ns - self._fetch_ns

    def timed(
        self, next_batch: Callable[[Any], Any], on_raised: Callable[[BaseException], None]
    ) -> Callable[[Any], Any]:
        """Times batches as `began` and `ended` do, in one call."""

        def fetch(batches: Any) -> Any:
            began, data_ns = perf_counter_ns() - self.paused_ns, self._data_ns
            try:
                return next_batch(batches)
            except BaseException as error:
                on_raised(error)
                raise
            finally:
                if not self._fetches_open and get_ident() == self._thread:
                    self._fetching_from = self._fetching_from or (began, data_ns)
                    # A loader inside this one has added its own time, which is part of this.
                    self._data_ns = data_ns + perf_counter_ns() - self.paused_ns - began

        return fetch

    def raised(self, activity: Activity, source: Any, error: BaseException) -> None:
        if source is not None:  # A shortcut gives none, and has counted its time.
            self.ended(activity, source, None)
        self._on_raised(activity, error)

    def _work_began(self) -> tuple[int, int]:
        """Work on a batch begins with fetching it."""
        return self._fetching_from or (self.now_ns(), self._data_ns)

    def _begin_call_without_gradients(self) -> None:
        if not self.calls_without_gradients:
            self._evaluating_from = self._work_began()
        if self.first_step_ns is None:
            self.first_step_ns, self._first_data_ns = self._evaluating_from
        self.calls_without_gradients += 1
        self._is_evaluating = True

    def _begin_learning(self) -> None:
        """The first step begins here, and not with an evaluation before it."""
        self._has_learned = True
        if self.first_step_ns is None or self.calls_without_gradients > 1:
            # A shortcut tells of nothing but the steps' ends.
            self._evaluating_to = max(self._evaluating_to, (self._step_ns, self._earlier_data_ns))
            self.evaluation_before_ns = self.evaluation_ns
            self.first_step_ns, self._first_data_ns = self._work_began()
            self.calls_without_gradients = 0

    @property
    def evaluation_ns(self) -> int:
        """From the first call without gradients since the last training step, to the latest."""
        if not self.calls_without_gradients:
            return 0
        return max(self._evaluating_to[0] - self._evaluating_from[0], 0)

    @property
    def since_step_ns(self) -> int:
        return self.now_ns() - self._step_ns

    def make_room(self, steps: int, ns: int) -> None:
        """Let so many steps be put off within that time, or until any activity is told of."""
        self._room, self._room_until_ns = steps, self.now_ns() + ns

    def puts_off(self) -> bool:
        """End a quick and plain step with no more than a note in `put_off`, if there is room."""
        now, data_ns = perf_counter_ns() - self.paused_ns, self._data_ns
        ns = now - self._step_ns
        if len(self.put_off) >= self._room or now >= self._room_until_ns or ns > _QUICK_STEP_NS:
            return False
        self.put_off.append((ns, data_ns - self._earlier_data_ns))
        self._step_ns, self._earlier_data_ns, self._fetching_from = now, data_ns, None
        return True

    @property
    def unusual_calls(self) -> int:
        """This step's calls without gradients, less twice those that all the latest made."""
        return self.calls_without_gradients - 2 * min(self._recent_calls, default=0)

    def _holds_an_evaluation(self, afresh: bool) -> bool:
        if self.put_off:
            self._recent_calls.append(0)
        self._recent_calls.append(self.calls_without_gradients)
        holds_one = self.unusual_calls > 0
        if afresh:  # The first step's count may hold an evaluation, or lack a teacher's call.
            self._recent_calls.clear()
        return holds_one

    def lap(self, afresh: bool, trains: bool) -> Lap:
        """A step has ended. If steps are counted `afresh`, all since the first began was one."""
        now, self._room = perf_counter_ns() - self.paused_ns, 0
        if afresh:
            if self.first_step_ns is None:
                self.first_step_ns = now
            self._step_ns, self._earlier_data_ns = self.first_step_ns, self._first_data_ns
            self._first_began_epoch |= self._epoch_ns is not None
        ns, data_ns = now - self._step_ns, self._data_ns - self._earlier_data_ns
        evaluation_ns = 0
        new_epoch = self._first_began_epoch if afresh else self._epoch_ns is not None
        if trains:
            if self._holds_an_evaluation(afresh):
                evaluation_ns = self.evaluation_ns
                data_ns -= self._evaluating_to[1] - self._evaluating_from[1]
                new_epoch = (self._epoch_ns or 0) >= self._evaluating_to[0]
            self.calls_without_gradients = 0
        self._step_ns, self._thread, self._fetching_from = now, get_ident(), None
        self._earlier_data_ns, self._epoch_ns = self._data_ns, None
        return (ns - evaluation_ns) / 1000, data_ns / 1000, evaluation_ns / 1000, new_epoch

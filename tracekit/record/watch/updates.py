"""Notices optimizers' updates, through the hooks that torch offers for all optimizers."""

import sys
import threading
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from tracekit.record import internals
from tracekit.record.watch.activities import NO_ARGUMENTS, Activity, Arguments, Shortcut

_MOST_UPDATES_A_STEP = 256


class _Thread(threading.local):
    stepping: FrameType | None = None
    hooked_from: FrameType | None = None


class Updates:
    """An optimizer that another steps, or that its own subclass does, is part of that update.

    The hooks run inside torch's annotation of `step`. With `wait_for_return`, the end is told
    just after it, so that a trace does not charge the listeners' work to the optimizer.
    """

    def __init__(
        self,
        began: Callable[[Activity, Any, Arguments], None],
        ended: Callable[[Activity, Any], None],
    ) -> None:
        self.wait_for_return = False
        # The id of each optimizer that steps, those inside another included.
        self.updated: deque[int] = deque(maxlen=_MOST_UPDATES_A_STEP)
        self.untold = 0
        self._shortcut: Shortcut | None = None
        self._leader = 0
        self._began, self._ended = began, ended
        self._pre_hook: RemovableHandle | None = None
        self._post_hook: RemovableHandle | None = None
        self._wanted = False
        self._thread = _Thread()

    def on(self) -> None:
        self._wanted = True
        self._arrange_hooks()

    def off(self) -> None:
        self._wanted = False
        if frame := self._thread.hooked_from:  # Torch is going through its hooks just now.
            _when_returning(frame, self._arrange_hooks)
        else:
            self._arrange_hooks()

    def divert(self, shortcut: Shortcut | None, leader: Optimizer | None = None) -> None:
        """Tell only the shortcut of updates, or with None, tell of them as usual again."""
        self._shortcut, self._leader = shortcut, id(leader)
        if self._wanted:
            self._arrange_hooks()

    def note_skipped(self, optimizer: Optimizer) -> None:
        """For a shortcut, an update that a scaler has skipped counts like any other."""
        if self._shortcut:
            self.untold += 1
            self._shortcut.updated(optimizer, self.untold)

    def _arrange_hooks(self) -> None:
        if self._wanted and not self._shortcut:
            self._pre_hook = self._pre_hook or register_optimizer_step_pre_hook(self._before)
        elif self._pre_hook:
            self._pre_hook.remove()
            self._pre_hook = None
        if self._wanted:
            self._post_hook = self._post_hook or register_optimizer_step_post_hook(self._after)
        elif self._post_hook:
            self._post_hook.remove()
            self._post_hook = None

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self.updated.append(id(optimizer))
        frame, thread = internals.calling_frame(), self._thread
        if thread.stepping is None or not _is_inside(frame, thread.stepping):
            thread.stepping = thread.hooked_from = frame
            try:
                self._began(Activity.UPDATE, optimizer, NO_ARGUMENTS)
            finally:
                thread.hooked_from = None

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if shortcut := self._shortcut:
            self.untold += 1
            if id(optimizer) == self._leader and shortcut.puts_off():
                return
        frame, thread = internals.calling_frame(), self._thread
        if shortcut:
            thread.hooked_from = frame
            try:
                shortcut.updated(optimizer, self.untold)
            finally:
                thread.hooked_from = None
            return
        if frame is not thread.stepping:
            return
        thread.stepping = None
        if self.wait_for_return and _when_returning(
            frame, lambda: self._ended(Activity.UPDATE, optimizer)
        ):
            return
        thread.hooked_from = frame
        try:
            self._ended(Activity.UPDATE, optimizer)
        finally:
            thread.hooked_from = None


def _is_inside(frame: FrameType | None, outer: FrameType) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None


def _when_returning(frame: FrameType, act: Callable[[], None]) -> bool:
    """False if cProfile, say, holds Python's only hook on returns."""
    if sys.getprofile() is not None:
        return False

    def on_event(current: FrameType, event: str, argument: object) -> None:
        if event == "return" and current is frame:
            try:  # The hook stays meanwhile, which tells `act` to leave frames' variables alone.
                act()
            finally:
                sys.setprofile(None)

    sys.setprofile(on_event)
    return True

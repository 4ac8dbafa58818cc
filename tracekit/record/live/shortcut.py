"""Follows a plain loop with next to no work, for as long as it stays plain."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from tracekit.record.history.clock import StepClock
from tracekit.record.history.generation import Generating
from tracekit.record.live.steps import StepFinder
from tracekit.record.watch.activities import Activity, Arguments, Shortcut
from tracekit.record.watch.watch import Watch

_PLAIN_STEPS_IN_A_ROW = 4


class PlainSteps(Shortcut):
    """A loop is plain if its leader is a model, or an optimizer whose `step` a step calls once.

    Telling the finder of every model call, backward pass and update costs several times as much.
    """

    def __init__(
        self,
        watch: Watch,
        finder: StepFinder,
        clock: StepClock,
        step_ended: Callable[[bool], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.is_taken = False
        self.timed, self._clock = clock.timed, clock
        self._watch, self._finder = watch, finder
        self._step_ended, self._on_error = step_ended, on_error
        self._leader: Callable[[], Any] = weakref.ref(self)
        self._plain_steps = 0
        # Of the updates that other optimizers make in a row.
        self._others = self._usual_others = self._latest_other = 0

    def consider(self, generating: Generating | None) -> None:
        """Call it as a step ends. `generating` is who wants a model's inputs, if any is tokens."""
        leader = self._finder.settled_leader
        if self.is_taken:
            self._finder.note_untold_steps()
            if leader is not self._leader():
                self.leave()
            return
        updated = self._watch.take_updated()
        if isinstance(leader, Optimizer):
            is_plain = updated.count(id(leader)) == 1
        else:
            is_plain = isinstance(leader, nn.Module)
        self._plain_steps = self._plain_steps + 1 if is_plain else 0
        if self._plain_steps >= _PLAIN_STEPS_IN_A_ROW:
            self._leader = weakref.ref(leader)
            self._others, self._usual_others = 0, len(updated) - 1
            self.leader_called, self.puts_off = None, self._clock.puts_off
            if generating and generating.is_possible and isinstance(leader, nn.Module):
                self.leader_called = partial(self._tell_of_inputs, generating)
                self.puts_off = partial(self._puts_off_a_token, generating)
            self.is_taken = self._watch.take_shortcut(self, leader)

    def _tell_of_inputs(self, generating: Generating, arguments: Arguments) -> None:
        try:
            generating.began(Activity.MODEL, self._leader(), arguments)
        except Exception as error:
            self._on_error(error)

    def _puts_off_a_token(self, generating: Generating) -> bool:
        generating.awaits_step = True
        return not generating.holds_prefill and self._clock.puts_off()

    def leave(self) -> None:
        self._plain_steps = 0
        if self.is_taken:
            self.is_taken = False
            self._finder.note_untold_steps()
            self._watch.leave_shortcut()

    def updated(self, optimizer: Any, number: int) -> None:
        leader = self._leader()
        if leader is None:  # One that is gone has been succeeded by this one.
            self.leave()
        elif optimizer is not leader:
            self._others = self._others + 1 if number == self._latest_other + 1 else 1
            self._latest_other = number
            if self._others > self._usual_others:
                self.leave()
            return
        self.led()

    def led(self) -> None:
        try:
            with self._finder.lock:
                self._step_ended(False)
        except Exception as error:
            self._on_error(error)

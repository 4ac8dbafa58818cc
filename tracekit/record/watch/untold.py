"""What stands in for torch's functions while a shortcut is taken.

Each is a single function, since after a step's work every further call costs about 2 µs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import is_grad_enabled, nn

from tracekit.record.internals import MODULE_CALL, PLAIN_CALL, is_being_traced, never_compile
from tracekit.record.watch.activities import Activity, Shortcut
from tracekit.record.watch.calls import Call, ModuleCalls
from tracekit.record.watch.updates import Updates


@dataclass(frozen=True)
class Untold:
    """`raised` hears of failures. `step_back` ends the watch's stepping aside for compiled code."""

    shortcut: Shortcut
    calls: ModuleCalls
    updates: Updates
    raised: Callable[[Activity, Any, BaseException], None]
    step_back: Callable[[], None]

    def model_calls(self, leader: nn.Module | None = None) -> Call:
        """For all calls with gradients, or else for the leader's, each of which ends a step."""
        leader_id = None if leader is None else id(leader)
        leader_called = self.shortcut.leader_called
        with_gradients = leader is None or is_grad_enabled()
        # Unless layers are watched, compiled ones meet nothing of the watch.
        thread, may_step_aside = self.calls.thread, self.calls.watches_layers

        def call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_another = leader_id and id(model) != leader_id
            if is_another or thread.in_model or is_grad_enabled() is not with_gradients:
                return self.calls.call(model, *args, **kwargs)
            if leader_called and not is_being_traced():
                leader_called((args, kwargs))
            thread.in_model, thread.ignores_regions = True, not may_step_aside
            try:
                run = model.__dict__.get(MODULE_CALL) or getattr(model, PLAIN_CALL)
                result = run(*args, **kwargs)
            except BaseException as error:
                self.raised(Activity.MODEL, None, error)
                raise
            finally:
                thread.in_model = thread.ignores_regions = False
                if may_step_aside:
                    self.step_back()
            if leader_id and not self.shortcut.puts_off() and not is_being_traced():
                self.shortcut.led()
            return result

        return call

    def batches(self, next_batch: Call) -> Call:
        fetch = self.shortcut.timed(next_batch, partial(self.raised, Activity.BATCH, None))
        never_compile(fetch)
        return fetch

    def backward(self, run: Call) -> Call:
        def backward(*args: Any, **kwargs: Any) -> Any:
            try:
                return run(*args, **kwargs)
            except BaseException as error:
                self.raised(Activity.BACKWARD, None, error)
                raise

        never_compile(backward)
        return backward

    def scaled_update(self, step: Call) -> Call:
        def scaled_update(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            updates = self.updates.untold
            try:
                result = step(scaler, optimizer, *args, **kwargs)
            except BaseException as error:
                self.raised(Activity.SCALED_UPDATE, None, error)
                raise
            if self.updates.untold == updates:
                self.updates.note_skipped(optimizer)
            return result

        return scaled_update

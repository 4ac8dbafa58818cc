"""Noticing where steps end in code that knows nothing of tracekit."""

import enum
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from tracekit.record import internals
from tracekit.record.devices import is_capturing
from tracekit.record.watch.activities import Activity, Arguments, Listener

# WGAN's schedule has the longest usual wait for a generator's turn: 100 steps of the critic.
_MOST_TURNS_OF_OTHERS = 256
_MOST_TURNS_OF_A_NEWCOMER = 8
_MOST_REPEATS_OF_ONE_UPDATE = 4


class Evidence(enum.IntEnum):
    """What can end a step, named as `Loop.kind` is. Each outranks those before it."""

    NOTHING = 0
    MODEL = 1
    BACKWARD = 2
    OPTIMIZER = 3
    USER = 4


class _Source(NamedTuple):
    """A model or an optimizer. `part` numbers the calls of `step` that make up one update."""

    owner: weakref.ref[Any]
    part: int


@dataclass
class _Update:
    """An optimizer's latest call of `step`, and how many backward passes there had been."""

    backward_passes: int
    first_parameter: int
    part: int = 0
    repeats: int = 0


class _Thread(threading.local):
    depth = 0  # Of model calls, backward passes and updates.
    pending: tuple[Evidence, object] | None = None
    backward_counts = False
    updated = False


class StepFinder(Listener):
    """Ends a step when the leading optimizer has updated, or its scaler has skipped the update.

    With no optimizer a backward pass ends it, and with neither the leading model's return. The
    leader is the one that appeared last, so a step holds a whole round of two optimizers, or of
    an encoder and a decoder. Once `settled`, only better evidence changes the leader.

    `step_ended` is told whether steps are now counted afresh. `stage` counts the times that one
    optimizer has taken over from another, as in a sweep or a training of two stages.
    """

    def __init__(self, step_ended: Callable[[bool], None], accepted: set[Evidence]) -> None:
        self.evidence = Evidence.NOTHING
        self.leader_name: str | None = None
        self.settled = False
        self.has_trained = False
        self.activities = self.stage = 0
        self._steps_led = 0
        self._newcomer: _Source | None = None
        self.loader_workers = 0, 0
        self._step_ended = step_ended
        self._accepted = accepted
        self._thread = _Thread()
        self.lock = threading.RLock()
        self._leader: _Source | None = None
        self._turns: dict[_Source, int] = {}
        self._backward_passes = 0
        self._updates: weakref.WeakKeyDictionary[Optimizer, _Update] = weakref.WeakKeyDictionary()

    @property
    def is_between_activities(self) -> bool:
        return not self._thread.depth

    def began(self, activity: Activity, source: Any, arguments: Arguments) -> None:
        thread = self._thread
        self.activities += 1
        if activity is Activity.MODEL:
            thread.depth += 1
        elif activity is Activity.BACKWARD:
            if not internals.in_backward():
                thread.backward_counts = not internals.builds_a_further_graph(arguments[0])
            thread.depth += 1
        elif activity is Activity.UPDATE:
            thread.updated = True
            thread.depth += 1
        elif activity is Activity.SCALED_UPDATE:
            thread.updated = False
        elif activity is Activity.EPOCH and torch.is_grad_enabled():
            workers = source.num_workers
            self.loader_workers = workers, workers * (source.prefetch_factor or 0)

    def ended(self, activity: Activity, source: Any, result: Any) -> None:
        thread = self._thread
        if activity is Activity.MODEL:
            self._left(Evidence.MODEL, source)
        elif activity is Activity.BACKWARD:
            counts = thread.backward_counts and not internals.in_backward()
            self._backward_passes += int(counts)
            self._left(Evidence.BACKWARD if counts else Evidence.NOTHING, self)
        elif activity is Activity.UPDATE:
            # An optimizer in a gradient's hook steps one parameter, in the midst of backward.
            self._left(Evidence.NOTHING if internals.in_backward() else Evidence.OPTIMIZER, source)
        elif activity is Activity.SCALED_UPDATE and not thread.updated:
            thread.depth += 1
            self._left(Evidence.OPTIMIZER, source)

    def raised(self, activity: Activity, source: Any, error: BaseException) -> None:
        if activity in (Activity.MODEL, Activity.BACKWARD, Activity.UPDATE):
            self._thread.depth = max(self._thread.depth - 1, 0)
            self._thread.pending = None

    @property
    def settled_leader(self) -> object:
        """The leader, if each of its calls ends a step."""
        leader = self._leader
        return leader.owner() if leader and not leader.part and self.settled else None

    @property
    def optimizers(self) -> int:
        """How many have taken turns so far."""
        owners = {source.owner() for source in self._turns}
        return sum(isinstance(owner, Optimizer) for owner in owners)

    def note_untold_steps(self) -> None:
        """The leader has ended steps that were not told of, nor were their backward passes."""
        self._backward_passes += 1
        self._turns = dict.fromkeys(self._turns, 0)

    def end_step(self) -> None:
        self._notice(Evidence.USER, self)

    def replayed(self, evidence: Evidence, graph: object) -> None:
        """A CUDA graph has done again what was captured in it."""
        self.activities += 1
        self._thread.depth += 1
        self._left(evidence, graph)

    def count_afresh(self) -> None:
        """Whatever ends the next step leads from there on."""
        with self.lock:
            self._leader, self.settled = None, False
            self._turns.clear()

    def _left(self, evidence: Evidence, source: object) -> None:
        """What happens inside another activity, as a closure's backward does, waits for its end."""
        thread = self._thread
        thread.depth = max(thread.depth - 1, 0)
        if thread.pending and thread.pending[0] > evidence:
            evidence, source = thread.pending
        if evidence > Evidence.MODEL:
            self.has_trained = True
        thread.pending = (evidence, source) if thread.depth else None
        if not thread.depth and evidence >= self.evidence and evidence in self._accepted:
            self._notice(evidence, source)

    def _notice(self, evidence: Evidence, owner: object) -> None:
        if is_capturing():
            return  # Nothing runs yet, and waiting for the device would spoil the capture.
        with self.lock:
            part = self._part_of_update(owner) if isinstance(owner, Optimizer) else 0
            source = _Source(weakref.ref(owner), part)
            afresh = evidence > self.evidence
            if afresh:
                self.evidence, self.settled, self._leader = evidence, False, None
                self._turns.clear()
            if source != self._leader:
                # Where every step makes a new model or optimizer, each takes over from the last.
                succeeds = self._leader is not None and self._leader.owner() is None
                is_new = source not in self._turns
                self._turns[source] = self._turns.get(source, 0) + 1
                if is_new:
                    self._newcomer = source
                if is_new and not self.settled and not succeeds:
                    afresh = True
                elif not (succeeds or self._has_outlasted_the_leader(source)):
                    return
                elif evidence is Evidence.OPTIMIZER and self._steps_led > 1:
                    self.stage += 1
                self._steps_led = 0
                self._leader = source
                self.leader_name = None if owner is self else _name_of(owner)
            self._steps_led += 1
            self._newcomer = None
            if any(self._turns.values()):
                self._turns = {known: 0 for known in self._turns if known.owner() is not None}
            self._step_ended(afresh)

    def _has_outlasted_the_leader(self, source: _Source) -> bool:
        if source == self._newcomer and self.evidence is Evidence.OPTIMIZER:
            return self._turns[source] > _MOST_TURNS_OF_A_NEWCOMER
        return sum(self._turns.values()) > _MOST_TURNS_OF_OTHERS

    def _part_of_update(self, optimizer: Optimizer) -> int:
        """ZeRO calls `step` once for each share of the parameters, after one backward pass."""
        groups = (group["params"] for group in optimizer.param_groups)
        first = id(next((parameter for group in groups for parameter in group), None))
        update = self._updates.get(optimizer)
        if update is None or update.backward_passes != self._backward_passes:
            update = self._updates[optimizer] = _Update(self._backward_passes, first)
        elif first != update.first_parameter:
            update.part += 1
        elif update.backward_passes and update.repeats < _MOST_REPEATS_OF_ONE_UPDATE:
            update.part += 1
            update.repeats += 1
        else:  # No backward pass divides these updates, so each round of the parameters is one.
            if update.repeats and update.part:
                self._leader, self.settled = None, False
                self._turns.clear()
            update.part = 0
        return update.part


def _name_of(owner: object) -> str:
    if isinstance(owner, torch.cuda.CUDAGraph):
        return "a replayed CUDA graph"
    return str(getattr(owner, "__name__", type(owner).__name__))

"""Decides at which steps further traces are taken, the same ones on every rank."""

import math
from collections import Counter
from contextlib import suppress

import msgspec
from msgspec import Struct

from tracekit.record.ranks import Proposals, rank_and_size
from tracekit.store.case import Trigger
from tracekit.store.history import REQUEST_FILE
from tracekit.store.runs import RunWriter

# Memory that leaks rises for ever, and must leave a trace for a slowdown.
_MOST_UNASKED, _MOST_FOR_MEMORY = 3, 2
_SECONDS_BETWEEN_LOOKS = 0.1
# A look takes 0.3 ms with the keeping of the steps before it, so a lone process does it less often
# once it has run for some thousands of steps.
_STEPS_AT_FIRST_PACE, _MOST_SLOWING = 1000, 4
# One store serves all ranks, so those of a large job look less often.
_RANKS_A_LOOK = 64
_LOOKS_AHEAD, _STEPS_AHEAD = 3, 3


class Appointment(Struct):
    """A trace to begin once `step` steps have ended. With no trigger it replaces the first."""

    step: int
    trigger: Trigger | None


class Schedule:
    """Call `look` when `look_due_ns` has come, and `take` from `next_step` on."""

    def __init__(self, run: RunWriter) -> None:
        self.next_step: float = math.inf
        self.look_due_ns = 0
        self._request = run.folder / REQUEST_FILE
        self._name = f"{run.folder.parent.name}/{run.folder.name}"
        _, self._ranks = rank_and_size() or (0, 1)
        self._seconds = _SECONDS_BETWEEN_LOOKS * math.ceil(self._ranks / _RANKS_A_LOOK)
        self._proposals = Proposals(self._name) if self._ranks > 1 else None
        self._wanted: list[Trigger | None] = []
        self._appointment: Appointment | None = None
        self._taken: Counter[str] = Counter()
        self._latest: dict[str | None, int] = {}

    def want(self, trigger: Trigger | None) -> None:
        kind = _kind(trigger)
        # Each rank notices the same thing, a little sooner or later.
        if trigger and kind != "request" and self._latest.get(kind, -1) >= trigger.step:
            return
        self._wanted = [other for other in self._wanted if _kind(other) != kind] + [trigger]
        self.look_due_ns = 0

    def look(self, step: int, step_seconds: float, now_ns: int, is_free: bool) -> None:
        """`is_free` says that no other trace is being taken, or is about to be."""
        slowing = 1 if self._proposals else min(max(step / _STEPS_AT_FIRST_PACE, 1), _MOST_SLOWING)
        self.look_due_ns = now_ns + int(self._seconds * slowing * 1e9)
        with suppress(OSError):  # Only one rank succeeds in taking the request.
            self._request.unlink()
            self.want(Trigger("request", step))
        if self._appointment:
            return
        self._wanted = list(filter(self._is_allowed, self._wanted))
        proposes = is_free and bool(self._wanted)
        if self._proposals is None:
            self._book(Appointment(step, self._wanted[0]) if proposes else None)
            return
        if proposes:  # Far enough ahead for every rank to have looked by then.
            ahead = _STEPS_AHEAD + math.ceil(_LOOKS_AHEAD * self._seconds / step_seconds)
            self._proposals.propose(msgspec.json.encode(Appointment(step + ahead, self._wanted[0])))
        if agreed := self._proposals.next_agreed():
            self._book(msgspec.json.decode(agreed, type=Appointment))

    def take(self, step: int, is_free: bool) -> Appointment | None:
        """None if this rank has missed its step: other steps would not match the other ranks'."""
        appointment, self._appointment, self.next_step = self._appointment, None, math.inf
        return appointment if appointment and appointment.step == step and is_free else None

    def _is_allowed(self, trigger: Trigger | None) -> bool:
        kind, taken = _kind(trigger), self._taken
        if kind == "memory" and taken["memory"] >= _MOST_FOR_MEMORY:
            return False
        return kind in (None, "request") or taken["memory"] + taken["slowdown"] < _MOST_UNASKED

    def _book(self, appointment: Appointment | None) -> None:
        if appointment:
            kind = _kind(appointment.trigger)
            self._appointment, self.next_step = appointment, appointment.step
            self._wanted = [other for other in self._wanted if _kind(other) != kind]
            self._latest[kind] = appointment.step
            self._taken.update([kind] if kind else [])


def _kind(trigger: Trigger | None) -> str | None:
    return trigger.kind if trigger else None

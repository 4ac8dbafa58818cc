"""The host's time, piece by piece, with each piece's phase. Every table of phases sums this."""

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import NO_PHASE, Attribution
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, Intervals, at

BETWEEN_OPERATORS = "(between operators)"
WAITING_FOR_RANKS = "(communication)"
OUTSIDE_STEPS = "(outside steps)"


class HostTime(Struct, frozen=True):
    """A piece for each host row, in order, and then one for each pause in which no phase runs.

    `phase` indexes `names`: the phases, `OUTSIDE_STEPS`, `WAITING_FOR_RANKS` for a pause while
    gloo communicates, and last that of the other pauses. Steps and users' annotations have the
    last too, and no time of their own.
    """

    names: list[str]
    start: Array
    time: Array
    phase: Array

    def totals(self, wanted: Array | None = None) -> Array:
        """Nanoseconds for each name, from all the pieces or the wanted ones."""
        time = self.time if wanted is None else np.where(wanted, self.time, 0)
        return arrays.sum_by(self.phase, time, len(self.names))


class Pauses(Struct, frozen=True):
    """None crosses a step's edge. `during` is the phase that runs both before and after each, or
    else the number of phases."""

    start: Array
    end: Array
    during: Array


def host_time(events: Attribution) -> HostTime:
    host = events.trace.host
    names = [*events.phase_names, OUTSIDE_STEPS, WAITING_FOR_RANKS, BETWEEN_OPERATORS]
    outside, waiting, between = range(len(events.phase_names), len(names))
    idle, gloo = _idle_intervals(events), communicating(events)
    paused = arrays.without(idle, gloo) if len(gloo[0]) else idle
    waits = arrays.without(idle, paused) if len(gloo[0]) else gloo
    start, end = map(np.append, paused, waits)
    unphased = events.phase == NO_PHASE
    # Self times add up to the outermost events. A mark's holds what autograd's thread does for it.
    time = np.append(host.new_self_time(), end - start)
    time[: len(host)][unphased | events.under_other_threads_mark] = 0
    phase = np.where(unphased, between, events.phase)
    phase[outside_steps(events, host.start) & ~unphased] = outside
    of_pauses = np.array([between, waiting], phase.dtype).repeat([len(paused[0]), len(waits[0])])
    return HostTime(names, np.append(host.start, start), time, np.append(phase, of_pauses))


def outside_steps(events: Attribution, time: Array) -> Array:
    """Which times lie before the profiler's first step or after its last."""
    steps = events.steps
    if not len(steps) or steps.of_server:  # A server works between its steps too.
        return np.zeros(len(time), bool)
    outside: Array = (time < steps.start[0]) | (time >= steps.end.max())
    return outside


def communicating(events: Attribution) -> Intervals:
    """When gloo is at work. A thread that waits for it leaves no event of its own."""
    host, gloo = events.trace.host, events.starting("gloo:")
    return arrays.union(host.start[gloo], host.end[gloo])


def pauses(events: Attribution) -> Pauses:
    """The pauses of `host_time`, of either kind, with the phase that each interrupts."""
    host, rows = events.trace.host, events.phase_openers
    start, end = _idle_intervals(events)
    before = at(events.phase[rows], arrays.lookup(host.end[rows], start), NO_PHASE)
    after = at(events.phase[rows], arrays.lookup(host.start[rows], end), NO_PHASE)
    inside = (before == after) & (before != NO_PHASE)
    return Pauses(start, end, np.where(inside, before, len(events.phase_names)))


def _idle_intervals(events: Attribution) -> Intervals:
    """When no thread is in any phase: in the steps, or else from the first event to the last."""
    host, steps, rows = events.trace.host, events.steps, events.phase_openers
    opens, closes = arrays.union(host.start[rows], host.end[rows])
    if len(steps):
        edges = np.concatenate([opens, closes, steps.start, steps.end])
    else:
        attached = ~host.detached
        outer = [host.start[attached].min(), host.end[attached].max()] if attached.any() else []
        edges = np.concatenate([opens, closes, np.array(outer, np.int64)])
    # The parts are each in order, which only a stable sort makes use of.
    order = edges.argsort(kind="stable")
    edges = edges.take(order)
    change = np.zeros(len(edges), np.int8)
    change[: len(opens)], change[len(opens) : 2 * len(opens)] = 1, -1
    is_running = change.take(order).cumsum(dtype=np.int8)[:-1] > 0
    idle = np.flatnonzero((edges[1:] > edges[:-1]) & ~is_running)
    if len(steps):
        idle = idle[steps.at_time(edges.take(idle)) >= 0]
    return edges.take(idle), edges.take(idle + 1)

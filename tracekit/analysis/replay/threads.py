"""Hand-overs between the threads of one process: autograd's, gloo's and any others."""

import numpy as np

from tracekit.analysis.attribution import DATA, OPTIMIZER, Attribution
from tracekit.analysis.replay.links import Links, Reason, links
from tracekit.analysis.replay.points import GLOO_PREFIX, Points, among
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, at
from tracekit.trace.kinds import Kind

# A pause on another thread is its own Python up to this length, and beyond it a wait for work.
_IDLE_NS = 1_000_000
# A thread that was woken runs again within this time, or within a tenth of its wait.
WAKING_NS = 500_000
# A thread that has lost its core gets one again within a few of the scheduler's slices.
_LOST_CORE_NS = 10_000_000
_ISSUES_COLLECTIVE = "c10d::"
_USES_BUCKET = "torch.distributed.ddp.reducer::copy_bucket_to_grad"


class Threads:
    """`lead` is the track that holds the steps, and `caller` the one that runs the model.

    `working` leaves out threads that only poll the device, for which nothing waits.
    """

    def __init__(self, events: Attribution, points: Points) -> None:
        trace, host = events.trace, events.trace.host
        self.events, self.points = events, points
        self._top = np.flatnonzero((host.parent < 0) & ~host.detached)
        self._is_gloo = events.starting(GLOO_PREFIX)

        def count(rows: Array) -> Array:
            return np.bincount(host.track[rows], minlength=len(trace.tracks))

        launches = trace.device.launch
        work = count(self._top[host.kind[self._top] != Kind.RUNTIME]) + count(
            launches[launches >= 0]
        )
        self.working = [t for t in points.threads if work[t]] or list(points.threads)
        self.gloo = count(self._top[self._is_gloo[self._top]]) > 0
        rows = events.activities[host.kind[events.activities] != Kind.RUNTIME]
        own = count(rows[~events.is_node[rows] & (events.inferred_phase[rows] != DATA)])
        nodes, steps = count(rows[events.is_node[rows]]), count(host.kind == Kind.STEP)

        def fitness(track: int) -> tuple[int, ...]:
            return not self.gloo[track], own[track] > 0, not nodes[track], own[track], work[track]

        self.caller = max(self.working, key=fitness, default=-1)
        self.lead = int(steps.argmax()) if steps.any() else self.caller
        if self.lead >= 0 and (own[self.lead] or nodes[self.caller]):
            self.caller = self.lead
        self.autograd = [t for t in self.working if nodes[t] and t not in (self.lead, self.caller)]

    def on_autograd(self, pieces: Array) -> Array:
        found = np.zeros(len(pieces), bool)
        for lane in map(self.points.threads.__getitem__, self.autograd):
            found |= (pieces >= lane.start) & (pieces < lane.stop)
        return found

    def links(self) -> list[Links]:
        found = []
        for track in self.working:
            rows = self._top[self.events.trace.host.track[self._top] == track]
            if track in self.autograd:
                found += self._hand_overs(rows, self.caller, certain=True)
            elif track != self.lead and not self.gloo[track]:
                found += self._hand_overs(rows, self.lead, certain=False)
        if self.gloo.any():
            found += self._collectives()
        return found

    def _hand_overs(self, rows: Array, other: int, *, certain: bool) -> list[Links]:
        """Each burst of rows is set off by the other thread, which may then wait for its end."""
        points, lane = self.points, self.points.threads[other]
        time, enter, leave = points.time, points.enter[rows], points.leave[rows]
        piece = lane.start + np.searchsorted(time[lane], time[enter], "right")
        apart = piece[1:] != piece[:-1]
        if not certain:
            apart = time[enter[1:]] - time[leave[:-1]] > _IDLE_NS
        opens, closes = np.append(True, apart), np.append(apart, True)
        enter, leave, piece = enter[opens], leave[closes], piece[opens]
        real = time[leave] > time[enter]
        enter, leave, piece = enter[real], leave[real], piece[real]
        resumes, waited = self._resumption(lane, leave)
        if certain:
            waited |= (resumes == piece) & (resumes > lane.start) & (resumes < lane.stop)
        called = piece > lane.start
        during = np.minimum(piece, lane.stop - 1)[called]
        return [
            links(Reason.THREAD, piece[called] - 1, enter[called], during=during),
            links(Reason.THREAD, leave[waited], resumes[waited], inferred=not certain),
        ]

    def _resumption(self, lane: slice, ends: Array) -> tuple[Array, Array]:
        """The lane's first point after each of the ends, and whether it seems woken by that."""
        time = self.points.time
        resumes = lane.start + np.searchsorted(time[lane], time[ends])
        piece = np.minimum(resumes, lane.stop - 1)
        waking, silence = time[piece] - time[ends], time[ends] - time[piece - 1]
        woken = self._is_pause(piece) & (silence > waking)
        woken &= waking < np.maximum(WAKING_NS, silence // 10)
        return resumes, woken & (resumes > lane.start) & (resumes < lane.stop)

    def _is_pause(self, pieces: Array) -> Array:
        pause: Array = at(self.events.trace.host.kind, self.points.owner[pieces], 0) < Kind.OPERATOR
        return pause

    def _collectives(self) -> list[Links]:
        """gloo's threads take their work from `c10d::` operators."""
        host, points = self.events.trace.host, self.points
        time, lane = points.time, points.threads[self.caller]
        rows = self._top[self._is_gloo[self._top] & (host.track[self._top] != self.caller)]
        rows = rows[np.argsort(host.start[rows], kind="stable")]
        rows = rows[time[points.leave[rows]] > time[points.enter[rows]]]
        enter, leave = points.enter[rows], points.leave[rows]
        calls = self._issuing(rows)
        returned = at(points.leave, calls, 0)
        before = lane.start + np.searchsorted(time[lane], time[enter], "right") - 1
        source = np.where(time[returned] <= time[enter], returned, at(points.enter, calls, 0))
        source = np.where(calls >= 0, source, before)
        called = (calls >= 0) | (before >= lane.start)

        resumes, waited = self._resumption(lane, leave)
        inside = (resumes > lane.start) & (resumes < lane.stop)
        piece = np.minimum(resumes, lane.stop - 1)
        # A caller that has done nothing since it asked is waiting, however late it goes on.
        waited |= inside & (calls >= 0) & (resumes <= returned + 1) & (resumes > source)
        waited |= inside & self._is_pause(piece) & (time[leave] - time[piece - 1] > _IDLE_NS)
        target = np.where(waited, resumes, self._deadline(resumes))
        known = target < lane.stop
        return [
            links(Reason.THREAD, source[called], enter[called]),
            links(Reason.THREAD, leave[known], target[known], inferred=True),
            self._closed_late(enter, leave, explained=resumes[waited]),
        ]

    def _deadline(self, earliest: Array) -> Array:
        """What ended unawaited was still needed: by DDP, by the optimizer or by the step's end."""
        events, host, points = self.events, self.events.trace.host, self.points
        users = events.starting(_USES_BUCKET) | (events.inferred_phase == OPTIMIZER)
        on_lane = (host.track == self.caller) & ~host.detached
        step_ends = points.leave[(host.kind == Kind.STEP) & on_lane]
        needed = np.sort(np.append(points.enter[host.outermost(users & on_lane)], step_ends))
        return np.append(needed, points.threads[self.caller].stop)[
            np.searchsorted(needed, earliest)
        ]

    def _closed_late(self, enter: Array, leave: Array, explained: Array) -> Links:
        """gloo wakes the caller before it closes its span, and may lose its core in between.

        So a long pause that nothing else explains waited for the span that fills it.
        """
        time, lane = self.points.time, self.points.threads[self.caller]
        pause = lane.start + 1 + np.flatnonzero(np.diff(time[lane]) > _IDLE_NS)
        pause = pause[self._is_pause(pause) & ~among(pause, explained)]
        by_end = np.argsort(time[leave], kind="stable")
        span = np.append(by_end, -1)[np.searchsorted(time[leave[by_end]], time[pause], "right")]
        pause, span = pause[span >= 0], span[span >= 0]
        shared = time[pause] - np.maximum(time[pause - 1], time[enter[span]])
        fills = 2 * shared > time[pause] - time[pause - 1]
        fills &= time[leave[span]] - time[pause] < np.minimum(shared // 2, _LOST_CORE_NS)
        return links(Reason.THREAD, leave[span[fills]], pause[fills], inferred=True)

    def _issuing(self, spans: Array) -> Array:
        """The operator that asked for each of gloo's spans, which are in order of their starts."""
        host = self.events.trace.host
        asks = self.events.starting(_ISSUES_COLLECTIVE) & ~host.detached
        asks &= ~self.events.starting(("c10d::send", "c10d::recv"))
        calls = host.outermost(asks)
        calls = calls[np.argsort(host.start[calls], kind="stable")]
        time = self.points.time
        asked, begun = time[self.points.enter[calls]], time[self.points.enter[spans]]
        if len(calls) == len(spans) and (asked <= begun).all():
            return calls
        return arrays.at(calls, np.searchsorted(asked, begun, "right") - 1, -1)

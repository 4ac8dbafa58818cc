"""Replays several ranks as one graph, in which a collective ends only after its last rank began."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tracekit.analysis.kernel_names import KernelClass
from tracekit.analysis.ranks.collectives import ONE_SIDED, Match
from tracekit.analysis.replay.clock import Clock, Times, median_step
from tracekit.analysis.replay.graph import Change
from tracekit.analysis.replay.overhead import Cut, Stage, fit
from tracekit.analysis.replay.points import GLOO_PREFIX, ORIGIN, POINT_TO_POINT
from tracekit.analysis.replay.replayer import Replayer
from tracekit.analysis.replay.solver import Network, solve
from tracekit.trace import arrays
from tracekit.trace.arrays import Array

# A transfer ends on both sides within about this time.
_TOGETHER_NS = 1_000_000
# The first stage's effect is not in proportion, since short pieces soon have no more to give.
_CUTS = (
    *(Cut(Stage.CALLS, share) for share in (0, 1 / 8, 1 / 4, 1 / 2, 1)),
    *(Cut(stage, 1) for stage in Stage if stage != Stage.CALLS),
)


class Transfers(Struct, frozen=True):
    """A rank's collectives, sends and receives, each with the piece in which it waits.

    `start` and `end` are the events' own. The piece lasted from `arrives` to `leaves`.
    """

    start: Array
    end: Array
    piece: Array
    arrives: Array
    leaves: Array
    point_to_point: Array


class Networks(Struct, frozen=True):
    """A rank's network as traced, and with each of the `_CUTS` that it allows."""

    traced: Network
    cut: dict[Cut, Network]

    def at(self, cut: Cut | None) -> Network:
        """Between two of those, times are in proportion."""
        if cut is None or not self.cut:
            return self.traced
        own = {0.0: self.cut[cut.stage.start]}
        own |= {c.share: n for c, n in self.cut.items() if c.stage == cut.stage}
        low = max(share for share in own if share <= cut.share)
        high = min((share for share in own if share > cut.share), default=low)
        part = (cut.share - low) / ((high - low) or 1)

        def between(one: Array, other: Array) -> Array:
            blended: Array = one + np.rint(part * (other - one)).astype(np.int64)
            return blended

        one, other = own[low], own[high]
        work, delay = between(one.work, other.work), between(one.delay, other.delay)
        return replace(one, work=work, delay=delay)


class RankGraph(Struct, frozen=True):
    """What is kept of a rank: only the points that links, transfers or its clock need."""

    before: Networks
    after: Networks
    unprofiled_step: float | None
    has_phases: bool
    transfers: Transfers
    clock: Clock
    clock_points: Array


class Meetings(Struct, frozen=True):
    """Transfers that wait for each other: for each of `members`, a row of its `Transfers`."""

    members: list[int]
    rows: Array
    one_sided: bool


def rank_graph(replayer: Replayer, change: Change | None) -> RankGraph:
    graph, clock, transfers = replayer.graph, replayer.clock, _transfers(replayer)
    outline = graph.outline(np.concatenate([clock.points, transfers.piece, transfers.piece - 1]))
    clock_points, pieces = np.split(outline.wanted, [len(clock.points)])
    transfers.piece[:] = pieces[: len(transfers.piece)]
    before, after = (Networks(graph.network(outline, each, None), {}) for each in (None, change))
    if overhead := replayer.overhead:
        for cut in (cut for cut in _CUTS if cut.stage in overhead.stages):
            speed = overhead.speed(cut)
            before.cut[cut] = graph.network(outline, None, speed)
            after.cut[cut] = graph.network(outline, change, speed)
    timed = overhead.unprofiled_step if overhead else None
    has_phases = overhead is not None and overhead.has_phases
    return RankGraph(before, after, timed, has_phases, transfers, clock, clock_points)


def _transfers(replayer: Replayer) -> Transfers:
    events, points = replayer.events, replayer.graph.points
    trace, host, device = events.trace, events.trace.host, events.trace.device
    kernels = np.flatnonzero(events.kernel_class == KernelClass.COLLECTIVE)
    is_span = events.starting(GLOO_PREFIX) & (points.leave != ORIGIN)
    # Operators inside gloo's span copy the result. It waits in the longest of its own pieces.
    owner = points.owner[: points.first_on_device]
    pieces = np.flatnonzero(np.append(is_span, False)[owner])
    pieces = pieces[np.argsort(points.time[pieces - 1] - points.time[pieces], kind="stable")]
    spans, longest = np.unique(owner[pieces], return_index=True)
    piece = np.append(points.finish(kernels), pieces[longest])
    return Transfers(
        start=np.append(device.start[kernels], host.start[spans]),
        end=np.append(device.end[kernels], host.end[spans]),
        piece=piece,
        arrives=points.time[piece - 1],
        leaves=points.time[piece],
        point_to_point=np.append(
            trace.named(device, POINT_TO_POINT)[kernels], trace.named(host, POINT_TO_POINT)[spans]
        ),
    )


def meetings(ranks: list[RankGraph], matches: list[Match], shifts: list[int]) -> list[Meetings]:
    """The matched collectives, and then the sends and receives that pair up by their times."""
    found, free = [], [rank.transfers.point_to_point.copy() for rank in ranks]
    for match in matches:
        rows = np.array(
            [
                arrays.lookup(ranks[member].transfers.start + ranks[member].transfers.end, own)
                for member, own in zip(match.members, match.start + match.end, strict=True)
            ]
        )
        rows = rows[:, (rows >= 0).all(axis=0)]
        found.append(Meetings(match.members, rows, bool(ONE_SIDED.fullmatch(match.series.name))))
        for member, own in zip(match.members, rows, strict=True):
            free[member][own] = False
    return found + _pairs(ranks, [np.flatnonzero(own) for own in free], shifts)


def _pairs(ranks: list[RankGraph], rows: list[Array], shifts: list[int]) -> list[Meetings]:
    """A trace names no peer. But the two sides of a transfer that waited end together."""
    member = np.repeat(np.arange(len(ranks)), [len(own) for own in rows])
    ends = [r.transfers.leaves[own] + s for r, own, s in zip(ranks, rows, shifts, strict=True)]
    order = np.argsort(np.concatenate(ends), kind="stable")
    member, row, end = member[order], np.concatenate(rows)[order], np.concatenate(ends)[order]
    apart = np.where(member[1:] != member[:-1], np.diff(end), _TOGETHER_NS)
    closest = (apart < np.append(_TOGETHER_NS, apart[:-1])) & (apart < _TOGETHER_NS)
    first = np.flatnonzero(closest & (apart <= np.append(apart[1:], _TOGETHER_NS)))
    found = []
    for one, other in {(int(member[i]), int(member[i + 1])) for i in first.tolist()}:
        own = first[(member[first] == one) & (member[first + 1] == other)]
        found.append(Meetings([one, other], np.array([row[own], row[own + 1]]), one_sided=True))
    return found


def profilers_cost(ranks: list[RankGraph], met: list[Meetings], shifts: list[int]) -> Cut | None:
    """It is fitted for all ranks at once: one's wait for another shrinks with the other's work."""
    timed = [rank.unprofiled_step for rank in ranks if rank.unprofiled_step is not None]
    if len(timed) < len(ranks):
        return None

    def step(cut: Cut) -> float:
        return median_step(replay_job(ranks, met, shifts, cut, changed=False))

    stages = [stage for stage in Stage if all(Cut(stage, 1) in rank.before.cut for rank in ranks)]
    has_phases = any(rank.has_phases for rank in ranks)
    return fit(step, stages, sum(timed) / len(timed), has_phases=has_phases)


def replay_job(
    ranks: list[RankGraph],
    met: list[Meetings],
    shifts: list[int],
    cut: Cut | None,
    *,
    changed: bool,
    unawaited: frozenset[int] = frozenset(),
) -> list[Times]:
    """Each rank's times on one clock, which is its own plus its shift.

    Nobody waits for the `unawaited` members.
    """
    whole = _JobNetwork([(r.after if changed else r.before).at(cut) for r in ranks], shifts)
    for meeting in met:
        whole.add(meeting, [ranks[member].transfers for member in meeting.members], unawaited)
    solution = solve(whole.network())
    return [
        rank.clock.read(solution.time(rank.clock_points + base))
        for rank, base in zip(ranks, whole.bases, strict=False)
    ]


class _JobNetwork:
    """The ranks' networks one after the other, from their `bases` on.

    `_links` are tables whose rows are the source, target, delay and holds of a `Network`.
    """

    def __init__(self, networks: list[Network], shifts: list[int]) -> None:
        self.bases = np.cumsum([1, *(len(network.work) for network in networks)])
        self._shifts, self._points = np.array(shifts), int(self.bases[-1])
        self._work = np.concatenate([[0], *(np.diff(each.work, prepend=0) for each in networks)])
        self._lane_starts, self._links = [np.array([ORIGIN])], [np.zeros((4, 1), np.int64)]
        for own, base, shift in zip(networks, self.bases, shifts, strict=False):
            table = np.array([own.source + base, own.target + base, own.delay, own.holds])
            table[:, 0] = ORIGIN, base, shift, True
            self._links.append(table)
            self._lane_starts.append(own.lane_starts + base)

    def add(self, meeting: Meetings, own: list[Transfers], unawaited: frozenset[int]) -> None:
        """Each transfer gets a point in a lane of its own, reached when all have arrived."""
        piece, arrives, leaves = (
            np.array([getattr(t, name)[rows] for t, rows in zip(own, meeting.rows, strict=True)])
            for name in ("piece", "arrives", "leaves")
        )
        piece = piece + self.bases[meeting.members][:, None]
        shift = self._shifts[meeting.members][:, None]
        last = (arrives + shift).max(axis=0)
        transfer = leaves + shift - last
        # The root of a broadcast, or a sender, may leave before the others come.
        waits = (transfer >= 0) | (not meeting.one_sided)
        factor = np.where(transfer > 0, self._work[piece] / np.maximum(leaves - arrives, 1), 1)
        delay = np.rint(transfer * factor).astype(np.int64)
        self._work[piece[waits]] = delay[waits].clip(0)
        met = np.broadcast_to(self._points + np.arange(piece.shape[1]), piece.shape)
        awaited = np.array([member not in unawaited for member in meeting.members])
        arrivals = np.array([piece - 1, met, 0 * piece, arrives + shift == last])
        self._links.append(arrivals[:, awaited | (not awaited.any())].reshape(4, -1))
        self._links.append(np.array([met, piece, delay, waits])[:, waits])
        self._lane_starts.append(met[0])
        self._points += piece.shape[1]

    def network(self) -> Network:
        table = np.hstack(self._links)
        source, target, delay, holds = table[:, np.argsort(table[1], kind="stable")]
        work = np.cumsum(np.pad(self._work, (0, self._points - len(self._work))))
        return Network(work, np.concatenate(self._lane_starts), source, target, delay, holds > 0)

"""A job's figures across its ranks, and its straggler."""

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import microseconds
from tracekit.analysis.ranks import collectives as matching
from tracekit.analysis.ranks.collectives import Collective
from tracekit.analysis.ranks.digest import Digest
from tracekit.analysis.ranks.grouping import group_jobs
from tracekit.analysis.timing import median
from tracekit.trace.arrays import Array

_LEAST_SHARE = 0.05
_ONE_OFF_SHARE = 0.3
_LEAST_LATENESS_NS = 500_000
_EXPLAINED_SHARE = 0.25
_MOST_OPERATORS = 5
_MOST_RANKS = 1 << 20


class Rank(Struct):
    """Times are per step, or for the whole recording if it has no steps.

    `clock_offset_ns`, added to the rank's times, puts them on the first rank's clock.
    """

    rank: int
    path: str
    step_us: float
    wait_us: float | None
    phase_us: dict[str, float]
    clock_offset_ns: int | None


class Range(Struct):
    min: float
    median: float
    max: float
    max_rank: int


class Lateness(Struct):
    """Where the straggler loses time against the median of the others, per step."""

    late_us: float
    share_of_step: float
    clock: str
    phase: str | None
    phase_excess_us: float | None
    operator_excess_us: dict[str, float]


class Job(Struct):
    """`clock` says whether phases are device or host time. With no `collectives`, nothing can be
    said of a straggler."""

    ranks: list[int]
    straggler: int | None
    also_late: list[int]
    lateness: Lateness | None
    world_size: int | None
    missing_ranks: list[int]
    steps: list[str]
    clock: str
    across_ranks_us: dict[str, Range]
    per_rank: list[Rank]
    collectives: list[Collective]
    collective_totals: list[Collective]
    unmatched_collectives: int


def jobs(digests: list[Digest]) -> list[Job]:
    return [_job(ranks) for ranks in group_jobs(digests)]


def _job(ranks: list[Digest]) -> Job:
    matches, unmatched = matching.match(ranks)
    waits = matching.waiting(ranks, matches)
    offsets = matching.clock_offsets(ranks, matches)
    steps = len(ranks[0].step_numbers) or 1
    clock = "device" if all(one.phase_ns["device"] for one in ranks) else "host"
    phases = list(dict.fromkeys(name for one in ranks for name in one.phase_ns[clock]))
    in_a_match = {member for found in matches for member in found.members}
    per_rank = [
        Rank(
            rank=one.rank,
            path=one.path,
            step_us=microseconds(one.step_ns.mean() if len(one.step_ns) else one.recorded_ns),
            wait_us=microseconds(waits[index].sum() / steps) if index in in_a_match else None,
            phase_us={p: microseconds(one.phase_ns[clock].get(p, 0) / steps) for p in phases},
            clock_offset_ns=offsets[index],
        )
        for index, one in enumerate(ranks)
    ]
    columns: dict[str, list[float | None]] = {"step": [row.step_us for row in per_rank]}
    columns |= {name: [row.phase_us[name] for row in per_rank] for name in phases}
    columns["waiting"] = [row.wait_us for row in per_rank]
    members = sorted(in_a_match)
    numbers, world_size = [one.rank for one in ranks], ranks[0].world_size
    missing = sorted(set(range(min(world_size or 0, _MOST_RANKS))) - set(numbers))
    late, lateness = _straggler([ranks[m] for m in members], waits[members], whole_job=not missing)
    rows = matching.collectives(ranks, matches)
    return Job(
        ranks=numbers,
        straggler=late[0] if late else None,
        also_late=sorted(late[1:]),
        lateness=lateness,
        world_size=world_size,
        missing_ranks=missing,
        steps=list(ranks[0].step_numbers),
        clock=clock,
        across_ranks_us={n: r for n, values in columns.items() if (r := _range(values, numbers))},
        per_rank=per_rank,
        collectives=rows,
        collective_totals=matching.totals_by_name(rows),
        unmatched_collectives=unmatched,
    )


def _range(values: list[float | None], ranks: list[int]) -> Range | None:
    known = {rank: value for rank, value in zip(ranks, values, strict=True) if value is not None}
    if not known:
        return None
    highest = max(known, key=known.__getitem__)
    return Range(min(known.values()), median(list(known.values())), known[highest], highest)


def _late_ranks(ranks: list[Digest], waits: Array) -> tuple[list[int], float, float]:
    """The places of the ranks that wait clearly less than the rest, latest first; how long the
    rest wait for the first of them; and a step's length."""
    steps = len(ranks[0].step_numbers)
    if steps and waits[:, :-1].any():
        # The ranks' profilers start at different moments, which the first step pays for.
        waits = waits[:, (steps > 2) : -1]
        step_ns = median([one.step_ns[(steps > 2) :].mean() for one in ranks])
    else:
        waits = waits[:, -1:]
        step_ns = median([one.recorded_ns for one in ranks])
    order = np.argsort(waits.sum(axis=1), kind="stable")
    totals = waits.mean(axis=1)[order]
    # Among many ranks some always wait least; they must stand out from the scatter of the rest.
    late_count = int(np.diff(totals).argmax()) + 1
    scatter = median(np.abs(totals[late_count:] - median(totals[late_count:])))
    usual = np.array([median(column) for column in waits[order[late_count:]].T])
    late = usual - waits[order[late_count - 1]]
    least = max(_LEAST_SHARE * step_ns, _LEAST_LATENESS_NS)
    steady = (late > least / 2).mean() > 0.5 and late.min() > -least
    clear = late.mean() >= max(least, 6 * scatter) and (
        steady or late.mean() > _ONE_OFF_SHARE * step_ns
    )
    return order[: late_count * clear].tolist(), float((usual - waits[order[0]]).mean()), step_ns


def _straggler(
    ranks: list[Digest], waits: Array, *, whole_job: bool
) -> tuple[list[int], Lateness | None]:
    if not ranks:
        return [], None
    places, late, step_ns = _late_ranks(ranks, waits)
    if not places:
        return [], None
    rest = [one for place, one in enumerate(ranks) if place not in places]
    lateness = _lateness(ranks[places[0]], rest, late, step_ns)
    # A profiler that started late, or a rank that is missing, can make an innocent one look last.
    if not (whole_job and len(ranks[0].step_numbers) > 2) and lateness.phase is None:
        return [], None
    return [ranks[place].rank for place in places], lateness


def _lateness(straggler: Digest, others: list[Digest], late: float, step_ns: float) -> Lateness:
    steps = len(straggler.step_numbers) or 1

    def excess(table: str, clock: str) -> dict[str, float]:
        usual = [getattr(one, table)[clock] for one in others]
        found = {
            name: (time - median([other.get(name, 0) for other in usual])) / steps
            for name, time in getattr(straggler, table)[clock].items()
        }
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    clock = "device" if sum(excess("phase_ns", "device").values()) >= late / 2 else "host"
    telling = {
        name: t for name, t in excess("phase_ns", clock).items() if t >= late * _EXPLAINED_SHARE
    }
    phase = min(telling, key=lambda name: name == "other", default=None)
    operators = list(excess("operator_ns", clock).items())[:_MOST_OPERATORS]
    return Lateness(
        late_us=microseconds(late),
        share_of_step=late / step_ns,
        clock=clock,
        phase=phase,
        phase_excess_us=microseconds(telling[phase]) if phase else None,
        operator_excess_us={name: microseconds(t) for name, t in operators if t >= late / 50},
    )

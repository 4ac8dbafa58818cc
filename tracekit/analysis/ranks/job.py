"""A job's figures across its ranks, and its straggler."""

from typing import Literal

import numpy as np
from msgspec import Struct, structs

from tracekit.analysis.attribution import microseconds
from tracekit.analysis.ranks import collectives as matching
from tracekit.analysis.ranks.collectives import Collective, Match
from tracekit.analysis.ranks.digest import Digest
from tracekit.analysis.ranks.grouping import group_jobs
from tracekit.analysis.ranks.straggler import LEAST_SHARE, Late, Lateness, find_late
from tracekit.analysis.timing import median
from tracekit.trace.arrays import Array
from tracekit.trace.limits import MOST_RANKS

# Ranks that run the same code launch nearly the same number of kernels, whatever their data.
_ALIKE = 0.9

Verdict = Literal["straggler", "none", "pipeline", "unknown"]
Obstacle = Literal["missing ranks", "unknown groups", "no collectives"]


class Rank(Struct):
    """Times are per steady step, or for the whole recording if it has no steps.

    `clock_offset_ns`, added to the rank's times, puts them on the first rank's clock.
    `exposed_transfer_us` is its communication that is neither a wait nor hidden by compute.
    """

    rank: int
    path: str
    step_us: float
    wait_us: float | None
    phase_us: dict[str, float]
    clock_offset_ns: int | None
    bubble_us: float | None = None
    exposed_transfer_us: float | None = None


class Range(Struct):
    min: float
    median: float
    max: float
    max_rank: int


class Bubble(Struct):
    """How long the mean rank of a pipeline waits for the other stages, and its share of a step."""

    time_us: float
    share: float


class Job(Struct, kw_only=True):
    """`clock` says whether phases are device or host time. Figures for a step are means over the
    `compared_steps`.

    A `straggler` is named only under that verdict. With ranks missing, `late_among_present` has
    those that the others here wait for, which may in turn be waiting for a missing one.
    """

    ranks: list[int]
    verdict: Verdict
    unknown_because: Obstacle | None
    straggler: int | None
    also_late: list[int]
    lateness: Lateness | None
    late_among_present: list[int]
    bubble: Bubble | None
    world_size: int | None
    missing_ranks: list[int]
    steps: list[str]
    compared_steps: list[str]
    clock: str
    across_ranks_us: dict[str, Range]
    per_rank: list[Rank]
    collectives: list[Collective]
    collective_totals: list[Collective]
    unmatched_collectives: int


def jobs(digests: list[Digest]) -> list[Job]:
    return [_job(ranks) for ranks in group_jobs(digests)]


def _job(ranks: list[Digest]) -> Job:
    matched = matching.match(ranks)
    waits = matching.waiting(ranks, matched.matches)
    clock = "device" if all(one.phase_ns["device"] for one in ranks) else "host"
    per_rank = _per_rank(ranks, matched.matches, waits, clock)
    numbers, world_size = [one.rank for one in ranks], ranks[0].world_size
    missing = sorted(set(range(min(world_size or 0, MOST_RANKS))) - set(numbers))
    late = None
    if not matched.groups_unknown:
        late = _late(ranks, matched.matches, waits, whole_job=not missing)
    # The sends and receives of like ranks are no pipeline's.
    if (late or (not missing and _start_together(ranks))) and _same_stage(ranks):
        per_rank = [structs.replace(rank, bubble_us=None) for rank in per_rank]
    verdict, obstacle = _verdict(per_rank, late, bool(missing), matched.groups_unknown)
    named = late if verdict == "straggler" else None
    rows = matching.collectives(ranks, matched.matches)
    return Job(
        ranks=numbers,
        verdict=verdict,
        unknown_because=obstacle,
        straggler=named.ranks[0] if named else None,
        also_late=sorted(named.ranks[1:]) if named else [],
        lateness=named.lateness if named else None,
        late_among_present=sorted(late.ranks) if late and missing else [],
        bubble=_bubble(per_rank),
        world_size=world_size,
        missing_ranks=missing,
        steps=list(ranks[0].step_numbers),
        compared_steps=list(ranks[0].step_numbers[max(one.first_steady for one in ranks) :]),
        clock=clock,
        across_ranks_us=_across_ranks(per_rank),
        per_rank=per_rank,
        collectives=rows,
        collective_totals=matching.totals_by_name(rows),
        unmatched_collectives=matched.unmatched,
    )


def _verdict(
    per_rank: list[Rank], late: Late | None, missing: bool, groups_unknown: bool
) -> tuple[Verdict, Obstacle | None]:
    if missing:
        return "unknown", "missing ranks"
    if late:
        return "straggler", None
    if per_rank[0].bubble_us is not None:
        return "pipeline", None
    if groups_unknown:
        return "unknown", "unknown groups"
    if any(rank.wait_us is None for rank in per_rank):
        return "unknown", "no collectives"
    return "none", None


def _per_rank(ranks: list[Digest], matches: list[Match], waits: Array, clock: str) -> list[Rank]:
    offsets = matching.clock_offsets(ranks, matches)
    phases = list(dict.fromkeys(name for one in ranks for name in one.phase_ns[clock]))
    in_a_match = {member for found in matches for member in found.members}
    longest = max(one.working_ns for one in ranks) if _is_pipeline(ranks) else None
    transfers = matching.exposed_transfers(ranks, matches)
    rows = []
    for index, one in enumerate(ranks):
        wait = waits[index, one.first_steady :].sum() / one.steady_steps
        rows.append(
            Rank(
                rank=one.rank,
                path=one.path,
                step_us=microseconds(one.mean_step_ns),
                wait_us=microseconds(wait) if index in in_a_match else None,
                phase_us={p: microseconds(one.phase_ns[clock].get(p, 0)) for p in phases},
                clock_offset_ns=offsets[index],
                bubble_us=None if longest is None else _waiting_for_stages(one, wait, longest),
                exposed_transfer_us=microseconds(transfers[index]) if index in in_a_match else None,
            )
        )
    return rows


def _is_pipeline(ranks: list[Digest]) -> bool:
    """Some stage always waits for its input. A few small messages make no pipeline."""
    return any(
        one.communication.exposed_send_receive_ns / one.steady_steps
        > LEAST_SHARE * one.mean_step_ns
        for one in ranks
    )


def _waiting_for_stages(one: Digest, wait_ns: float, longest_ns: float) -> float:
    """In sends and receives, in collectives, and by starting later or ending sooner than others."""
    own, steps = one.communication, one.steady_steps
    blocked = own.exposed_send_receive_ns / steps + min(wait_ns, own.exposed_collective_ns / steps)
    return microseconds(min(blocked + longest_ns - one.working_ns, longest_ns))


def _bubble(per_rank: list[Rank]) -> Bubble | None:
    times = [rank.bubble_us for rank in per_rank if rank.bubble_us is not None]
    if not times:
        return None
    share = sum(times) / (sum(rank.step_us for rank in per_rank) or 1)
    return Bubble(round(float(np.mean(times)), 3), min(share, 1))


def _same_stage(ranks: list[Digest]) -> bool:
    """A pipeline's first stage computes before it sends, and the others receive first. Replicas,
    and the members of a ring, come to their first exchange alike."""
    work = [one.communication.work_before_exchange for one in ranks]
    known = [count for count in work if count is not None]
    return not known or (len(known) == len(work) and min(known) >= _ALIKE * max(known))


def _start_together(ranks: list[Digest]) -> bool:
    """A ring's members all compute before they exchange. A later stage only makes room."""
    times = [one.communication.time_before_exchange for one in ranks]
    return 2 * min(times) > max(times)


def _late(
    ranks: list[Digest], matches: list[Match], waits: Array, *, whole_job: bool
) -> Late | None:
    """Stages wait for each other by design, so among them only a stage's own collectives count,
    and only lateness that a phase explains."""
    if not _is_pipeline(ranks):
        return _latest(ranks, matches, waits, whole_job=whole_job)
    own = [found for found in matches if _same_stage([ranks[m] for m in found.members])]
    return _latest(ranks, own, matching.waiting(ranks, own), whole_job=False)


def _latest(
    ranks: list[Digest], matches: list[Match], waits: Array, *, whole_job: bool
) -> Late | None:
    """Waiting is compared only among ranks that some chain of collectives ties together."""
    found = (
        find_late([ranks[member] for member in members], waits[members], whole_job=whole_job)
        for members in matching.connected(matches)
    )
    return max(filter(None, found), key=lambda late: late.lateness.late_us, default=None)


def _across_ranks(per_rank: list[Rank]) -> dict[str, Range]:
    columns: dict[str, list[float | None]] = {"step": [row.step_us for row in per_rank]}
    columns |= {name: [row.phase_us[name] for row in per_rank] for name in per_rank[0].phase_us}
    columns["waiting"] = [row.wait_us for row in per_rank]
    columns["bubble"] = [row.bubble_us for row in per_rank]
    numbers = [row.rank for row in per_rank]
    return {name: found for name, values in columns.items() if (found := _range(values, numbers))}


def _range(values: list[float | None], ranks: list[int]) -> Range | None:
    known = {rank: value for rank, value in zip(ranks, values, strict=True) if value is not None}
    if not known:
        return None
    highest = max(known, key=known.__getitem__)
    return Range(min(known.values()), median(list(known.values())), known[highest], highest)

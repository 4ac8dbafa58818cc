"""Withholds the findings that waits for a free core would explain by themselves.

A trace counts such a wait as whatever was running. Only the waits' sum is known, and only for the
timed steps, so the traced ones are taken to have waited as much.
"""

from tracekit.analysis.findings.evidence import Evidence, Finding
from tracekit.analysis.findings.host import has_many_calls
from tracekit.analysis.findings.unchecked import Unchecked
from tracekit.analysis.replay.changes import CHANGES
from tracekit.trace.arrays import Array, sum_by

FREE_CORE = "free core"
# Waits make these by themselves: pauses, an idle device, and workers or ranks that come late.
_OF_WAITING = (
    "outside-operators",
    "host-stalls",
    "launch-bound",
    "host-sync",
    "exposed-communication",
)
# Waits only swell these, on the host. They strike at random, and seldom one part of every step.
_OF_THE_HOSTS_WORK = ("data-loading", "optimizer-heavy")
_OF_OPERATORS = ("slow-attention", "needless-checkpointing")


def outweighs_waits(share: float, starved_share: float) -> bool:
    """Whether a part keeps half its share of a step, even if all the waits fell into it."""
    return share - starved_share > share / 2 * (1 - starved_share)


def sifted(evidence: Evidence, found: list[Finding]) -> tuple[list[Finding], list[Unchecked]]:
    """The findings that hold whatever the waits did, and the checks that those have spoilt."""
    if not (starved_share := evidence.timing.waiting_share if evidence.timing else 0):
        return found, []
    spoilt = [one.id for one in found if not _holds(evidence, one, starved_share)]
    kept = [one for one in found if one.id not in spoilt]
    if has_many_calls(evidence) and all(one.id != "python-overhead" for one in found):
        spoilt.append("python-overhead")  # Beside the waits, short pauses look like nothing.
    return kept, [Unchecked(spoilt, FREE_CORE)] if spoilt else []


def _holds(evidence: Evidence, finding: Finding, starved_share: float) -> bool:
    events, of_the_host = evidence.events, finding.id in (*_OF_WAITING, *_OF_THE_HOSTS_WORK)
    if len(events.trace.device):  # Work that the device would hide shows once the host is slowed.
        return not of_the_host or outweighs_waits(finding.share, starved_share)
    if not (finding.change and (of_the_host or finding.id in _OF_OPERATORS)):
        return True
    by_step = _time_by_step(evidence, finding.change)
    if outweighs_waits(min(by_step.sum() / evidence.steady_ns, 1), starved_share):
        return True
    if finding.id in _OF_WAITING or (finding.id == "data-loading" and evidence.has_loader_workers):
        return False
    if len(by_step) < 2:
        return False
    shares = by_step / events.step_time[events.steps.steady].clip(1)
    return bool(shares.min() >= shares.mean() / 2)


def _time_by_step(evidence: Evidence, change: str) -> Array:
    """In each steady step, the traced time of all that the change shortens."""
    graph, steps = evidence.replayer.graph, evidence.events.steps
    shortened = CHANGES[change].make(evidence.replayer).factor < 1
    end = graph.points.time[shortened]
    time = graph.recorded(slice(0, len(graph.points)))[shortened]
    return sum_by(steps.steady_at(end - 1) + 1, time, steps.count + 1)[1:]

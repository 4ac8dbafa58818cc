"""A rank's findings once all ranks are at hand, and waiting can be told from transfer."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from tracekit.analysis.findings import Finding
from tracekit.analysis.findings.device import EXPOSED_SHARE, FOR_PIPELINES, RULE_OUT_A_STRAGGLER
from tracekit.summary.trace import TraceSummary
from tracekit.wording import duration

if TYPE_CHECKING:
    from tracekit.analysis.ranks.job import Rank

# Ranks never arrive at quite the same time. Less waiting than this is not worth a word.
_NOTABLE_WAIT = 0.02


def as_rank(trace: TraceSummary, rank: "Rank", *, is_whole_job: bool) -> TraceSummary:
    """By itself, a rank takes its wait for a late one for communication."""
    waits = (rank.wait_us or 0) > _NOTABLE_WAIT * rank.step_us
    each, steps = " a step" if trace.steps else "", trace.whole_steps or 1
    found = []
    for finding in trace.findings:
        if not finding.remedy.startswith(RULE_OUT_A_STRAGGLER):
            found.append(finding)
        elif rank.bubble_us is not None and rank.bubble_us > (rank.wait_us or 0):
            found.append(_of_a_stage(finding, rank, each, steps))
        elif kept := (_of_transfers(finding, rank, each, steps) if waits else finding):
            remedy = kept.remedy.removeprefix(RULE_OUT_A_STRAGGLER)
            found.append(replace(kept, remedy=remedy) if is_whole_job else kept)
    path = trace.critical_path
    if waits and path and path.bound_by == "communication":
        wait = f"This rank waits {duration(rank.wait_us or 0)}{each} in collectives for later ones."
        path = replace(path, sentence=f"{path.sentence} {wait}")
    return replace(trace, critical_path=path, findings=sorted(found, key=lambda one: -one.share))


def _of_a_stage(finding: Finding, rank: "Rank", each: str, steps: int) -> Finding:
    """A stage's sends and receives are mostly waiting, which quicker links would not shorten."""
    bubble_us = rank.bubble_us or 0
    share = min(bubble_us / (rank.step_us or 1), 1)
    return replace(
        finding,
        message=f"This stage waits {duration(bubble_us)}{each} ({share:.0%}) for the others.",
        remedy=FOR_PIPELINES,
        change=None,
        saving_us=round(bubble_us * steps, 3),
        step_saving_us=finding.step_saving_us and bubble_us,
        step_basis=finding.step_basis and "mean",
        share=share,
    )


def _of_transfers(finding: Finding, rank: "Rank", each: str, steps: int) -> Finding | None:
    """The finding without the waiting, which quicker links would leave as it is."""
    saving, exposed = finding.step_saving_us or finding.saving_us, rank.exposed_transfer_us
    if not saving or exposed is None or exposed >= saving:
        return finding
    # An operator that waits for gloo looks like compute, and so seems to hide the transfer.
    mean_saving = (finding.saving_us or 0) / steps
    exposed = max(exposed, round(min(saving, mean_saving) - (rank.wait_us or 0), 3))
    if (share := exposed / rank.step_us) < EXPOSED_SHARE:
        return None
    left = exposed / saving
    return replace(
        finding,
        message=f"Transfers run with no compute beside them for {duration(exposed)}{each} "
        f"({share:.0%}), not counting {duration(rank.wait_us or 0)} of waiting for later ranks.",
        saving_us=finding.saving_us and round(finding.saving_us * left, 3),
        step_saving_us=finding.step_saving_us and exposed,
        step_basis=finding.step_basis and "mean",
        share=finding.share * left,
    )

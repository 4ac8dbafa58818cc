"""What only the whole run shows."""

from msgspec.structs import replace

from tracekit.analysis.findings import Finding
from tracekit.analysis.findings.advice import loading_advice
from tracekit.analysis.findings.blame import Blame, of_loading
from tracekit.analysis.periods import PeriodicStall
from tracekit.store.case import Trigger
from tracekit.store.history import Level
from tracekit.summary.history import History
from tracekit.summary.trace import TraceSummary
from tracekit.summary.watched import changes
from tracekit.summary.watched.out_of_memory import failure_finding
from tracekit.wording import counted, duration, size, three_digits

_LEAST_DATA_SHARE = 0.15  # as for a trace
_LEAST_DATA_US = 1000
_LEAST_RISE = 0.01  # Of a whole rise, what the heap's own movements may come to.
_LEAST_STALL_SHARE = 0.02
_STALL_CAUSES = {
    "epoch": (
        " as an epoch starts",
        "Keep the loader's workers between epochs: DataLoader(persistent_workers=True).",
    ),
    "data": (
        " waiting for data",
        "Look for a shard or a buffer that the data set loads that often.",
    ),
    "other": (
        "",
        "Look for what the script does that often, such as saving or logging: do it less often, "
        "or in the background.",
    ),
}


def of_history(history: History, first: TraceSummary) -> list[Finding]:
    found = [_data_loading(history, first), _stalls(history)]
    return [finding for finding in found if finding]


def _data_loading(history: History, first: TraceSummary) -> Finding | None:
    """The traced steps may have been served from what the workers had ready."""
    if not (steady := history.steady) or steady.data_us < _LEAST_DATA_US:
        return None
    share = steady.data_us / steady.step_us
    # Without workers the trace is as good a witness, and it sees what a GPU hides.
    if share < _LEAST_DATA_SHARE or (first.traced and not history.loader_workers):
        return None
    workers = history.loader_workers
    message = (
        f"In the steady state the loop waits {duration(steady.data_us)} a step ({share:.0%}) "
        "while batches load."
    )
    traced = next((finding for finding in first.findings if finding.id == "data-loading"), None)
    blamed = of_loading(first.loading or (), bool(workers), Blame())
    whole = traced or Finding(id="data-loading", message="", remedy="", share=0)
    return replace(
        whole,
        message=message + blamed.sentence,
        remedy=loading_advice(workers, first.environment),
        line=blamed.line,
        saving_us=steady.data_us * (first.steady_steps or 1),
        step_saving_us=steady.data_us,
        share=share,
    )


def stall_share(stall: PeriodicStall, history: History) -> float:
    """Of the time from one of them to the next."""
    step_us = history.steady.step_us if history.steady else history.spent.steps_us / history.steps
    return stall.lost_us / (stall.period_steps * step_us + stall.lost_us)


def _stalls(history: History) -> Finding | None:
    shares = [(stall_share(stall, history), stall) for stall in history.periodic_stalls]
    worth = sorted((pair for pair in shares if pair[0] >= _LEAST_STALL_SHARE), key=lambda p: -p[0])
    if not worth:
        return None
    return Finding(
        id="periodic-stall",
        message=" ".join(
            f"Every {counted(stall.period_steps, 'step')}, as at step {stall.first_step:,}, the "
            f"loop stalls for {duration(stall.lost_us)}{_STALL_CAUSES[stall.cause][0]}: "
            f"{share:.0%} of the time from one such stall to the next."
            for share, stall in worth
        ),
        remedy=_STALL_CAUSES[worth[0][1].cause][1],
        share=min(sum(share for share, _ in worth), 1),
    )


def of_further_traces(
    history: History | None, traces: list[TraceSummary], triggers: list[Trigger | None]
) -> list[list[Finding]]:
    """For each trace, what it explains. A slowdown that none shows goes with the first."""
    found: list[list[Finding]] = [[] for _ in traces]
    spans = [
        (trace.loop.traced[0], index)
        for index, trace in enumerate(traces)
        if trace.loop and trace.loop.traced
    ]

    def before(step: int) -> TraceSummary | None:
        earlier = [span for span in spans if span[0] < step]
        return traces[max(earlier)[1]] if earlier else None

    in_workers = bool(history and history.loader_workers)
    for level in history.slowdowns if history else ():
        # The last level is known some steps late, and so may end before its trace.
        until = level.last_step if history and level is not history.levels[-1] else float("inf")
        during = next((i for step, i in sorted(spans) if level.first_step <= step <= until), None)
        after = None if during is None else traces[during]
        found[during or 0].append(_slowdown(level, before(level.first_step), after, in_workers))
    for own, trace, trigger in zip(found, traces, triggers, strict=True):
        if trace.out_of_memory:
            own.append(failure_finding(trace.out_of_memory, history))
        elif trigger and trigger.kind == "memory":
            earlier = before(trigger.step)
            if not (leak := _leak(trigger, history, trace)):
                own.append(_memory_jump(trigger, earlier, trace))
            elif not any(f.id == leak.id for each in [*found, traces[0].findings] for f in each):
                own.append(leak)
    return found


def _slowdown(
    level: Level, before: TraceSummary | None, after: TraceSummary | None, in_workers: bool
) -> Finding:
    before_us = level.own_before_us
    assert before_us
    lost_us, ratio = level.own_us - before_us, level.own_us / before_us
    aside = (
        ", without waits for a core"
        if level.starved_us > _LEAST_STALL_SHARE * level.step_us
        else ""
    )
    how_much = f"{three_digits(ratio)} times as long" if ratio >= 2 else f"{ratio - 1:.0%} longer"
    said = [
        f"From step {level.first_step:,} a step takes {how_much}: {duration(level.own_us)}, "
        f"after {duration(before_us)}{aside}."
    ]
    change = changes.in_time(before, after, lost_us) if before and after else None
    line = change.line if change else None
    if (waited_us := level.data_us - (level.before_data_us or 0)) >= lost_us / 2:
        blamed = of_loading((after and after.loading) or (), in_workers, Blame(line))
        said.append(f"It waits {duration(waited_us)} more for data.{blamed.sentence}")
        line = blamed.line
        remedy = "Look at what the data set reads from there on, or raise num_workers."
    elif change:
        said.append(change.sentence)
        remedy = change.remedy
    else:
        remedy = (
            f"To see what changed, record once with --from-step {level.first_step + 1} and once "
            "without, and compare the two."
        )
    return Finding(
        id="slowdown", message=" ".join(said), remedy=remedy, line=line, share=1 - 1 / ratio
    )


def _leak(trigger: Trigger, history: History | None, after: TraceSummary) -> Finding | None:
    """A steady rise sets the trigger off at some step where nothing happens."""
    if history is None:
        return None
    low, high = trigger.before_bytes or 0, trigger.after_bytes or 0
    held, width = history.allocated_bytes, history.steps_an_entry
    crossed = min(trigger.step // width, len(held) - 1)
    usual = low + _LEAST_RISE * (high - low)
    began = next((entry for entry in range(crossed, -1, -1) if held[entry] <= usual), 0)
    # Quick steps share a reading, so the rise is followed on, to well past the trace.
    traced_at = after.loop.traced[0] if after.loop and after.loop.traced else trigger.step
    end = min((2 * traced_at - trigger.step) // width, len(held) - 1)
    moves = ((at, held[at] - held[at - 1]) for at in range(began + 1, end + 1))
    rises = [(at, more) for at, more in moves if more > 0]
    traced = next((finding for finding in after.findings if finding.id == "memory-growth"), None)
    if len(rises) < 2 or (2 * max(more for _, more in rises) >= held[end] - low and not traced):
        return None
    (first, first_more), (last, _) = rises[0], rises[-1]
    an_entry = max(held[last] - held[first], 1) / (last - first)
    began, a_step = max(round(first - first_more / an_entry), 0), an_entry / width
    change = changes.in_growth(after, a_step)
    return Finding(
        id="memory-growth",
        message=f"From about step {began * width:,} the memory held grows by {size(a_step)} a "
        f"step, from {size(low)} to {size(held[-1])} so far. {change.sentence}".strip(),
        remedy=traced.remedy if traced else change.remedy,
        line=change.line,
        saving_bytes=max(held[-1], high) - low,
        share=1 - low / (max(held[-1], high) or 1),
    )


def _memory_jump(trigger: Trigger, before: TraceSummary | None, after: TraceSummary) -> Finding:
    low, high = trigger.before_bytes or 0, trigger.after_bytes or 0
    change = changes.in_memory(before, after, high - low)
    return Finding(
        id="memory-jump",
        message=f"From step {trigger.step:,} the memory held between steps is {size(high - low)} "
        f"higher: {size(high)}, after {size(low)}. {change.sentence}",
        remedy=change.remedy,
        line=change.line,
        saving_bytes=high - low,
        share=(high - low) / (high or 1),
    )

"""The whole run: its pace as a sparkline, where its time went, and what it generated."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from tracekit.report.blocks import Block, Paragraph, table
from tracekit.report.sections.view import View, more
from tracekit.report.units import count, listed, percent, size, time
from tracekit.store.history import Generation
from tracekit.summary import TraceSummary
from tracekit.summary.history import History
from tracekit.wording import counted

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 48
_MOST_ROWS = 10
_STATES = {
    "ended": "",
    "running": ", and still running",
    "stopped": ", until it was killed or hung",
}
_MEMORY = {"allocator": "held on {}", "heap": "on the heap", "resident": "resident"}


def history(trace: TraceSummary, view: View) -> list[Block]:
    if (run := trace.history) is None:
        return [Paragraph("History: only a script or a block has one.", apart=True)]
    where = _MEMORY[run.memory_basis].format(run.memory_device)
    said = [_sparkline("step", run, run.step_us, time)]
    if any(run.data_us):
        said.append(_sparkline("data", run, run.data_us, time))
    said.append(f"{_sparkline('held', run, run.allocated_bytes, size)} {where}")
    blocks: list[Block] = [Paragraph(_pace(trace, run), apart=True), *map(Paragraph, said)]
    blocks.append(Paragraph(_spent(run)))
    return blocks + _generation(run.generation) + _tables(run, view)


def pace_and_curve(trace: TraceSummary) -> list[Block]:
    """A further trace's run is told of with the first."""
    if (run := trace.history) is None or trace.trigger:
        return []
    curve = _sparkline("step", run, run.step_us, time)
    return [Paragraph(_pace(trace, run)), Paragraph(curve), *_generation(run.generation)]


def _pace(trace: TraceSummary, run: History) -> str:
    said = f"{counted(run.steps, 'step')} in {time(run.total_us)}{_STATES[run.state]}."
    if steady := run.steady:
        share = steady.data_us / (steady.step_us or 1)
        waiting = f", {percent(share)} waiting for data" if share >= 0.005 else ""
        span = f", steps {steady.first_step:,} to {steady.last_step:,}" if run.levels[1:] else ""
        step = f"{time(steady.step_us)} a step"
        if run.waiting_share and trace.timing and trace.timing.without_waits_us:
            step += f" (or {time(steady.own_us)} without waits for a core)"
        elif run.waiting_share:
            step += " (with waits for a core)"
        return f"Steady state{span}: {step}{waiting}. Run: {said}"
    return f"The run: {said}"


def _sparkline(
    name: str, run: History, values: Sequence[float], unit: Callable[[float], str | None]
) -> str:
    """Each bar is a mean, and the scale starts at 0.

    The steps before the first level would dwarf the rest, and so are cut off at the top.
    """
    start = run.levels[0].first_step // run.steps_an_entry if run.levels else 0
    bars = min(len(values), _WIDTH)
    edges = [index * len(values) // bars for index in range(bars + 1)] if bars else []
    spans = list(pairwise(edges))
    means = [sum(values[first:end]) / (end - first) for first, end in spans]
    later = [mean for mean, (first, _) in zip(means, spans, strict=True) if first >= start]
    top = max(later or means, default=0)
    levels = (round(min(mean / (top or 1), 1) * (len(_BARS) - 1)) for mean in means)
    return f"{name} {''.join(_BARS[level] for level in levels)} 0 to {unit(top)}"


def _parts(run: History) -> dict[str, float]:
    spent = run.spent
    return {
        "start-up": spent.startup_us,
        "warm-up": spent.warmup_us,
        "training" if run.trains else "steps": spent.steps_us,
        "evaluation": spent.evaluation_us,
        "stalls": spent.stalls_us,
        "tracekit": spent.recorder_us,
        "after the last step": spent.after_us,
    }


def _spent(run: History) -> str:
    shares = {name: us / (run.total_us or 1) for name, us in _parts(run).items()}
    return f"All of its time: {listed({n: percent(s) for n, s in shares.items() if s >= 0.005})}."


def _generation(made: Generation | None) -> list[Block]:
    if made is None:
        return []
    profiled = " (under the profiler)" if made.first_token_profiled else ""
    length = counted(made.prompt_tokens, "token")
    rate = made.batch * 1e6 / (made.token_us or 1)
    said = [
        f"Prefill: {counted(made.prompts, 'prompt')} of up to {length} in a batch of "
        f"{made.batch:,}, {time(made.first_token_us)} to the first token{profiled}.",
        f"Decode: {counted(made.decode_steps, 'step')}, {time(made.token_us)} a token, "
        f"{rate:,.0f} tokens/s in all.",
    ]
    if made.cache_bytes:
        growth = made.cache_bytes_a_token
        how = f"growing by {size(growth)} a token to" if growth else "fixed at"
        said.append(f"KV cache: {how} {size(made.cache_bytes)}.")
    return [Paragraph(sentence) for sentence in said]


def _tables(run: History, view: View) -> list[Block]:
    parts = {name: us for name, us in _parts(run).items() if us}
    blocks = table(parts, {"time went to": str, "time": lambda name: time(parts[name])})
    if run.starved_us and run.starved_us >= 0.01 * run.total_us:
        blocks.append(Paragraph(f"The loop waited {time(run.starved_us)} for a free core."))
    blocks += table(
        run.levels,
        {
            "steps": lambda level: f"{level.first_step:,} to {level.last_step:,}",
            "a step": lambda level: time(level.step_us),
            "waiting for data": lambda level: time(level.data_us or None),
        },
    )
    blocks += table(
        run.periodic_stalls,
        {
            "periodic stall": lambda stall: f"every {counted(stall.period_steps, 'step')}",
            "as at step": lambda stall: count(stall.first_step),
            "each": lambda stall: time(stall.lost_us),
            "cause": lambda stall: stall.cause,
        },
    )
    longest = sorted(run.stalls, key=lambda stall: -stall.lost_us)
    shown = view.first(longest, _MOST_ROWS)
    blocks += table(
        shown,
        {
            f"longest of {counted(run.stall_count, 'stall')}": lambda stall: f"step {stall.step:,}",
            "lost": lambda stall: time(stall.lost_us),
            "cause": lambda stall: stall.cause,
        },
    )
    return blocks + table(
        run.mark_counts,
        {
            "marked": str,
            "at steps": lambda kind: _steps_of(run, kind),
            "times": lambda kind: count(run.mark_counts[kind]),
        },
        labels=2,
    )


def _steps_of(run: History, kind: str) -> str:
    steps = [f"{mark.step:,}" for mark in run.marks if mark.kind == kind]
    return ", ".join([*steps[:3], "…", steps[-1]] if len(steps) > 5 else steps)


def failure_line(trace: TraceSummary) -> list[Block]:
    if (failure := trace.out_of_memory) is None:
        return []
    place = listed({"phase": failure.phase, "in": failure.module})
    roles = listed({role: size(held) for role, held in failure.by_role.items()})
    heading = f"Out of memory in step {failure.step:,}{place and f' ({place})'}."
    return [Paragraph(f"{heading} Alive then: {roles or 'no tensor'}.", apart=True)]


def out_of_memory(trace: TraceSummary, view: View) -> list[Block]:
    if (failure := trace.out_of_memory) is None:
        return []
    blocks, modules = failure_line(trace), list(failure.by_module)
    shown = view.first(modules)
    blocks += table(shown, {"module": str, "alive": lambda name: size(failure.by_module[name])})
    return [
        *blocks,
        *more(shown, modules),
        *table(
            view.first(failure.largest),
            {
                "largest": lambda block: block.name or f"({block.role})",
                "module": lambda block: block.module,
                "shape": lambda block: "×".join(map(str, block.shape)) if block.shape else None,
                "size": lambda block: size(block.bytes),
            },
            labels=2,
        ),
    ]

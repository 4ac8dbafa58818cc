"""A trace's headline figures and phases."""

from tracekit.analysis.host_time import OUTSIDE_STEPS
from tracekit.analysis.timing import StepTiming
from tracekit.report import units
from tracekit.report.blocks import Block, Paragraph, table
from tracekit.report.sections.memory import peak_line
from tracekit.report.sections.view import View
from tracekit.report.units import count, listed, metric, percent, time
from tracekit.store.case import ModelCost
from tracekit.summary import TraceSummary
from tracekit.wording import commonest, counted

_RATIO_BASES = {"wall": "unprofiled clock", "device": "kernel time", "host": "host time"}


def overview(trace: TraceSummary, view: View) -> list[Block]:
    lines = [trace.critical_path.sentence] if trace.critical_path else []
    lines += [*remarks(trace), _recorded(trace)]
    if trace.loop:
        lines.append(trace.loop.description)
    if timing := trace.timing:
        extras = {
            "median": time(timing.step_us.median),
            "first call": time(timing.first_call_us),
            "compiling": time(timing.compile_us),
            "profiler overhead": percent(timing.profiler_overhead),
        }
        lines.append(f"Unprofiled step: {_mean_step(timing)}, {listed(extras)}.")
    elif trace.headline.step_basis == "traced":
        lines.append(f"Traced step: median {time(trace.headline.step_us)}, under the profiler.")
    if trace.model:
        lines.append(_model(trace.model))
    lines += [ratio_line(trace), *map(peak_line, trace.peaks)]
    if "memory" in trace.missing:
        lines.append(str(trace.missing["memory"]))
    return [*map(Paragraph, lines), *serving(trace, view)]


def remarks(trace: TraceSummary) -> list[str]:
    """What the figures cannot be read without: graphs that hide operators, and compiling steps."""
    lines = [trace.graphs.description] if trace.graphs and trace.graphs.description else []
    if steps := trace.compiling_steps:
        which = f"Steps {steps[0]} to {steps[-1]} are" if steps[1:] else f"Step {steps[0]} is"
        lines.append(f"{which} compilation, and left out of the ratio and of figures for a step.")
    return lines


def _recorded(trace: TraceSummary) -> str:
    steps = counted(trace.steps, "step") if trace.steps else "No steps marked"
    facts = [f"{steps}, {time(trace.recorded_us)} recorded", *trace.device.names]
    if trace.rank is not None:
        facts.append(f"rank {trace.rank}" + (f" of {trace.world_size}" if trace.world_size else ""))
    return ", ".join(facts) + "."


def step_line(trace: TraceSummary) -> str:
    where = f", on {commonest(trace.device.names)}" if trace.device.names else ""
    if timing := trace.timing:
        mean = _mean_step(timing)
        return f"Unprofiled step: median {time(timing.step_us.median)}, mean {mean}{where}."
    if trace.headline.step_basis == "traced":
        return f"Traced step: median {time(trace.headline.step_us)} under the profiler{where}."
    return _recorded(trace)


def _mean_step(timing: StepTiming) -> str:
    mean = f"{units.spread(timing.step_us)}"
    if timing.without_waits_us:
        return f"{mean} (or {time(timing.without_waits_us)} without waits for a core)"
    return f"{mean} (with waits for a core)" if timing.starved else mean


def _model(model: ModelCost) -> str:
    cost = {
        "parameters": count(model.parameters),
        "trainable": count(model.trainable_parameters),
        "forward MACs": metric(model.forward_macs),
        "forward FLOPs": metric(model.forward_flops),
        "backward FLOPs": metric(model.backward_flops or None),
    }
    uncounted = f" Not counted: {commonest(model.uncounted_operators)}."
    return f"Model: {listed(cost)}.{uncounted if model.uncounted_operators else ''}"


def ratio_line(trace: TraceSummary) -> str:
    known = [(getattr(trace.backward_forward, basis), name) for basis, name in _RATIO_BASES.items()]
    ratios = ", ".join(f"{value:.2f} by {name}" for value, name in known if value)
    return f"Backward/forward: {ratios or 'not available'}."


def extent(trace: TraceSummary) -> str:
    """What totals are summed over. A server works between its steps too."""
    if trace.steps and not trace.serving:
        return counted(trace.steps, "traced step")
    return "the recording"


def phase_line(trace: TraceSummary) -> str | None:
    """The phases' shares of the host's time in the steps."""
    host = {name: p.host_us or 0 for name, p in trace.phases.items() if name != OUTSIDE_STEPS}
    whole = sum(host.values())
    shares = {
        name.strip("()"): percent(us / whole) for name, us in host.items() if us > whole / 200
    }
    return f"Host time: {listed(shares)}." if len(shares) > 1 else None


def serving(trace: TraceSummary, view: View) -> list[Block]:
    if trace.serving is None:
        return []
    return table(
        trace.serving.stages,
        {
            trace.serving.engine: lambda row: row.stage,
            "steps": lambda row: count(row.steps),
            "requests": lambda row: f"{round(row.requests, 1):,g}",
            "tokens": lambda row: count(row.tokens),
            "time": lambda row: time(row.time_us),
            "median step": lambda row: time(row.median_step_us),
            "tokens/s": lambda row: f"{rate:,.0f}" if (rate := row.tokens_per_second) else None,
        },
    )


def phases(trace: TraceSummary, view: View) -> list[Block]:
    wall = trace.timing.phase_us if trace.timing else {}
    peaks = trace.peaks[0].phase_bytes if trace.peaks else {}
    used = {n: p for n, p in trace.phases.items() if p.host_us or p.device_us or p.copy_us}
    outside = used.pop(OUTSIDE_STEPS, None)
    rows = table(
        used,
        {
            "phase": str,
            "a step, unprofiled": lambda name: units.spread(wall.get(name)),
            "host": lambda name: time(used[name].host_us),
            "kernels": lambda name: time(used[name].device_us),
            "collectives": lambda name: time(used[name].collective_us or None),
            "copies": lambda name: time(used[name].copy_us or None),
            "peak": lambda name: units.peak(peaks.get(name), trace.headline.peak_above_start),
        },
    )
    if outside:
        parts = {
            "host": outside.host_us,
            "kernels": outside.device_us,
            "collectives": outside.collective_us,
            "copies": outside.copy_us,
        }
        times = listed({name: time(us) for name, us in parts.items() if us})
        rows.append(Paragraph(f"Outside the steps, and in no phase above: {times}."))
    return rows

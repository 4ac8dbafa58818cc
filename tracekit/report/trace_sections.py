"""The sections of one trace's report. Each is brief unless it is asked for in full."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec import Struct

from tracekit.analysis.memory import Memory
from tracekit.analysis.modules import Module
from tracekit.analysis.peak import Place
from tracekit.api import TraceSummary
from tracekit.report import units
from tracekit.report.blocks import Block, Paragraph, table
from tracekit.report.units import count, listed, metric, percent, size, time
from tracekit.wording import commonest, counted

_Row = TypeVar("_Row")
_RATIO_BASES = {"wall": "unprofiled clock", "device": "kernel time", "host": "host time"}
_TENSOR_CORES = {True: "yes", False: "no", None: None}


class View(Struct, frozen=True):
    """`show` names the sections to give in full. `top` limits tables' rows, and 0 lifts that."""

    show: frozenset[str] = frozenset()
    top: int | None = None
    unfold: bool = False

    def first(self, rows: Sequence[_Row], section: str, brief: int) -> Sequence[_Row]:
        usual = None if section in self.show else brief
        return rows[: usual if self.top is None else self.top or None]


def more(shown: Sequence[object], rows: Sequence[object], section: str) -> list[Block]:
    rest = len(rows) - len(shown)
    return [Paragraph(f"… {rest:,} more (--show {section})")] if rest else []


def overview(trace: TraceSummary, view: View) -> list[Block]:
    steps = counted(trace.steps, "step") if trace.steps else "No steps marked"
    facts = [f"{steps}, {time(trace.recorded_us)} recorded", *trace.device.names]
    if trace.rank is not None:
        facts.append(f"rank {trace.rank}" + (f" of {trace.world_size}" if trace.world_size else ""))
    lines = [", ".join(facts) + ". Times are totals."]
    if timing := trace.timing:
        extras = {
            "median": time(timing.step_us.median),
            "first call": time(timing.first_call_us),
            "compiling": time(timing.compile_us),
            "profiler overhead": percent(timing.profiler_overhead),
        }
        lines.append(f"Unprofiled step: {units.spread(timing.step_us)}, {listed(extras)}.")
    if model := trace.model:
        cost = {
            "parameters": count(model.parameters),
            "trainable": count(model.trainable_parameters),
            "forward MACs": metric(model.forward_macs),
            "forward FLOPs": metric(model.forward_flops),
            "backward FLOPs": metric(model.backward_flops or None),
        }
        uncounted = f" Not counted: {commonest(model.uncounted_operators)}."
        lines.append(f"Model: {listed(cost)}.{uncounted if model.uncounted_operators else ''}")
    ratio = trace.backward_forward
    known = [(getattr(ratio, basis), name) for basis, name in _RATIO_BASES.items()]
    ratios = ", ".join(f"{value:.2f} by {name}" for value, name in known if value)
    lines.append(f"Backward/forward: {ratios or 'not available'}.")
    lines += [_peak_line(device, memory) for device, memory in _devices(trace).items()]
    if not trace.memory:
        lines.append("Peak allocation: not recorded (profile_memory=True records it).")
    return [Paragraph(line) for line in lines]


def _devices(trace: TraceSummary) -> dict[str, Memory]:
    """Beside a GPU, the few bytes of CPU scalars are not worth a line."""
    return {
        device: used
        for device, used in trace.memory.items()
        if used is trace.main_memory or device != "cpu" or (used.growth_bytes or 0) >= 1 << 20
    }


def _peak_line(device: str, memory: Memory) -> str:
    if memory.growth_bytes is not None and not memory.complete:
        return (
            f"Peak allocation on {device}: {size(memory.growth_bytes)} above the start; "
            "tensors made before profiling are not counted."
        )
    extras = {"at the start": memory.baseline_bytes, "reserved": memory.peak_reserved_bytes}
    aside = ", ".join(
        f"{size(value)} {name}" for name, value in extras.items() if value is not None
    )
    peak = size(memory.peak_allocated_bytes) or "unknown"
    return f"Peak allocation on {device}: {peak}{f' ({aside})' if aside else ''}."


def findings(trace: TraceSummary, view: View) -> list[Block]:
    items: list[Block] = [
        Paragraph(f"{finding.id}: {finding.message} {finding.remedy}", item=True)
        for finding in trace.findings
    ]
    return [Paragraph("What to fix, largest saving first:", apart=True), *items] if items else []


def phases(trace: TraceSummary, view: View) -> list[Block]:
    memory, wall = trace.main_memory, trace.timing.phase_us if trace.timing else {}
    peaks = memory.phase_peak_bytes if memory and not memory.inflated else {}
    used = {n: p for n, p in trace.phases.items() if p.host_us or p.device_us or p.copy_us}
    return table(
        used,
        {
            "phase": str,
            "unprofiled step": lambda name: units.spread(wall.get(name)),
            "host": lambda name: time(used[name].host_us),
            "kernels": lambda name: time(used[name].device_us),
            "collectives": lambda name: time(used[name].collective_us or None),
            "copies": lambda name: time(used[name].copy_us or None),
            "peak": lambda name: size(peaks.get(name)),
        },
    )


def operators(trace: TraceSummary, view: View, brief: int = 10) -> list[Block]:
    rows = trace.operators_by_shape or trace.operators
    shown = view.first(rows, "operators", brief)
    columns: dict[str, Callable[..., str | None]] = {
        "operator": lambda row: row.name,
        "input shapes": lambda row: row.input_shapes and row.input_shapes.replace(" ", ""),
        "calls": lambda row: count(row.calls),
        "self host": lambda row: time(row.self_host_us),
        "total host": lambda row: time(row.total_host_us),
        "self dev": lambda row: time(row.self_device_us),
        "total dev": lambda row: time(row.total_device_us),
    }
    blocks = table(shown, columns, labels=2) + more(shown, rows, "operators")
    if trace.device.unattributed_us:
        unattributed = f"{time(trace.device.unattributed_us)} of {time(trace.device.total_us)}"
        blocks.append(Paragraph(f"Device time with no operator or no launch: {unattributed}."))
    return blocks


def modules(trace: TraceSummary, view: View) -> list[Block]:
    rows, full = trace.modules if view.unfold else trace.folded_modules, "modules" in view.show
    if not rows:
        hint = "Modules: not recorded (with_stack=True or `tracekit record` records them)."
        return [Paragraph(hint, apart=True)] if full else []
    clock = "host" if trace.device.total_us is None else "device"
    shown = view.first(rows, "modules", len(rows))
    if not full:
        parents = {row.parent for row in rows}
        leaves = [row for row in rows if row.path not in parents]
        leaves.sort(key=lambda row: -row.time_us(clock))
        shown = view.first(leaves, "modules", 5)
    columns: dict[str, Callable[..., str | None]] = {"module": _in_tree if full else _tail}
    if not full:
        columns["calls"] = lambda row: count(row.calls or None)
    for which in dict.fromkeys([clock, "host"] if full else [clock]):
        for stage, title in (("forward", "fwd"), ("backward", "bwd"), ("recompute", "redo")):
            field = f"{stage}_{which}_us"
            if any(getattr(row, field) for row in shown):
                name = f"{title} {'dev' if which == 'device' else 'host'}"
                columns[name] = lambda row, field=field: time(getattr(row, field))
    if full:
        columns["fwd FLOPs"] = lambda row: metric(row.forward_flops)
        columns["retained"] = lambda row: size(row.retained_bytes)
    return table(shown, columns) + more(shown, rows, "modules")


def _in_tree(module: Module) -> str:
    return "  " * min(module.depth, 12) + module.path.removeprefix(f"{module.parent}.")


def _tail(module: Module) -> str:
    """The end of a long path says more than its start."""
    return module.path if len(module.path) <= 44 else "…" + module.path[-43:]


def device(trace: TraceSummary, view: View) -> list[Block]:
    whole, full = trace.device, "device" in view.show
    if whole.total_us is None:
        return [Paragraph("Device time: not recorded.", apart=True)]
    parts = {
        "compute": whole.compute_us,
        "exposed communication": whole.exposed_communication_us or None,
        "exposed copies": whole.exposed_copy_us or None,
        "idle": whole.idle_us,
    }
    line = f"Device, over {time(whole.span_us)}: {listed({n: time(t) for n, t in parts.items()})}."
    if whole.communication_overlap is not None:
        line += f" {percent(whole.communication_overlap)} of communication is overlapped."
    blocks: list[Block] = [Paragraph(line, apart=True)]
    if causes := {n: time(t) for n, t in (whole.idle_by_cause_us or {}).items() if t}:
        blocks.append(Paragraph(f"Idle by cause: {listed(causes)}."))
    if not full:
        return blocks
    if (delay := whole.launch_delay_us) and (depth := whole.queue_depth):
        blocks.append(
            Paragraph(
                f"Launch delay: median {time(delay.median)}, at most {time(delay.max)}. "
                f"Queue depth: median {depth.median:.0f}, at most {depth.max:.0f}."
            )
        )
    columns: dict[str, Callable[..., str | None]] = {
        "span": lambda row: time(row[1].span_us),
        "compute": lambda row: time(row[1].compute_us),
        "exposed comm": lambda row: time(row[1].exposed_communication_us),
        "exposed copy": lambda row: time(row[1].exposed_copy_us),
        "idle": lambda row: time(row[1].idle_us),
        "overlap": lambda row: percent(row[1].communication_overlap),
    }
    steps = [(step.number, step) for step in trace.per_step if not step.stub]
    blocks += table(view.first(steps, "device", 0), {"step": lambda row: row[0]} | columns)
    blocks += table(whole.by_device.items(), {"device": lambda row: row[0]} | columns)
    return blocks + table(
        whole.host_while_idle,
        {
            "host, while the device waits": lambda row: row.name,
            "phase": lambda row: row.phase,
            "idle": lambda row: time(row.idle_us),
        },
        labels=2,
    )


def kernels(trace: TraceSummary, view: View) -> list[Block]:
    if not (classes := {n: time(t) for n, t in (trace.device.class_us or {}).items()}):
        return []
    blocks: list[Block] = [Paragraph(f"By class: {listed(classes)}.")]
    if "kernels" not in view.show:
        return blocks
    shown = view.first(trace.kernels, "kernels", 0)
    blocks += table(
        [row for row in shown if row.kind != "copy"],
        {
            "kernel": lambda row: row.short_name,
            "class": lambda row: row.kind,
            "calls": lambda row: count(row.calls),
            "time": lambda row: time(row.total_us),
            "occup.": lambda row: percent(row.occupancy),
            "TC": lambda row: _TENSOR_CORES[row.tensor_cores],
        },
    )
    return blocks + table(
        [row for row in trace.kernels if row.kind == "copy"],
        {
            "copy": lambda row: row.short_name,
            "calls": lambda row: count(row.calls),
            "time": lambda row: time(row.total_us),
            "size": lambda row: size(row.bytes),
            "bandwidth": lambda row: metric(row.bytes_per_s, "B/s"),
        },
    )


def _where(place: Place) -> str:
    return listed(
        {"step": place.step, "phase": place.phase, "in": place.operator, "of": place.module}
    )


def memory(trace: TraceSummary, view: View) -> list[Block]:
    blocks: list[Block] = []
    full = "memory" in view.show
    for name, used in _devices(trace).items():
        if not (full or used is trace.main_memory):
            continue
        when = (
            f"at {time(used.peak.time_us)} ({_where(used.peak)})" if used.peak else "at the start"
        )
        alive = listed({role: size(held or None) for role, held in (used.at_peak or {}).items()})
        blocks.append(Paragraph(f"{name} peaks {when}{alive and ': '}{alive}.", apart=True))
        for failure in used.out_of_memory[: None if full else 1]:
            sizes = {
                "allocated": size(failure.allocated_bytes),
                "reserved": size(failure.reserved_bytes),
            }
            asked = listed({"asked for": size(failure.requested_bytes)} | sizes)
            moment = f"{time(failure.time_us)} ({_where(failure)})"
            blocks.append(Paragraph(f"Out of memory at {moment}: {asked}."))
        if full and used.step_end_bytes:
            levels = ", ".join(str(size(level)) for level in used.step_end_bytes[-20:])
            blocks.append(Paragraph(f"Allocated at the ends of the last steps: {levels}."))
        blocks += table(
            used.largest_blocks if full else [],
            {
                "alive at the peak": lambda row: row.name or row.operator or "-",
                "module": lambda row: row.module,
                "role": lambda row: row.role,
                "size": lambda row: size(row.bytes),
            },
            labels=2,
        )
    return blocks


def efficiency(trace: TraceSummary, view: View) -> list[Block]:
    if "efficiency" not in view.show:
        return []
    if trace.efficiency is None:
        return [Paragraph("Efficiency: no shapes (record_shapes=True records them).", apart=True)]
    shown = view.first(trace.efficiency, "efficiency", 0)
    blocks = table(
        shown,
        {
            "operator and inputs": lambda row: (
                f"{row.name.removeprefix('aten::')} "
                + row.input_shapes[1:-1].replace(" ", "").replace(",[]", "")
            ),
            "time": lambda row: time(row.time_us),
            "FLOP/s": lambda row: metric(row.flops_per_s),
            "bytes/s": lambda row: metric(row.bytes_per_s),
            "bound": lambda row: row.bound,
            "of peak": lambda row: percent(row.share_of_peak),
        },
    )
    if shown and not any(row.bound for row in shown):
        blocks.append(
            Paragraph("The device's peaks are unknown: give --peak-tflops and --peak-gbps.")
        )
    if missing := trace.efficiency_uncounted:
        calls = counted(sum(missing.values()), "call")
        blocks.append(
            Paragraph(
                f"Not counted, for lack of arguments or a formula: {calls} ({commonest(missing)})."
            )
        )
    return blocks


SECTIONS = (overview, findings, phases, operators, modules, device, kernels, memory, efficiency)

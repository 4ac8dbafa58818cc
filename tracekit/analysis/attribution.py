"""Gives each event its step and phase. Every other analysis starts from this."""

from functools import cached_property

import numpy as np

from tracekit.analysis.kernel_names import KernelClass, classify
from tracekit.analysis.module_calls import ModuleCalls, module_calls
from tracekit.analysis.phase_rule import BACKWARD as BACKWARD
from tracekit.analysis.phase_rule import DATA as DATA
from tracekit.analysis.phase_rule import FORWARD as FORWARD
from tracekit.analysis.phase_rule import NO_PHASE as NO_PHASE
from tracekit.analysis.phase_rule import OPTIMIZER as OPTIMIZER
from tracekit.analysis.phase_rule import OPTIMIZER_STEP, Signs, infer_phases
from tracekit.analysis.phase_rule import OTHER as OTHER
from tracekit.analysis.phase_rule import PHASES as PHASES
from tracekit.analysis.steps import compile_rows, find_steps, step_periods, step_windows
from tracekit.analysis.timing import median
from tracekit.marks import PHASE_PREFIX
from tracekit.trace import arrays
from tracekit.trace.arrays import Array, Intervals, at
from tracekit.trace.kinds import OPTIMIZER_PREFIX, Kind
from tracekit.trace.table import Trace

COMPILATION = "compilation"
NODE_PREFIX = "autograd::engine::evaluate_function: "
_NODES = (NODE_PREFIX, "torch::autograd::AccumulateGrad")


class Attribution:
    """A trace with the per-event labels that analyses share, each worked out on first use."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.compile_rows = compile_rows(trace)
        self.steps = find_steps(trace, self.compile_rows)

    def starting(self, prefixes: str | tuple[str, ...]) -> Array:
        """Which host rows have a name that starts so."""
        return self.trace.named(self.trace.host, starting=prefixes)

    @cached_property
    def is_node(self) -> Array:
        """Which host rows are autograd nodes, or the engine's wrappers of them."""
        host = self.trace.host
        nodes: Array = self.starting(_NODES) | (host.in_backward & (host.kind == Kind.OPERATOR))
        return nodes

    @cached_property
    def module_calls(self) -> ModuleCalls | None:
        return module_calls(self.trace)

    @cached_property
    def compiling(self) -> Array:
        """Which host rows are part of compilation. The passes that it traces are no real ones."""
        rows = np.zeros(len(self.trace.host), bool)
        rows[self.compile_rows] = True
        return self.trace.host.within(rows) if len(self.compile_rows) else rows

    @cached_property
    def inferred_phase(self) -> Array:
        """Each host row's phase, marks aside. Steps and users' annotations have none."""
        phase = infer_phases(
            Signs(self.trace, self.steps, self.module_calls, self.is_node, self.compiling)
        )
        if grafted := self.trace.grafted:
            phase[grafted.rows] = grafted.phase
        return phase

    @cached_property
    def in_optimizer(self) -> Array:
        """Which host rows are the optimizer's own, and not clipping or the like around it."""
        updating: Array = self.inferred_phase == OPTIMIZER
        # With a closure, the update lies outside the optimizer's span or among the passes in it.
        if (self.starting(OPTIMIZER_STEP) & ~updating).any():
            return updating
        return updating & self.trace.host.within(self.starting(OPTIMIZER_PREFIX))

    @cached_property
    def _marks(self) -> tuple[list[str], Array, Array]:
        """The phases' names, each host row's phase, and which rows took it from another thread."""
        trace, host = self.trace, self.trace.host
        numbers = {name: number for number, name in enumerate(PHASES)}
        phase, borrowed = self.inferred_phase, np.zeros(len(host), bool)
        if len(self.compile_rows):
            phase = np.where(self.compiling, numbers.setdefault(COMPILATION, len(numbers)), phase)
        is_mark = self.starting(PHASE_PREFIX) & ~host.detached
        if not is_mark.any():
            return list(numbers), phase, borrowed
        phase_of_name = np.full(len(trace.names), NO_PHASE, np.int32)
        for name in dict.fromkeys(host.name[is_mark].tolist()):
            text = trace.names[name].removeprefix(PHASE_PREFIX)
            phase_of_name[name] = numbers.setdefault(text, len(numbers))
        mark = arrays.nearest(host.parent, is_mark)
        # A GPU's backward pass runs on autograd's thread while the caller waits inside its mark.
        for track in arrays.distinct(host.track[is_mark]).tolist():
            rows = np.flatnonzero((mark < 0) & (self.inferred_phase == BACKWARD))
            rows = rows[host.track[rows] != track]
            mark[rows] = at(mark, host.containing(np.full(len(rows), track), host.start[rows]), -1)
            borrowed[rows] = mark[rows] >= 0
        return list(numbers), np.where(mark >= 0, phase_of_name[host.name[mark]], phase), borrowed

    @property
    def phase_names(self) -> list[str]:
        """The five usual phases, then compilation if there is any, and what the marks name."""
        return self._marks[0]

    @property
    def phase(self) -> Array:
        """Each host row's phase, as an index into `phase_names`. A mark wins over ancestry."""
        return self._marks[1]

    @property
    def under_other_threads_mark(self) -> Array:
        return self._marks[2]

    @cached_property
    def activities(self) -> Array:
        """The outermost host rows that have an inferred phase: what the host is doing."""
        return self.trace.host.outermost(self.inferred_phase != NO_PHASE)

    @cached_property
    def phase_openers(self) -> Array:
        """The host rows whose phase is not their parent's."""
        host, phase = self.trace.host, self.phase
        return np.flatnonzero((phase != at(phase, host.parent, NO_PHASE)) & (phase != NO_PHASE))

    @cached_property
    def phase_intervals(self) -> list[Intervals]:
        """When each phase is running on any thread."""
        host, phase, rows = self.trace.host, self.phase, self.phase_openers
        rows = rows[np.argsort(phase[rows], kind="stable")]
        groups = np.split(rows, np.searchsorted(phase[rows], np.arange(1, len(self.phase_names))))
        return [arrays.union(host.start[group], host.end[group]) for group in groups]

    @cached_property
    def device_phase(self) -> Array:
        host, device = self.trace.host, self.trace.device
        phase = at(self.phase, self.trace.issuer, OTHER)
        bare = np.flatnonzero((device.operator < 0) & (device.launch >= 0))
        if len(bare):
            marked = host.within(self.starting(PHASE_PREFIX))[self.trace.issuer[bare]]
            phase[bare[~marked]] = OTHER
        return np.where(phase == NO_PHASE, OTHER, phase)

    @cached_property
    def launch_time(self) -> Array:
        """When each device event's launch began, or -1."""
        return at(self.trace.host.start, self.trace.device.launch, -1)

    @cached_property
    def device_step(self) -> Array:
        return self.steps.at_time(self.launch_time)

    @cached_property
    def step_periods(self) -> Intervals:
        return step_periods(self.trace, self.steps, self.launch_time)

    @cached_property
    def step_windows(self) -> Intervals:
        return step_windows(self.trace, self.steps, self.launch_time)

    @property
    def step_time(self) -> Array:
        """How long each step takes, on the host and the device together."""
        start, end = self.step_periods
        time: Array = end - start
        return time

    @property
    def median_step_us(self) -> float | None:
        """The traced step's time, wherever one figure stands for the steady steps."""
        return microseconds(median(self.step_time[self.steps.steady])) if self.steps.count else None

    @cached_property
    def kernel_class(self) -> Array:
        trace, device = self.trace, self.trace.device
        of_name = np.zeros(len(trace.names), np.uint8)
        present = device.distinct_names
        of_name[present] = [classify(trace.names[name]) for name in present.tolist()]
        return np.where(device.kind == Kind.KERNEL, of_name[device.name], KernelClass.COPY)

    @cached_property
    def is_compute(self) -> Array:
        """Which device events are kernels other than collectives."""
        compute: Array = self.kernel_class > KernelClass.COPY
        return compute

    @cached_property
    def busy(self) -> Intervals:
        """When any device is working."""
        return arrays.union(self.trace.device.start, self.trace.device.end)

    @cached_property
    def extent(self) -> tuple[int, int]:
        """From the first step or event to the end of the last, the device's included."""
        host, device = self.trace.host, self.trace.device
        last_on_device = int(device.end.max(initial=0))
        if len(self.steps) and not self.steps.of_server:  # A server works between its steps too.
            return int(self.steps.start[0]), max(int(self.steps.end[-1]), last_on_device)
        return 0, max(int(host.end[~host.detached].max(initial=0)), last_on_device)


def microseconds(nanoseconds: "float | np.number") -> float:
    return round(float(nanoseconds)) / 1000

"""Clock time per phase, from the same evidence that tells phases apart in a trace."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.profiler import record_function

from tracekit.marks import PHASE_PREFIX
from tracekit.record.patch import replaced
from tracekit.record.timing import Step, Stopwatch
from tracekit.scenario import marking_phases
from tracekit.trace.kinds import DATA_LOADER_PREFIX, OPTIMIZER_PREFIX

_INFERRED = {OPTIMIZER_PREFIX: "optimizer", DATA_LOADER_PREFIX: "data"}
_UNMARKED = ""


def _phase_of(annotation: str) -> str | None:
    if annotation.startswith(PHASE_PREFIX):
        return annotation.removeprefix(PHASE_PREFIX)
    return next((name for prefix, name in _INFERRED.items() if annotation.startswith(prefix)), None)


class PhaseClock:
    """Charges the time between synchronised clock readings to the phase then open."""

    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._samples: list[dict[str, float]] = []
        self._spent_ns: dict[str, int] = defaultdict(int)
        self._open: list[tuple[object, str, bool]] = [(None, _UNMARKED, False)]
        self._since = 0
        self._thread = threading.get_ident()

    def time(self, step: Step, loops: int) -> float:
        """Take a sample while `listening`, and return its time per step."""
        self._spent_ns.clear()
        self._since = start = self._stopwatch.read_ns()
        for _ in range(loops):
            step()
        self._charge()
        self._samples.append({name: ns / 1000 / loops for name, ns in self._spent_ns.items()})
        return (self._since - start) / 1000 / loops

    def phase_us(self, last: int) -> dict[str, list[float]]:
        """The latest samples. Unmarked time is the forward pass, unless that is marked."""
        samples = self._samples[-last:]
        names = dict.fromkeys(name for sample in samples for name in sample)
        remainder = "other" if "forward" in names else "forward"
        phases: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(samples))
        for index, sample in enumerate(samples):
            for name, spent in sample.items():
                phases[name or remainder][index] += spent
        return dict(phases)

    @property
    def saw_phases(self) -> bool:
        return any(name for sample in self._samples for name in sample)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Stand in for the annotations that a profiler would see, and watch backward calls."""
        run_backward = vars(torch.autograd)["_engine_run_backward"]

        def enter(annotation: record_function) -> object:
            name = _phase_of(annotation.name)
            if name is None:
                return real_enter(annotation)
            self._enter(annotation, name, marked=annotation.name.startswith(PHASE_PREFIX))
            return annotation

        def leave(annotation: record_function, *error: Any) -> None:
            if annotation.record is None:
                self._leave(annotation)
            else:
                real_leave(annotation, *error)

        def backward(*args: Any, **kwargs: Any) -> Any:
            self._enter(args, "backward", marked=False)
            try:
                return run_backward(*args, **kwargs)
            finally:
                self._leave(args)

        real_enter: Any = record_function.__enter__
        real_leave: Any = record_function.__exit__
        with (
            marking_phases(),
            replaced(record_function, "__enter__", enter),
            replaced(record_function, "__exit__", leave),
            replaced(torch.autograd, "_engine_run_backward", backward),
        ):
            yield

    def _enter(self, key: object, name: str, marked: bool) -> None:
        # A loader's or another helper's thread works beside the step, not in its stead.
        in_backward = torch._C._current_graph_task_id() != -1
        if threading.get_ident() != self._thread and not in_backward:
            return
        _, _, inside_mark = self._open[-1]
        if marked or not inside_mark:
            self._charge()
            self._open.append((key, name, marked))

    def _leave(self, key: object) -> None:
        if self._open[-1][0] is key:
            self._charge()
            self._open.pop()

    def _charge(self) -> None:
        now = self._stopwatch.read_ns()
        self._spent_ns[self._open[-1][1]] += now - self._since
        self._since = now

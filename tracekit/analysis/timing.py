"""Statistics of the unprofiled clock readings that a recorded case stores."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from tracekit.store.case import Case, Timing

UPDATE = "backward+optimizer"
# Fewer timings than this show no spread to judge the traced steps against.
FEWEST_TIMED = 3
# Steps whose middle half spreads over this share of their median have no typical time.
_ERRATIC_SPREAD = 0.5
# Waiting for a core this much of the time moves a step by more than most changes to its code.
STARVED_SHARE = 0.2


class Spread(Struct):
    mean: float
    std: float | None
    median: float
    samples: int


class StepTiming(Struct):
    """`profiler_overhead` is the share by which the profiler slows a step: 0.25 for 25%. It is
    None unless the traced steps were surely slower than the timed ones. `starved` says that a
    process had to wait for a free core, and `starved_share` for how much of its timed steps the
    traced one did. `without_waits_us` is then the mean step less that, where it can be told."""

    step_us: Spread
    phase_us: dict[str, Spread]
    profiler_overhead: float | None
    first_call_us: float | None
    compile_us: float | None
    starved: bool
    processes: list[Timing]
    starved_share: float | None = None
    without_waits_us: float | None = None

    @property
    def waiting_share(self) -> float:
        """`starved_share` if it is enough to spoil the trace, and else 0."""
        return (self.starved_share or 0) if is_starved(self.processes[0]) else 0


def spread(samples: Sequence[float]) -> Spread:
    std = float(np.std(samples, ddof=1)) if len(samples) > 1 else None
    return Spread(float(np.mean(samples)), std, median(samples), len(samples))


def median(values: "Sequence[float] | np.typing.NDArray[np.number]") -> float:
    """As `np.median`, whose first call spends 10 ms importing masked arrays."""
    ordered = np.sort(values)
    return float(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def _quartiles(samples: Sequence[float]) -> tuple[float, float]:
    """Rounded outwards, so of up to four samples they are the extremes."""
    ordered, outside = sorted(samples), (len(samples) - 1) // 4
    return ordered[outside], ordered[-1 - outside]


def _overhead(traced: Sequence[float], timed: Sequence[float]) -> float | None:
    if not traced or len(timed) < FEWEST_TIMED or median(timed) <= 0:
        return None
    (traced_low, traced_high), (low, high) = _quartiles(traced), _quartiles(timed)
    if max((traced_high - traced_low) / (median(traced) or 1), (high - low) / median(timed)) > (
        _ERRATIC_SPREAD
    ):
        return None
    slowest_usual = min(max(timed), high + 1.5 * (high - low))  # Tukey's fence
    return median(traced) / median(timed) - 1 if traced_low > slowest_usual else None


def is_starved(process: Timing) -> bool:
    return (process.starved_share or 0) > STARVED_SHARE


def waits_add_up(case: Case) -> bool:
    """Only a lone thread's wait for a core delays the step by just that much."""
    return case.device == "cpu" and case.environment.threads == 1


def unhindered_us(process: Timing) -> float:
    """The mean step less its wait for a core, which the kernel has counted."""
    mean = float(np.mean(process.step_us))
    return mean * (1 - (process.starved_share or 0)) or mean


def case_timing(case: Case | None) -> StepTiming | None:
    timing = step_timing(case.timings) if case else None
    if case and timing and timing.starved and waits_add_up(case):
        each = [unhindered_us(process) for process in case.timings if process.step_us]
        timing.without_waits_us = float(np.mean(each))
    return timing


def step_timing(processes: list[Timing]) -> StepTiming | None:
    steps = [sample for process in processes for sample in process.step_us]
    if not steps:
        return None
    phases: dict[str, list[float]] = {}
    for process in processes:
        for name, samples in process.phase_us.items():
            phases.setdefault(name, []).extend(samples)
    backward, optimizer = phases.get("backward", []), phases.get("optimizer", [])
    if backward and len(backward) == len(optimizer):
        phases.setdefault(UPDATE, [a + b for a, b in zip(backward, optimizer, strict=True)])
    traced = processes[0]
    overhead = _overhead(traced.profiled_step_us, traced.step_us)
    return StepTiming(
        step_us=spread(steps),
        phase_us={name: spread(samples) for name, samples in phases.items() if samples},
        profiler_overhead=overhead if traced.trace_is_typical else None,
        first_call_us=traced.first_call_us,
        compile_us=traced.compile_us,
        starved=any(map(is_starved, processes)),
        processes=processes,
        starved_share=traced.starved_share,
    )

"""Statistics of the unprofiled clock readings that a recorded case stores."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from tracekit.store.case import Timing

UPDATE = "backward+optimizer"


class Spread(Struct):
    mean: float
    std: float | None
    median: float
    samples: int


class StepTiming(Struct):
    """`profiler_overhead` is the share by which the profiler slows a step: 0.25 for 25%."""

    step_us: Spread
    phase_us: dict[str, Spread]
    profiler_overhead: float | None
    first_call_us: float | None
    compile_us: float | None
    processes: list[Timing]


def spread(samples: Sequence[float]) -> Spread:
    std = float(np.std(samples, ddof=1)) if len(samples) > 1 else None
    return Spread(float(np.mean(samples)), std, median(samples), len(samples))


def median(values: "Sequence[float] | np.typing.NDArray[np.number]") -> float:
    """As `np.median`, whose first call spends 10 ms importing masked arrays."""
    ordered = np.sort(values)
    return float(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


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
    overhead = None
    if traced.profiled_step_us and traced.step_us and median(traced.step_us):
        overhead = median(traced.profiled_step_us) / median(traced.step_us) - 1
    return StepTiming(
        step_us=spread(steps),
        phase_us={name: spread(samples) for name, samples in phases.items() if samples},
        profiler_overhead=overhead,
        first_call_us=traced.first_call_us,
        compile_us=traced.compile_us,
        processes=processes,
    )

"""Time by phase, and the backward/forward ratio."""

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import OTHER, Attribution, microseconds
from tracekit.analysis.kernel_names import KernelClass
from tracekit.trace.arrays import sum_by


class Phase(Struct):
    """`device_us` is compute kernels alone."""

    host_us: float | None
    device_us: float | None
    collective_us: float | None
    copy_us: float | None


class Ratio(Struct):
    """Backward over forward. `basis` names the first that exists, which reports lead with."""

    wall: float | None
    host: float | None
    device: float | None
    basis: str | None

    @property
    def leading(self) -> float | None:
        value: float | None = getattr(self, self.basis) if self.basis else None
        return value


def phases(events: Attribution) -> dict[str, Phase]:
    trace, count = events.trace, len(events.phase_names)
    # Self times add up to the outermost events, and leave out what a nested mark claims.
    own = np.where(events.under_other_threads_mark, 0, trace.host.self_time)
    host = sum_by(events.phase + 1, own, count + 1)[1:]
    column = np.minimum(events.kernel_class, KernelClass.COPY + 1)
    device = sum_by(events.device_phase * 3 + column, trace.device.duration, count * 3)
    has_operators, has_launches = trace.has_operators, (trace.device.launch >= 0).any()
    result = {}
    for index, name in enumerate(events.phase_names):
        # Without operators, as under graph replay, nothing tells the phases apart.
        told = has_operators or index == OTHER or host[index] > 0
        linked = has_launches or (index == OTHER and len(trace.device) > 0)
        collective, copy, compute = (
            microseconds(time) if told and linked else None
            for time in device[index * 3 : index * 3 + 3]
        )
        on_host = microseconds(host[index]) if told and len(trace.host) else None
        result[name] = Phase(on_host, compute, collective, copy)
    return result


def backward_forward(by_phase: dict[str, Phase], wall_us: dict[str, float]) -> Ratio:
    forward, backward = by_phase["forward"], by_phase["backward"]
    ratios = {
        "wall": quotient(wall_us.get("backward"), wall_us.get("forward")),
        "device": quotient(backward.device_us, forward.device_us),
        "host": quotient(backward.host_us, forward.host_us),
    }
    return Ratio(**ratios, basis=next((basis for basis, value in ratios.items() if value), None))


def quotient(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None

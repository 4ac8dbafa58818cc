"""Time by phase, and the backward/forward ratio."""

import numpy as np
from msgspec import Struct

from tracekit.analysis.attribution import BACKWARD, FORWARD, OTHER, Attribution, microseconds
from tracekit.analysis.host_time import BETWEEN_OPERATORS, HostTime, host_time, outside_steps
from tracekit.analysis.kernel_names import KernelClass
from tracekit.trace.arrays import Array, sum_by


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


def phases(events: Attribution, spent: HostTime) -> dict[str, Phase]:
    """Totals over the steps. The rows after the phases hold the time that is in none."""
    trace, host, phase = events.trace, spent.totals(), _device_phase(events)
    collective = events.kernel_class == KernelClass.COLLECTIVE
    on_device = [
        sum_by(phase[rows], trace.device.duration[rows], len(host))
        for rows in (events.is_compute, collective, ~(events.is_compute | collective))
    ]
    has_operators, has_launches = trace.has_operators, (trace.device.launch >= 0).any()
    result = {}
    for index, name in enumerate(spent.names[:-1]):
        is_empty = not (host[index] or any(time[index] for time in on_device))
        if is_empty and index >= len(events.phase_names):
            continue
        # Without operators, as under graph replay, nothing tells the phases apart.
        told = has_operators or index == OTHER or not is_empty
        linked = has_launches or (index == OTHER and len(trace.device) > 0)
        known = linked and (told or trace.grafted is not None)
        device = [microseconds(time[index]) if known else None for time in on_device]
        on_host = microseconds(host[index]) if told and len(trace.host) else None
        result[name] = Phase(on_host, *device)
    between = microseconds(host[-1]) if has_operators else None
    none = 0.0 if has_operators and has_launches else None
    return result | {BETWEEN_OPERATORS: Phase(between, none, none, none)}


def _device_phase(events: Attribution) -> Array:
    """As an index into the names of `HostTime`."""
    outside = (events.launch_time >= 0) & outside_steps(events, events.launch_time)
    return np.where(outside, len(events.phase_names), events.device_phase)


def backward_forward(
    events: Attribution, spent: HostTime | None, wall_us: dict[str, float]
) -> Ratio:
    """Steps that compile are left out. Without `spent`, so is the host's ratio if another leads."""
    device, steps = events.trace.device, events.steps
    since = steps.start[steps.first] if steps.first else -1
    rows = events.is_compute & (events.launch_time >= since)
    kernels = sum_by(_device_phase(events)[rows], device.duration[rows], OTHER).tolist()
    ratios = {
        "wall": quotient(wall_us.get("backward"), wall_us.get("forward")),
        "device": quotient(kernels[BACKWARD], kernels[FORWARD]),
        "host": None,
    }
    if spent or not any(ratios.values()):
        spent = spent or host_time(events)
        host = spent.totals(spent.start >= since if steps.first else None).tolist()
        ratios["host"] = quotient(host[BACKWARD], host[FORWARD])
    return Ratio(**ratios, basis=next((basis for basis, value in ratios.items() if value), None))


def quotient(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top and bottom else None

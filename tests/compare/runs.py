"""Stored runs whose timings and traces are known by construction."""

import numpy as np

from tests.build import Builder
from tracekit.store.case import Case, Environment, Outcome, Timing
from tracekit.store.runs import RunWriter, replace_file


def processes(step_us, count=6, spread=0.005, seed=0):
    """Each process has a speed of its own, and its samples a little noise on top."""
    chance = np.random.default_rng(seed)
    levels = step_us * np.exp(chance.normal(0, spread, (count, 1)))
    return (levels * (1 + chance.exponential(0.01, (count, 30)))).tolist()


def trace(operators=None, steps=3, peak=1000, **metadata):
    """Steps that run each operator once, for its time or for each of its times in turn."""
    built, now = Builder(**metadata), 0
    for step in range(steps):
        began = now
        for name, times in (operators or {"aten::mm": 1000}).items():
            if duration := times[step] if isinstance(times, list) else times:
                built.op(name, now, duration)
                now += duration
        built.free(began + 2, built.allocate(began + 1, peak, device=0))
        built.step(step, began, now - began)
    return built


def case(timings=None, built=None, scenario="train", script="model.py", machine=None, **params):
    facts = {"torch": "2.6.0", "python": "3.11.0", "platform": "Linux", "cpu": "Z80", "threads": 2}
    stored = Case(
        script=script,
        scenario=scenario,
        params=params,
        axes=list(params),
        device="cpu",
        environment=Environment(**facts | (machine or {})),
        timings=[Timing(step_us=us, first_call_us=1e4) for us in timings or processes(1000)],
        counts_all_cpu_memory=True,
    )
    return stored, built or trace()


def run(folder, *cases, failed=()):
    writer = RunWriter.create(folder, [])
    for position, (stored, built) in enumerate(cases):
        name, stored.position = f"case{position}", position
        built.write(writer.folder / name / "trace.json.gz")
        replace_file(writer.folder / name / "case.json", stored)
        writer.outcomes[name] = Outcome(case=name, status="recorded")
    for name in failed:
        writer.outcomes[name] = Outcome(case=name, status="failed", reason="ValueError")
    writer.save()
    return writer.folder

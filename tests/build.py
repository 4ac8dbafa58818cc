"""Builds traces whose right figures are known by construction. Times are microseconds."""

import gzip
import json
from itertools import count

from tracekit.report.data import as_builtins
from tracekit.summary import Options, summarize

MIB = 1 << 20
MAIN, AUTOGRAD = 100, 101
NODE = "autograd::engine::evaluate_function: "


class Builder:
    """Every method takes times from the trace's start, and returns the event that it added."""

    def __init__(self, origin=1_000_000_000, **metadata):
        self.origin = origin
        self.metadata = {"schemaVersion": 1, **metadata}
        self.events = []
        self._ids = count(1)
        self._allocated = {}

    def span(self, cat, name, start, duration, tid=MAIN, pid=100, args=None):
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid}
        event |= {"ts": self.origin + start, "dur": duration, "args": args or {}}
        self.events.append(event)
        return event

    def op(self, name, start, duration, tid=MAIN, sequence=None, args=None):
        args = {"External id": next(self._ids), **(args or {})}
        if sequence is not None:
            args = {"Sequence number": sequence, "Fwd thread id": 0} | args
        return self.span("cpu_op", name, start, duration, tid, args=args)

    def node(self, name, start, duration, sequence, tid=AUTOGRAD):
        self.op(NODE + name, start, duration, tid, sequence, {"Fwd thread id": 1})
        return self.op(name, start + 1, duration - 2, tid, sequence, {"Fwd thread id": 1})

    def annotation(self, name, start, duration, tid=MAIN, args=None):
        return self.span("user_annotation", name, start, duration, tid, args=args)

    def step(self, number, start, duration):
        return self.annotation(f"ProfilerStep#{number}", start, duration)

    def call(self, name, start, duration=5, tid=MAIN):
        args = {"correlation": next(self._ids)}
        return self.span("cuda_runtime", name, start, duration, tid, args=args)

    def work(self, call, name, start, duration, stream=7, cat="kernel", args=None):
        args = {"correlation": call["args"]["correlation"] if call else next(self._ids)} | (
            args or {}
        )
        return self.span(cat, name, start, duration, stream, 0, args)

    def kernel(self, name, launch, start, duration, tid=MAIN, stream=7, args=None):
        call = self.call("cudaLaunchKernel", launch, tid=tid)
        return self.work(call, name, start, duration, stream, args=args)

    def copy(self, name, launch, start, duration, size=0):
        call = self.call("cudaMemcpyAsync", launch)
        return self.work(call, name, start, duration, cat="gpu_memcpy", args={"bytes": size})

    def hold(self, size, device=1):
        """Memory that was allocated before the recording."""
        self._allocated[device] = size

    def allocate(self, time, size, tid=MAIN, device=1, reserved=64 * MIB, address=None):
        address = address or 4096 * next(self._ids)
        self._allocated[device] = self._allocated.get(device, 0) + size
        args = {"Device Type": device, "Device Id": 0 if device else -1, "Addr": address}
        args |= {"Bytes": size, "Total Allocated": self._allocated[device]}
        args |= {"Total Reserved": reserved if device else 0}
        event = {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "pid": 100, "tid": tid}
        self.events.append(event | {"ts": self.origin + time, "args": args})
        return self.events[-1]

    def free(self, time, block, tid=MAIN):
        args = block["args"]
        where = {"device": args["Device Type"], "address": args["Addr"]}
        return self.allocate(time, -args["Bytes"], tid, reserved=args["Total Reserved"], **where)

    def named(self, name):
        return next(event for event in self.events if event.get("name") == name)

    def text(self):
        """In Kineto's layout: a line for each metadata key, and events that open on a new line."""
        header = "".join(f"  {json.dumps(k)}: {json.dumps(v)},\n" for k, v in self.metadata.items())
        events = ",\n".join(
            "  {\n    " + json.dumps(event)[1:-1] + "\n  }" for event in self.events
        )
        return f'{{\n{header}  "traceEvents": [\n{events}\n  ],\n  "traceName": "trace.json"\n}}'

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        data = self.text().encode()
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
        return path


def training(steps=2, **metadata):
    """Steps of 1000, each with these host and kernel times, and a peak of 30 MiB over 16:

    forward 300 and 100, backward 400 and 250, optimizer 100 and 50.
    """
    trace = Builder(**metadata)
    trace.hold(16 * MIB)
    for step in range(steps):
        t = step * 1000
        trace.step(step + 1, t, 1000)
        trace.op("aten::linear", t + 10, 300, sequence=step)
        trace.op("aten::addmm", t + 20, 200)
        trace.kernel("gemm_forward", t + 30, t + 50, 100)
        activation = trace.allocate(t + 25, 4 * MIB)
        trace.node("AddmmBackward0", t + 350, 400, step)
        trace.op("aten::mm", t + 360, 300, AUTOGRAD)
        trace.kernel("gemm_backward", t + 370, t + 400, 250, AUTOGRAD)
        gradient = trace.allocate(t + 365, 8 * MIB, AUTOGRAD)
        trace.free(t + 600, trace.allocate(t + 380, 2 * MIB, AUTOGRAD), AUTOGRAD)
        trace.free(t + 740, activation, AUTOGRAD)
        trace.annotation("Optimizer.step#SGD.step", t + 800, 100)
        trace.op("aten::add_", t + 810, 60)
        trace.kernel("update", t + 820, t + 840, 50)
        trace.free(t + 950, gradient)
    return trace


def summary_of(path, **options):
    """The one trace's summary, as its JSON has it."""
    summary = summarize([path], Options(**options))
    assert not summary.skipped
    (trace,) = as_builtins(summary)["traces"]
    return trace


def figures(trace):
    """A summary without what names the file or reports on its state."""
    return {key: value for key, value in trace.items() if key not in ("path", "label", "warnings")}


def by_name(rows, key="name"):
    return {row[key]: row for row in rows}

"""One step time in every figure, and host time that adds up to the steps."""

import pytest

from tests.build import Builder, summary_of, training
from tracekit.compare.sides import load_side
from tracekit.report.sections.view import View
from tracekit.report.text import render
from tracekit.summary import summarize

DECODE = "execute_context_0(0)_generation_8(8)"
PRODUCT = {"Input Dims": [[64, 64], [64, 64]], "Input type": ["float", "float"]}


def loop(host, device, *, mark=None, queued=0, steps=4):
    """The host marks a step every `host` µs, and the device needs `device` µs for its kernel."""
    trace, free = Builder(), queued
    if queued:
        trace.work(None, "earlier", 0, queued)
    for step in range(steps):
        t = step * host
        trace.annotation(mark or f"ProfilerStep#{step}", t, host)
        trace.op("aten::mm", t, 20, args=PRODUCT)
        trace.kernel("gemm", t, max(free, t), device)
        free = max(free, t) + device
    return trace


@pytest.mark.parametrize("mark", [None, DECODE])
@pytest.mark.parametrize(
    ("host", "device", "queued"),
    [(1000, 10_000, 0), (1000, 10_000, 500), (1000, 10_000, 30_000), (10_000, 1000, 3000)],
)
def test_every_figure_has_the_slower_sides_pace(tmp_path, mark, host, device, queued):
    path = loop(host, device, mark=mark, queued=queued).write(tmp_path / "t.json")
    summary, (compared,) = summary_of(path), load_side(path).cases
    times = [summary["headline"]["step_us"], summary["utilization"]["step_us"]]
    times += [compared.profiled_us, *(step["time_us"] for step in summary["per_step"])]
    if mark:
        times.append(summary["serving"]["median_step_us"])
    assert set(times) == {10_000}


def test_a_server_that_steps_the_profiler_too_has_one_step_time(tmp_path):
    trace = Builder()
    for step in range(3):
        t = step * 10_100
        trace.step(step + 5, t, 10_100)
        trace.annotation(DECODE, t, 500)
        trace.kernel("gemm", t + 10, t + 20, 9980)
        trace.call("cudaStreamSynchronize", t + 510, 9490)
    path = trace.write(tmp_path / "t.json")
    summary, (compared,) = summary_of(path), load_side(path).cases
    assert summary["headline"]["step_us"] == compared.profiled_us == 10_000
    assert [step["number"] for step in summary["per_step"]] == ["5", "6", "7"]
    assert compared.costs.left_out == 0


def test_vllms_earlier_annotation_is_a_step(tmp_path):
    trace = Builder()
    for index, name in enumerate(("new_2_cached_0", "new_0_cached_8", "new_1_cached_8")):
        trace.annotation(f"execute_{name}", index * 1000, 1000)
    summary = summary_of(trace.write(tmp_path / "t.json"))
    rows = [(row["stage"], row["requests"], row["tokens"]) for row in summary["serving"]["stages"]]
    assert summary["steps"] == 3
    assert rows == [("prefill", 2, None), ("decode", 8, 8), ("mixed", 9, None)]


def test_what_follows_the_last_step_is_in_no_phase(tmp_path):
    trace = training()
    trace.call("cudaDeviceSynchronize", 2010, 5000)
    path = trace.write(tmp_path / "t.json")
    host = {name: row["host_us"] for name, row in summary_of(path)["phases"].items()}
    assert host.pop("(outside steps)") == 5000
    assert sum(host.values()) == 2000
    shown = render(summarize([path]), View(frozenset({"phases"})))
    assert "Outside the steps, and in no phase above: host 5.00 ms" in shown


def after_backward(tmp_path, add):
    """Each phase's host time in a step, with what `add` puts after the backward pass."""
    trace = Builder()
    for step in range(2):
        t = step * 1000
        trace.step(step, t, 1000)
        trace.op("aten::linear", t + 10, 100, sequence=step)
        trace.node("AddmmBackward0", t + 200, 100, step)
        add(trace, t + 400)
    summary = summary_of(trace.write(tmp_path / "t.json"))
    return {name: row["host_us"] / 2 for name, row in summary["phases"].items()}


@pytest.mark.parametrize("name", ["Torch-Compiled Region: 1/0", "## Call CompiledFxGraph f0 ##"])
def test_a_compiled_optimizer_is_the_optimizer(tmp_path, name):
    def add(trace, t):
        trace.op("TorchDynamo Cache Lookup", t, 10)
        trace.op(name, t + 20, 300)

    found = after_backward(tmp_path, add)
    assert (found["optimizer"], found["other"]) == (310, 0)


@pytest.mark.parametrize(
    ("names", "averaged"),
    [
        (("mul", "mul", "add") * 2, 60),
        (("lerp",) * 2, 20),
        (("div", "_has_compatible_shallow_copy_type"), 20),
        (("mul", "mul", "add"), 0),  # a running mean of the loss
    ],
)
def test_weights_averaged_out_of_place_are_the_optimizers(tmp_path, names, averaged):
    def add(trace, t):
        trace.annotation("Optimizer.step#SGD.step", t, 100)
        for index, name in enumerate(names):
            trace.op(f"aten::{name}", t + 110 + 20 * index, 10)

    assert after_backward(tmp_path, add)["optimizer"] == 100 + averaged


def test_a_wait_for_the_loss_is_not_the_optimizers(tmp_path):
    def add(trace, t):
        trace.op("aten::item", t, 300)
        trace.call("cudaStreamSynchronize", t + 10, 280)
        trace.op("aten::_foreach_norm", t + 310, 20)
        trace.annotation("Optimizer.step#SGD.step", t + 350, 100)

    found = after_backward(tmp_path, add)
    assert (found["optimizer"], found["other"]) == (120, 300)


def test_the_short_table_has_nothing_that_the_compiler_called(tmp_path):
    trace = Builder()
    trace.annotation("train", 0, 10_000)
    trace.op("_compile.compile_inner (dynamo_timed)", 100, 9000)
    trace.op("PythonDispatchMode", 200, 5000)
    trace.op("aten::mm", 6000, 2000)
    trace.op("aten::mm", 9200, 300)
    path = trace.write(tmp_path / "t.json")
    rows = summary_of(path)["operators_without_compiling"]
    found = {row["name"]: (row["calls"], row["total_host_us"]) for row in rows}
    assert found == {"train": (1, 1000), "aten::mm": (1, 300)}
    assert "PythonDispatchMode" not in render(summarize([path]))

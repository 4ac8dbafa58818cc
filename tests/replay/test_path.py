"""The critical path and the unchanged replay, on built, simulated and real traces."""

import numpy as np
import pytest

from tests.build import MAIN, Builder, by_name, summary_of
from tests.replay.simulator import LOADER, run
from tests.replay.test_simulated import PROGRAMS
from tracekit.analysis.attribution import Attribution
from tracekit.analysis.replay.changes import CHANGES
from tracekit.analysis.replay.replayer import Replayer
from tracekit.analysis.replay.solver import CircularWaitError, Network, solve
from tracekit.api.prediction import predict
from tracekit.report.sections.view import View
from tracekit.report.text import render
from tracekit.summary import summarize
from tracekit.trace.read import read_trace

GLOO = 200


def one_of_each():
    """Only the last 1000 of the kernel on the side are hidden."""
    trace = Builder()
    trace.step(1, 0, 10_000)
    trace.annotation(LOADER, 0, 2000)
    trace.op("aten::copy_", 2100, 20)
    trace.copy("Memcpy HtoD (Pinned -> Device)", 2110, 2120, 1000)
    trace.op("aten::mm", 2200, 20)
    trace.kernel("gemm", 2205, 3120, 3000)
    trace.kernel("ncclDevKernel_AllReduce", 2300, 6120, 2500, stream=9)
    trace.op("aten::relu", 2400, 20)
    trace.kernel("hidden", 2405, 6120, 1000)
    trace.call("cudaDeviceSynchronize", 2500, 6130)
    return trace


def test_the_path_is_split_by_cause_and_by_event(tmp_path):
    file = one_of_each().write(tmp_path / "trace.json")
    path = summary_of(file)["critical_path"]
    assert path["by_cause_us"] == {
        "compute": 3000,
        "communication": 2500,
        "copies": 1000,
        "launching": 30,
        "data": 2000,
        "python": 1470,
        "unknown": 0,
    }
    assert path["top"][0] == {"name": "gemm", "kind": "kernel", "us": 3000}
    assert "hidden" not in by_name(path["top"])
    assert by_name(path["by_operator"])["aten::mm"]["us"] == 3000
    assert path["sentence"].startswith("The step spends most on the device's kernels: 30%")
    assert "1 wait between streams" in path["note"]["message"]
    shown = render(summarize([file]), View(frozenset({"path"})))
    assert "ncclDevKernel_AllReduce" in shown and "Inferred from" in shown


def check_replay(file):
    events = Attribution(read_trace(file))
    replayer = Replayer(events)
    points, segments = replayer.graph.points, replayer.path().segments()
    replayed = replayer.solved().time(np.arange(len(points)))
    assert np.array_equal(replayed, points.time)
    assert (segments.start[0], segments.end[-1]) == events.extent
    assert np.array_equal(segments.start[1:], segments.end[:-1])
    for name, change in CHANGES.items():
        assert 0 <= replayer.after(change.make(replayer)).total <= replayer.before.total, name
    return replayer


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_simulated_run_is_replayed_exactly_in_blocks_of_any_size(tmp_path, monkeypatch, program):
    file = run(program).trace.write(tmp_path / "trace.json")
    whole = summary_of(file)
    monkeypatch.setattr("tracekit.trace.arrays.BLOCK", 37)
    check_replay(file)
    assert summary_of(file) == whole


def test_every_real_trace_is_replayed_exactly(shared):
    files = [file for file in (shared / "traces").glob("*.json*") if file.name != "expected.json"]
    assert files
    for file in files:
        replayer = check_replay(file)
        host, device = replayer.events.trace.host, replayer.events.trace.device
        span = np.append(host.end, device.end).max() - np.append(host.start, device.start).min()
        assert replayer.after(None).total == span, file


def test_the_solver_agrees_with_a_walk_in_order_of_time():
    random = np.random.default_rng(0)
    for lanes, count in ((2, 400), (7, 2000)):
        lane = np.append(0, random.integers(1, lanes + 1, count))  # of each point, in order of time
        place = np.argsort(np.argsort(lane, kind="stable"))
        work, latest, times, links = random.integers(0, 50, count + 1), {0: 0}, [0], [(0, 0, 0)]
        for point in range(1, count + 1):
            waits = [(max(point - random.integers(1, 30), 0), random.integers(40))] * (point % 2)
            ready = [latest[lane[point]] + work[point]] if lane[point] in latest else []
            waits += [] if ready else [(0, 0)]
            times.append(max(ready + [times[source] + delay for source, delay in waits]))
            links += [(place[source], place[point], delay) for source, delay in waits]
            latest[lane[point]] = times[-1]
        source, target, delay = np.array(sorted(links, key=lambda link: link[1])).T
        starts = np.searchsorted(np.sort(lane), np.arange(lanes + 1))
        sums = np.cumsum(work[np.argsort(place)]) - work[0]
        network = Network(sums, starts, source, target, delay, delay > 30)
        assert solve(network).time(place).tolist() == times


def test_waits_in_a_circle_are_an_error_and_no_hang():
    links = np.array([(0, 0, 0), (0, 1, 0), (4, 2, 5), (0, 3, 0), (2, 4, 5)]).T
    with pytest.raises(CircularWaitError):
        solve(Network(np.arange(5), np.array([0, 1, 3]), *links, np.zeros(5, bool)))


def with_gloo(transfer):
    """The all-reduce runs beside 4000 of backward work, and the optimizer needs its result."""
    trace, length = Builder(), max(transfer, 4000) + 2200
    for step in range(3):
        t = step * length
        trace.step(step, t, length)
        trace.op("aten::linear", t, 1000)
        trace.op("c10d::allreduce_", t + 1000, 50)
        trace.annotation("gloo:all_reduce", t + 1100, transfer, GLOO)
        trace.node("MmBackward0", t + 1100, 4000, step, MAIN)
        trace.annotation("Optimizer.step#SGD.step", t + length - 1100 + 20, 1000)
    return trace


@pytest.mark.parametrize("recorded, factor", [(9000, 0.1), (9000, 2), (1000, 2), (1000, 9)])
def test_the_caller_waits_for_gloo_whether_it_had_to_or_not(tmp_path, recorded, factor):
    file = with_gloo(recorded).write(tmp_path / "trace.json")
    check_replay(file)
    predicted = predict(file, scale={"gloo": factor}).after_step_us
    assert predicted == pytest.approx(max(recorded * factor, 4000) + 2200, rel=0.005)


def test_threads_that_only_assist_do_not_pin_the_end(tmp_path):
    trace = Builder()
    for step in range(4):
        t = step * 10_000
        trace.step(step, t, 10_000)
        trace.op("aten::mm", t, 10_000)
        trace.op("aten::pin_memory", t + 5000, 100, tid=300)
        trace.call("cudaEventQuery", t + 9000, tid=301)
    assert predict(trace.write(tmp_path / "t.json"), scale={"aten::mm": 0.5}).after_us == 20_000


def test_a_device_clock_that_runs_early_changes_no_prediction(tmp_path):
    machine = run(PROGRAMS[0])
    right = predict(machine.trace.write(tmp_path / "right.json"), scale={"gemm": 0.5})
    for event in machine.trace.events:
        event["ts"] -= 40 * (event["cat"] in ("kernel", "gpu_memcpy"))
    check_replay(machine.trace.write(tmp_path / "early.json"))
    early = predict(tmp_path / "early.json", scale={"gemm": 0.5})
    assert early.after_us == pytest.approx(right.after_us, rel=0.02)


def test_gloo_may_close_its_span_after_the_caller_has_gone_on(tmp_path):
    trace = with_gloo(50_000)
    trace.named("gloo:all_reduce")["dur"] += 500
    predicted = predict(trace.write(tmp_path / "trace.json"), scale={"gloo": 0.2}).after_step_us
    assert predicted == pytest.approx(12_200, rel=0.02)


def test_a_quicker_step_waits_longer_for_the_loaders_workers(tmp_path):
    trace = Builder()
    for step in range(40):
        t = step * 30_000
        trace.step(step, t, 30_000)
        trace.annotation(LOADER.replace("SingleProcess", "MultiProcessing"), t, 10_000)
        trace.op("aten::set_", t + 9990, 10)
        trace.op("aten::mm", t + 10_000, 20_000)
    file = trace.write(tmp_path / "trace.json")
    check_replay(file)
    assert summary_of(file)["critical_path"]["by_cause_us"]["data"] == 40 * 10_000
    for scale, step in [({"::mm": 0.5}, 30), ({"::mm": 2}, 40), ({"Loader": 0.8}, 24)]:
        assert predict(file, scale=scale).after_step_us == pytest.approx(step * 1000, rel=0.02)


def test_a_wait_for_work_from_before_the_recording_is_not_the_steps(tmp_path):
    trace = Builder()
    trace.step(1, 0, 100)
    trace.op("aten::mm", 10, 20)
    trace.kernel("gemm", 15, 9000, 1000)
    path = summary_of(trace.write(tmp_path / "trace.json"))["critical_path"]
    assert path["by_cause_us"]["unknown"] == 8980
    assert "kernels: 100% of the critical path once earlier work is done" in path["sentence"]
    assert by_name(path["by_operator"])["aten::mm"]["us"] == 1010


@pytest.mark.parametrize("transfer, saving", [(9000, 5000), (4500, None)])
def test_waiting_for_gloo_is_a_finding(tmp_path, transfer, saving):
    found = summary_of(with_gloo(transfer).write(tmp_path / "trace.json"))["findings"]
    expected = [pytest.approx(saving, rel=0.02)] if saving else []
    assert [finding["step_saving_us"] for finding in found] == expected

"""A report's headline, its findings and `predict` tell one story, on times known by design."""

import pytest

import tracekit
from tests.build import Builder, by_name, summary_of
from tests.replay.simulator import LOADER, NETWORK, run, run_job
from tracekit.report.sections.jobs import verdict
from tracekit.summary import summarize


def job(folder, is_late, transfer):
    def program(m):
        m.operator("aten::mm", 20, "gemm", 30_000 if is_late(m.rank, len(m.arrived)) else 10_000)
        m.all_reduce(transfer)
        m.wait_for_event(m.record(NETWORK))

    for machine in run_job(program, [{}] * 3, steps=7):
        machine.trace.write(folder / f"rank{machine.rank}.json")
    return summarize([folder])


def test_waiting_for_ranks_that_take_turns_is_no_communication(tmp_path):
    summary = job(tmp_path, lambda rank, step: step % 3 == rank, 1000)
    assert "take turns being late" in verdict(summary.jobs[0])
    assert [trace.findings for trace in summary.traces] == [[], [], []]


def test_a_job_with_a_straggler_and_slow_links(tmp_path):
    summary = job(tmp_path, lambda rank, step: rank == 1, 8000)
    free = tracekit.predict(tmp_path, changes="free-communication")
    for trace in summary.traces:
        (finding,) = trace.findings
        assert finding.saving_us == pytest.approx(free.before_us - free.after_us, rel=0.1)
    (change,) = tracekit.predict(tmp_path, changes="no-straggler").changes
    assert change.description == "No rank waits for rank 1."
    other = tracekit.predict(tmp_path, changes="no-straggler", ranks=[0])
    assert other.ratio == 1 and "waits for rank 1, which --rank leaves out" in other.warnings[0]
    alone = tracekit.predict(tmp_path / "rank0.json", changes="free-communication")
    assert "waiting for other ranks counts as transfer" in alone.notes[-1].message


def loading(times):
    trace, t, free = Builder(), 0, 0
    for step, time in enumerate(times):
        trace.step(step, t, time + 20)
        trace.span("user_annotation", LOADER, t, time)
        trace.op("aten::mm", t + time, 20)
        free = max(free, t + time + 20) + 10_000
        trace.kernel("gemm", t + time + 5, free - 10_000, 10_000)
        t += time + 20
    return trace


@pytest.mark.parametrize("time, saving", [(6000, None), (14_980, 5000)])
def test_the_wait_for_the_first_batch_is_no_steps_cost(tmp_path, time, saving):
    summary = summary_of(file := loading([time] * 4).write(tmp_path / "trace.json"))
    found = by_name(summary["findings"], "id").get("data-loading", {})
    assert found.get("step_saving_us") == saving
    assert tracekit.predict(file).before_step_us == 10_000 + (saving or 0)


def test_a_gain_that_the_median_misses_is_told(tmp_path):
    file = loading([10, 10, 10, 70_000, 10]).write(tmp_path / "trace.json")
    notes = tracekit.predict(file, changes="no-data-loading").notes
    assert "uneven-steps" in [note.id for note in notes]


@pytest.mark.parametrize(
    "times, basis, saving",
    [([30, 30, 40, 30, 30], "median", 20_020), ([30, 0, 0, 0, 100], "mean", 15_035)],
)
def test_a_findings_saving_is_the_one_that_predict_gives(tmp_path, times, basis, saving):
    file = loading([time * 1000 for time in times]).write(tmp_path / "trace.json")
    (finding,) = summary_of(file)["findings"]
    found = tracekit.predict(file, changes=finding["change"])
    assert finding["step_basis"] == basis
    assert finding["step_saving_us"] == pytest.approx(saving, rel=0.01)
    if basis == "median":
        assert finding["step_saving_us"] == found.before_step_us - found.after_step_us
    else:
        assert (
            f"({-finding['share']:+.1%})"
            in by_name(found.to_dict()["notes"], "id")["uneven-steps"]["message"]
        )


@pytest.mark.parametrize("name, bubble", [("pipeline", 20_000), ("stages", 202_000)])
def test_a_stage_is_told_of_its_bubble(shared, name, bubble):
    for trace in summarize([shared / "inputs" / "traces" / name]).traces:
        finding = next(one for one in trace.findings if one.id == "exposed-communication")
        assert "micro-batches" in finding.remedy
        assert finding.step_saving_us == pytest.approx(bubble, rel=0.01)


def test_a_stage_that_is_done_early_is_not_told_to_mend_its_python(tmp_path):
    trace = Builder()
    for step in range(3):
        t = step * 50_000
        trace.step(step, t, 50_000)
        trace.op("aten::mm", t, 100)
        trace.kernel("ncclDevKernel_SendRecv", t + 10, t + 100, 10_000)
        trace.kernel("gemm", t + 20, t + 10_100, 20_000)
    summary = summary_of(trace.write(tmp_path / "trace.json"))
    assert [finding["id"] for finding in summary["findings"]] == ["exposed-communication"]
    assert summary["critical_path"]["by_cause_us"]["python"] < 1000


def test_a_step_queued_behind_unseen_work_starts_with_its_own(tmp_path):
    trace = Builder()
    trace.step(0, 0, 100)
    trace.op("aten::mm", 10, 20)
    trace.kernel("gemm", 15, 9000, 10_000)
    found = tracekit.predict(trace.write(tmp_path / "trace.json"), scale={"gemm": 0.5})
    assert (found.before_step_us, found.after_step_us) == (10_000, 5000)


def test_a_few_kernels_can_be_bound_by_launching(tmp_path):
    def program(m):
        for _ in range(10):
            m.operator("aten::add", 150, "add", 3)

    summary = summary_of(run(program, steps=2).trace.write(tmp_path / "trace.json"))
    assert summary["critical_path"]["bound_by"] == "launching"
    assert [finding["id"] for finding in summary["findings"]] == ["launch-bound"]


def test_a_modules_python_is_its_own_time_on_the_path(tmp_path):
    trace = Builder()
    trace.step(0, 0, 70_000)
    trace.span("python_function", "nn.Module: Net_0", 1000, 65_000)
    trace.span("python_function", "nn.Module: Nap_0", 2000, 60_000)
    trace.op("aten::mul", 61_000, 300)
    trace.op("aten::add", 63_000, 500)
    parts = summary_of(trace.write(tmp_path / "trace.json"))["critical_path"]["by_module"]
    assert [part["us"] for part in parts] == [60_000, 5000]

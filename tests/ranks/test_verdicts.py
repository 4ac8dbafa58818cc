"""When a straggler may be named, and what is said instead."""

import pytest

from tests.build import MAIN, Builder
from tests.ranks.jobs import rank_trace, write_job
from tests.ranks.test_jobs import only_job
from tracekit.report.text import render
from tracekit.summary import summarize

SEND_RECV = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"


def write(folder, traces):
    for rank, trace in enumerate(traces):
        trace.write(folder / f"rank{rank}.json")
    return folder


def said(folder):
    return " ".join(render(summarize([folder])).split())


def stage(rank, stages, batches, unit=1000):
    """GPipe's schedule, in which each stage takes one unit for a micro-batch, either way."""
    trace = Builder(distributedInfo={"rank": rank, "world_size": stages})
    half = (batches + stages - 1) * unit
    for number in range(3):
        t = number * 2 * half
        trace.step(number, t, 2 * half)
        forward, backward = t + rank * unit, t + half + (stages - 1 - rank) * unit
        waits = [(t, forward), (forward + batches * unit, backward)]
        for index, (start, end) in enumerate(waits):
            if end > start:
                trace.kernel(SEND_RECV, t + 20 * index, start, end - start)
            trace.kernel("gemm", t + 20 * index + 10, end, batches * unit)
    return trace


@pytest.mark.parametrize(("stages", "batches"), [(2, 1), (4, 4), (4, 16)])
def test_a_pipelines_bubble_is_gpipes(tmp_path, stages, batches):
    job = only_job(write(tmp_path, [stage(rank, stages, batches) for rank in range(stages)]))
    assert (job.verdict, job.straggler, job.collectives) == ("pipeline", None, [])
    assert job.bubble.share == pytest.approx((stages - 1) / (batches + stages - 1))
    assert {rank.bubble_us for rank in job.per_rank} == {2000 * (stages - 1)}
    assert "Pipeline bubble" in said(tmp_path)


def test_a_few_small_messages_hide_no_straggler(tmp_path):
    traces = [rank_trace(rank, 2, slow=1) for rank in range(2)]
    for trace in traces:
        trace.kernel(SEND_RECV, 400, 16_500, 20, stream=11)
    job = only_job(write(tmp_path, traces))
    assert (job.verdict, job.straggler, job.bubble) == ("straggler", 1, None)


def test_an_all_to_all_is_a_collective_although_it_runs_as_sends_and_receives(tmp_path):
    traces = [rank_trace(rank, 2, slow=0) for rank in range(2)]
    for trace in traces:
        for event in list(trace.events):
            if event["name"] == "record_param_comms":
                trace.annotation(
                    "nccl:all_to_all", event["ts"] - trace.origin + 5, 20, event["tid"]
                )
            elif event["name"].startswith("ncclDev"):
                event["name"] = SEND_RECV
                del event["args"]["Collective name"]
    job = only_job(write(tmp_path, traces))
    assert (job.straggler, job.bubble, job.collectives[0].name) == (0, None, "all_to_all")


def in_pairs(rank, *, listed=False, named=False, late=()):
    """Ranks 0 and 1 reduce for 9 ms among themselves, and ranks 2 and 3 for 1 ms."""
    pair = [rank & 2, (rank & 2) + 1]
    info = {"rank": rank, "world_size": 4}
    if listed:
        info["pg_config"] = [{"ranks": []}, {"ranks": pair}]
    args = {"Process Group Name": str(pair[0]), "Process Group Ranks": str(pair)} if named else {}
    trace, transfer = Builder(distributedInfo=info), 9000 if rank < 2 else 1000
    period, ready = transfer + 8000, 6100 if set(pair) & set(late) else 1100
    for number in range(4):
        t, own = number * period, 6000 if rank in late else 1000
        trace.step(number, t, period)
        trace.op("aten::mm", t + 5, 20)
        trace.kernel("gemm", t + 10, t + 100, own)
        duration = ready + transfer - own - 100
        trace.kernel("ncclDevKernel_AllReduce", t + 30, t + 100 + own, duration, args=args)
    return trace


@pytest.mark.parametrize("listed", [True, False])
def test_collectives_of_an_unknown_group_name_nobody(tmp_path, listed):
    job = only_job(write(tmp_path, [in_pairs(rank, listed=listed) for rank in range(4)]))
    assert (job.verdict, job.unknown_because, job.straggler) == ("unknown", "unknown groups", None)
    assert (job.collectives, job.unmatched_collectives) == ([], 16)
    assert "Straggler: unknown" in said(tmp_path)


@pytest.mark.parametrize("late", [(), (1,)])
def test_waiting_is_compared_only_within_a_group(tmp_path, late):
    traces = [in_pairs(rank, listed=True, named=True, late=late) for rank in range(4)]
    job = only_job(write(tmp_path, traces))
    assert (job.straggler, job.also_late) == (1 if late else None, [])
    assert job.verdict == ("straggler" if late else "none")


@pytest.mark.parametrize(("ranks", "latest"), [([0, 1, 2], [1]), ([0, 2], []), ([2], [])])
def test_with_ranks_missing_the_verdict_is_unknown(tmp_path, ranks, latest):
    job = only_job(write_job(tmp_path, 4, ranks=ranks, slow=1))
    assert (job.verdict, job.straggler, job.late_among_present) == ("unknown", None, latest)
    assert job.missing_ranks == sorted({0, 1, 2, 3} - set(ranks))
    text = said(tmp_path)
    assert "Missing ranks" in text and "Straggler: unknown" in text


def test_an_all_gather_moves_every_ranks_share(tmp_path):
    traces = [Builder(distributedInfo={"rank": rank, "world_size": 3}) for rank in range(3)]
    for trace in traces:
        shape = {"Input Dims": [[1000]], "Input type": ["float"]}
        trace.annotation("gloo:all_gather", 0, 100, args=shape)
        trace.annotation("gloo:all_reduce", 200, 100, args=shape)
    sizes = {one.name: one.bytes for one in only_job(write(tmp_path, traces)).collectives}
    assert sizes == {"all_gather": 12_000, "all_reduce": 4000}


def test_the_shared_jobs(shared):
    names = "pipeline", "stages", "gloo_groups", "sharded"
    jobs = {name: only_job(shared / "inputs" / "traces" / name) for name in names}
    assert [job.verdict for job in jobs.values()] == ["pipeline", "pipeline", "unknown", "none"]
    assert [job.straggler for job in jobs.values()] == [None] * 4
    assert jobs["stages"].bubble.share == pytest.approx(0.5, abs=0.01)
    sizes = {one.name: one.bytes for one in jobs["sharded"].collective_totals}
    assert sizes["all_gather"] / 2**20 == pytest.approx(4.02, abs=0.005)


@pytest.mark.parametrize(("late", "straggler"), [(600, None), (40_000, 1)])
def test_lateness_is_a_share_of_the_step_that_the_device_takes(tmp_path, late, straggler):
    """The host marks 2 ms of each 100 ms."""
    traces = [Builder(distributedInfo={"rank": rank, "world_size": 2}) for rank in range(2)]
    for rank, trace in enumerate(traces):
        for t in range(0, 400_000, 100_000):
            own = 50_000 + rank * late
            trace.annotation("execute_context_0(0)_generation_8(8)", t, 2000)
            trace.op("aten::mm", t, 20)
            trace.kernel("gemm", t + 5, t + 10, own)
            trace.kernel("ncclDevKernel_AllReduce", t + 50, t + 10 + own, 99_990 - own)
    job = only_job(write(tmp_path, traces))
    assert (job.straggler, job.across_ranks_us["step"].median) == (straggler, 100_000)
    assert not straggler or job.lateness.share_of_step == pytest.approx(0.4)
    assert "decode 4 8 32 400 ms 100 ms 80" in said(tmp_path)


def test_a_wait_for_gloo_is_the_same_in_the_trace_the_table_and_the_verdict(tmp_path):
    """Rank 1 sleeps for 6 ms, but in the first step for 1 ms."""
    traces = [Builder(distributedInfo={"rank": rank, "world_size": 2}) for rank in range(2)]
    for rank, trace in enumerate(traces):
        for step, sleep in enumerate((1000, 6000, 6000)):
            t, began = step * 10_000, step * 10_000 + rank * sleep
            trace.step(step, t, 10_000)
            trace.op("aten::linear", began, 500, sequence=step)
            trace.node("MmBackward0", began + 500, 500, step, tid=MAIN)
            trace.annotation("gloo:all_reduce", began + 1000, t + sleep + 1000 - began, tid=7)
    summary = summarize([write(tmp_path, traces)])
    (job,), alone = summary.jobs, summary.traces[0].phases
    assert alone["(communication)"].host_us == 2000 + 7000 + 7000
    assert sum(phase.host_us for phase in alone.values()) == 30_000
    assert (job.compared_steps, job.per_rank[0].phase_us["(communication)"]) == (["1", "2"], 7000)
    assert job.lateness.late_us == job.per_rank[0].wait_us == 6000


def in_a_ring(rank, late):
    """Each rank computes, exchanges blocks for 2 ms, computes, and then all reduce."""
    trace = Builder(distributedInfo={"rank": rank, "world_size": 4})
    for step in range(3):
        t, own = step * 12_000, 6000 if rank == late else 1000
        trace.step(step, t, 12_000)
        trace.op("aten::mm", t, 100)
        trace.kernel("gemm", t + 10, t + 100, 1000)
        trace.kernel(SEND_RECV, t + 20, t + 1100, 2000)
        trace.kernel("gemm", t + 30, t + 3100, own)
        trace.kernel("ncclDevKernel_AllReduce", t + 40, t + 3100 + own, 7000 - own)
    return trace


def test_a_rings_sends_and_receives_hide_no_straggler(tmp_path):
    job = only_job(write(tmp_path, [in_a_ring(rank, late=2) for rank in range(4)]))
    assert (job.verdict, job.straggler, job.bubble) == ("straggler", 2, None)


def test_a_ring_with_no_straggler_is_no_pipeline(tmp_path):
    job = only_job(write(tmp_path, [in_a_ring(rank, late=None) for rank in range(4)]))
    assert (job.verdict, job.straggler, job.bubble) == ("none", None, None)


def test_a_stage_that_only_makes_room_for_its_input_is_in_no_ring(tmp_path):
    traces = [Builder(distributedInfo={"rank": rank, "world_size": 2}) for rank in range(2)]
    for t in range(0, 30_000, 10_000):
        for trace in traces:
            trace.step(t // 10_000, t, 10_000)
        traces[0].op("aten::linear", t, 5000)
        traces[0].annotation("gloo:send", t + 5000, 100)
        traces[1].op("aten::empty", t, 10)
        traces[1].annotation("gloo:recv", t + 10, 5090)
        traces[1].op("aten::linear", t + 5100, 4900)
    assert only_job(write(tmp_path, traces)).verdict == "pipeline"


def test_a_collective_across_stages_names_nobody(tmp_path):
    """The first stage has more to do and ends last, so the second waits for it to reduce."""
    traces = [stage(rank, 2, 1) for rank in range(2)]
    for step in range(3):
        t = step * 4000
        traces[0].kernel("embedding", t + 100, t + 100, 800, stream=8)
        traces[0].kernel("ncclDevKernel_AllReduce", t + 200, t + 3990, 10, stream=9)
        traces[1].kernel("ncclDevKernel_AllReduce", t + 200, t + 3000, 1000, stream=9)
    job = only_job(write(tmp_path, traces))
    assert (job.verdict, job.straggler, len(job.collectives)) == ("pipeline", None, 3)

"""Two real ranks under torchrun, over loopback."""

import os
import sys

import pytest

from tests import warm
from tests.conftest import ROOT
from tests.record import stored
from tracekit.summary import summarize

UNEVEN = """
    import os, time
    import torch, torch.distributed as dist
    from tracekit import scenario, skip

    @scenario(how=["raises", "skips", "uneven"])
    def work(how):
        rank, calls = int(os.environ["RANK"]), []
        if rank == 1 and how == "skips":
            skip("not here")
        if rank == 1 and how == "raises":
            raise ValueError("only rank 1")
        if how != "uneven":
            dist.init_process_group("gloo")  # Waits for a rank that never comes.
        yield lambda: (calls.append(torch.ones(1)), time.sleep(0.004 * rank))
        with open(f"calls-{rank}", "a") as file:
            print(len(calls), file=file)
"""
TRAIN = """
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(9):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory, warm_run):
    folder = tmp_path_factory.mktemp("ranks")
    scripts = [
        stored.write(folder, "uneven.py", UNEVEN),
        ROOT / "scenarios" / "ddp.py",
        stored.write(folder, "train.py", TRAIN),
    ]
    torchrun = [sys.executable, *warm.LAUNCH, "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--device", "cpu", "--samples", "2", "--set", "width=8", "--set", "depth=1"]
    options += ["--set", "straggler=0,1", "--set", "delay_ms=200"]
    result = warm_run(
        [*torchrun, *loopback, "-m", "tracekit", "record", *scripts, *options],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    return folder, result


@pytest.mark.parametrize(
    ("script", "case"),
    [("ddp", "ddp-*=0"), ("ddp", "ddp-*=1"), ("train", "train"), ("uneven", "*uneven")],
)
def test_one_run_holds_a_trace_for_each_rank(job, script, case):
    folder, result = job
    ranks = sorted(stored.only_run(folder / "traces" / script).glob(f"{case}/*"))
    assert [rank.name for rank in ranks] == ["rank-0", "rank-1"], result.stderr
    for number, rank in enumerate(ranks):
        info = stored.trace(rank)["distributedInfo"]
        assert (info["rank"], info["world_size"]) == (number, 2)
        assert stored.per_step(rank, "c10d::allreduce") == [int(script != "uneven")] * 3


def test_the_delayed_rank_is_named_as_the_straggler(job):
    jobs = summarize([job[0] / "traces" / "ddp"]).jobs
    assert [(found.ranks, found.straggler) for found in jobs] == [([0, 1], 0), ([0, 1], 1)]
    for found in jobs:
        assert found.lateness.phase == "data"
        assert found.lateness.phase_excess_us == pytest.approx(200_000, rel=0.5)
        assert {c.name for c in found.collectives} >= {"all_reduce"}


def test_ranks_of_different_speeds_take_the_same_steps(job):
    folder, _ = job
    assert (folder / "calls-0").read_text() == (folder / "calls-1").read_text()


def test_one_ranks_failure_ends_the_case_for_all(job):
    folder, result = job
    outcomes = stored.outcomes(stored.only_run(folder / "traces" / "uneven"))
    assert [(entry["status"], entry["reason"]) for entry in outcomes.values()] == [
        ("failed", "rank 1: ValueError: only rank 1"),
        ("skipped", "rank 1: not here"),
        ("recorded", None),
    ]
    assert result.returncode != 0
    assert result.stderr.count('raise ValueError("only rank 1")') == 1

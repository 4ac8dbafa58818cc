"""Jobs in processes of their own: followed, asked for a trace, killed, and launched by others."""

import importlib.util
import json
import os
import subprocess
import sys
import time

import pytest

from tests.record import stored
from tracekit.summary import summarize

UNTIL_TOLD = """
    import os, pathlib, signal, time, torch, torch.distributed as dist

    model = torch.nn.Linear(4, 4)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(30_000):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        time.sleep(0.01)
        told = torch.tensor(float(pathlib.Path("stop").exists()))
        if dist.is_initialized():
            dist.all_reduce(told)
        if told and dist.is_initialized():
            dist.destroy_process_group()
            break
        if told:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def start(tmp_path):
    """Starts a job, and returns once each of its ranks has written the history of 40 steps."""
    jobs = []

    def run(*command, ranks=1):
        stored.write(tmp_path, "train.py", UNTIL_TOLD)
        loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        job = subprocess.Popen([sys.executable, *command], cwd=tmp_path, env=os.environ | loopback)
        jobs.append(job)
        while job.poll() is None:
            paths = [p for p in tmp_path.glob("traces/**/history.json") if ".partial" not in str(p)]
            try:
                if sum(json.loads(path.read_text())["steps"] > 40 for path in paths) == ranks:
                    break
            except FileNotFoundError:  # A trace is just taking the folder's place.
                pass
            time.sleep(0.2)
        return job

    yield run
    (tmp_path / "stop").touch()
    for job in jobs:
        job.wait()


def test_a_job_is_followed_asked_and_killed_before_its_own_trace(cli, tmp_path, start):
    job = start("-m", "tracekit", "record", "-m", "train", "--from-step", "29000")
    (running,) = summarize([tmp_path / "traces"]).traces
    assert (running.history.state, running.traced, running.label) == ("running", False, "train")
    assert "train-step-" in cli("trace", cwd=tmp_path).stdout
    (tmp_path / "stop").touch()
    assert job.wait() == 137
    killed, asked, *_ = summarize([tmp_path / "traces"]).traces
    assert killed.history.state == "stopped"
    assert killed.history.steps >= running.history.steps
    assert "request" in [t.trigger for t in summarize([tmp_path / "traces"]).traces]
    assert asked.steps == 3


def test_ranks_take_the_trace_that_one_is_asked_for_at_the_same_steps(cli, tmp_path, start):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = start(*torchrun, *loopback, "-m", "tracekit", "record", "train.py", ranks=2)
    cli("trace", cwd=tmp_path)
    (tmp_path / "stop").touch()
    assert job.wait() == 0
    summary = summarize([tmp_path / "traces"])
    for trigger in (None, "request"):
        first, second = (trace for trace in summary.traces if trace.trigger == trigger)
        assert (first.rank, second.rank, first.loop.traced) == (0, 1, second.loop.traced)
    assert {tuple(found.ranks) for found in summary.jobs} == {(0, 1)}


def test_there_is_no_job_to_ask(cli, tmp_path):
    assert "no running job" in cli("trace", tmp_path, code=1).stderr


@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs accelerate")
def test_accelerate_launch(tmp_path, warm_run):
    script = """
        import sys, torch, accelerate
        accelerator, model = accelerate.Accelerator(), torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        loader = torch.utils.data.DataLoader(torch.ones(30, 4))
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for batch in loader:
            accelerator.backward(model(batch).sum())
            optimizer.step()
        print(sys.argv[1:], accelerator.mixed_precision)
    """
    stored.write(tmp_path, "train.py", script)
    launch = ["-m", "accelerate.commands.launch", "--cpu", "--mixed_precision=bf16"]
    command = [sys.executable, *launch, "-m", "tracekit", "record", "train.py", "--", "--lr=1"]
    result = warm_run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout == "['--lr=1'] bf16\n"
    assert summarize([tmp_path / "traces"]).traces[0].history.steps == 30

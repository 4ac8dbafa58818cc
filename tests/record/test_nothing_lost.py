"""Interruptions, hangs and full disks."""

import errno
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from msgspec.structs import replace

from tests.record import stored
from tracekit.errors import FileError, TracekitError
from tracekit.record.options import Options
from tracekit.record.runner import open_recorder
from tracekit.record.save import save_case
from tracekit.store.case import Case, Environment
from tracekit.store.runs import RunWriter, commit_case

CASE = Case(
    script="s.py",
    scenario="s",
    device="cuda:0",
    environment=Environment(torch="", python="", platform="", cpu="", threads=1),
)
SCRIPT = """
    import os, subprocess, sys, time
    import torch
    from tracekit import scenario

    @scenario(hangs=[False, True])
    def work(hangs):
        if hangs:
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            with open("pids.tmp", "w") as file:
                print(os.getppid(), os.getpid(), child.pid, file=file)
            os.rename("pids.tmp", "pids")
            time.sleep(600)
        yield lambda: torch.ones(1)
"""
# A test runner in the background passes on an ignored SIGINT.
START = """
import signal, tracekit.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
tracekit.cli.main()
"""


def eventually(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interruption_keeps_finished_cases_and_leaves_no_process(tmp_path, sent, code):
    script = stored.write(tmp_path, "s.py", SCRIPT)
    command = [sys.executable, "-c", START, "record", script, "--device", "cpu", "--samples", "1"]
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=variables) as recorder:
        try:
            eventually((tmp_path / "pids").exists)
        finally:
            recorder.send_signal(sent)
    assert recorder.returncode == code
    eventually(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split())))
    run = stored.only_run(tmp_path)
    assert [entry["status"] for entry in stored.outcomes(run).values()] == ["recorded", "pending"]
    assert sorted(path.name for path in run.iterdir()) == ["run.json", "work-hangs=False"]
    assert stored.per_step(run / "work-hangs=False", "aten::ones") == [1, 1, 1]


def test_the_time_limit_stops_a_hung_case_and_the_next_one_runs(tmp_path):
    script = stored.write(tmp_path, "s.py", SCRIPT)
    options = Options(device="cpu", samples=1, directory=str(tmp_path))
    with open_recorder(script, tmp_path / "out", options) as recorder:
        sound, hung = recorder.plan.cases
        patient = recorder.options
        recorder.options = replace(patient, time_limit=5)
        assert recorder.record(hung).reason == "passed the time limit of 5 s in set-up"
        eventually(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split()[1:])))
        recorder.options = patient
        assert recorder.record(sound) is None


def test_recordings_begun_at_once_get_a_run_each(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda n: RunWriter.create(tmp_path, [str(n)]), range(8)))
    assert [list(stored.outcomes(run.folder)) for run in runs] == [[str(n)] for n in range(8)]


def test_a_half_written_case_is_invisible_and_a_full_disk_leaves_nothing(tmp_path):
    def write_traces(trace, plugin_copy):
        trace.write_text("half")
        plugin_copy.write_text("half")
        assert all(path.name.startswith(".") for path in tmp_path.iterdir())
        assert not list(tmp_path.rglob("*.pt.trace.json*"))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(FileError, match="No space left"):
        commit_case(tmp_path / "case", "worker", write_traces)
    assert not list(tmp_path.iterdir())


EXPORT = """{"traceEvents": [
    {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 1, "dur": 5}
]}"""


def test_an_export_cut_short_is_not_stored(tmp_path):
    exported = stored.write(tmp_path, "export.json", EXPORT[:-20])
    with pytest.raises(TracekitError, match="temporary folder full"):
        save_case(tmp_path / "case", CASE, exported)
    assert list(tmp_path.iterdir()) == [exported]


def test_a_missing_device_trace_is_reported(tmp_path):
    save_case(tmp_path / "case", CASE, stored.write(tmp_path, "export.json", EXPORT))
    assert "no GPU work" in stored.case(tmp_path / "case")["warnings"][0]

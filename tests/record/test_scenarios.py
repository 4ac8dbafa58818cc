"""One recording of many scenarios, good and bad, through the command."""

import getpass
import gzip
import os
import socket
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.record import stored
from tests.record.stored import MIB

SECRET = "hunter2-0123456789"
SCRIPT = """
    import getpass, os, pathlib, signal, socket, time
    import torch
    from tracekit import phase, scenario, skip

    @scenario(copy=[1, 2], baseline={"copy": 1})
    def memory(device, copy):
        print("worker:", os.getpid(), copy, torch.rand(1).item())
        layer = torch.nn.Linear(1024, 1024, bias=False)
        if copy == 2:  # As when weights are mapped from a file, the allocator never sees these.
            layer.weight.data = torch.from_numpy(layer.weight.detach().numpy().copy())
        optimizer = torch.optim.SGD(layer.parameters(), momentum=0.9)
        x = torch.ones(1, 1024)
        torch.ones(64 << 20, dtype=torch.uint8)  # Gone before the first step.

        def step():
            optimizer.zero_grad()
            layer(x).sum().backward()
            optimizer.step()

        yield step
        print("torn down")

    @scenario(ms=5, small={"ms": 2})
    def slow_start(ms):
        calls = []

        def step():
            profiled = torch.autograd._profiler_enabled()
            time.sleep(0.4 if not calls else 0.1 if profiled else ms / 1000)
            calls.append(1)
            with torch.profiler.record_function(f"{pathlib.Path.home()}/data"):
                pass

        yield step

    @scenario(how=["raises", "killed", "exits", "skips", "no_step"])
    def bad(how):
        if how == "skips":
            skip("not today")

        def step():
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if how == "exits":
                raise SystemExit(0)
            where = f"{getpass.getuser()}@{socket.gethostname()}:{pathlib.Path.home()}/x"
            raise ValueError(f"no access with {os.environ['API_TOKEN']} for {where}")

        yield None if how == "no_step" else step

    @scenario
    def compiled():
        double = torch.compile(lambda x: 2 * x, backend="eager")
        yield lambda: double(torch.ones(2))
"""


@pytest.fixture(scope="module")
def recorded(warm_cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("é scenarios")
    script = stored.write(folder, "my suite.py", SCRIPT)
    options = ["--device", "cpu", "--processes", 2, "--warmups", 2, "--set", "ms=3"]
    variables = os.environ | {"API_TOKEN": SECRET, "OMP_NUM_THREADS": "1"}
    broken = stored.write(folder, "my suite 0.py", "from tracekit import scenario\nimport absent")
    result = warm_cli("record", broken, script, *options, code=1, cwd=folder, env=variables)
    return SimpleNamespace(folder=folder, run=stored.only_run(folder), **vars(result))


def test_each_case_has_its_outcome_and_failures_spare_the_rest(recorded):
    outcomes = stored.outcomes(recorded.run)
    assert {name: outcome["status"] for name, outcome in outcomes.items()} == {
        **dict.fromkeys(["memory-copy=1", "memory-copy=2", "slow_start", "compiled"], "recorded"),
        **{f"bad-how={how}": "failed" for how in ["raises", "killed", "exits", "no_step"]},
        "bad-how=skips": "skipped",
    }
    assert outcomes["bad-how=skips"]["reason"] == "not today"
    assert "signal 9" in outcomes["bad-how=killed"]["reason"]
    assert "yield step" in outcomes["bad-how=no_step"]["reason"]
    assert len(list(recorded.run.iterdir())) == 5


def test_a_case_is_three_files(recorded):
    names = sorted(path.name for path in (recorded.run / "slow_start").iterdir())
    assert names[0::2] == ["case.json", "trace.json.gz"]
    assert names[1].endswith(".pt.trace.json.gz")
    assert stored.per_step(recorded.run / "memory-copy=1", "Optimizer.step") == [1, 1, 1]


def test_the_terminal_gets_the_users_traceback_and_no_noise(recorded):
    frames = [line for line in recorded.stderr.splitlines() if line.startswith("  File ")]
    assert frames
    assert all("my suite" in frame for frame in frames)
    assert "ValueError: no access" in recorded.stderr
    assert "No module named 'absent'" in recorded.stderr
    assert ".cpp:" not in recorded.stderr
    assert "UserWarning" not in recorded.stderr
    assert "tracekit summarize traces/my_suite/" in recorded.stderr
    assert recorded.stderr.count("torn down") == 4
    assert "torn down" not in recorded.stdout
    assert "slow_start" in recorded.stdout


def test_processes_are_fresh_seeded_and_interleaved(recorded):
    lines = [line[7:] for line in recorded.stderr.splitlines() if line.startswith("worker:")]
    pids, copies, draws = zip(*map(str.split, lines), strict=True)
    assert (len(set(pids)), copies, len(set(draws))) == (4, ("1", "2", "1", "2"), 1)
    traced, extra = stored.case(recorded.run / "memory-copy=1")["timings"]
    assert len(traced["step_us"]) >= 10 <= len(extra["step_us"])
    assert (len(traced["profiled_step_us"]), extra["profiled_step_us"]) == (3, [])


def test_the_cpu_peak_is_weight_gradient_and_momentum_in_every_case(recorded):
    first, second = (stored.peak(recorded.run / f"memory-copy={copy}") for copy in (1, 2))
    assert first == second == pytest.approx(12 * MIB, abs=20_000)
    case = stored.case(recorded.run / "memory-copy=1")
    assert {entry[3] for entry in case["resident"]} == {"parameters", "gradients", "optimizer"}
    assert case["model"]["forward_macs"] == 1024 * 1024


def test_phases_exist_without_marks(recorded):
    phases = stored.phase_medians(recorded.run / "memory-copy=1")
    assert phases.keys() == {"forward", "backward", "optimizer", "other"}


def test_first_call_and_profiler_stay_out_of_the_step_time(recorded):
    case = stored.case(recorded.run / "slow_start")
    timing = case["timings"][0]
    assert case["params"] == {"ms": 3}
    assert timing["first_call_us"] >= 400_000
    assert min(timing["profiled_step_us"]) >= 100_000
    assert 3_000 <= statistics.median(timing["step_us"]) < 100_000
    assert timing["compile_us"] is None


def test_compile_time_is_apart(recorded):
    case = stored.case(recorded.run / "compiled")
    assert 0 < case["timings"][0]["compile_us"] <= case["timings"][0]["first_call_us"]
    warnings = stored.warnings(recorded.run / "compiled")
    assert ["is too old" in text for text in warnings] == [True] * (torch.__version__ < "2.11")


def test_nothing_stored_names_the_machine_its_user_or_a_secret(recorded):
    host, user = socket.gethostname(), getpass.getuser()
    private = [SECRET, f"{Path.home()}/", f'"{host}"', f"@{host}", f"{user}@", str(recorded.folder)]
    for path in filter(Path.is_file, recorded.run.rglob("*")):
        text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert [word for word in private if word.encode() in text] == [], path
    assert len(stored.spans(recorded.run / "slow_start", "~/data")) == 3
    assert "$API_TOKEN" in stored.outcomes(recorded.run)["bad-how=raises"]["reason"]
    variables = stored.case(recorded.run / "compiled")["environment"]["variables"]
    assert variables["OMP_NUM_THREADS"] == "1"


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux")
def test_waiting_for_a_core_is_reported(warm_cli, tmp_path):
    source = """
        import os, subprocess, sys
        from tracekit import scenario

        @scenario
        def crowded():
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            spin = [sys.executable, "-c", "print(flush=True)\\nwhile True: pass"]
            subprocess.Popen(spin, stdout=subprocess.PIPE).stdout.readline()
            yield lambda: sum(range(10_000))
    """
    result = warm_cli("record", stored.write(tmp_path, "s.py", source), cwd=tmp_path)
    assert "1 case had to wait for a free core" in result.stdout


def test_wrong_requests_are_refused_before_anything_is_written(warm_cli, tmp_path):
    script = stored.write(tmp_path, "s.py", SCRIPT)
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    for arguments, code, message in [
        (["--set", "mss=1"], 2, "Choose from: copy, ms, how"),
        (["--set", "ms"], 2, "NAME=VALUE"),
        (["--", "--epochs"], 2, "take no arguments"),
        (["absent.py"], 1, "absent.py: cannot be read"),
        (["--device", "cuda"], 1, "finds no CUDA GPU"),
    ]:
        result = warm_cli("record", script, *arguments, code=code, cwd=tmp_path, env=hidden)
        assert message in result.stderr
        assert "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == [script]

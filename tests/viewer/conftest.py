import functools
import json
import os
import shutil

import pytest

from tests.build import training
from tests.conftest import SHARED
from tests.graphs.traces import capture, replays
from tests.snapshots.dumps import fragmented
from tests.viewer.site import (
    MARKUP,
    SECRET,
    Viewer,
    rank_trace,
    serving,
    streams,
    with_lines,
    write_tuning,
)

SCENARIO = """
import torch
from tracekit import scenario

@scenario(width=[32, 64], baseline={"width": 32})
def mlp(device, width):
    layers = torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 1)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.randn(8, width)

    def step():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    yield step
"""
GPU_TRACES = ("resnet_act_checkpoint.json.gz", "graph_execution.json.gz", "gpu_metrics_input.json")
FOR_THE_OLD_PLUGIN = (
    "benchmark_result_2869224_1695835535_trace.json.gz",
    "mi250_minitoy_train_ROCm6_2_kineto.json.gz",
)


@pytest.fixture(scope="session")
def logdir(tmp_path_factory, cli, warm_cli):
    """Two runs of a scenario, jobs, built traces of each kind, and real GPU traces."""
    base = tmp_path_factory.mktemp("viewer")
    folder = base / "my träces"
    (base / "tiny.py").write_text(SCENARIO)
    warm_cli("record", base / "tiny.py", "--out", folder, "--device", "cpu", "--samples", "3")
    (run,) = (folder / "tiny").iterdir()
    _copy_as_older_and_quicker(run, folder / "tiny" / "2000-01-01")

    marked = training(environment={"TOKEN": SECRET}, host_name=SECRET)
    marked.span("python_function", "train.py(1): main", 0, 2000)
    marked.annotation(f"module: {MARKUP}", 5, 320)
    marked.annotation(f"phase: {MARKUP}", 1790, 150)
    marked.op(MARKUP, 910, 30)
    marked.kernel(MARKUP, 915, 930, 20)
    marked.write(folder / "marked & odd.json")
    for rank in range(3):
        rank_trace(rank, 4, late=5000 * (rank == 1)).write(folder / "job" / f"{rank}.json")
        rank_trace(rank, 3, late=5000 * (rank == 1)).write(folder / "whole job" / f"{rank}.json")
    streams().write(folder / "streams.json")
    with_lines(streams()).write(folder / "lines.json")
    replays().write(folder / "replays.json")
    capture().write(folder / "capture.json")
    fragmented().write(folder / "oom.pickle")
    write_tuning(folder / "tuned.json")
    (folder / "settings.json").write_text(json.dumps({"token": SECRET}))
    if (SHARED / "traces").is_dir():
        for name in GPU_TRACES:
            shutil.copy(SHARED / "traces" / name, folder)
        copies = [SHARED / "traces" / name for name in FOR_THE_OLD_PLUGIN]
        cli("export", *copies, "--format", "tensorboard", "--output", folder / "copies")
    return folder


def _copy_as_older_and_quicker(run, older):
    shutil.copytree(run, older, ignore=shutil.ignore_patterns("*.pt.trace.json.gz"))
    stored = json.loads((older / "run.json").read_text())
    (older / "run.json").write_text(json.dumps(stored | {"started": "2000-01-01T00:00:00.000000"}))
    for path in older.glob("*/case.json"):
        case = json.loads(path.read_text())
        for timing in case["timings"]:
            timing["step_us"] = [sample / 2 for sample in timing["step_us"]]
        path.write_text(json.dumps(case))


@pytest.fixture(scope="session")
def summary(logdir, cli):
    """What the CLI prints, with the traces by their path below the folder."""
    printed = json.loads(cli("summarize", logdir, "--format", "json", "--by-shape").stdout)
    printed["traces"] = {t["path"].removeprefix(f"{logdir}/"): t for t in printed["traces"]}
    return printed


@pytest.fixture(scope="session")
def tensorboard(logdir):
    """Plain TensorBoard, which finds its plugins by itself, behind a path prefix."""
    options = "--host", "127.0.0.1", "--port", "0", "--path_prefix", "/some/prefix"
    with serving(
        logdir.parent / "log", "tensorboard.main", "--logdir", logdir, *options
    ) as address:
        yield address


@pytest.fixture(scope="session")
def report(logdir, cli):
    path = logdir.parent / "report.html"
    cli("summarize", logdir, "--format", "html", "--output", path)
    return path


@pytest.fixture(scope="session")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # No name resolves, so nothing can leave this machine.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[offline, "--disable-gpu"])


@pytest.fixture(scope="session")
def page_for(browser):
    """A page takes seconds to start, so all tests share one for each purpose."""
    return functools.cache(lambda purpose, address="about:blank": Viewer(browser, address))


@pytest.fixture(params=["tensorboard", "report"])
def viewer(request, page_for):
    form = request.getfixturevalue(request.param)
    shared = page_for(request.param, form if request.param == "tensorboard" else form.as_uri())
    shared.complaints.clear()
    yield shared
    assert shared.complaints == []


@pytest.fixture
def open_viewer(page_for):
    """Opens any other address."""
    spare = page_for("others")
    spare.complaints.clear()
    yield spare.point_at
    spare.page.goto("about:blank")
    assert spare.complaints == []

"""Recording a loop that captures and replays a graph: with a stand-in, and on a GPU."""

import gzip
import json
import threading

import pytest
import torch
from torch import nn

import tracekit
from tests.build import summary_of
from tests.graphs.traces import capture, replays
from tests.record import stored
from tracekit.record import cuda_graphs
from tracekit.record.session import Session


class FakeGraph:
    """Its capture runs the work, and its replay one `aten::neg`."""

    capturing = 0

    def capture_begin(self):
        FakeGraph.capturing += 1

    def capture_end(self):
        FakeGraph.capturing -= 1

    def replay(self):
        torch.ones(1).neg()


@pytest.fixture
def fake_graphs(monkeypatch):
    """Also fails the test if a profiler starts or stops inside a capture, or is left running."""
    inside = []

    def checked(original):
        def call(*args, **kwargs):
            inside.append(FakeGraph.capturing)
            return original(*args, **kwargs)

        return call

    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    for name in ("__init__", "stop"):
        monkeypatch.setattr(Session, name, checked(getattr(Session, name)))
    methods = dict(vars(FakeGraph))
    yield
    assert inside
    assert not any(inside)
    assert dict(vars(FakeGraph)) == methods
    assert not torch.autograd._profiler_enabled()


def trainer(device="cpu"):
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8)).to(device)
    optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(32, 64, device=device)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return model, step


def captured(work):
    graph = FakeGraph()
    graph.capture_begin()
    try:
        work()
    finally:
        graph.capture_end()
    return graph


def replay_often(graph):
    for _ in range(60):
        graph.replay()


def names_in(folder):
    (path,) = folder.glob("graph-capture-*")
    return {
        event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    }


@pytest.mark.parametrize("warmups", [0, 3, 80])
def test_replays_are_the_steps_and_their_capture_is_stored(tmp_path, fake_graphs, warmups):
    _, step = trainer()
    with tracekit.recording(out=tmp_path) as recording:
        for _ in range(warmups):
            step()
        captured(lambda: torch.ones(1).sin())
        replay_often(captured(step))
    folder = recording.folder / "loop"
    case = stored.case(folder)
    assert (case["loop"]["kind"], case["loop"]["name"]) == ("optimizer", "a replayed CUDA graph")
    assert case["timings"][0]["step_us"]
    assert not any("graph" in warning for warning in case["warnings"])
    assert stored.per_step(folder, "aten::neg") == [1, 1, 1]
    assert stored.spans(folder, "aten::addmm") == []
    assert {"aten::addmm", "AddmmBackward0", "module: 0"} <= names_in(folder)

    # Real files in the place of these show that the case's own capture is the one used.
    replays().write(folder / "trace.json.gz")
    capture().write(folder / "graph-capture-0.json.gz")
    for path in (tmp_path, folder / "trace.json.gz"):
        trace = summary_of(path)
        assert (trace["graphs"]["paired_events"], trace["timing"]["phase_us"]) == (12, {})


def test_a_graph_inside_a_model_is_part_of_its_call(tmp_path, fake_graphs):
    class Graphed(nn.Linear):
        graphs = ()

        def forward(self, x):
            self.graphs = self.graphs or [captured(x.sin), captured(x.cos)]
            for graph in self.graphs:
                graph.replay()

    model = Graphed(1, 1)
    with tracekit.recording(out=tmp_path) as recording:
        for _ in range(60):
            model(torch.ones(1))
    folder = recording.folder / "loop"
    assert stored.case(folder)["loop"]["name"] == "Graphed"
    assert stored.per_step(folder, "aten::neg") == [2, 2, 2]
    assert len(list(folder.glob("graph-capture-*"))) == 2


def test_no_failure_reaches_the_script(tmp_path, fake_graphs, monkeypatch):
    def full_disk(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cuda_graphs, "copy_events", full_disk)
    with tracekit.recording(out=tmp_path) as recording:
        with pytest.raises(ZeroDivisionError):
            captured(lambda: 1 / 0)
        replay_often(captured(trainer()[1]))
    folder = recording.folder / "loop"
    assert "No space left on device" in stored.case(folder)["warnings"][0]
    assert not list(folder.glob("graph-capture-*"))


def test_the_profiler_outlasts_another_threads_capture(tmp_path, fake_graphs):
    def on_a_thread(work):
        (thread := threading.Thread(target=work)).start()
        thread.join()

    other = FakeGraph()
    with tracekit.recording(out=tmp_path) as recording:
        graph = captured(lambda: (torch.ones(1).sin(), on_a_thread(other.capture_begin)))
        on_a_thread(other.capture_end)
        replay_often(graph)
    assert "aten::sin" in names_in(recording.folder / "loop")


def test_a_scenario_keeps_the_capture_of_its_set_up(tmp_path, warm_cli):
    script = """
        import torch
        from tests.graphs.test_recording import FakeGraph, captured, trainer
        from tracekit import scenario

        torch.cuda.CUDAGraph = FakeGraph

        @scenario
        def graphed():
            model, step = trainer()
            yield captured(step).replay
    """
    path = stored.write(tmp_path, "graphed.py", script)
    warm_cli("record", path, "--out", tmp_path / "out", "--device", "cpu", "--samples", "3")
    assert {"aten::addmm", "module: 0"} <= names_in(stored.only_run(tmp_path / "out") / "graphed")


@pytest.mark.cuda
@pytest.mark.parametrize("how", ["whole step", "graphed callable", "reduce-overhead"])
def test_on_a_gpu_replayed_kernels_get_their_operators(tmp_path, how):
    def train():
        torch.manual_seed(0)
        model, step = trainer("cuda")
        if how == "graphed callable":
            torch.cuda.make_graphed_callables(model, (torch.ones(32, 64, device="cuda"),))
        elif how == "reduce-overhead":
            torch.compiler.reset()
            model.compile(mode="reduce-overhead")
        else:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda.synchronize()
                for _ in range(3):
                    step()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            step = graph.replay
        for _ in range(60):
            step()
        return model[2].bias.detach().cpu()

    with tracekit.recording(out=tmp_path):
        recorded = train()
    torch.testing.assert_close(recorded, train())
    trace = summary_of(tmp_path)
    assert trace["graphs"]["paired_us"] >= 0.95 * trace["graphs"]["replayed_us"] > 0
    assert any(row["name"] == "aten::mm" and row["self_device_us"] for row in trace["operators"])

"""`tracekit predict` and its Python twin, as a user meets them."""

import json

import msgspec
import pytest
from click.testing import CliRunner

import tracekit
from tests.build import MAIN, Builder, summary_of
from tests.conftest import ROOT
from tests.replay.simulator import LOADER, run
from tests.replay.test_simulated import training
from tests.summary.runs import ENVIRONMENT
from tracekit.analysis.replay.changes import CHANGES
from tracekit.cli import main
from tracekit.store.case import Case, Timing


def predict(*args, code=0):
    result = CliRunner().invoke(main, ["predict", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture
def file(tmp_path):
    return run(training).trace.write(tmp_path / "trace.json")


def test_json_is_what_python_gives(file):
    words = "--scale", "gemm_(?=for)=0.5", "--change", "no-sync", "--format", "json"
    printed = json.loads(predict(file, *words).stdout)
    twin = tracekit.predict(file, scale={"gemm_(?=for)": 0.5}, changes=["no-sync"])
    assert printed == twin.to_dict()
    assert printed["changes"][0]["names"] == ["gemm_forward"]
    assert printed["changes"][0]["events"] == 32
    assert printed["ratio"] == printed["after_step_us"] / printed["before_step_us"] < 1
    assert repr(twin) == predict(file, *words[:-2]).stdout.rstrip()


def test_the_host_and_the_device_are_scaled_apart(file):
    def after(**scales):
        return tracekit.predict(file, **scales).after_us

    assert after(scale_device={"aten::linear": 2}) == after(scale={"gemm_forward": 2})
    both = after(scale_host={"aten::linear": 9}, scale_device={"aten::linear": 9})
    assert both == after(scale={"aten::linear": 9}) == after(scale={"linear|gemm_forward": 9})


@pytest.mark.parametrize(
    "words, message",
    [
        (["--scale", "gemm"], "is not REGEX=FACTOR"),
        (["--scale", "=2"], "is not REGEX=FACTOR"),
        (["--scale", "(=2"], "is no regular expression"),
        (["--scale", "gemm=-1"], "must be from 0"),
        (["--scale", "gemm=nan"], "must be from 0"),
        (["--change", "faster"], "Choose from: no-data-loading"),
        (["--rank", "3"], "has no rank 3"),
    ],
)
def test_a_wrong_request_is_refused(file, words, message):
    assert message in predict(file, *words, code=2).stderr


def test_a_change_that_finds_nothing_says_so(file):
    result = predict(file, "--scale", "conv=0", "--change", "no-straggler")
    assert "conv=0 changes nothing: no kernel" in result.stderr
    assert "it needs the traces of several ranks" in result.stderr
    assert "+0.0%" in result.stdout


def test_unrelated_or_broken_traces_are_refused(file):
    other = file.with_name("other.json")
    other.write_bytes(file.read_bytes())
    assert "not the ranks of one job" in predict(file.parent, code=2).stderr
    other.write_text("no trace")
    assert "other.json" in predict(other, code=1).stderr
    predict(file, "-o", file, code=2)


def profiled(cost):
    """200 tiny operators and a large one, with the profiler's cost at each start and end."""
    trace, t = Builder(), 0
    for step in range(3):
        trace.step(step, t, 200 * (8 + 2 * cost) + 3000 + 2 * cost)
        for name, length in [("aten::add", 5)] * 200 + [("aten::mm", 2997)]:
            trace.op(name, t + 3 + cost, length + cost)
            t += 3 + length + 2 * cost
    return trace


def record(trace, folder, step_us, **phase_us):
    folder.mkdir(exist_ok=True)
    trace.write(folder / "trace.json.gz")
    case = Case(
        script="demo",
        scenario="demo",
        params={},
        axes=[],
        device="cpu",
        environment=ENVIRONMENT,
        timings=[Timing(step_us=[step_us] * 5, phase_us={k: [v] * 5 for k, v in phase_us.items()})],
    )
    (folder / "case.json").write_bytes(msgspec.json.encode(case))


def test_the_profilers_cost_is_taken_out(tmp_path):
    record(profiled(cost=8), tmp_path, 4600)
    found = tracekit.predict(tmp_path, scale={"aten::mm": 0.5})
    assert found.recorded_step_us == 7816
    assert found.before_step_us == pytest.approx(4600, rel=0.005)
    assert found.after_step_us == pytest.approx(3100, rel=0.005)
    assert tracekit.predict(tmp_path, keep_overhead=True).before_step_us == 7816
    assert "with 65% in aten::mm" in summary_of(tmp_path)["critical_path"]["sentence"]


def test_backwards_timings_tell_whether_it_was_what_the_profiler_slowed(tmp_path):
    trace = Builder()
    for step in range(3):
        t = step * 40_000
        trace.step(step, t, 40_000)
        trace.op("aten::linear", t, 10_000)
        trace.node("MmBackward0", t + 10_000, 30_000, step, MAIN)
    record(trace, tmp_path, 30_000, forward=10_000, backward=20_000)
    found = tracekit.predict(tmp_path, scale={"linear": 0})
    assert found.after_step_us == pytest.approx(20_000, rel=0.01)


def test_a_loop_that_waits_for_workers_hides_no_cost_of_the_profiler(tmp_path):
    """The worker takes 40 ms either way, and the model 20 under the profiler but 15 without."""
    trace = Builder()
    for step in range(10):
        t = step * 40_000
        trace.step(step, t, 40_000)
        trace.annotation(LOADER.replace("SingleProcess", "MultiProcessing"), t, 20_000)
        trace.op("aten::set_", t + 19_990, 10)
        trace.op("aten::linear", t + 20_000, 8000)
        trace.node("MmBackward0", t + 28_000, 12_000, step, MAIN)
    record(trace, tmp_path, 40_000, data=25_000, forward=5000, backward=10_000)
    found = tracekit.predict(tmp_path, changes="no-data-loading")
    assert (found.before_step_us, found.after_step_us) == pytest.approx((40_000, 15_000), rel=0.005)


def test_slowed_ranks_keep_their_sleeps_and_wait_less_for_each_other(tmp_path):
    """Both ranks' 20 ms of work took 40 under the profiler, and rank 1 sleeps for 30."""
    for rank in range(2):
        trace = Builder(distributedInfo={"rank": rank, "world_size": 2})
        for step in range(4):
            t = step * 70_200
            began = t + 30_000 * rank
            trace.step(step, t, 70_200)
            trace.annotation("sleep", t, began - t)
            trace.op("aten::mm", began, 40_000)
            trace.op("c10d::allreduce_", began + 40_000, 20)
            trace.annotation("gloo:all_reduce", began + 40_030, t + 70_180 - began - 40_030, 200)
        record(trace, tmp_path / f"rank-{rank}", 50_100)
    found = tracekit.predict(tmp_path, scale={"sleep": 0})
    assert found.before_step_us == pytest.approx(50_100, rel=0.005)
    assert found.after_step_us == pytest.approx(20_100, rel=0.01)


def test_fused_attention_writes_and_frees_no_scores(tmp_path):
    """The quicker product takes 1000. Forward then needs two such, and backward five."""
    trace = Builder()
    trace.op("aten::bmm", 0, 3000, sequence=1)
    trace.op("aten::_softmax", 3000, 2000, sequence=2)
    trace.op("aten::bmm", 5600, 1000, sequence=3)
    for start, name, number, products in [
        (6600, "BmmBackward0", 3, (1000, 3000)),
        (10_604, "SoftmaxBackward0", 2, ()),
        (12_608, "BmmBackward0", 1, (1000, 1000)),
    ]:
        trace.node(name, start, (sum(products) or 2000) + 4, number, MAIN)
        for index, length in enumerate(products):
            trace.op("aten::bmm", start + 2 + 1000 * index, length)
    found = tracekit.predict(trace.write(tmp_path / "trace.json"), changes="fused-attention")
    assert (found.before_us, found.after_us) == (14_612, pytest.approx(7000, abs=10))


def test_the_manual_has_every_change_and_a_real_report(shared, monkeypatch):
    page = (ROOT / "docs" / "predicting.md").read_text("utf-8")
    assert all(f"| `{name}` |" in page for name in CHANGES)
    monkeypatch.chdir(shared / "traces")
    shown = predict("nccl_data.json.gz", "--change", "cuda-graphs", "--change", "channels-last")
    assert shown.stdout.partition("\n\nInferred")[0] in page

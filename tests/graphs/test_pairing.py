"""Replayed kernels get their operators, shapes and modules from a capture, or else none."""

import pytest

import tracekit
from tests.build import Builder, by_name, summary_of
from tests.graphs.traces import ADD, GEMM, RELU, WORK, capture, replay, replays
from tracekit.analysis.cuda_graphs.pairing import MOST_IMPLAUSIBLE
from tracekit.analysis.cuda_graphs.plausible import can_launch
from tracekit.compare import compare_paths
from tracekit.report import text
from tracekit.report.data import as_builtins
from tracekit.summary import Options, summarize
from tracekit.trace.kinds import Kind
from tracekit.trace.read import read_trace


def summarized(folder, replayed, *captures, details=True):
    for number, trace in enumerate(captures):
        trace.write(folder / f"z{number}.json")
    replayed.write(folder / "replays.json")
    summary = summarize([folder], Options(details=details, by_shape=details))
    return as_builtins(summary.traces[0])


def on_device(rows):
    return {row["name"]: row["self_device_us"] for row in rows if row["self_device_us"]}


def product_shapes(trace):
    rows = [row for row in trace["operators_by_shape"] if row["name"] == "aten::mm"]
    return {row.get("input_shapes"): row["self_device_us"] for row in rows if row["self_device_us"]}


def modules(trace):
    times = {m["path"]: (m["forward_device_us"], m["backward_device_us"]) for m in trace["modules"]}
    return {path: pair for path, pair in times.items() if any(pair)}


@pytest.mark.parametrize("rocm", [False, True])
@pytest.mark.parametrize("together", [False, True])
def test_kernels_get_operators_shapes_phases_and_modules(tmp_path, rocm, together):
    if together:
        files = [replays(trace=capture(rocm=rocm), t=2000)]
    else:
        files = [replays(), capture(rocm=rocm)]
    trace = summarized(tmp_path, *files)
    assert on_device(trace["operators"]) == {"aten::mm": 664, "aten::add_": 40, "aten::relu": 20}
    assert product_shapes(trace) == {
        "[[32, 8], [8, 64]]": 204,
        "[[32, 8], [8, 4]]": 60,
        "[[32, 8], [8, 16]]": 400,
    }
    assert modules(trace) == {"net": (280, 400), "net.big": (200, 400), "net.small": (60, 0)}
    phases = [trace["phases"][name]["device_us"] for name in ("forward", "backward", "optimizer")]
    assert phases == [280, 400, 40]
    widest = next(row for row in trace["efficiency"] if "64" in row["input_shapes"])
    assert (widest["calls"], widest["flops"]) == (2, 2 * 2 * 32 * 8 * 64)
    assert (
        sum(row["forward_flops"] or 0 for row in trace["modules"] if row["path"] == "net.big")
        == (widest["flops"])
    )
    assert (trace["graphs"]["paired_events"], trace["graphs"]["unpaired_us"]) == (12, {})
    assert (trace["device"]["unattributed_us"], trace["warnings"]) == (0, [])
    assert by_name(trace["operators"])["ProfilerStep*"]["total_device_us"] == 724
    assert on_device(summarized(tmp_path, *files, details=False)["operators"])["aten::mm"] == 664


def test_a_capture_changes_no_figure_of_time(tmp_path):
    alone = summary_of(replays(3).write(tmp_path / "alone.json"))
    paired = summarized(tmp_path / "both", replays(3), capture())
    assert alone["graphs"]["unpaired_us"] == {"no capture": 3 * 362}
    for key in ("per_step", "recorded_us", "steps"):
        assert paired[key] == alone[key]
    assert paired["device"]["idle_by_cause_us"] == alone["device"]["idle_by_cause_us"]
    assert paired["critical_path"]["by_cause_us"] == alone["critical_path"]["by_cause_us"]
    assert sum(row["self_host_us"] for row in paired["operators"]) == 3000


@pytest.mark.parametrize(
    ("work", "rocm"),
    [
        ([WORK[2], WORK[1], WORK[0], *WORK[3:]], False),
        ([WORK[2], WORK[1], WORK[0], *WORK[3:]], True),
        ([WORK[1], WORK[0], *WORK[2:]], False),
        (WORK[:-1], False),
        ([*WORK[:-1], ("another", 20)], True),
    ],
)
def test_another_graph_is_left_unattributed_and_counted(tmp_path, work, rocm):
    trace = summarized(tmp_path, replays(1, work=work), capture(rocm=rocm))
    total = sum(duration for _, duration in work)
    assert trace["graphs"]["unpaired_us"] == {"no fit": total}
    assert trace["device"]["unattributed_us"] == total


def test_the_critical_path_and_predictions_reach_into_a_graph(tmp_path):
    work = [(name, 5000 if name == RELU else time) for name, time in WORK]
    path = replays(1, capture(), t=1000, work=work).write(tmp_path / "both.json")
    assert summary_of(path)["critical_path"]["by_operator"][0]["name"] == "aten::relu"
    halved = tracekit.predict(path, scale={"aten::relu": 0.5})
    assert (
        halved.before_us - halved.after_us == (5000 + 50) / 2
    )  # the kernel, and its captured call


def test_a_replay_is_not_of_a_later_capture(tmp_path):
    trace = summarized(tmp_path, replay(capture(replay(), t=2000), t=4000, step=2))
    assert (trace["graphs"]["paired_us"], trace["graphs"]["unpaired_us"]) == (
        362,
        {"no capture": 362},
    )


def test_captures_that_differ_give_only_what_they_share(tmp_path):
    trace = summarized(tmp_path, replays(1), capture(rows=8), capture(layers=("a", "b")))
    assert product_shapes(trace) == {None: 332}
    assert modules(trace) == {"net": (140, 200)}
    assert trace["graphs"]["without_shapes_us"] == 332


def test_a_servers_batch_picks_its_capture(tmp_path):
    served = Builder()
    for index, tokens in enumerate([7, 32, 40]):
        replay(served, index * 1000, step=f"execute_context_0(0)_generation_{tokens}({tokens})")
    sizes = [capture(rows=rows, label=f"capture_{rows}_FULL") for rows in (8, 32)]
    shapes = product_shapes(summarized(tmp_path, served, *sizes))
    assert (shapes["[[8, 8], [8, 4]]"], shapes["[[32, 8], [8, 4]]"], shapes[None]) == (30, 30, 332)


def test_each_rank_takes_its_own_capture(tmp_path):
    def of_rank(rank):
        return Builder(distributedInfo={"rank": rank, "world_size": 2})

    captures = [capture(of_rank(rank), rows=8 << rank) for rank in (0, 1)]
    assert "[[16, 8], [8, 4]]" in product_shapes(
        summarized(tmp_path, replays(1, of_rank(1)), *captures)
    )


def test_branches_need_node_ids_or_names(tmp_path):
    order = [0, 1, 3, 2, 4, 5]
    branched = {"work": [WORK[i] for i in order], "streams": [7, 7, 9, 7, 7, 7]}
    unknown = summarized(tmp_path, replays(1, **branched), capture())
    assert unknown["graphs"]["unpaired_us"] == {"unknown order": 362}
    numbered = summarized(tmp_path, replays(1, ids=order, **branched), capture())
    assert modules(numbered)["net.small"] == (30, 0)
    # The three products share a name, and are of two passes.
    named = summarized(tmp_path, replays(1, **branched), capture(rocm=True))
    assert on_device(named["operators"]) == {"aten::add_": 20, "aten::relu": 10, "aten::mm": 2}
    assert named["graphs"]["unpaired_us"] == {"doubtful": 330}


def test_a_capture_alone_is_no_idle_gpu(tmp_path):
    trace = capture()
    trace.kernel(ADD, 1100, 1110, 5)
    trace.kernel(ADD, 9000, 9010, 5)
    summary = summarize([trace.write(tmp_path / "capture.json")])
    (one,) = summary.traces
    assert (one.graphs.is_capture, one.graphs.captured_launches) == (True, 6)
    assert (one.device.idle_us, one.device.total_us, one.findings) == (None, 10, [])
    report = text.render(summary)
    assert "the capture of 1 CUDA graph" in report
    assert "idle" not in report.lower()


def test_load_and_compare(tmp_path):
    slower = [(name, time * 3 if name == RELU else time) for name, time in WORK]
    for side, work in (("before", WORK), ("after", slower)):
        replays(work=work).write(tmp_path / side / "replays.json")
        capture().write(tmp_path / side / "captures" / "graph.json")
    events = tracekit.load(tmp_path / "before").events
    assert list(events[events.name == GEMM].module) == ["net.big", "net.small", "net.big"] * 2
    (case,) = compare_paths(tmp_path / "before", tmp_path / "after").cases
    assert (case.operators[0].name, case.operators[0].delta_us) == ("aten::relu", 20)
    assert (case.modules[0].name, case.modules[0].delta_us) == ("net", 20)


def test_a_real_capture_explains_its_replay(shared):
    files = "traces/graph_execution.json.gz", "inputs/traces/graph_capture.json.gz"
    replayed, captured = summarize([shared / file for file in files]).traces
    assert (replayed.graphs.paired_events, replayed.graphs.unpaired_us) == (421, {})
    assert replayed.device.unattributed_us < 0.05 * replayed.device.total_us
    launchers = {row.name: set(row.operators) for row in replayed.kernels}
    assert launchers["kernel_unified_attention_2d"] == {"vllm::unified_attention_with_output"}
    assert captured.is_capture
    assert captured.device.idle_us is None


@pytest.mark.parametrize("name", ["eager_trace", "resnet_act_checkpoint", "cuda_graphs_training"])
def test_the_check_accepts_real_launches_and_notices_a_shift(shared, name):
    trace = read_trace(shared / "traces" / f"{name}.json.gz")
    device = trace.device
    rows = ((device.kind == Kind.KERNEL) & (device.operator >= 0)).nonzero()[0]
    operators = [trace.names[n] for n in trace.host.name[device.operator[rows]]]
    kernels = [trace.names[n] for n in device.name[rows]]
    assert [
        pair for pair in set(zip(operators, kernels, strict=True)) if can_launch(*pair) is False
    ] == []
    assert list(map(can_launch, operators, kernels[1:])).count(False) > MOST_IMPLAUSIBLE * len(rows)

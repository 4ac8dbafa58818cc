"""Which side is which, and pages that stay true while runs come and go."""

import json
import os

import pytest

from tests.build import Builder, training
from tests.summary.runs import write_run
from tests.viewer.site import ALONE, report_of, serving, streams, with_lines
from tracekit.store.case import Outcome, Run
from tracekit.viewer.comparison import Pair, usual_pair

FAILED = [{"case": "slow-1", "status": "failed", "reason": "ValueError: no such layer"}]


def slow_down(case, factor):
    stored = json.loads((case / "case.json").read_text())
    stored["timings"][0]["step_us"] = [us * factor for us in stored["timings"][0]["step_us"]]
    (case / "case.json").write_text(json.dumps(stored))


def write_failed_run(folder, started):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format": 1, "started": started, "cases": FAILED}))


@pytest.mark.parametrize(
    ("runs", "wanted"),
    [
        (["s/b", "s/a"], Pair("s/b", "s/a", "time")),
        (["kept/after/1", "kept/before/2"], Pair("kept/before/2", "kept/after/1", "role")),
        (["before/1", "after/2", "before/3", "after/4"], Pair("before/3", "after/4", "role")),
        (["traces/model/1", "baseline"], Pair("baseline", "traces/model/1", "role")),
        (["s/1", "s/2", "s/unfinished"], Pair("s/1", "s/2", "time")),
        (["before/a/1", "after/a/2", "before/b/3"], Pair("before/a/1", "after/a/2", "role")),
        (["a/train/1", "b/train/2"], None),
        (["new_model/1", "vit/2"], None),
    ],
)
def test_runs_go_by_role_or_else_by_time(runs, wanted):
    def run(position, path):
        status = "pending" if "unfinished" in path else "recorded"
        return Run(started=f"2027-01-0{position}", cases=[Outcome(case="c", status=status)])

    assert usual_pair({path: run(i, path) for i, path in enumerate(runs, 1)}, []) == wanted


def test_traces_go_by_role_or_else_by_when_they_were_recorded(tmp_path):
    for early, late in (("before.json", "after.json"), ("runOld.json", "runNew.json")):
        assert usual_pair({}, [late, early]) == Pair(early, late, "role")
    paths = []
    for name, origin in (("z.json", 1_000_000), ("a.json", 2_000_000)):
        trace = Builder(origin)
        trace.op("aten::mm", 0, 10)
        paths.append(str(trace.write(tmp_path / name)))
    os.utime(paths[1], (0, 0))  # Copying changes a file's time, and not the trace's.
    assert usual_pair({}, sorted(paths)) == Pair(*paths, "time")


def test_a_report_of_kept_runs_can_be_swapped_and_needs_no_script(tmp_path, browser, open_viewer):
    write_run(tmp_path / "kept" / "before" / "run", "2027-01-01T00:00:02")
    slow_down(write_run(tmp_path / "kept" / "after" / "run", "2027-01-01T00:00:01") / "quick-2", 9)
    address = report_of(tmp_path / "kept")
    viewer = open_viewer(address)
    frame = viewer.open(view="compare")
    assert "What changed in demo size=2 variant=quick slower" in frame.inner_text("main")
    assert "quickest unprofiled sample" in frame.inner_text("main")
    frame.get_by_role("button", name="Swap sides").click()
    assert "size=2 variant=quick faster" in viewer.settled().inner_text("main")

    plain = browser.new_context(java_script_enabled=False)
    page = plain.new_page()
    page.goto(address)
    text = page.inner_text("body")
    plain.close()
    assert "slower" in text and "faster" not in text and "`" not in text


def test_open_pages_and_bookmarks_stay_as_runs_come(tmp_path, open_viewer):
    logs = tmp_path / "logs"
    write_failed_run(logs / "demo" / "0", "2027-01-01T00:00:00")
    (logs / "settings.json").write_text("{}")
    with serving(tmp_path / "log", "tracekit", "view", logs, "--port", "0") as address:
        viewer = open_viewer(address.partition("#")[0] + ALONE)
        viewer.page.goto(viewer.address)
        text = viewer.settled(expect_problems=True).inner_text("main")
        assert "no such layer" in text and "settings.json: is not a profiler trace" in text

        write_run(logs / "demo" / "1", "2027-01-01T00:00:01")
        slow_down(write_run(logs / "demo" / "2", "2027-01-01T00:00:02") / "slow-2", 9)
        viewer.frame.get_by_text("Run demo/2, recorded").wait_for()
        viewer.frame.get_by_role("link", name="Overview").click()
        viewer.settled()
        of_a_trace = viewer.state
        viewer.frame.get_by_role("link", name="Compare").click()
        verdicts, compared = viewer.settled() and viewer.table("verdict"), viewer.state
        assert (compared["before"], compared["after"]) == ("demo/1", "demo/2")
        assert "What changed in demo size=2 variant=slow" in viewer.frame.inner_text("main")

        write_run(logs / "demo" / "3", "2027-01-01T00:00:03")
        write_failed_run(logs / "demo" / "4", "2027-01-01T00:00:04")
        viewer.frame.locator(".news", has_text="no such layer").wait_for()
        assert "A newer run" in viewer.settled().inner_text(".news")
        assert viewer.table("verdict") == verdicts
        viewer.page.reload()
        assert viewer.settled() and viewer.table("verdict") == verdicts
        viewer.frame.get_by_role("link", name="Compare the newest").click()
        viewer.settled().get_by_role("button", name="Swap sides").click()
        assert (viewer.state["before"], viewer.state["after"]) == ("demo/3", "demo/2")

        assert "Run demo/2, recorded" in viewer.open(**of_a_trace).inner_text(".news")
        assert viewer.tile("Unprofiled step") == 100
        viewer.frame.get_by_role("link", name="Open this case in it").click()
        assert "Run demo/3, recorded" in viewer.settled().inner_text(".news")
        viewer.page.goto("about:blank")


def test_two_traces_are_compared_in_a_report(tmp_path, open_viewer):
    slower = training()
    slower.named("gemm_forward")["dur"] += 40
    slower.write(tmp_path / "two" / "after.json")
    training().write(tmp_path / "two" / "before.json")
    viewer = open_viewer(report_of(tmp_path / "two"))
    viewer.open(view="compare")
    assert [(row["kernel"], row["change"]) for row in viewer.table("kernel")][:1] == [
        ("gemm_forward", 20)
    ]


def test_lines_are_compared_and_parts_of_memory_named_as_in_the_terminal(tmp_path, open_viewer):
    for side, longer in {"before": 0, "after": 500}.items():
        trace = with_lines(streams())
        next(event for event in trace.events if event["name"] == "ProfilerStep#1")["dur"] += longer
        trace.write(tmp_path / "lines" / f"{side}.json")
        training().write(tmp_path / "memory" / f"{side}.json")
    viewer = open_viewer(report_of(tmp_path / "lines"))
    viewer.open(view="compare")
    most_changed = viewer.table("line")[0]
    assert (most_changed["line"], most_changed["change"]) == ("train.py:4", 500)
    viewer = open_viewer(report_of(tmp_path / "memory"))
    viewer.open(view="compare")
    parts = {row["part"]: row["after"] for row in viewer.table("part")}
    assert parts["allocated earlier"] == 16 << 20 and "before" not in parts

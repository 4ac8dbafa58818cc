import csv
import io
import json
import os
import sys

import pytest

from tests.build import training
from tests.summary.runs import write_run
from tracekit.report.data import as_csv, as_json
from tracekit.report.text import render, shown_in_full
from tracekit.summary import Options, summarize


def test_cases_stand_side_by_side_with_their_speed_ups(tmp_path):
    summary = summarize([write_run(tmp_path / "demo" / "a").parent.parent])
    assert len(summary.traces) == 4
    (scenario,) = summary.scenarios
    assert [case.speedup for case in scenario.cases] == [1, 2, 1, 8]
    assert scenario.average_speedups[0].speedup == pytest.approx(4)
    first = summary.traces[0]
    assert (first.timing.step_us.mean, first.timing.step_us.std) == (100, 10)
    assert first.timing.profiler_overhead == 0.5
    assert first.timing.phase_us["backward+optimizer"].mean == 65
    assert (first.backward_forward.wall, first.backward_forward.basis) == (3, "wall")
    lines = render(summary).splitlines()
    assert lines[0] == "demo (batch=4)"
    assert lines[6].split() == "2 quick 100 ± 10 µs 100 µs 8.00× 3.00 30.0 MiB".split()  # noqa: SIM905
    assert "quick 4.00×" in lines[7]


def test_a_folder_shows_the_newest_run_and_counts_the_others(tmp_path):
    for name, day in (("z", 1), ("a", 3), ("m", 2)):
        write_run(tmp_path / "demo" / name, f"2027-01-0{day}T00:00:00")
    summary = summarize([tmp_path])
    assert {trace.run for trace in summary.traces} == {(tmp_path / "demo" / "a").as_posix()}
    assert "2 older runs" in summary.notes[0]
    assert len(summarize([tmp_path], all_runs=True).scenarios) == 3
    assert len(summarize([tmp_path / "demo" / "z"]).traces) == 4


def test_a_run_that_recorded_nothing_does_not_hide_the_one_before(tmp_path):
    write_run(tmp_path / "demo" / "a")
    (tmp_path / "demo" / "b").mkdir()
    failed = {"format": 1, "started": "2028", "cases": [{"case": "x", "status": "failed"}]}
    (tmp_path / "demo" / "b" / "run.json").write_text(json.dumps(failed))
    summary = summarize([tmp_path])
    assert len(summary.traces) == 4
    assert "1 of 1 cases failed (x)" in summary.notes[0]


def test_the_two_files_of_a_case_count_once_however_they_are_named(tmp_path):
    case = write_run(tmp_path / "run") / "slow-1"
    (trace,) = summarize([*case.glob("*.gz"), case]).traces
    assert trace.params == {"size": 1, "variant": "slow", "batch": 4}


@pytest.mark.parametrize(
    ("text", "reason"), [("{", "cannot be read"), ('{"format": 99}', "Upgrade")]
)
def test_a_trace_outlives_its_case_file(tmp_path, text, reason):
    (write_run(tmp_path / "run") / "slow-1" / "case.json").write_text(text)
    summary = summarize([tmp_path])
    assert len(summary.traces) == 4
    assert summary.failed and reason in summary.skipped[0].reason


def test_a_case_without_its_trace_is_an_error(tmp_path):
    for file in (write_run(tmp_path / "run") / "slow-1").glob("*.gz"):
        file.unlink()
    summary = summarize([tmp_path])
    assert len(summary.traces) == 3
    assert summary.failed and "no trace.json.gz" in summary.skipped[0].reason


def test_other_json_hidden_files_and_link_loops_are_passed_over(tmp_path):
    training().write(tmp_path / "sub" / "t.json")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    (tmp_path / "sub" / "._t.json").write_bytes(b"\0\5\x16\7")
    for name in ("run.json", "case.json"):
        (tmp_path / name).write_text('{"lr": 0.1}')
    summary = summarize([tmp_path])
    assert (len(summary.traces), len(summary.skipped), summary.failed) == (1, 2, False)


def test_another_tools_case_file_hides_no_trace(tmp_path):
    paths = [training().write(tmp_path / f"host.{n}.pt.trace.json") for n in range(3)]
    (tmp_path / "case.json").write_text('{"name": "mine"}')
    for summary in (summarize([tmp_path]), summarize(paths)):
        assert (len(summary.traces), summary.failed) == (3, False)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_that_is_not_utf_8(tmp_path):
    training().write(tmp_path / os.fsdecode(b"caf\xe9.json"))
    assert json.loads(as_json(summarize([tmp_path])))["traces"][0]["label"] == r"caf\xe9.json"


def test_many_files_give_the_same_on_several_cores(tmp_path, monkeypatch):
    for index in range(20):
        training(1 + index % 3).write(tmp_path / f"t{index}.json")
    monkeypatch.setattr("tracekit.summary.pool.cores", lambda: 2)
    monkeypatch.setattr("tracekit.summary.pool.can_fork", lambda: sys.platform == "linux")
    pooled = summarize([tmp_path])
    monkeypatch.setattr("tracekit.summary.pool.cores", lambda: 1)
    assert pooled == summarize([tmp_path])
    assert [trace.steps for trace in pooled.traces[:4]] == [1, 2, 3, 1]


def test_among_many_ranks_only_a_trace_shown_in_full_gets_every_table(tmp_path):
    for rank in range(16):
        info = {"rank": rank, "world_size": 16}
        training(distributedInfo=info).write(tmp_path / f"rank{rank}.json")
    training().write(tmp_path / "alone.json")
    summary = summarize([tmp_path], in_full=shown_in_full)
    assert [trace.label for trace in summary.traces if trace.operators] == ["alone.json"]
    assert render(summary) == render(summarize([tmp_path]))


def test_the_default_report_shows_nothing_that_is_left_out_for_it(shared):
    paths = sorted((shared / "traces").glob("*.json.gz"), key=os.path.getsize)[:8]
    options = Options(details=False)
    for path in paths:
        quick = summarize([path], options, in_full=shown_in_full)
        assert render(quick) == render(summarize([path], options))


def test_a_large_traces_second_thread_and_blocks_change_nothing(tmp_path, monkeypatch):
    path = training(5).write(tmp_path / "trace.json")
    usual = as_json(summarize([path]))
    monkeypatch.setattr("tracekit.summary.trace._WORTH_A_THREAD", 0)
    monkeypatch.setattr("tracekit.trace.arrays.BLOCK", 7)
    assert as_json(summarize([path])) == usual

    monkeypatch.setattr("tracekit.summary.trace.kernels", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        summarize([path])


def test_csv_gives_early_rows_the_columns_that_come_late():
    rows = [{"name": f"=row{number}", "time": 1.5} for number in range(5000)]
    rows.append({"late": "two\nlines", "name": None})
    header, *body = csv.reader(io.StringIO(as_csv(iter(rows))))
    assert header == ["name", "time", "late"]
    assert body == [[f"'=row{n}", "1.5", ""] for n in range(5000)] + [["", "", r"two\nlines"]]

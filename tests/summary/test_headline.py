"""Every format shows the same headline figures."""

import csv
import io
import json
import re

import pandas as pd
import pytest
from click.testing import CliRunner

import tracekit
from tests.build import MIB, Builder
from tests.conftest import SHARED
from tests.summary.runs import write_run
from tracekit.analysis.timing import step_timing
from tracekit.cli import main
from tracekit.report import blocks, data, text
from tracekit.store.case import Timing
from tracekit.summary import tables
from tracekit.wording import duration, size

UNREADABLE = ("truncated.json", "no_events.json", "empty.json.gz", "host_graph.json")
TRACES = [
    path
    for folder in ("traces", "cases", "inputs/traces")
    for path in sorted((SHARED / folder).rglob("*.json*"))
    if path.name not in ("expected.json", *UNREADABLE)
]


def check_formats(path):
    """Returns the first trace's headline."""
    loaded = tracekit.load(path)
    summary = loaded._summary
    as_json = json.loads(data.as_json(summary))["traces"]
    as_csv = csv.DictReader(io.StringIO(data.as_csv(tables.table(summary, "traces"))))
    frame = loaded.traces.to_dict("records")
    for one, trace, line, row in zip(loaded, as_json, as_csv, frame, strict=True):
        head = trace["headline"]
        columns = {f"headline.{name}": value for name, value in head.items()}
        for name, value in (columns | {"peak_allocated_bytes": head["peak_bytes"]}).items():
            assert line[name] == ("" if value is None else str(value))
            assert pd.isna(row[name]) if value is None else row[name] == value
        report = text.report(one._summary)
        for shown in (blocks.as_text(report, 999), blocks.as_markdown(report), one._repr_html_()):
            shown = shown.replace("\\", "")
            found = [
                re.search(pattern, shown)
                for pattern in (
                    r"Peak allocation on \S+: ([\d.]+ \w+)",
                    r"Backward/forward: ([\d.]+\d)",
                    r"step: .*?median ([\d.]+ \w+)",
                )
            ]
            assert [match and match[1] for match in found] == [
                None if head["peak_bytes"] is None else size(head["peak_bytes"]),
                head["ratio"] and f"{head['ratio']:.2f}",
                None if head["step_us"] is None else duration(head["step_us"]),
            ]
    return as_json[0]["headline"]


@pytest.mark.parametrize("path", TRACES, ids=lambda path: str(path.relative_to(SHARED)))
def test_on_every_shared_trace(path):
    check_formats(path)


def test_a_count_left_by_earlier_profiling_is_in_no_formats_peak(tmp_path):
    trace = Builder()
    trace.hold(100 * MIB, device=0)
    trace.op("aten::mm", 0, 100)
    trace.allocate(10, 2 * MIB, device=0)
    head = check_formats(trace.write(tmp_path / "trace.json"))
    assert (head["peak_bytes"], head["peak_above_start"]) == (2 * MIB, True)
    shown = str(tracekit.load(tmp_path))
    assert "2.00 MiB above the start" in shown and "102 MiB" not in shown and "100 MiB" not in shown


def test_a_recorded_case_leads_with_the_clock_and_names_its_loop(tmp_path):
    case = write_run(tmp_path) / "slow-1"
    stored = json.loads((case / "case.json").read_text())
    loop = {"kind": "optimizer", "name": "AdamW", "traced": [5, 7], "timed": [9, 18]}
    (case / "case.json").write_text(json.dumps(stored | {"loop": loop}))
    head = check_formats(case)
    assert (head["step_us"], head["step_basis"], head["ratio"]) == (100, "unprofiled", 3)
    sentence = "each update by AdamW. Traced: steps 5-7. Timed: steps 9-18."
    shown = CliRunner().invoke(main, ["summarize", str(case)]).output
    assert sentence in " ".join(shown.split())
    assert tracekit.load(case).to_dict()["traces"][0]["loop"]["name"] == "AdamW"


@pytest.mark.parametrize(
    ("traced", "timed", "overhead"),
    [
        ([148, 150, 155], [98, 100, 102], 0.5),
        ([150, 150, 150], [99, 100, 100, 100, 101, 100, 900], 0.5),
        ([80, 81, 82], [98, 100, 102], None),
        ([101, 105, 106], [90, 100, 110], None),
        ([120, 150, 900], [98, 100, 102], None),
        ([300, 300, 300], [20, 100, 200], None),
        ([150, 150, 150], [100], None),
        ([], [98, 100, 102], None),
    ],
)
def test_overhead_is_given_only_where_it_is_sure(traced, timed, overhead):
    timing = step_timing([Timing(step_us=timed, profiled_step_us=traced)])
    assert timing.profiler_overhead == overhead


def test_what_is_missing_follows_the_trace(summarized):
    trace = Builder()
    product = trace.op("aten::mm", 0, 100)
    lacking = {"steps", "timing", "kernels", "memory", "modules"}
    assert set(summarized(trace)["missing"]) == lacking | {"shapes", "efficiency"}
    product["args"] |= {"Input Dims": [[2, 2], [2, 2]], "Input type": ["float", "float"]}
    assert set(summarized(trace)["missing"]) == lacking
    assert "profile_memory=True" in summarized(trace)["missing"]["memory"]["remedy"]
    trace.metadata["profile_memory"] = 1
    assert "profile_memory=True" not in summarized(trace)["missing"]["memory"]["remedy"]

"""A file that holds several ranks reads as the files that it was merged from."""

import json

import pytest

from tests.build import figures
from tests.ranks.jobs import rank_trace, write_job
from tracekit.errors import FileError
from tracekit.report.data import as_builtins
from tracekit.summary import Options, summarize
from tracekit.trace.merged_ranks import owners
from tracekit.trace.read import read_trace


def merge_as_sglang(folder, target, tag=lambda rank: f"[TP{rank:02}] "):
    traces = [json.loads(path.read_text()) for path in sorted(folder.iterdir())]
    events = [
        event | {"pid": f"{tag(rank)}{event['pid']}"}
        for rank, trace in enumerate(traces)
        for event in trace["traceEvents"]
    ]
    target.write_text(json.dumps(traces[0] | {"traceEvents": events}))
    return target


def without_paths(path, **options):
    summary = as_builtins(summarize([path], Options(**options)))
    assert not summary["skipped"] and not any(trace["warnings"] for trace in summary["traces"])
    (job,) = summary["jobs"]
    job["per_rank"] = [figures(rank) for rank in job["per_rank"]]
    return [figures(trace) for trace in summary["traces"]], job


@pytest.fixture
def folder(tmp_path):
    return write_job(tmp_path / "job", 3, slow=1)


@pytest.mark.parametrize("details", [True, False])
def test_sglangs_file_reads_as_its_ranks_files(folder, tmp_path, details):
    merged = merge_as_sglang(folder, tmp_path / "merged.json")
    assert without_paths(merged, details=details) == without_paths(folder, details=details)
    assert [t.path for t in summarize([merged]).traces] == [f"{merged}#rank={r}" for r in range(3)]


def test_an_export_reads_as_its_ranks_files(cli, folder, tmp_path):
    cli("export", folder, "-o", tmp_path / "merged.json.gz")
    assert without_paths(tmp_path / "merged.json.gz") == without_paths(folder)


def test_one_rank_can_be_named(folder, tmp_path):
    merged = merge_as_sglang(folder, tmp_path / "merged.json")
    one = read_trace(f"{merged}#rank=2")
    assert (one.rank, one.warnings, len(one.device)) == (2, [], 9)
    assert "this is rank 0" in read_trace(merged).warnings[0]
    with pytest.raises(FileError, match=r"has no rank 7\. It holds ranks 0 to 2"):
        read_trace(f"{merged}#rank=7")


@pytest.mark.parametrize(
    "tags",
    [
        ["TP00-PP00", "TP01-PP00", "TP00-PP01", "TP01-PP01"],
        ["TP00-DP00-EP00", "TP01-DP00-EP01", "TP02-DP01-EP02", "TP03-DP01-EP03"],
        ["TP00-DP00", "TP01-DP00", "TP00-DP01", "TP01-DP01"],
    ],
)
def test_sglangs_coordinates_become_ranks(tags):
    found = owners([f"[{tag}] 5" for tag in tags], {})
    assert [(owner.rank, owner.process) for owner in found.values()] == [(r, 5) for r in range(4)]


def test_a_merge_that_names_no_ranks_gets_a_warning(tmp_path):
    trace = rank_trace(0, 2)
    trace.events += [event | {"pid": event["pid"] + 1} for event in rank_trace(1, 2).events]
    warnings = read_trace(trace.write(tmp_path / "merged.json")).warnings
    assert any("steps of 2 processes" in warning for warning in warnings)


def test_the_shared_merged_file(shared):
    traces = shared / "inputs" / "traces"
    merged = without_paths(traces / "two_ranks_merged.json")
    assert merged == without_paths(traces / "two_ranks")
    assert merged[1]["straggler"] == 1

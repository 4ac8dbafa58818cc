"""What a release stored and documented still works. Never record the stored runs again."""

import gzip
import json
import re
from base64 import b64decode

import pytest
from werkzeug.test import Client

import tracekit
from tests.build import training
from tests.ranks.jobs import write_job
from tests.summary.runs import write_run
from tests.upgrade.surface import FIXTURES, printed, surface
from tests.viewer.site import eventually
from tracekit.summary.tables import TABLES
from tracekit.viewer.routes import Routes

FIRST, WITH_HISTORY = FIXTURES / "format-1", FIXTURES / "format-1-with-history"
stored_runs = pytest.mark.parametrize("run", [FIRST, WITH_HISTORY], ids=lambda run: run.name)


def write_inputs(folder):
    """With the fixtures, these fill every table of the release."""
    write_job(folder / "job", 4, slow=1)
    write_run(folder / "run")
    (folder / "settings.json").write_text("{}")
    failed = training()
    failed.allocate(1500, 1 << 30)
    failed.events[-1]["name"] = "[OutOfMemory]"
    failed.write(folder / "failed.json")
    return folder


def test_the_released_options_parameters_keys_and_columns_are_still_there(tmp_path):
    today = surface(write_inputs(tmp_path))
    released = json.loads((FIXTURES / "released.json").read_text())
    lost = {where: set(names) - today[where] for where, names in released.items()}
    assert {where: names for where, names in lost.items() if names} == {}


def test_a_run_with_history_opens_whole():
    """The figures follow from `fixtures/train.py`."""
    summary = tracekit.load(WITH_HISTORY).to_dict()
    assert summary["skipped"] == []
    first, *further = summary["traces"]
    assert [trace["trigger"] for trace in further] == ["request", "out-of-memory"]
    assert (first["steps"], first["history"]["steps"]) == (3, 240 // 4)
    assert first["model"]["parameters"] == 16 * 32 + 32 + 32 + 1
    assert first["timing"]["step_us"]["median"] > 20_000
    lines = {line["text"]: line for line in first["lines"]}
    assert lines["sleep(0.02)"]["host_us"] > 3 * 20_000
    assert lines["torch.linalg.svdvals(model[0].weight.detach())"]["peak_bytes"] >= 4 * 16 * 32
    assert [found["file"] for found in first["compilation"]["graph_breaks"]] == ["train.py"]
    (failed,) = further[-1]["memory"]["cpu"]["out_of_memory"]
    assert (failed["line"], failed["requested_bytes"]) == ("train.py:32", 4 * 16 * 2**50)


@stored_runs
def test_it_is_summarized_in_every_format(run):
    for form in ("text", "markdown", "json"):
        assert "aten::addmm" in printed("summarize", run, "--show", "all", "--format", form)
    loaded = tracekit.load(run)
    for table in TABLES:
        rows = printed("summarize", run, "--format", "csv", "--table", table).splitlines()
        assert len(rows) > len(getattr(loaded, table))
    assert "aten::addmm" in set(loaded.events.name)
    assert loaded.allocations.allocated_bytes.max() > 0
    assert "<table" in loaded._repr_html_()


@stored_runs
def test_it_is_compared_and_predicted(run):
    for form in ("text", "markdown", "csv", "html"):
        assert "train" in printed("compare", run, run, "--format", form)
    assert set(tracekit.compare_runs(run, run).cases.ratio) == {1}
    case = sorted(run.glob("train*/"))[0]
    report = json.loads(printed("predict", case, "--scale", "aten::addmm=0", "--format", "json"))
    assert 0 < report["after_us"] < report["before_us"]


@stored_runs
def test_it_is_exported(run, tmp_path):
    case = sorted(run.glob("train*/"))[0]
    printed("export", case, "-o", tmp_path / "copy.json")
    printed("export", run, "--format", "tensorboard", "-o", tmp_path / "logs")
    for copy in ("copy.json", "logs"):
        assert "aten::addmm" in set(tracekit.load(tmp_path / copy).operators.name)
    assert "aten::addmm" in printed("export", case, "--format", "folded")
    assert "addmm" in printed("export", case, "--format", "scenario", "--operator", "aten::addmm")


@stored_runs
def test_the_viewer_serves_it(run):
    client = Client(Routes(str(run)).serve)

    def answer(name, **query):
        response = client.get(f"/api/{name}", query_string=query)
        assert response.status_code == 200, response.text
        return response.json

    names = [str(path.relative_to(run)) for path in sorted(run.glob("*/trace.json.gz"))]
    eventually(lambda: answer("status")["done"] == len(names))
    assert len(answer("index")["traces"]) == len(names)
    for name in names:
        for page in ("trace", "layout", "window", "memory"):
            answer(page, trace=name)
    assert "aten::addmm" in str(answer("rows", trace=names[0], table="operators"))
    assert answer("compare", before=names[0], after=names[0])


@stored_runs
def test_the_html_report_holds_it(run):
    page = printed("summarize", run, "--format", "html")
    blocks = re.findall(r'data-block="[^"]*">([^<]*)', page)
    assert any(b"aten::addmm" in gzip.decompress(b64decode(block)) for block in blocks)

"""An operator table too long for one batch comes out whole, and alike, in every format."""

import csv
import gzip
import io
import json

import msgspec
import pytest

import tracekit
from tests.build import Builder, training
from tests.summary.test_cli import run
from tracekit.summary import cache

COUNT = 4500
NAMES = [f'={"long " * 20}"{number}", é' for number in range(COUNT)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Operator `n` is called once, for `n + 1` microseconds."""
    trace = Builder()
    for number, name in enumerate(NAMES):
        trace.op(name, number * 5000, number + 1)
    return trace.write(tmp_path_factory.mktemp("long") / "long.json")


def test_json_is_as_if_written_at_once(path, tmp_path):
    run(path, "--by-shape", "-o", tmp_path / "out.json.gz")
    written = gzip.decompress((tmp_path / "out.json.gz").read_bytes())
    assert written == msgspec.json.format(written, indent=1) + b"\n"
    assert json.loads(written) == json.loads(json.dumps(tracekit.load(path).to_dict()))
    (trace,) = json.loads(written)["traces"]
    for rows in (trace["operators"], trace["operators_by_shape"]):
        found = [(row["name"], row["self_host_us"]) for row in reversed(rows)]
        assert found == list(zip(NAMES, range(1, COUNT + 1), strict=True))


def test_csv_and_pandas_join_traces_with_and_without_a_device(path, tmp_path):
    on_a_gpu = training().write(tmp_path / "gpu.json")
    rows = list(csv.DictReader(io.StringIO(run(path, on_a_gpu, "--format", "csv").stdout)))
    own = [row for row in rows if row["label"] == "long.json"]
    assert [row["name"] for row in reversed(own)] == [f"'{name}" for name in NAMES]
    assert {row["self_device_us"] for row in own} == {""}
    frame = tracekit.load(path, on_a_gpu).operators
    assert list(frame) == list(rows[0]) and len(frame) == len(rows)
    assert frame.self_device_us.isna().sum() == COUNT
    assert frame.self_device_us.sum() == 800
    assert (frame.calls.dtype, frame.self_device_us.dtype) == ("int64", "float64")


@pytest.mark.parametrize("form", ["text", "markdown"])
def test_every_row_is_shown_and_differs(path, form):
    lines = run(path, "--show", "operators", "--format", form).stdout.splitlines()
    rows = [line for line in lines if "long long" in line]
    assert len({row.partition("é")[0] for row in rows}) == COUNT
    assert "4.50 ms" in rows[0] and "1.00 µs" in rows[-1]


def test_a_lone_trace_is_read_once_for_its_html_report(tmp_path, monkeypatch):
    path = training().write(tmp_path / "t.json")
    monkeypatch.setattr("tracekit.summary.cache.SETTLED_NS", 0)
    monkeypatch.delattr("tracekit.viewer.events.EventPages.read")
    read, reads = cache.read_trace, []
    monkeypatch.setattr(cache, "read_trace", lambda *a, **k: reads.append(a) or read(*a, **k))
    assert 'data-block="window 0"' in run(path, "--format", "html").stdout
    assert len(reads) == 1

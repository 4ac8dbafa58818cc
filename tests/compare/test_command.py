"""The gate and the formats, through the command."""

import csv
import json

import pytest
from click.testing import CliRunner

from tests.build import Builder
from tests.compare.runs import case, processes, run, trace
from tracekit.cli import main


def compare(*arguments, code=0):
    result = CliRunner().invoke(main, ["compare", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture
def before(tmp_path):
    return run(tmp_path / "before", case())


@pytest.mark.parametrize(
    ("after", "code", "reason"),
    [
        (case(processes(1000, seed=1)), 0, ""),
        (case(processes(500)), 0, ""),
        (case(processes(1070)), 0, ""),
        (case(processes(1200)), 3, "step time changed by +"),
        (case(built=trace(peak=1100)), 0, ""),
        (case(built=trace(peak=1101)), 3, "peak memory on cpu rose"),
        (case(processes(1000, 1), trace(peak=2000)), 3, "peak memory on cpu rose"),
        (case(processes(2000, 1)), 3, "step time changed by +"),
        (case(processes(1000, 1)), 1, "One process"),
        (case(processes(1400, 1)), 1, "One process"),
        (case(processes(500, 1)), 0, ""),
        (case(processes(1000, 3, spread=0.5)), 1, "too wide"),
        (case(batch=2), 1, "No case is on both sides"),
    ],
)
def test_the_gate(before, tmp_path, after, code, reason):
    after = run(tmp_path / "after", after)
    assert reason in compare(before, after, "--fail-above", "10", code=code).stderr
    compare(before, after)


def test_a_failed_case_keeps_the_gate_from_passing(before, tmp_path):
    after = run(tmp_path / "after", case(), failed=["big"])
    assert "big: failed to record" in compare(before, after, "--fail-above=10%", code=1).stderr


def test_an_older_run_does_not_pass_for_one_that_failed(before, tmp_path):
    run(tmp_path / "after", case())
    run(tmp_path / "after", failed=["train"])
    compare(before, tmp_path / "after", "--fail-above=10", code=1)


def test_bare_traces_cannot_be_gated_on_time(tmp_path):
    bare = trace().write(tmp_path / "a.json")
    assert "unprofiled" in compare(bare, bare, "--fail-above=10", code=1).stderr


def test_formats(before, tmp_path):
    name = "[x](y)|@team\x1b[2J" + "long" * 30
    slower = case(processes(1500), trace({"aten::mm": 1000, name: 500}, peak=5000))
    after = run(tmp_path / "after", slower, case(scenario="=new"))

    document = json.loads(compare(before, after, "--format=json").stdout)
    (found,) = document["cases"]
    assert (document["schema"], found["verdict"]) == (1, "slower")
    assert found["interval"][0] < found["ratio"] == pytest.approx(1.5)
    assert found["memory"][0]["parts"][0]["delta_bytes"] == 4000

    text = compare(before, after).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert "Only after: =new" in text
    assert "\x1b" not in text

    compare(before, after, "-o", tmp_path / "comment.md")
    comment = (tmp_path / "comment.md").read_text(encoding="utf-8")
    assert comment.index("| slower |") < comment.index("<details>")
    assert r"\[x\](y)\|\@team" in comment

    rows = csv.DictReader(compare(before, after, "--format=csv").stdout.splitlines())
    assert [(r["case"], r["verdict"]) for r in rows] == [
        ("train", "slower"),
        ("'=new", "only after"),
    ]


def test_a_module_is_named_by_more_than_its_position(tmp_path):
    def recorded(us):
        built = Builder()
        built.step(0, 0, us + 20)
        built.annotation("module: Sequential", 1, us + 10)
        built.annotation("module: 2", 2, us + 2)
        built.op("aten::mm", 3, us)
        stored, _ = case(processes(us))
        stored.classes = {"Sequential": "Sequential", "2": "Linear"}
        return run(tmp_path / str(us), (stored, built))

    sides = recorded(1000), recorded(2000)
    assert "\nSequential.2 (Linear) " in compare(*sides).stdout
    first = json.loads(compare(*sides, "--format=json").stdout)["cases"][0]["modules"][0]
    assert (first["name"], first["parent"], first["kind"]) == ("2", "Sequential", "Linear")


def test_of_many_cases_those_that_changed_are_explained(tmp_path):
    sides = ([case(processes(us if n == 2 else 1000), n=n) for n in range(5)] for us in (1e3, 2e3))
    text = compare(*(run(tmp_path, *cases) for cases in sides)).stdout
    assert text.startswith("4 same, 1 slower")
    assert text.count("largest change first") == text.count("train n=2\n===") == 1


@pytest.mark.parametrize("option", ["--fail-above=-1", "--fail-above=nan", "--processes=3"])
def test_usage(before, option):
    compare(before, before, option, code=2)


def test_an_input_is_not_overwritten(before):
    compare(before, before, "-o", before / "case0" / "trace.json.gz", code=2)


@pytest.mark.parametrize("name", ["missing.json", "missing.py"])
def test_a_missing_side_is_named(before, name):
    assert name in compare(before, name, code=1).stderr

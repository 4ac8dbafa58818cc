"""Recordings that waited for a free core, with the waits placed by construction."""

import msgspec
import pytest
from click.testing import CliRunner

import tracekit
from tests.build import Builder, by_name, summary_of
from tests.replay.test_command import profiled, record
from tests.summary.runs import ENVIRONMENT
from tracekit.cli import main
from tracekit.store.case import Case, Loop, Timing
from tracekit.store.history import Level, Spent, StoredHistory

LOADER = "enumerate(DataLoader)#_{}DataLoaderIter.__next__"


def recorded(folder, steps, starved_share, threads=1, loop="optimizer"):
    """Each step is a list of names, or None for a pause, with milliseconds."""
    trace, t = Builder(), 0
    for number, parts in enumerate(steps):
        trace.step(number, t, 1000 * sum(ms for _, ms in parts))
        for name, ms in parts:
            if name:
                (trace.op if name.startswith("aten::") else trace.annotation)(name, t, 1000 * ms)
            t += 1000 * ms
    trace.write(folder / "trace.json.gz")
    case = Case(
        script="train.py",
        scenario="train",
        params={},
        axes=[],
        device="cpu",
        environment=msgspec.structs.replace(ENVIRONMENT, threads=threads),
        timings=[Timing(step_us=[t / len(steps)] * 5, starved_share=starved_share)],
        loop=Loop(kind=loop),
    )
    (folder / "case.json").write_bytes(msgspec.json.encode(case))
    return folder


def printed(*args):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    return " ".join(result.stdout.split())


def judged(folder):
    summary = summary_of(folder)
    spoilt = by_name(summary["unchecked"], "lacks").get("free core", {"ids": []})
    return [one["id"] for one in summary["findings"]], spoilt["ids"]


PAUSING = [[("aten::mm", 5), (None, 90), ("aten::mm", 5)]] * 3


@pytest.mark.parametrize("starved_share", [None, 0.25])
def test_pauses_that_waits_cannot_explain_are_pythons(tmp_path, starved_share):
    assert judged(recorded(tmp_path, PAUSING, starved_share)) == (["outside-operators"], [])
    assert summary_of(tmp_path)["critical_path"]["bound_by"] == "python"


def test_pauses_that_are_waits_are_not_blamed_on_python(tmp_path):
    assert judged(recorded(tmp_path, PAUSING, 0.9)) == ([], ["outside-operators"])
    said = printed("summarize", tmp_path, "--show", "findings")
    assert "waits for a free core 90% of the time" in said and "Python" not in said
    assert "outside-operators (no free core)" in said
    assert "busy-machine" in [note.id for note in tracekit.predict(tmp_path).notes]


def test_work_counts_if_every_step_shows_it(tmp_path):
    def step(loading, workers="SingleProcess"):
        return [(LOADER.format(workers), loading), ("aten::mm", 100 - loading)]

    every = recorded(tmp_path / "every", [step(40), step(60), step(50)], 0.8)
    assert judged(every) == (["data-loading"], [])
    by_chance = recorded(tmp_path / "chance", [step(2), step(60), step(50)], 0.8)
    assert judged(by_chance) == ([], ["data-loading"])
    late_workers = recorded(tmp_path / "workers", [step(50, "MultiProcessing")] * 3, 0.8)
    assert judged(late_workers) == ([], ["data-loading"])


@pytest.mark.parametrize("starved_us, holds", [(0, True), (80_000, False)])
def test_a_runs_wait_for_workers_counts_unless_cores_were_short(tmp_path, starved_us, holds):
    recorded(tmp_path, [[("aten::mm", 100)]] * 3, starved_us / 100_000)
    level = Level(
        first_step=0, last_step=49, steps=50, step_us=1e5, data_us=3e4, starved_us=starved_us
    )
    history = StoredHistory(
        **{"script": "train.py", "scenario": "train", "written": 0, "ended": True, "trains": True},
        **{"step_us": [1e5] * 50, "data_us": [3e4] * 50, "allocated_bytes": [0] * 50},
        steps=50,
        loader_workers=4,
        spent=Spent(steps_us=5e6),
        levels=[level],
    )
    (tmp_path / "history.json").write_bytes(msgspec.json.encode(history))
    assert judged(tmp_path) == ((["data-loading"], []) if holds else ([], ["data-loading"]))
    said = printed("summarize", tmp_path)
    assert ("100 ms a step (or 20.0 ms without waits for a core)" in said) != holds


def test_short_pauses_cannot_be_judged_beside_waits(tmp_path):
    step = [("aten::add", 0.01), (None, 0.04)] * 200 + [("aten::mm", 40)]
    assert judged(recorded(tmp_path, [step] * 3, 0.8)) == ([], ["python-overhead"])


def test_summarize_and_compare_say_which_step_time_they_show(tmp_path):
    alone = recorded(tmp_path / "alone", PAUSING, 0.9)
    assert "(or 10.0 ms without waits for a core)" in printed("summarize", alone)
    compared = printed("compare", alone, recorded(tmp_path / "other", PAUSING, 0.9))
    assert "10.0 ms 10.0 ms" in compared
    assert "without waits for a core. With them, a step took 100 ms before" in compared
    threads = recorded(tmp_path / "threads", PAUSING, 0.9, threads=4)
    assert "(with waits for a core)" in printed("summarize", threads)
    assert "without waits" not in printed("compare", threads, threads)


def test_the_warning_fits_what_was_recorded(tmp_path):
    said = printed("summarize", recorded(tmp_path / "script", PAUSING, 0.9))
    assert "train.py had to wait for a free core" in said and "threads" not in said
    said = printed("summarize", recorded(tmp_path / "case", PAUSING, 0.9, 4, "scenario"))
    assert "1 case had to wait for a free core" in said and "fewer threads" in said


def test_the_table_of_causes_has_the_sentences_shares(tmp_path):
    record(profiled(cost=8), tmp_path, 4600)
    path = summary_of(tmp_path)["critical_path"]
    split = path["sentence_by_cause_us"]
    share = f"{split['compute'] / sum(split.values()):.0%}"
    assert f"{share} of the unprofiled critical path" in path["sentence"]
    said = printed("summarize", tmp_path, "--show", "path")
    assert f"share unprofiled share compute 16.8 ms 72% {share}" in said

"""No verdict across kinds of loop, and no gate passed on what may precede training."""

import pytest

from tests.build import training
from tests.compare.runs import case, processes, run, trace
from tracekit.compare import compare_paths
from tracekit.report import blocks
from tracekit.report.comparison import report
from tracekit.store.case import Loop

ADAM = Loop(kind="optimizer", name="Adam", traced=(5, 7))
MODEL = Loop(kind="model", name="Net")
SCENARIO = Loop(kind="scenario")


def looped(loop, built, step_us=1000):
    stored, built = case(processes(step_us), built)
    stored.loop = loop
    return stored, built


@pytest.fixture
def gated(tmp_path):
    return lambda a, b: compare_paths(run(tmp_path / "a", a), run(tmp_path / "b", b), fail_above=10)


def graph_replay():
    built = trace()
    built.call("cudaGraphLaunch", 10)
    return built


@pytest.mark.parametrize(
    ("before", "after", "difference"),
    [
        ((ADAM, training), (MODEL, trace), "optimizer updates before, model calls after"),
        ((ADAM, training), (Loop(kind="backward"), training), "backward passes after"),
        ((None, trace), (ADAM, training), "inference before, training after"),
        ((None, training), (None, trace), "training before, inference after"),
        ((SCENARIO, training), (SCENARIO, trace), "training before, inference after"),
    ],
)
def test_different_loops_get_no_verdict(gated, before, after, difference):
    found = gated(looped(before[0], before[1]()), looped(after[0], after[1](), 5000))
    (one,) = found.cases
    assert (one.verdict, one.interval, found.gate.outcome) == ("inconclusive", None, "cannot judge")
    assert difference in one.remedy


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((None, training), (ADAM, training)),
        ((None, trace), (MODEL, trace)),
        ((ADAM, training), (Loop(kind="optimizer", name="SGD"), training)),
        ((SCENARIO, training), (SCENARIO, graph_replay)),
    ],
)
def test_like_loops_compare_whether_or_not_they_were_stored(gated, before, after):
    found = gated(looped(before[0], before[1]()), looped(after[0], after[1](), 5000))
    assert found.cases[0].verdict == "slower"


def test_the_report_says_which_loop_was_measured(gated):
    text = blocks.as_text(report(gated(looped(ADAM, training()), looped(ADAM, training()))), 200)
    assert text.count("A step ends with each update by Adam. Traced: steps 5-7.") == 1


@pytest.mark.parametrize(("step_us", "outcome"), [(1000, "cannot judge"), (2000, "failed")])
def test_a_gate_never_passes_on_calls_that_training_may_follow(gated, step_us, outcome):
    early = Loop(kind="model", may_train=True)
    gate = gated(looped(MODEL, trace()), looped(early, trace(), step_us)).gate
    assert gate.outcome == outcome
    assert "--loop inference" in gate.unjudged[0]


def test_a_process_that_timed_another_loop_is_not_pooled(gated):
    mixed = looped(ADAM, training())
    mixed[0].timings[-1].loop = MODEL
    assert len(gated(looped(ADAM, training()), mixed).cases[0].after.process_us) == 5

"""The search, against simulated timings whose true effects are known."""

import math
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest

from tracekit.compare.statistics import Process
from tracekit.compare.tuned import BatchSize, Gain, Tried, Tuning
from tracekit.experiment.tuning import Request, Tuner, bytes_in, sameness
from tracekit.experiment.tuning.bench import Variant
from tracekit.experiment.tuning.fit import next_size
from tracekit.experiment.tuning.search import Candidate, Search
from tracekit.experiment.tuning.trials import OutOfTimeError, Ran
from tracekit.record.trial.messages import Report
from tracekit.remedies.unit import Proposal, Remedy


class Simulated:
    """An edit is the factor by which it multiplies a step of 1 ms, and compiling takes 1 s."""

    survey = SimpleNamespace(device_bytes=None)
    project = SimpleNamespace(patch=str, pastes=lambda own, together: [])

    def __init__(self, seed, noise, turns=math.inf):
        self.chance, self.noise, self.turns_left = random.Random(seed), noise, turns
        self.turns = 0

    def step(self, edits, confirming):
        return 1000 * math.prod(edits)

    def check(self, edits, compiles=False):
        return Variant(edits, Ran(Report(compile_us=1e6 * compiles), 0), 1000, 0, compiles)

    def differences(self, before, after, remedy):
        return []

    def rounds(self, before, after, confirming=False):
        sides = [], []
        while self.turns_left:
            self.turns_left -= 1
            self.turns += 1
            for side, variant in zip(sides, (before, after), strict=True):
                step = self.step(variant.edits, confirming)
                step *= self.chance.lognormvariate(0, self.noise)
                side.append(Process(step, step))
            yield sides
        raise OutOfTimeError


def candidate(name, *factors, **traits):
    proposals = [Proposal([factor], goes_further=at > 0) for at, factor in enumerate(factors)]
    return Candidate(Remedy(id=name, advice="", propose=None, **traits), proposals, Tried(id=name))


def searched(bench, candidates):
    search = Search(bench, bench.check([]), Gain(), lambda message: None)
    search.run(candidates, 1e18)
    return search.gain, {one.tried.id: one.tried for one in candidates}


def test_a_tuned_script_gets_no_remedy_in_19_of_20_runs():
    found = [
        searched(Simulated(seed, 0.05), [candidate(str(n), 1.0) for n in range(6)])[0].ratio
        for seed in range(40)
    ]
    assert found.count(1) >= 38


def test_selection_does_not_flatter_the_gain():
    gains = [
        searched(Simulated(seed, 0.06), [candidate("a", 0.5), candidate("b", 0.93)])
        for seed in range(40)
    ]
    truths = [0.5 * (0.93 if tried["b"].outcome == "kept" else 1) for _, tried in gains]
    errors = [math.log(gain.ratio / truth) for (gain, _), truth in zip(gains, truths, strict=True)]
    covered = [g.interval[0] <= t <= g.interval[1] for (g, _), t in zip(gains, truths, strict=True)]
    assert abs(np.mean(errors)) < 0.01 and max(map(abs, errors)) < 0.1 and sum(covered) >= 35


def test_remedies_build_on_each_other():
    candidates = [
        candidate("workers", 0.5, 0.25, 0.251, 0.1),
        candidate("harmful", 2.0),
        candidate("compile", 0.8, compiles=True),
        candidate("graphs", 0.6, compiles=True, replaces="compile"),
    ]
    gain, tried = searched(Simulated(0, 0.001), candidates)
    assert [one.outcome for one in tried.values()] == ["kept", "no gain", "no gain", "kept"]
    assert gain.confirmed and gain.ratio == pytest.approx(0.25 * 0.6, rel=0.01)
    assert (gain.before_us, gain.after_us) == pytest.approx((1000, 150), rel=0.01)
    assert [tried[n].ratio for n in ("workers", "graphs")] == pytest.approx([0.25, 0.6], rel=0.01)
    assert tried["graphs"].pays_off_after_steps == pytest.approx(1e6 / 100, rel=0.03)


def test_one_stall_costs_no_remedy_and_a_harmful_one_takes_two_turns():
    class Stalling(Simulated):
        def step(self, edits, confirming):
            return super().step(edits, confirming) * (5 if edits and self.turns == 1 else 1)

    assert searched(Stalling(0, 0.01), [candidate("a", 0.8)])[1]["a"].outcome == "kept"
    searched(bench := Simulated(0, 0.01), [candidate("harmful", 1.1)])
    assert bench.turns == 2


def test_a_remedy_that_pays_only_beside_a_later_one_is_found():
    class Together(Simulated):
        def step(self, edits, confirming):
            return super().step(edits, confirming) if 0.7 in edits else 1000

    first = candidate("workers", 0.5)
    first.tried.predicted_ratio = 0.5
    gain, tried = searched(Together(0, 0.01), [first, candidate("b", 0.7), candidate("c", 1.0)])
    assert [one.outcome for one in tried.values()] == ["kept", "kept", "no gain"]
    assert gain.ratio == pytest.approx(0.35, rel=0.03)


@pytest.mark.parametrize(("afresh", "shown"), [(1.0, None), (0.8, 0.8)])
def test_the_runs_that_chose_a_lone_remedy_leave_no_figure(afresh, shown):
    class Lucky(Simulated):
        def step(self, edits, confirming):
            return super().step([afresh] if confirming and edits else edits, confirming)

    gain, tried = searched(Lucky(0, 0.001), [candidate("a", 0.5, compiles=True)])
    assert gain.ratio == pytest.approx(afresh, rel=0.01)
    assert tried["a"].ratio == (shown and pytest.approx(shown, rel=0.01))
    assert tried["a"].pays_off_after_steps == (shown and pytest.approx(1e6 / 200, rel=0.02))


def test_what_the_budget_leaves_is_not_tried_or_confirmed():
    gain, tried = searched(Simulated(0, 0.001, turns=4), [candidate("a", 0.5), candidate("b", 0.6)])
    assert [one.outcome for one in tried.values()] == ["kept", "not tried"]
    assert tried["b"].ratio is None
    assert not gain.confirmed and gain.ratio == pytest.approx(0.5, rel=0.01)


def test_a_slow_first_run_leaves_the_budget_to_the_first_remedy():
    bench, candidates = Simulated(0, 0.001), [candidate("a", 0.5), candidate("b", 0.6)]
    start = bench.check([])
    start.seconds = 500
    Search(bench, start, Gain(), lambda message: None).run(candidates, time.monotonic() + 1000)
    assert candidates[0].tried.outcome == "kept"


@pytest.mark.parametrize(("starved", "is_busy"), [([0.9, 0.6, 0], True), ([0.9, 0, 0], False)])
def test_a_busy_machine_and_a_small_budget_are_told(starved, is_busy):
    tuning = Tuning(script="a.py", stopped="budget", remedies=[Tried(id="a"), Tried(id="b")])
    tuner = Tuner(None, Request(budget=50), tuning, math.inf)
    tuner._bench = SimpleNamespace(starved=starved, seconds=5, survey=SimpleNamespace(loaders=[]))
    told = " ".join(tuner.hindrances())
    assert ("waited for a core 60% of the time" in told) == is_busy
    assert told.endswith("Try --budget 240.")  # 30 runs of 5 s more, in whole minutes.


def test_other_random_numbers_pass_and_a_doubled_rate_does_not():
    chance = np.random.default_rng(0)
    signal = chance.normal(size=2000)

    def run(rate=1):
        updates = rate * (signal + chance.normal(size=2000))
        return {"losses": list(2 + 0.02 * chance.normal(size=5)), "updates": list(updates)}

    def passes(rate):
        found = sameness.differences(
            run(), run(rate), sameness.ROUNDING, [run() for _ in range(5)], True
        )
        return not sameness.excessive(found)

    assert sum(passes(1) for _ in range(100)) >= 97
    assert not any(passes(2) for _ in range(20))


@pytest.mark.parametrize("limit", [900, 5000, 123_456, 10**7])
@pytest.mark.parametrize(
    "peak",
    [lambda n: 1000 + 7 * n, lambda n: max(4000, 1000 + 7 * n), lambda n: 1000 + n + n * n // 50],
    ids=["linear", "optimizer first", "quadratic"],
)
@pytest.mark.parametrize("crashes", [False, True])
def test_the_search_for_a_batch_ends_near_the_largest(peak, limit, crashes):
    def run(batch):
        fits = peak(batch) <= limit
        known = peak(batch) if fits or not crashes else None
        return BatchSize(batch_size=batch, fits=fits, peak_bytes=known)

    sizes = [run(16), run(32)]
    while batch := next_size(sizes, limit, math.inf):
        sizes.append(run(batch))
        assert len(sizes) <= 16
    best = max((one.batch_size for one in sizes if one.fits), default=0)
    assert peak(math.ceil(best * 1.03) + (not best)) > limit


def test_sizes():
    assert list(map(bytes_in, ("24GiB", "1.5 gb", "512Mi"))) == [24 << 30, 15 * 10**8, 512 << 20]

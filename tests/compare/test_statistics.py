"""Verdicts on seeded synthetic samples."""

import itertools
import math
import random
import statistics as stdlib

import numpy as np
import pytest

from tests.compare.runs import processes
from tracekit.compare import statistics
from tracekit.compare.costs import Cost, StepCosts
from tracekit.compare.rounds import LOOKS, Goal, is_explained, orders
from tracekit.compare.statistics import (
    Process,
    confidence_of_each,
    exceeds,
    processes_to_settle,
    verdict,
)


def timed(samples):
    return [Process(min(own), stdlib.fmean(own)) for own in samples]


def estimate(before, after, *options, **named):
    return statistics.estimate(timed(before), timed(after), *options, **named)


def judged(before, after, interleaved=False, confidence=0.95):
    return verdict(estimate(before, after, confidence, interleaved).interval, 0.05)


@pytest.mark.parametrize(("interleaved", "student"), [(False, 2.776), (True, 4.303)])
def test_the_interval_is_students_on_log_times(interleaved, student):
    """The factors are from the table, for 4 and for 2 degrees of freedom."""
    before, after = [0.0, 0.1, 0.2], [0.6, 0.4, 0.5]
    error = 0.1 * math.sqrt(2 / 3)
    if interleaved:
        error = stdlib.stdev([0.6, 0.3, 0.3]) / math.sqrt(3)
    found = estimate(
        *([[math.exp(x)] for x in side] for side in (before, after)), 0.95, interleaved
    )
    assert found.ratio == pytest.approx(math.exp(0.4))
    assert np.log(found.interval) == pytest.approx(
        0.4 + student * error * np.array([-1, 1]), abs=1e-3
    )


@pytest.mark.parametrize(
    ("counts", "interleaved", "trim"),
    [((6, 13), False, 0.2), ((2, 5), False, 0.2), ((6, 6), True, 0.2), ((24, 24), True, 0.3)],
)
def test_the_trimmed_interval_is_that_of_scipys_yuen_test(counts, interleaved, trim):
    from scipy import stats

    old, new = (np.random.default_rng(seed).normal(7, 0.1, n) for seed, n in enumerate(counts))
    found = estimate(np.exp(old)[:, None], np.exp(new)[:, None], 0.99, interleaved)
    samples = (new - old, np.zeros_like(old)) if interleaved else (new, old)
    test = stats.ttest_ind(*samples, equal_var=False, trim=trim)
    assert np.log(found.interval) == pytest.approx(test.confidence_interval(0.99))
    assert found.degrees == pytest.approx(test.df)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("ratio", "expected"), [(1, "same"), (1.02, "same"), (1.1, "slower"), (0.9, "faster")]
)
def test_verdicts(ratio, expected, interleaved):
    assert judged(processes(1000), processes(1000 * ratio, seed=1), interleaved) == expected


def test_one_process_a_side_gets_the_allowance():
    assert estimate([[100]], [[200]], 0.95, False).interval == pytest.approx((2**0.5, 2**1.5))
    assert [judged([[100]], [[after]]) for after in (50, 100, 140, 7600)] == [
        "faster",
        "inconclusive",
        "inconclusive",
        "slower",
    ]


@pytest.mark.parametrize("others", [1, 6])
def test_at_the_assumed_spread_one_process_errs_once_in_twenty_and_finds_twofold(others):
    def outcomes(ratio):
        spread = statistics.ASSUMED_SPREAD
        pairs = (
            (processes(1000, others, spread, seed), processes(1000 * ratio, 1, spread, seed + 5000))
            for seed in range(600)
        )
        return [judged(*pair) for pair in pairs]

    # 30 are expected, and 42 is the binomial's 99th percentile.
    assert sum(outcome != "inconclusive" for outcome in outcomes(1)) <= 42
    assert outcomes(2).count("slower") >= 570


def test_noise_that_one_process_shows_widens_its_interval():
    def outcome(before, after):
        return verdict(statistics.estimate([before], [after], 0.95, False).interval, 0.05)

    quiet = Process(100, 100)
    assert outcome(quiet, Process(200, 200, luck=0.4)) == "inconclusive"
    assert outcome(quiet, Process(200, 200, unhindered_us=100)) == "inconclusive"
    assert outcome(quiet, Process(50, 50, unhindered_us=25)) == "faster"
    assert outcome(quiet, Process(50, 150)) == "inconclusive"


def test_equal_values_give_a_finite_interval():
    assert estimate([[1.0]] * 5, [[2.0]] * 5, 0.95, False).interval == pytest.approx((2, 2))


def test_correlated_samples_raise_no_more_false_alarms_than_promised():
    pairs = ((processes(1000, 5, 0.2, s), processes(1000, 5, 0.2, s + 1000)) for s in range(200))
    assert sum(judged(*pair) != "inconclusive" for pair in pairs) <= 16


def test_a_process_that_ran_several_times_slower_does_not_hide_a_change():
    before = [*processes(1000, 5), *processes(7000, 1)]
    assert judged(before, processes(1100, seed=1)) == "slower"


def test_a_slow_spell_cancels_between_the_two_processes_of_a_turn():
    spell = np.array([1, 1, 3, 3, 2, 1])[:, None]
    sides = (spell * processes(1000)).tolist(), (spell * processes(1100, seed=1)).tolist()
    assert (judged(*sides), judged(*sides, interleaved=True)) == ("inconclusive", "slower")


def test_a_change_in_only_some_steps_is_never_the_same():
    before, after = processes(1000), (np.tile([1, 3], 15) * processes(1000)).tolist()
    assert estimate(before, after, 0.95, interleaved=True).ratio == pytest.approx(2, rel=0.02)
    assert judged(before, after) == "inconclusive"


def test_adding_processes_until_settled_keeps_its_error_rate_and_finds_a_tenth():
    def outcome(ratio, seed):
        before, after = (
            processes(1000, 48, 0.06, seed),
            processes(1000 * ratio, 48, 0.06, seed + 99),
        )
        goal = Goal(1, len(LOOKS), 0.05, None)
        count = next(
            (n for n in LOOKS if goal.is_met(timed(before[:n]), timed(after[:n]))), LOOKS[-1]
        )
        return judged(before[:count], after[:count], True, confidence_of_each(1, len(LOOKS)))

    assert sum(outcome(1, seed) in ("slower", "faster") for seed in range(99)) <= 7
    assert sum(outcome(1.1, seed) == "slower" for seed in range(20)) >= 18


def test_a_gate_asks_for_processes_until_it_can_judge():
    sides = processes(1000, 6, 0.1), processes(2000, 6, 0.1, seed=1)
    assert Goal(1, 4, 0.05, None).is_met(*map(timed, sides))
    assert not Goal(1, 4, 0.05, 100).is_met(*map(timed, sides))


@pytest.mark.parametrize(
    ("interval", "expected"),
    [((1.11, 3), True), ((0.5, 1.09), False), ((1.08, 1.12), False), ((1.05, 1.5), None)],
)
def test_the_limit(interval, expected):
    assert exceeds(interval, 10, 0.05) is expected


def test_noisier_processes_need_more_of_them():
    def needed(spread):
        found = estimate([[1], [1 + spread]] * 5, [[1.1], [1.1 * (1 + spread)]] * 5, 0.95, False)
        return processes_to_settle(found, 10, 0.05)

    assert 10 < needed(0.3) < needed(0.6)


def test_each_side_goes_first_equally_often_in_no_fixed_pattern():
    first = [order[0] for order in itertools.islice(orders(random.Random(0)), 40)]
    assert all(sorted(first[at : at + 2]) == [0, 1] for at in range(0, 40, 2))
    assert set(first[::2]) == {0, 1}


@pytest.mark.parametrize(
    ("faults", "explained"),
    [([0, 0], False), ([0, 0, 0], True), ([300, 0, 0], False), ([300, 0, 0, 0], True)],
)
def test_tracing_goes_on_until_three_turns_blame_the_same_operator(faults, explained):
    def traced(**times):
        operators = {(name, "host"): Cost(us, us, 1) for name, us in times.items()}
        return StepCosts({}, {}, operators, {}, 0)

    before = [traced(div=50 + us, mm=500) for us in faults]
    assert is_explained(before, [traced(div=50, mm=600)] * len(faults)) is explained


def test_the_processes_needed_follow_students_table():
    """A standard error of 0.2 at 2 a side is 0.1 at 8, where the table has 2.145 for 14 degrees
    of freedom, and 0.107 at 7, where it has 2.179."""
    change, reach = 0.22, 4.303 * 0.2
    interval = math.exp(change - reach), math.exp(change + reach)
    found = statistics.Estimate(1, math.exp(change), interval, degrees=2)
    assert processes_to_settle(found, 2, 0.05) == 8

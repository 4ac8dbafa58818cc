import time

import pytest

from tracekit.record.history import clock, gauges


@pytest.fixture
def spend(monkeypatch):
    """Moves the history's clock, which otherwise all but stands still."""
    now = [time.perf_counter_ns()]

    def read():
        now[0] += 1
        return now[0]

    def move(ms):
        now[0] += ms * 10**6

    monkeypatch.setattr(clock, "perf_counter_ns", read)
    monkeypatch.setattr(gauges.Starvation, "share", lambda self: 0)
    return move

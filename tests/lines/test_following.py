"""The hooks by themselves. They need nothing but Python, so this runs under any version of it."""

import copy
import gc
import sys
import threading
import time
import weakref

import pytest
import torch

from tests.lines.planted import line_of
from tracekit.record.lines.by_monitoring import MonitoringFollower
from tracekit.record.lines.by_settrace import SettraceFollower
from tracekit.record.lines.frames import frame_of
from tracekit.record.lines.statements import Statements
from tracekit.record.lines.trail import OwnFiles

Follower = MonitoringFollower if sys.version_info >= (3, 12) else SettraceFollower
pytestmark = pytest.mark.skipif(not Follower.is_possible(), reason="a debugger has the hook")


def followed(work, steps=1):
    follower = Follower(OwnFiles())
    follower.join()
    try:
        for follower.step in range(steps):
            work()
    finally:
        follower.stop()
    return follower.trails[0]


def path(place):
    """Its lines in this file, outermost first, from the function under test on."""
    lines = []
    while place.code and place.code.co_name != "followed":
        lines.insert(0, place.line)
        place = place.caller
    return lines


def lines(*marks):
    return [line_of(path, mark) for mark in marks]


def test_calls_generators_and_errors():
    def numbers():
        yield 1  # yields

    def fails():
        raise ValueError  # raises

    def work():
        list(numbers())  # iterates
        try:  # noqa: SIM105
            fails()  # calls
        except ValueError:
            pass  # recovers

    seen = [path(place) for place in followed(work).places]
    expected = [("iterates", "yields"), ("iterates",), ("calls", "raises"), ("recovers",)]
    remaining = iter(seen)
    assert all(lines(*marks) in remaining for marks in expected)


def test_busy_python_is_sampled_and_what_follows_it_is_followed():
    def square(number):
        return number * number

    def busy():
        return sum(square(number) for number in range(200_000))

    def work():
        busy()
        done = True  # after the call
        for _ in range(200_000):
            done = not done
        for _ in range(100):
            time.sleep(0.001)  # after the loop

    trail = followed(work, steps=2)
    seen = [path(place) for place in trail.places]
    assert len(seen) < 100_000  # Of two million.
    assert trail.samples
    assert seen.count(lines("after the call")) >= 2
    assert lines("after the loop") in seen


def test_a_library_that_calls_back_after_long_work_is_followed_into_the_callback():
    class Last:
        def __deepcopy__(self, memo):
            return self  # called back

    records = [*([number] for number in range(2000)), Last()]
    trail = followed(lambda: copy.deepcopy(records), steps=1)
    assert path(trail.places[-1]) == []  # It has come back to the caller.

    follower = Follower(OwnFiles())
    follower.join()
    for follower.step, value in enumerate([[Last()], records, records]):
        copy.deepcopy(value)
    follower.stop()
    called = [p for p in follower.trails[0].places if p.line == line_of(path, "called back")]
    assert len(called) == 3


def test_nothing_is_kept_alive_and_no_hook_is_left():
    class Tensor:
        pass

    follower = Follower(OwnFiles())
    follower.join()
    tensor = Tensor()
    reference = weakref.ref(tensor)
    follower.stop()
    del tensor
    assert reference() is None
    assert Follower.is_possible()


def test_a_thread_lets_go_of_its_hook_once_another_has_stopped_the_follower():
    follower, joined, stopped, left = Follower(OwnFiles()), threading.Event(), threading.Event(), []

    def work():
        follower.join()
        joined.set()
        stopped.wait()
        for _ in range(1000):
            pass
        left.append(sys.gettrace())

    thread = threading.Thread(target=work)
    thread.start()
    joined.wait()
    follower.stop()
    stopped.set()
    thread.join()
    assert left == [None]


SOURCE = '''\
loss = f(  # secret
    x,
    key=f"secret {a['secret']:>{n}}" 'secret',
    also=lambda y: y + b"""secret
secret""",
)
if x > 1e-9:
    é = "secret"; z = y \\
        .sum()
broken = "secret
'''


def test_statements_are_joined_and_blanked():
    statements = Statements(SOURCE.splitlines(keepends=True))
    assert [statements.first_line(line) for line in range(1, 10)] == [1] * 6 + [7, 8, 8]
    assert [statements.text(line) for line in (1, 4, 7, 8, 10)] == [
        'loss = f(x, key="…" "…", also=lambda y: y + "…")',
        'also=lambda y: y + "…"',
        "if x > 1e-9:",
        'é = "…"; z = y.sum()',
        None,
    ]


def test_a_file_that_was_edited_while_it_ran_has_no_text(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("a = f(1)\n")
    code = compile(script.read_text(), str(script), "exec")
    assert Statements.of(str(script), [code], since=0).text(1) == "a = f(1)"
    script.write_text("b = 2\na = f(1)\n")
    assert Statements.of(str(script), [code], since=0).text(1) is None


def test_a_sampled_frame_is_read_with_the_collector_off_and_keeps_no_tensor(monkeypatch):
    collecting, current_frames = [], sys._current_frames

    def read():
        collecting.append(gc.isenabled())
        return current_frames()

    def forward(tensor):
        return weakref.ref(tensor), frame_of(threading.get_ident()), sys._getframe().f_lineno

    tensor, frame, line = forward(torch.ones(1))
    assert tensor() is None
    assert (frame.f_back.f_code, frame.f_back.f_lineno) == (forward.__code__, line)
    monkeypatch.setattr(sys, "_current_frames", read)
    assert frame_of(-1) is None
    assert (collecting, gc.isenabled()) == ([False], True)

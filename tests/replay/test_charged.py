"""Pricing a line or a module, in traces whose figures are known by construction."""

import json

import pytest

import tracekit
from tests.build import MAIN, Builder, by_name, summary_of, training
from tests.lines.test_built import each_step, with_lines, with_stacks
from tests.replay.test_command import predict
from tracekit.marks import MODULE_PREFIX


def on_a_cpu(prefix=MODULE_PREFIX, names=("Net", "blocks.0.rnn", "blocks.1.rnn")):
    """Two modules on lines 1 and 2, with 100 and 50 forward and 300 and 150 backward.

    Line 3 calls backward, and lines 4 and 5 share a pause, with 120 and 180 of it.
    """
    trace = Builder()
    for step in range(2):
        t = step * 1000
        trace.step(step, t, 1000)
        for name, start, time in zip(names, (0, 0, 100), (150, 100, 50), strict=True):
            trace.span("python_function", prefix + name, t + start, time)
        trace.op("aten::lstm", t + 10, 80, sequence=2 * step)
        trace.op("aten::gru", t + 110, 30, sequence=2 * step + 1)
        trace.node("GruBackward0", t + 200, 150, 2 * step + 1, MAIN)
        trace.node("RnnBackward0", t + 350, 300, 2 * step, MAIN)
    return with_lines(trace, each_step((0, 1), (100, 2), (150, 3), (700, 4), (820, 5)))


@pytest.fixture
def file(tmp_path):
    return on_a_cpu().write(tmp_path / "trace.json")


def saved(file, **changes):
    found = tracekit.predict(file, **changes)
    assert not found.warnings
    return pytest.approx(found.before_step_us - found.after_step_us, abs=0.01)


def test_a_line_saves_what_the_table_charges_to_it(file):
    table = by_name(summary_of(file)["lines"], "line")
    for line, time in {1: 400, 2: 200, 3: 100, 4: 120, 5: 180}.items():
        assert saved(file, lines={f"train.py:{line}": 0}) == time == table[line]["host_us"] / 2
    assert saved(file, lines={"/any/folder/train.py:1": 1.5}) == -200


def test_lines_that_share_a_pause_add_up_and_factors_that_meet_multiply(file):
    assert saved(file, lines={"train.py:4": 0, "train.py:5": 0.5}) == 120 + 90
    assert saved(file, lines={"train.py:1": 0.5}, modules={"blocks.0.rnn": 0.5}) == 300


@pytest.mark.parametrize(
    "name, time",
    [("blocks.0.rnn", 400), ("Net.blocks.1.rnn", 200), ("blocks.*.rnn", 600), ("rnn", 600)],
)
def test_a_module_saves_its_forward_and_backward_time(file, name, time):
    assert saved(file, modules={name: 0}) == time


def test_a_class_stands_for_its_modules_and_those_for_their_children(tmp_path):
    trace = on_a_cpu("nn.Module: ", ("Net_0", "LSTM_0", "GRU_0"))
    file = trace.write(tmp_path / "trace.json")
    assert saved(file, modules={"GRU": 0}) == 200
    assert saved(file, modules={"Net": 0.5}) == 300


def test_kernels_and_autograds_thread_go_with_their_line(tmp_path):
    trace = training(steps=1)
    trace.named("gemm_backward")["dur"] = 5000
    trace.named("update")["ts"] += 4560
    with_lines(trace, [(0, 1), (320, 2), (790, 3)])
    file = trace.write(tmp_path / "trace.json")
    found = tracekit.predict(file, lines={"train.py:1": 0})
    assert found.before_us == 5450
    assert found.after_us == pytest.approx(1000 - 320 - 400, abs=10)
    (note, *_) = tracekit.predict(file, scale={"linear": 0}).notes
    assert "backward work" in note.message and "5.00 ms on the device" in note.message


def test_stacks_price_a_function_by_its_first_line(tmp_path):
    file = with_stacks(7, 60).write(tmp_path / "trace.json")
    assert saved(file, lines={"train.py:16": 0}) == 60
    assert tracekit.predict(file, lines={"model.py:7": 0}).changes[0].names == ["net/model.py:7"]
    assert "on which functions start" in predict(file, "--line", "model.py:8=0").stderr


def test_the_command_is_the_twin(file):
    words = "--line", "train.py:4=0", "--module", "rnn=0.5", "--format", "json"
    twin = tracekit.predict(file, lines={"train.py:4": 0}, modules={"rnn": 0.5})
    assert json.loads(predict(file, *words).stdout) == twin.to_dict()
    assert "is not FILE:N" in predict(file, "--line", "train.py=0", code=2).stderr
    assert "must be from 0" in predict(file, "--module", "rnn=-1", code=2).stderr


def test_a_scale_says_when_it_leaves_backward_work_out(file):
    def notes(pattern):
        return {note.id: note for note in tracekit.predict(file, scale={pattern: 0}).notes}

    assert saved(file, scale={"lstm": 0}) == 80
    assert "600 µs on the host" in notes("lstm")["backward-left-out"].message
    assert "backward-left-out" not in notes("lstm|RnnBackward")


@pytest.mark.parametrize(
    "words, advice",
    [
        (["--scale", r"train\.py:1=0"], "use --line train.py:1=0"),
        (["--scale", "blocks.0.rnn=0"], "use --module blocks.0.rnn=0"),
        (["--line", "train.py:9=0"], "most are train.py:1, train.py:2"),
        (["--module", "net=0"], "Try Net"),
    ],
)
def test_what_matches_nothing_says_what_would(file, words, advice):
    assert advice in predict(file, *words).stderr


def test_a_trace_without_lines_or_modules_says_so(tmp_path):
    file = training().write(tmp_path / "trace.json")
    said = predict(file, "--line", "train.py:1=0", "--module", "Net=0").stderr
    assert "has no lines" in said and "has no modules" in said

"""Quick steps take a shortcut and are kept many at a time, which must change no figure."""

import time

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader

import tracekit
from tracekit.record.history import keeper
from tracekit.record.history.gauges import MemoryGauge
from tracekit.record.live import shortcut
from tracekit.summary import summarize

X = torch.ones(2, 4)
STEPS = 600


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.first(x))


def training(model, *optimizers):
    def step(number):
        for optimizer in optimizers:
            model(X).sum().backward()
            optimizer.step()

    return step


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0)


def with_a_critic():
    model = Net()
    critic = sgd(model.first)
    return training(model, critic, critic, sgd(model.second))


def with_skipped_updates():
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)

    def step(number):
        optimizer.zero_grad()
        scaler.scale(model(X).sum() * (torch.inf if number % 100 > 97 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def inference(*models):
    return torch.no_grad()(lambda number: [model(X) for model in models])


LOOPS = {
    "one optimizer": lambda: training(model := Net(), sgd(model)),
    "a critic": with_a_critic,
    "a scaler": with_skipped_updates,
    "inference": lambda: inference(Net()),
    "two models": lambda: inference(Net(), Net()),
}


@pytest.fixture
def shortened(monkeypatch):
    """Counts the steps that the shortcut ends at once, and those that it puts off."""
    counts = {"untold": 0, "put off": 0}
    led, add_put_off = shortcut.PlainSteps.led, keeper.History.add_put_off

    def count_untold(self):
        counts["untold"] += 1
        led(self)

    def count_put_off(self, laps, disturbed):
        counts["put off"] += len(laps)
        add_put_off(self, laps, disturbed)

    monkeypatch.setattr(shortcut.PlainSteps, "led", count_untold)
    monkeypatch.setattr(keeper.History, "add_put_off", count_put_off)
    return counts


@pytest.mark.parametrize("loop", LOOPS)
def test_each_step_keeps_its_own_time_and_wait(tmp_path, spend, shortened, loop):
    step, waits = LOOPS[loop](), [1 + number % 3 for number in range(STEPS)]
    with tracekit.recording(out=tmp_path, from_step=500) as recording:
        for number, _ in enumerate(DataLoader(waits, collate_fn=lambda ms: spend(*ms))):
            spend(40 if number == 400 else 2)
            step(number)
    (trace,) = summarize([recording.folder]).traces
    history = trace.history
    assert shortened["untold"] + shortened["put off"] > 400
    assert shortened["put off"] > 0 or loop == "two models"
    assert (history.steps, trace.loop.traced) == (STEPS, (500, 502))
    assert history.data_us == pytest.approx([1000 * ms for ms in waits], rel=0.001)
    rest = [us - data for us, data in zip(history.step_us, history.data_us, strict=True)]
    assert rest == pytest.approx([2000] * 400 + [40_000] + [2000] * 199, rel=0.001)
    assert [stall.step for stall in history.stalls] == [400]


def test_a_slowdown_among_quick_steps_is_found_at_its_step(tmp_path, spend):
    step = LOOPS["one optimizer"]()
    with tracekit.recording(out=tmp_path) as recording:
        for number in range(900):
            spend(3 if number < 555 else 4)
            step(number)
    first, further = summarize([recording.folder]).traces
    assert [level.first_step for level in first.history.slowdowns] == [555]
    assert further.trigger == "slowdown"


def test_inference_that_training_follows_was_an_evaluation(tmp_path, spend):
    model = Net()
    with tracekit.recording(out=tmp_path) as recording:
        for step, count in ((inference(model), 300), (training(model, sgd(model)), 30)):
            for number in range(count):
                step(number)
                spend(2)
    history = summarize([recording.folder]).traces[0].history
    assert history.steps == 30
    assert history.spent.evaluation_us == pytest.approx(299 * 2000, rel=0.001)


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "by layer"])
def test_a_compiled_model_is_not_compiled_again_for_the_shortcut(tmp_path, shortened, whole):
    def run():
        torch.compiler.reset()
        model, counter = Net(), CompileCounter()
        if whole:
            model = torch.compile(model, backend=counter)
        else:
            model.first.compile(backend=counter)
        step = training(model, sgd(model))
        for number in range(100):
            step(number)
            if number == 80:
                inference(model, model, model)(number)
                model(torch.ones(3, 4))
        return counter.frame_count

    with tracekit.recording(out=tmp_path) as recording:
        watched = run()
    assert watched == run()
    assert shortened["untold"] > 20
    history = summarize([recording.folder]).traces[0].history
    assert [mark.step for mark in history.marks if mark.kind == "evaluation"] == [81]


def test_a_teacher_that_comes_late_is_no_evaluation_and_its_line_is_named(tmp_path, spend):
    step, teach = LOOPS["one optimizer"](), inference(Net())
    with tracekit.recording(out=tmp_path) as recording:
        for number in range(500):
            spend(2)
            if number >= 300:
                teach(spend(2))
                time.sleep(0.02 * torch.autograd._profiler_enabled())
            step(number)
    first, _ = summarize([recording.folder]).traces
    assert first.history.mark_counts["evaluation"] == 3
    assert "time.sleep" in first.findings[0].message


def test_a_leak_between_rare_readings_is_no_jump(tmp_path, spend, monkeypatch):
    step, kept = LOOPS["one optimizer"](), []
    gauge = MemoryGauge("cpu", "heap", lambda: (400 + len(kept) // 90 * 90) * 256 * 1024)
    monkeypatch.setattr("tracekit.record.live.recording.memory_gauge", lambda device: gauge)
    monkeypatch.setattr(keeper.Chore, "done", lambda self, began: None)
    monkeypatch.setattr("tracekit.record.history.gauges._STEPS_TO_HOLD", 100)
    with tracekit.recording(out=tmp_path) as recording:
        for number in range(900):
            if number >= 400:
                kept.append(torch.empty(65536))
            step(number)
    findings = {one.id: one for one in summarize([recording.folder]).traces[0].findings}
    assert "memory-jump" not in findings
    assert "(`kept.append(torch.empty(65536))`) keeps 256 KiB" in findings["memory-growth"].message


def test_an_earlier_compilation_is_not_this_recordings(tmp_path):
    torch.compile(lambda x: x + 1, backend="eager")(X)
    step = LOOPS["one optimizer"]()
    with tracekit.recording(out=tmp_path) as recording:
        for number in range(20):
            step(number)
    (trace,) = summarize([recording.folder]).traces
    assert (trace.timing.compile_us, trace.history.mark_counts) == (None, {})


def test_a_step_of_two_optimizers_is_described_as_that(tmp_path):
    step = with_a_critic()
    with tracekit.recording(out=tmp_path) as recording:
        for number in range(8):
            step(number)
    (trace,) = summarize([recording.folder]).traces
    assert "the last of 2 optimizers (SGD)" in trace.loop.description

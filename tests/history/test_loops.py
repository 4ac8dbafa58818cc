"""Whole runs of real loops. Steps last as long as the test says, so no quiet machine is needed."""

import linecache
import re
import sys
import time
import types
from contextlib import nullcontext, suppress

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import tracekit
from tests.record.test_loops import X, trainer
from tracekit.compare.sides import load_side
from tracekit.record.out_of_memory.message import refusal_in
from tracekit.report import text
from tracekit.report.sections.view import View
from tracekit.summary import summarize

MIB = 1 << 20
TOO_MUCH = 1 << 50


def words(summary, *show):
    return " ".join(text.render(summary, View(frozenset(show))).split())


def finding(trace, id):
    (found,) = [finding for finding in trace.findings if finding.id == id]
    return found


def test_a_slowdown_is_traced_and_its_line_is_named(tmp_path, spend):
    step = trainer()[1]
    with tracekit.recording(out=tmp_path) as recording:
        for number in range(190):
            spend(1)
            if number >= 120:
                spend(10)
                if torch.autograd._profiler_enabled():
                    time.sleep(0.3)
            step()
    summary = summarize([recording.folder])
    first, further = summary.traces
    assert (first.trigger, further.trigger) == (None, "slowdown")
    assert (first.history.steps, len(first.history.step_us)) == (190, 190)
    assert first.headline.step_us == pytest.approx(1000, rel=0.01)
    assert further.headline.step_us == pytest.approx(11_000, rel=0.01)
    said = finding(first, "slowdown").message
    assert "From step 120 a step takes 11.0 times as long" in said
    named = int(re.search(r"test_loops.py:(\d+)", said)[1])
    assert linecache.getline(__file__, named).strip() == "time.sleep(0.3)"
    assert words(summary).count("slowdown: From") == 1
    assert "Also traced: loop at step" in words(summary)
    assert len(load_side(recording.folder).cases) == len(summary.scenarios[0].cases) == 1
    assert list(recording.report().history.step) == list(range(190))


def test_where_the_time_went(tmp_path, spend):
    model, step = trainer()

    def batches(count, ms):
        return DataLoader(range(count), collate_fn=lambda batch: spend(ms))

    with tracekit.recording(out=tmp_path) as recording:
        for _ in range(5):
            for _ in batches(30, 2):
                spend(8)
                step()
            with torch.no_grad():
                for _ in batches(4, 20):
                    model(X)
            spend(500)
    history = summarize([recording.folder]).traces[0].history
    steps = {k: [m.step for m in history.marks if m.kind == k] for k in ("epoch", "evaluation")}
    assert steps == {"epoch": [0, 30, 60, 90, 120], "evaluation": [30, 60, 90, 120, 150]}
    spent = history.spent
    measured = [spent.warmup_us, spent.steps_us, spent.evaluation_us, spent.stalls_us]
    assert measured == pytest.approx([30e3, 1470e3, 400e3, 2000e3], rel=0.001)
    assert history.data_us == pytest.approx([2000] * 150, rel=0.01)
    assert [
        (stall.period_steps, round(stall.lost_us, -2)) for stall in history.periodic_stalls
    ] == [(30, 500e3)]


def test_a_request_a_jump_in_memory_and_a_chosen_step(tmp_path, spend, monkeypatch):
    monkeypatch.setattr("tracekit.record.history.keeper.Chore.done", lambda self, began: None)
    monkeypatch.setattr("tracekit.record.live.schedule._SECONDS_BETWEEN_LOOKS", 0)
    step, profiled, kept = trainer()[1], [], []
    with tracekit.recording(out=tmp_path, from_step=30) as recording:
        for number in range(150):
            if number == 80:
                (recording.folder / "trace-request").touch()
            if number == 110:
                kept.append(torch.empty(128 * MIB))
            profiled += [number] * torch.autograd._profiler_enabled()
            spend(1)
            step()
    traces = summarize([recording.folder]).traces
    spans = [(trace.trigger, trace.loop.traced) for trace in traces]
    assert spans == [(None, (30, 32)), ("request", (83, 85)), ("memory", (121, 123))]
    assert profiled[0] == 28
    said = finding(traces[0], "memory-jump").message
    assert "From step 110" in said
    assert "512 MiB of it is in tensors outside the model" in said


def test_a_steady_leak_is_no_jump(tmp_path, spend, monkeypatch):
    monkeypatch.setattr("tracekit.record.history.keeper.Chore.done", lambda self, began: None)
    step, kept = trainer()[1], []
    with tracekit.recording(out=tmp_path) as recording:
        for number in range(160):
            if number >= 60:
                kept.append(torch.empty(4 * MIB, dtype=torch.uint8))
            step()
    first = summarize([recording.folder]).traces[0]
    assert "memory-jump" not in {found.id for found in first.findings}
    assert re.search(r"step (59|60) .* by [34]\.\d+ MiB", finding(first, "memory-growth").message)


def test_a_prefill_that_is_asked_for_stays_and_the_longest_cache_counts(tmp_path):
    model = Decoder(fixed=False)
    with torch.no_grad(), tracekit.recording(out=tmp_path, warmups=0) as recording:
        for prompt in (400, 10, 500):
            time.sleep(0.1)
            past = model(torch.ones(4, prompt, dtype=torch.long))
            for _ in range(15):
                past = model(torch.ones(4, 1, dtype=torch.long), past)
    (trace,) = summarize([recording.folder]).traces
    assert trace.loop.traced == (0, 2)
    assert trace.history.generation.cache_bytes == sum(part.nbytes for part in past)
    # A step ends as the model returns, when the old cache is still alive beside the new one.
    assert max(line.growth_bytes or 0 for line in trace.lines) == 2 * (2 * 4 * 64 * 4)


def test_the_shortcut_counts_skipped_updates_and_follows_a_new_optimizer(tmp_path):
    model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu")
    with tracekit.recording(out=tmp_path) as recording:
        for _ in range(2):
            optimizer = torch.optim.SGD(model.parameters())
            for number in range(60):
                optimizer.zero_grad()
                scaler.scale(model(X).sum() * (torch.inf if number in (50, 51) else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
    assert summarize([recording.folder]).traces[0].history.steps == 120


class Greedy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(256, 256, bias=False)

    def forward(self, x, extra):
        hidden = self.first(x)
        torch.empty(extra, dtype=torch.uint8)
        return hidden


@pytest.mark.parametrize(("failing", "caught"), [(0, False), (40, True), (40, False)])
def test_out_of_memory(tmp_path, failing, caught):
    model = Greedy()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    outcome = nullcontext() if caught else pytest.raises(RuntimeError, match="can't allocate")
    with outcome, tracekit.recording(out=tmp_path) as recording:
        for number in range(50):
            fails = number >= failing and number % 5 == 0
            with suppress(*[RuntimeError] * caught):
                model(torch.ones(8192 if fails else 8, 256), TOO_MUCH * fails).sum().backward()
            optimizer.step()
    summary = summarize([recording.folder])
    assert summary.traces[-1].trigger == "out-of-memory"
    failure = summary.traces[0].out_of_memory
    assert (failure.step, failure.requested_bytes) == (failing, TOO_MUCH)
    assert (failure.fatal, failure.failures, failure.phase) == (not caught, 1 + caught, "forward")
    assert "torch.empty(extra" in linecache.getline(__file__, failure.line.line)
    assert failure.by_module[failure.module] == 16 * MIB
    assert sum(failure.by_role.values()) == sum(failure.by_module.values()) == failure.held_bytes
    assert summary.traces[-1].memory["cpu"].out_of_memory[0].requested_bytes == TOO_MUCH
    assert ("8192×256, where 8×256 had fitted" in words(summary)) == (failing > 0)


def test_the_figures_in_cudas_message():
    error = torch.OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 512.00 MiB. GPU 1 has a total capacity of 79.15 GiB "
        "of which 3.50 MiB is free. Including non-PyTorch memory, this process has 79.00 GiB "
        "memory in use. Of the allocated memory 70.00 GiB is allocated by PyTorch, and 8.25 GiB is "
        "reserved by PyTorch but unallocated."
    )
    assert refusal_in(error) == ("cuda:1", 512 * MIB, 3.5 * MIB, 8448 * MIB, 70 * 1024 * MIB)


class Decoder(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.embedding = nn.Embedding(8, 64)
        if fixed:
            self.register_buffer("kv_cache", torch.zeros(2, 4, 100, 64))

    def forward(self, tokens, past=None):
        new = self.embedding(tokens)
        return [torch.cat([old, new], 1) for old in past] if past else [new, new.clone()]


@pytest.mark.parametrize(("cache", "prompts"), [("growing", 30), ("fixed", 3), (None, 3)])
def test_generation(tmp_path, spend, cache, prompts):
    model = Decoder(cache == "fixed")
    with torch.no_grad(), tracekit.recording(out=tmp_path) as recording:
        for _ in range(prompts):
            past = None
            for number in range(20):
                length = 16 if number == 0 else 1 if cache else 16 + number
                state = model(torch.ones(4, length, dtype=torch.long), past)
                past = state if cache == "growing" else None
                spend(5 if number else 50)
    summary = summarize([recording.folder])
    (trace,) = summary.traces
    made, a_token = trace.history.generation, 2 * 4 * 64 * 4
    assert (made.prompts, made.decode_steps) == (prompts, 19 * prompts)
    assert (made.batch, made.prompt_tokens, trace.history.stalls) == (4, 16, [])
    assert [made.first_token_us, made.token_us] == pytest.approx([50e3, 5e3], rel=0.01)
    expected = {"growing": (35 * a_token, a_token), "fixed": (100 * a_token, 0), None: (None, None)}
    assert (made.cache_bytes, made.cache_bytes_a_token) == expected[cache]
    assert ("kv_cache" in trace.peaks[0].by_role) == bool(cache)
    assert "5.00 ms a token" in words(summary)


def test_a_model_of_single_ids_does_not_generate(tmp_path):
    model = nn.Embedding(8, 4)
    with torch.no_grad(), tracekit.recording(out=tmp_path) as recording:
        for _ in range(20):
            model(torch.ones(4, 1, dtype=torch.long))
    assert summarize([recording.folder]).traces[0].history.generation is None


def test_a_notebook_is_shown_the_report(tmp_path, monkeypatch):
    shown, shell = [], types.SimpleNamespace(kernel=object())
    display = types.SimpleNamespace(display=shown.append)
    ipython = types.SimpleNamespace(get_ipython=lambda: shell, display=display)
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    step = trainer()[1]
    with tracekit.recording(out=tmp_path):
        for _ in range(8):
            step()
    assert "8 steps in" in shown[0]._repr_html_()

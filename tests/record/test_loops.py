"""Finding the steps of loops that know nothing of tracekit, through `tracekit.recording`."""

import gc
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

import tracekit
from tests.record import stored
from tracekit.record import internals, passes
from tracekit.record.cpu_blocks import CpuBlocks

X = torch.ones(2, 4)


@pytest.fixture
def record(tmp_path):
    def run(loop, /, **options):
        with tracekit.recording(out=tmp_path, **options) as recording:
            loop(recording)
        assert not torch.autograd._profiler_enabled()
        assert sys.getprofile() is None
        assert vars(nn.Module)["_compiled_call_impl"] is None
        assert "_compiled_call_impl" not in vars(nn.Linear)
        assert not _global_optimizer_post_hooks
        return recording.folder / "loop"

    return run


def trainer(calls=1):
    """Returns a model and its training step, in which `aten::addmm` runs `calls` times."""
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)

    def step():
        for _ in range(calls):
            nn.MSELoss()(model(X), X).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    return model, step


def repeat(count, *steps):
    return lambda recording: [step() is None for _ in range(count) for step in steps]


@pytest.mark.parametrize("calls", [1, 9])
def test_steps_are_optimizer_steps_with_or_without_accumulation(record, calls):
    folder = record(repeat(20, trainer(calls)[1]))
    assert stored.per_step(folder, "Optimizer.step") == [1] * 3
    assert stored.per_step(folder, "aten::addmm") == [calls] * 3
    assert stored.per_step(folder, "module: Linear") == [calls] * 3
    assert len(stored.spans(folder, "aten::addmm")) == 3 * calls
    assert not stored.spans(folder, "tracekit")
    case = stored.case(folder)
    assert case["model"]["forward_macs"] == calls * 2 * 4 * 4
    assert [len(case["timings"][0][key]) for key in ("step_us", "profiled_step_us")] == [10, 3]
    assert stored.warnings(folder) == []


def test_recording_leaves_the_result_as_it_would_have_been(record):
    weights = []
    for run in (record, lambda loop: loop(None)):
        torch.manual_seed(0)
        model, step = trainer()
        run(repeat(20, step))
        weights.append(model.weight)
    assert torch.equal(*weights)


def test_a_step_holds_a_round_of_two_optimizers(record):
    critic, generator = trainer()[1], trainer()[1]
    folder = record(repeat(8, critic, critic, generator))
    assert stored.per_step(folder, "Optimizer.step") == [3] * 3


def test_an_optimizer_that_steps_another_counts_once(record):
    class Wrapper(torch.optim.SGD):
        def step(self):
            inner()

    inner = trainer()[1]
    folder = record(repeat(8, Wrapper([torch.ones(1)]).step))
    assert stored.per_step(folder, "Optimizer.step#Wrapper") == [1] * 3


@pytest.mark.parametrize("optimizer_exists", [True, False])
def test_training_outranks_an_evaluation_before_it(record, optimizer_exists):
    def loop(recording):
        model, step = trainer() if optimizer_exists else (nn.Linear(4, 4), None)
        with torch.no_grad():
            repeat(30, lambda: model(X))(recording)
        repeat(8, step or trainer()[1])(recording)

    folder = record(loop)
    assert stored.per_step(folder, "Optimizer.step") == [1] * 3
    assert len(list(folder.parent.iterdir())) == 2


def test_without_an_optimizer_steps_are_rounds_of_model_calls(record):
    encoder, decoder = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 4)
    folder = record(repeat(20, torch.inference_mode()(lambda: nn.ReLU()(decoder(encoder(X))))))
    assert stored.per_step(folder, "aten::addmm") == [3] * 3
    assert stored.case(folder)["model"]["forward_macs"] == 3 * 2 * 4 * 4


def test_a_compiled_training_step_is_a_step(record):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())

    @torch.compile(backend="eager")
    def step():
        model(X).sum().backward()
        optimizer.step()

    folder = record(repeat(9, step))
    assert stored.per_step(folder, "aten::addmm") == [1] * 3
    assert len(stored.case(folder)["timings"][0]["step_us"]) == 2


def test_with_neither_the_whole_block_is_one_region(record):
    folder = record(repeat(7, lambda: X @ X.T))
    assert (len(stored.spans(folder, "aten::mm")), stored.spans(folder, "ProfilerStep")) == (7, [])


def test_the_user_can_end_steps(record):
    step = trainer()[1]
    folder = record(lambda recording: repeat(8, step, step, recording.step)(None), steps=2)
    assert stored.per_step(folder, "Optimizer.step") == [2, 2]


@pytest.mark.parametrize(("length", "kept"), [(1, 1), (3, 2), (5, 2)])
def test_a_short_loop_gives_the_steps_it_has_and_says_so(record, length, kept):
    step = trainer()[1]
    folder = record(lambda recording: (repeat(length, step)(recording), X.cos()))
    assert stored.per_step(folder, "aten::addmm") == [1] * kept
    assert not stored.spans(folder, "aten::cos")
    assert f"ended after {length} step" in stored.case(folder)["warnings"][0]


def test_the_users_own_annotation_of_a_step_stays_inside_it(record):
    folder = record(repeat(8, torch.profiler.record_function("mine")(trainer()[1])))
    assert stored.per_step(folder, "mine") == [1] * 3


def test_a_profiler_of_the_loops_own_still_works(record):
    step = trainer()[1]

    def loop(recording):
        repeat(5, step)(recording)
        with torch.profiler.profile() as profiler:
            step()
        assert "aten::addmm" in {event.name for event in profiler.events()}

    assert "a profiler of its own" in stored.warnings(record(loop))[-1]


def test_a_failure_to_store_does_not_stop_the_loop(record, tmp_path):
    step, finished = trainer()[1], []

    def loop(recording):
        (recording.folder / "run.json").unlink()
        recording.folder.rmdir()
        recording.folder.touch()
        finished.append(repeat(9, step)(recording))

    with pytest.warns(UserWarning, match="cannot be written"):
        record(loop)
    assert finished


def test_the_cpu_peak_counts_a_model_made_before_the_block(record):
    with torch.profiler.profile(profile_memory=True):
        stale = torch.ones(1 << 20)
    del stale  # Freed unobserved, so the allocator's total stays too high.
    model = nn.Linear(1024, 1024, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    steps = [optimizer.zero_grad, lambda: model(torch.ones(1024)).sum().backward(), optimizer.step]
    repeat(2, *steps)(None)
    gc.collect()
    others = sum(CpuBlocks().sizes.values()) - 12 * stored.MIB  # Of the tests before this one.
    assert stored.peak(record(repeat(6, *steps))) - others == pytest.approx(
        12 * stored.MIB, abs=20_000
    )


def loop_of(folder):
    loop = stored.case(folder)["loop"]
    return loop["kind"], loop["name"], loop["may_train"]


def test_steps_are_numbered_as_the_script_counts_them(record):
    step = trainer()[1]

    def loop(recording):
        for number in range(18):
            with torch.profiler.record_function(f"iteration {number}"):
                step()

    folder = record(loop)
    names = [[s["name"] for s in stored.spans(folder, p)] for p in ("ProfilerStep#", "iteration")]
    assert names == [[f"{p}{n}" for n in (3, 4, 5)] for p in ("ProfilerStep#", "iteration ")]
    assert stored.case(folder)["loop"]["timed"] == [7, 16]
    assert loop_of(folder) == ("optimizer", "SGD", False)


def test_a_step_that_the_scaler_skips_is_still_a_step(record):
    model = nn.Linear(4, 4)
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")

    def loop(recording):
        for number in range(8):
            optimizer.zero_grad()
            scaler.scale(model(X).sum() * (torch.inf if number in (0, 4) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()

    folder = record(loop)
    assert stored.per_step(folder, "aten::addmm") == [1, 1, 1]
    assert stored.per_step(folder, "Optimizer.step") == [1, 0, 1]


@pytest.mark.parametrize("swaps_groups", [True, False])
def test_several_calls_of_step_after_one_backward_pass_are_one_step(record, swaps_groups):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias]}])
    groups = optimizer.param_groups

    def step():  # As ZeRO does.
        model(X).sum().backward()
        for group in groups:
            optimizer.param_groups = [group] if swaps_groups else groups
            optimizer.step()

    folder = record(repeat(8, step))
    assert stored.per_step(folder, "aten::addmm") == [1] * 3
    assert stored.per_step(folder, "Optimizer.step") == [2] * 3
    assert stored.case(folder)["loop"]["traced"] == [3, 5]


def test_an_optimizer_stepped_on_one_gradient_again_and_again_has_a_step_each_time(record):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    folder = record(lambda _: (model(X).sum().backward(), repeat(20, optimizer.step)(None)))
    assert stored.per_step(folder, "Optimizer.step") == [1] * 3


def test_a_closure_belongs_to_its_optimizers_step(record):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=1e-3, max_iter=2, tolerance_change=0)

    def closure():
        optimizer.zero_grad()
        loss = model(X).square().sum()
        loss.backward()
        return loss

    folder = record(repeat(8, lambda: optimizer.step(closure)))
    assert stored.per_step(folder, "Optimizer.step") == [1] * 3
    assert stored.per_step(folder, "aten::addmm") == [2] * 3


def test_with_no_optimizer_backward_passes_end_steps(record):
    weight = torch.ones(4, requires_grad=True)

    def step():
        (slope,) = torch.autograd.grad((X @ weight).square().sum(), weight, create_graph=True)
        slope.sum().backward()

    folder = record(repeat(8, step))
    assert stored.per_step(folder, "aten::square") == [1] * 3
    assert loop_of(folder) == ("backward", None, False)


@pytest.mark.parametrize("evaluated_after", [0, 3, 9])
def test_an_evaluation_during_training_is_neither_traced_nor_timed(record, evaluated_after):
    model, step = trainer()

    def loop(recording):
        for number in range(25):
            step()
            if number == evaluated_after:
                with torch.no_grad():
                    repeat(40, lambda: model(X))(None)
                time.sleep(1)

    folder = record(loop)
    assert stored.per_step(folder, "aten::addmm") == [1] * 3
    times = stored.case(folder)["timings"][0]["step_us"]
    assert len(times) == 10
    assert max(times) < 1e6


def test_a_teacher_called_in_every_step_is_part_of_it(record):
    teacher, step = torch.no_grad()(nn.Linear(4, 4)), trainer()[1]
    folder = record(repeat(8, lambda: teacher(X), step))
    assert stored.per_step(folder, "aten::addmm") == [2] * 3


def test_the_loop_can_be_chosen(record):
    model, step = trainer()
    loop = repeat(1, lambda: repeat(8, torch.no_grad()(lambda: model(X)))(None), step)
    assert loop_of(record(loop)) == ("model", "Linear", True)
    assert loop_of(record(repeat(8, step), loop="inference")) == ("model", "Linear", False)
    whole = record(repeat(8, step), loop="none")
    assert len(stored.spans(whole, "Optimizer.step")) == 8
    assert not stored.spans(whole, "ProfilerStep")


@pytest.mark.parametrize("threads", ["one", "new for each call"])
def test_a_model_on_other_threads(record, threads):
    model = nn.Linear(4, 4)
    if threads != "one" and not internals.can_profile_all_threads():
        pytest.skip("this torch profiles one thread only")

    def loop(recording):
        for pool in [ThreadPoolExecutor(1) for _ in range(1 if threads == "one" else 20)]:
            with pool:
                for _ in range(20 if threads == "one" else 1):
                    pool.submit(model, X).result()

    folder = record(loop)
    assert stored.per_step(folder, "aten::addmm") == [1] * 3
    assert stored.case(folder)["counts_all_cpu_memory"] == (threads == "one")


def test_no_mark_enters_a_traced_graph(record):
    model, graphs = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), []

    def trace():
        exported = torch.export.export(model, (X,))
        return [
            str(g.graph)
            for g in (torch.jit.trace(model, X), torch.fx.symbolic_trace(model), exported)
        ]

    def loop(recording):
        repeat(4, lambda: model(X))(None)
        graphs.extend(trace())
        repeat(4, lambda: model(X))(None)

    record(loop)
    assert not [graph for graph in graphs if "profiler" in graph or "record_function" in graph]
    assert graphs[1:] == trace()[1:]


def test_with_no_warm_up_the_first_step_is_traced(record):
    folder = record(repeat(8, trainer()[1]), warmups=0)
    assert stored.case(folder)["loop"]["traced"] == [0, 2]
    assert stored.per_step(folder, "module: Linear") == [1] * 3


def test_steps_that_the_profiler_found_slow_are_traced_again(record):
    step = trainer()[1]

    def loop(recording):
        for number in range(40):
            time.sleep(0.3 * (number in (3, 4, 5)))
            step()

    case = stored.case(record(loop))
    assert case["loop"]["traced"][0] > 16
    assert max(case["timings"][0]["profiled_step_us"]) < 300_000


@pytest.mark.parametrize("warmups", [1, 3])
def test_the_cpu_peak_counts_all_that_is_older_than_the_profiler(record, warmups):
    model = nn.Linear(1024, 1024, bias=False)  # 4 MiB
    leaf = torch.ones(1 << 18, requires_grad=True)  # 1 MiB
    graph = leaf.exp().sum()  # 1 MiB that only autograd holds
    outside = torch.from_numpy(np.ones((1 << 20) + 1, np.float32)[1:])
    older = [torch.ones(1 << 19)]  # 2 MiB, until the second traced step
    gc.collect()
    others = sum(CpuBlocks().sizes.values()) - 8 * stored.MIB

    def loop(recording):
        for number in range(8):
            if number == warmups + 1:
                older.clear()
            with torch.no_grad():
                model(torch.ones(1024))
            torch.ones((number == warmups + 2) * 3 << 18)  # 3 MiB
            recording.step()

    folder = record(loop, warmups=warmups)
    assert stored.case(folder)["held_bytes"] - others == pytest.approx(8 * stored.MIB, abs=20_000)
    assert stored.peak(folder) - others == pytest.approx(9 * stored.MIB, abs=20_000)
    del graph, outside


@pytest.mark.parametrize(("others_us", "share"), [(0, 0), (10**9, 1)])
def test_waits_behind_a_loaders_own_workers_are_part_of_the_step(
    record, monkeypatch, others_us, share
):
    waited, others = itertools.count(0, 10**12), itertools.count(0, others_us)
    monkeypatch.setattr(passes, "waits_for_a_core_ns", lambda: {"1": next(waited)})
    monkeypatch.setattr(passes, "others_cpu_us", lambda: next(others))
    step, loader = trainer()[1], torch.utils.data.DataLoader(range(24), num_workers=1)
    folder = record(lambda recording: [step() for _ in loader])
    assert stored.case(folder)["timings"][0]["starved_share"] == share

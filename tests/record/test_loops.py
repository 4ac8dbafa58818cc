"""Finding the steps of loops that know nothing of tracekit, through `tracekit.recording`."""

import sys

import pytest
import torch
from torch import nn

import tracekit
from tests.record import stored

X = torch.ones(2, 4)


@pytest.fixture
def record(tmp_path):
    def run(loop, **options):
        with tracekit.recording(out=tmp_path, **options) as recording:
            loop(recording)
        assert not torch.autograd._profiler_enabled()
        assert sys.getprofile() is None
        assert torch._C._len_torch_dispatch_stack() == 0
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
    assert case["warnings"] == []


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

    assert "a profiler of its own" in stored.case(record(loop))["warnings"][-1]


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
    assert stored.peak(record(repeat(6, *steps))) == pytest.approx(12 * stored.MIB, abs=20_000)

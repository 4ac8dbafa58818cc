"""What watching a whole run costs a step, and how large the history of a long run gets.

    python benchmarks/watching.py [LOOP ...]

Steps of about 2 ms run in turns, with the watch switched on and off in between, so that both meet
the same machine. The cost is the difference in this thread's CPU time. A step with real work leaves
the processor's caches cold, which makes the same Python several times dearer than it is in a tight
loop.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import tracekit
from tracekit.record.history.clock import StepClock
from tracekit.record.history.gauges import memory_gauge
from tracekit.record.history.keeper import History, HistoryFile
from tracekit.record.live.recording import LiveRecording

# Long enough to hold what is done only every tenth of a second.
STEPS_A_TURN = 100
WIDTH = 440
Step = Callable[[], None]


class Layers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x).relu())


def batches_of(size: int) -> Iterator[torch.Tensor]:
    return iter(DataLoader([torch.ones(size, WIDTH)], None, sampler=itertools.repeat(0)))


def training(model: Callable, *parts: nn.Module, scaled: bool = False) -> Step:
    """Each of `parts` has an optimizer of its own."""
    optimizers = [torch.optim.SGD(part.parameters(), lr=0) for part in parts or [model]]
    batches, scaler = batches_of(64), torch.amp.GradScaler("cpu", enabled=scaled)

    def step() -> None:
        scaler.scale(model(next(batches)).mean()).backward()
        for optimizer in optimizers:
            scaler.step(optimizer) if scaled else optimizer.step()
            optimizer.zero_grad()
        scaler.update()

    return step


def inference() -> Step:
    model, batches = Layers(), batches_of(200)
    return torch.no_grad()(lambda: model(next(batches)))


def generation() -> Step:
    model = nn.Sequential(nn.Embedding(8, WIDTH), Layers())
    prompt, token = torch.ones(200, 2, dtype=torch.long), torch.ones(200, 1, dtype=torch.long)
    inputs = itertools.cycle([prompt] + [token] * (STEPS_A_TURN - 1))
    return torch.no_grad()(lambda: model(next(inputs)))


def compiled_function() -> Step:
    model = Layers()
    return training(torch.compile(lambda x: model(x), backend="aot_eager"), model)


LOOPS: dict[str, Callable[[], Step]] = {
    "training": lambda: training(Layers()),
    "scaler": lambda: training(Layers(), scaled=True),
    "two-optimizers": lambda: training(model := Layers(), model.first, model.second),
    "compiled-model": lambda: training(torch.compile(Layers(), backend="aot_eager")),
    "compiled-function": compiled_function,
    "inference": inference,
    "generation": generation,
}


def turn_us(step: Step) -> float:
    began = time.thread_time_ns()
    for _ in range(STEPS_A_TURN):
        step()
    return (time.thread_time_ns() - began) / 1000 / STEPS_A_TURN


def cost_of_watching(step: Step, turns: int, out: str) -> tuple[float, float, float]:
    """A plain step, what the watch adds to it with its writes, and the standard error of that."""
    with tracekit.recording(out=out):
        for _ in range(10):  # The passes end within these, and the run is no longer young.
            turn_us(step)
        (live,), pairs = LiveRecording.running, []
        for _ in range(turns):
            with live._clock.paused():  # Or else the history would see a stall.
                live._watch.switch(False)
                plain = turn_us(step)
                live._watch.switch(True)
            pairs.append((plain, turn_us(step) - plain))
    plain, added = zip(*pairs, strict=True)
    lower, median, upper = statistics.quantiles(added)
    # Of a median, from the quartiles of a normal distribution.
    return statistics.median(plain), median, 0.93 * (upper - lower) / turns**0.5


def size_after(steps: int, out: str) -> int:
    """With an epoch every 1,000 steps and a stall every 100."""
    file = HistoryFile(Path(out), "train.py", "train", 0)
    clock, gauge = StepClock(lambda activity, error: None), memory_gauge(torch.device("cpu"))
    history = History(file, clock, gauge, True, 3, lambda trigger: None)
    for step in range(steps):
        us = 2000.123 + step % 7 + (50_000 if step % 100 == 99 else 0)
        history.add((us, 100.123, 0, step % 1000 == 0), 0, False)
    history.finish()
    return file.path.stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", metavar="LOOP", help=", ".join(LOOPS))
    parser.add_argument("--turns", type=int, default=60)
    parser.add_argument("--steps", type=int, default=10_000_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as out:
        for name in arguments.loops or LOOPS:
            plain, added, error = cost_of_watching(LOOPS[name](), arguments.turns, out)
            more = f"{added:5.1f} ± {error:.1f} µs more ({added / plain:.2%})"
            print(f"{name:18} {plain:5.0f} µs a step, {more}", flush=True)
        if not arguments.loops:
            size = size_after(arguments.steps, out)
            print(f"the history of {arguments.steps:,} steps takes {size / 1024:.0f} KiB")


if __name__ == "__main__":
    main()

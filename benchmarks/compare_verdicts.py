"""How often `tracekit compare` is right, on real runs with its default settings.

    python benchmarks/compare_verdicts.py [--device cuda] [--log FILE] [--seconds N] [--stored]
        [--unmodified] [--all-threads] [--beside CHECKOUT]

Compares a training step with itself 20 times, and 20 times with a copy that also calls an
operator sized to cost 10% of the step. With --log, a later run takes up where this one stopped.

With --stored, each side is a default recording of its own, in one process, and the operator costs
as much as the step. With --unmodified, the step is in a plain loop instead of a scenario. With
--all-threads, torch takes its default number of threads instead of one. With --beside, each
comparison is also made by the tracekit in that folder, to set their durations side by side.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

REPEATS = 20
SLOWDOWN = 0.10
SLOWDOWN_OF_STORED = 1.0
PLANTED = "aten::lgamma"
SCRIPT = """
import torch
from torch import nn
from tracekit import scenario

@scenario()
def mlp(device):
    width, batch = (4096, 1024) if device.type == "cuda" else (256, 128)
    layers = [nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.GELU()]
    model = nn.Sequential(*layers, nn.Linear(width, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    x, y = torch.randn(batch, width, device=device), torch.randint(10, (batch,), device=device)
    extra = torch.rand({elements}, device=device) + 3
    result = torch.empty_like(extra)

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if len(extra):
            torch.lgamma(extra, out=result)

    yield step
"""
LOOP = """
step = next(mlp(torch.device("{device}")))
while True:
    step()
"""


def write_script(path: Path, elements: int, loop_on: str | None = None) -> Path:
    """With `loop_on`, a device, it is a script that knows nothing of tracekit."""
    text = SCRIPT.format(elements=elements)
    if loop_on:
        text = text.replace("from tracekit import scenario", "").replace("@scenario()", "")
        text += LOOP.format(device=loop_on)
    path.write_text(text)
    return path


def calibrate(folder: Path, device: str, slowdown: float) -> dict:
    """Size the planted operator by its quickest call and the quickest step, in this process."""
    import torch

    def seconds(call) -> float:
        began = time.perf_counter()
        call()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    script = write_script(folder / "calibration.py", 0)
    step = next(runpy.run_path(str(script))["mlp"](torch.device(device)))
    elements = 50_000_000 if device == "cuda" else 50_000
    for _ in range(3):  # Its cost an element depends on its size, as threads take part or not.
        trial = torch.rand(elements, device=device) + 3
        calls = step, partial(torch.lgamma, trial, out=torch.empty_like(trial))
        rounds, deadline = [], time.monotonic() + 1.5
        while time.monotonic() < deadline:
            rounds.append([seconds(call) for call in calls])
        whole, operator = map(min, zip(*rounds, strict=True))
        elements = round(elements * slowdown * whole / operator)
    return {"kind": "calibration", "elements": elements}


def tracekit(*words: object, checkout: Path | None = None) -> str:
    command = [sys.executable, "-m", "tracekit", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=checkout)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def recorded(script: Path, device: str) -> str:
    folder = tempfile.mkdtemp(dir=script.parent)
    tracekit("record", script, "--device", device, "--out", folder)
    return folder


def compare(scripts: list[Path], device: str, stored: bool, checkout: Path | None = None) -> dict:
    began = time.monotonic()
    sides = [recorded(s, device) for s in scripts] if stored else [*scripts, "--device", device]
    (case,) = json.loads(tracekit("compare", *sides, "--format", "json", checkout=checkout))[
        "cases"
    ]
    return {
        **{name: case[name] for name in ("verdict", "ratio", "interval")},
        "first": case["operators"][0]["name"],
        "processes": len(case["after"]["process_us"]),
        "step_us": round(case["before"]["step_us"]),
        "seconds": round(time.monotonic() - began, 1),
        "load": round(os.getloadavg()[0], 1),
    }


def report(results: list[dict]) -> None:
    same, planted = ([r for r in results if r["kind"] == kind] for kind in ("itself", "planted"))
    alarms = sum(r["verdict"] in ("slower", "faster") for r in same)
    caught = [r for r in planted if r["verdict"] == "slower"]
    first = sum(r["first"] == PLANTED for r in caught)
    print(f"with itself: {alarms} false alarms in {len(same)}")
    print(f"planted: {len(caught)} of {len(planted)} caught, {first} with {PLANTED} ranked first")
    for name, group in (("with itself", same), ("planted", planted)):
        for figure in ("ratio", "seconds", "load") if group else ():
            print(f"{name}, median {figure}: {statistics.median(r[figure] for r in group):.3f}")
        if beside := [r["beside"]["seconds"] for r in group if "beside" in r]:
            print(f"{name}, median seconds of the other tracekit: {statistics.median(beside)}")
        for figure in ("verdict", "processes"):
            print(f"{name}, {figure}: {dict(Counter(r[figure] for r in group))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--log", type=Path, help="keep the results here, and resume from them")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start none after this")
    sides = parser.add_mutually_exclusive_group()
    sides.add_argument("--stored", action="store_true", help="compare default recordings")
    sides.add_argument("--unmodified", action="store_true", help="compare plain loops")
    parser.add_argument("--all-threads", action="store_true", help="do not keep to one thread")
    parser.add_argument("--beside", type=Path, help="a checkout of another tracekit to time")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    if arguments.all_threads:
        del os.environ["OMP_NUM_THREADS"]
    loop_on = arguments.device if arguments.unmodified else None
    deadline = time.monotonic() + arguments.seconds
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        log = arguments.log or folder / "log.jsonl"
        results = [*map(json.loads, log.read_text().splitlines())] if log.exists() else []

        def add(result: dict) -> None:
            results.append(result)
            log.write_text("".join(json.dumps(r) + "\n" for r in results))
            print(json.dumps(result), file=sys.stderr)

        if not results:
            slowdown = SLOWDOWN_OF_STORED if arguments.stored else SLOWDOWN
            add(calibrate(folder, arguments.device, slowdown))
        plain = write_script(folder / "plain.py", 0, loop_on)
        planted = write_script(folder / "planted.py", results[0]["elements"], loop_on)
        turns = [("itself", plain), ("planted", planted)] * REPEATS
        for kind, after in turns[len(results) - 1 :]:
            if time.monotonic() < deadline:
                run = partial(compare, [plain, after], arguments.device, arguments.stored)
                result = {"kind": kind, **run()}
                add(result | {"beside": run(arguments.beside)} if arguments.beside else result)
    report(results)


if __name__ == "__main__":
    main()

"""What `tune` gains on six ordinary scripts, and whether the pasted lines give what it reported.

    python benchmarks/tuning.py [NAME ...] [--budget SECONDS] [--skip REMEDY] [--again N]
    python benchmarks/tuning.py [NAME ...] --planted

The pasted script is timed by a clock of its own, which shares nothing with tracekit. `--again`
tunes that script N more times, in which no remedy should be found. mlp.py and rerank.py were
written after the search was. rerank.py downloads a model of 90 MB. `--planted` tries two
remedies that alter the results, in place of the real ones.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tracekit
from tracekit.remedies.unit import Proposal, remedy, require

SCRIPTS = {
    path.stem: path
    for path in sorted(Path(__file__).resolve().with_name("tuning_scripts").glob("*.py"))
}
# Runs a script under plain Python, and prints its mean step once it has warmed up.
CLOCK = """
import os, runpy, sys, time
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

script, seconds, marks = sys.argv.pop(1), float(sys.argv.pop(1)), []
WARMUPS = 30

def mark(*_):
    marks.append(time.perf_counter())
    timed = len(marks) - WARMUPS
    is_last = timed > 10 and marks[-1] - marks[WARMUPS - 1] > seconds
    if torch.cuda.is_initialized() and (is_last or not timed):
        torch.cuda.synchronize()
        marks[-1] = time.perf_counter()
    if is_last:
        os.write(1, f"\\nstep {(marks[-1] - marks[WARMUPS - 1]) / timed}\\n".encode())
        os.killpg(0, 9)

if "rerank" in script:  # It has no optimizer, and makes one list a step.
    to_list = torch.Tensor.tolist
    def tolist(tensor):
        if sys._getframe(1).f_code.co_filename == script:
            mark()
        return to_list(tensor)
    torch.Tensor.tolist = tolist
else:
    register_optimizer_step_post_hook(mark)
runpy.run_path(script, run_name="__main__")
"""


def rounded_weights(script):
    rounding = "[weight.data.copy_(weight.bfloat16()) for weight in {0}.parameters()]"
    yield Proposal(script.on_models(lambda model: rounding))


def doubled_rate(script):
    require(script.survey.trains, "the loop does not train")
    yield Proposal(
        script.before_loop(
            "from torch.optim.optimizer import register_optimizer_step_pre_hook",
            "def double(optimizer, *_):",
            "    for group in optimizer.param_groups:",
            '        group["lr"] = 2 * group.setdefault("first", group["lr"])',
            "register_optimizer_step_pre_hook(double)",
        )
    )


def try_planted(names, budget):
    """The second claims to draw other random numbers, and so gets the most lenient test."""
    planted = [
        remedy("rounded-weights", "")(rounded_weights).id,
        remedy("doubled-rate", "", redraws=True)(doubled_rate).id,
    ]
    for name in names:
        for tried in tracekit.tune(SCRIPTS[name], only=planted, budget=budget).remedies:
            print(f"{name}, {tried.id}: {tried.outcome} ({tried.reason})", flush=True)


def step_seconds(script, seconds):
    command = [sys.executable, "-c", CLOCK, script, str(seconds)]
    ran = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    if "\nstep " not in ran.stdout:
        sys.exit(f"{script} ended too soon:\n{ran.stderr}")
    return float(ran.stdout.rpartition("\nstep ")[2].split()[0])


def measure(name, arguments):
    """The reported speed-up, the pasted one, the seconds that tuning took, and how many further
    runs found no remedy."""
    script, original = f"{name}.py", f"{name}_original.py"
    for copy in (script, original):
        shutil.copy(SCRIPTS[name], copy)
    choices = {"budget": arguments.budget, "skip": arguments.skip}
    began = time.monotonic()

    def tell(text):
        print(f"{time.monotonic() - began:5.1f} s  {text}", file=sys.stderr)

    found = tracekit.tune(script, **choices, progress=tell)
    print(f"\n{script}\n{found!r}\n", flush=True)
    further = found.lower_precision
    reported = 1 / found.ratio / (further.ratio if further else 1)
    pasted = None
    if patch := (further or found).patch:
        subprocess.run(["git", "apply"], input=patch.encode(), check=True)
        ratios, order = [], [original, script]
        for _ in range(arguments.pairs):
            steps = {one: step_seconds(one, arguments.seconds) for one in order}
            tell(f"pasted: {steps[original] * 1e3:.1f} ms → {steps[script] * 1e3:.1f} ms")
            ratios.append(steps[original] / steps[script])
            order.reverse()
        pasted = statistics.median(ratios) if ratios else None
    again = [tracekit.tune(script, **choices) for _ in range(arguments.again)]
    unchanged = sum(not (run.patch or run.lower_precision) for run in again)
    return reported, pasted, found.seconds, unchanged


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SCRIPTS))
    parser.add_argument("--budget", type=float, default=600, help="seconds for each script")
    parser.add_argument("--skip", action="append", default=[], metavar="REMEDY")
    parser.add_argument("--pairs", type=int, default=3, help="runs of the pasted script")
    parser.add_argument("--seconds", type=float, default=3, help="how long each of those is timed")
    parser.add_argument("--again", type=int, default=0)
    parser.add_argument("--planted", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(SCRIPTS):
        parser.error(f"there is no script {min(unknown)}")
    if arguments.planted:
        try_planted(arguments.names or SCRIPTS, arguments.budget)
        return
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        results = {name: measure(name, arguments) for name in arguments.names or SCRIPTS}
    print("| script | reported | pasted | apart | tuned in | no further remedy |")
    print("| --- |" + " --: |" * 5)
    for name, (reported, pasted, seconds, unchanged) in results.items():
        check = f"{pasted:.2f}× | {pasted / reported - 1:+.0%}" if pasted else "- | -"
        again = f"{unchanged} of {arguments.again}" if arguments.again else "-"
        print(f"| {name} | {reported:.2f}× | {check} | {seconds:.0f} s | {again} |")
    print(f"\nGeometric mean: {statistics.geometric_mean(r[0] for r in results.values()):.2f}×")


if __name__ == "__main__":
    main()

"""What the critical path adds to `summarize`, and how long a prediction takes, whole process.

    python benchmarks/prediction_speed.py TRACES SCRATCH [--repeats 7]

TRACES holds the real traces, and SCRATCH needs 2.5 GB. Run it on a quiet machine.
"""

import argparse
import compileall
from pathlib import Path
from statistics import median

from inputs import Inputs
from processes import wall_time
from summarize import CHECKOUT, python

# The findings go too, as they would build the graph that the path otherwise pays for.
WITHOUT_PATH = """
from tracekit.cli import main, summarize
prepare = summarize._tune_process
def prepare_without_path():
    prepare()
    from tracekit.summary import trace
    trace.critical_path, trace.findings = lambda *_: None, lambda _: []
summarize._tune_process = prepare_without_path
main()
"""


def compare(path: Path, repeats: int) -> None:
    change = "--scale", "gemm|mm=0.5", "--change", "no-sync"
    commands = [
        python("-c", WITHOUT_PATH, "summarize", path),
        python("-m", "tracekit", "summarize", path),
        python("-m", "tracekit", "predict", path, *change),
    ]
    rounds = [[wall_time(command) for command in commands] for _ in range(repeats)]
    without, whole, predict = map(median, zip(*rounds, strict=True))
    cells = f"{without:.2f} s", f"{whole:.2f} s", f"{whole / without - 1:+.0%}", f"{predict:.2f} s"
    print(f"| {path.name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--repeats", type=int, default=7, help="of which the 2 GB trace gets half")
    given = parser.parse_args()
    inputs = Inputs(given.traces.resolve(), given.scratch.resolve())
    compileall.compile_dir(CHECKOUT / "tracekit", quiet=1)
    print("| Trace | Without | With the path and findings | Added | Prediction |")
    print("| --- | --: | --: | --: | --: |")
    for path in (inputs.gpu(), inputs.cpu(), inputs.stacks()):
        compare(path, given.repeats)
    compare(inputs.gpu(2000), max(given.repeats // 2, 1))


if __name__ == "__main__":
    main()

"""The fixed cost of a recorded case, beside the time of `import torch`.

    python benchmarks/record_cost.py

Records 1 and then 21 cases of a training step that does next to nothing, with one sample each.
The difference is what twenty cases cost: process, warm-up, calibration, trace, count and storing.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = 3
EXTRA_CASES = 20
SCRIPT = f"""
import torch
from tracekit import scenario

@scenario(copy=list(range({EXTRA_CASES + 1})))
def tiny(device, copy):
    model = torch.nn.Linear(2, 2).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.ones(2, device=device)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    yield step
"""


def seconds(*arguments: str) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "tiny.py")
        script.write_text(SCRIPT)
        record = ["-m", "tracekit", "record", str(script), "--out", folder, "--samples", "1"]
        importing = seconds("-c", "import torch")
        one, many = seconds(*record, "--set", "copy=0"), seconds(*record)
    each = (many - one) / EXTRA_CASES
    print(f"import torch        {importing:6.2f} s")
    print(f"a run of one case   {one:6.2f} s")
    print(f"each further case   {each:6.2f} s, {each / importing:.0%} of import torch")


if __name__ == "__main__":
    main()

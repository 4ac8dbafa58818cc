"""How close do predictions come to recordings of the real change?

    python benchmarks/prediction_accuracy.py [--rounds 3] [--keep FOLDER] [NAME ...]

Each workload is recorded as it is and with a change. The step that is predicted from the first
recording is set against the unprofiled step of the second. Two processes that run the same code
differ by a few percent, so all is done several times over. Run it on a quiet machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import tracekit

WORKLOADS = Path(__file__).with_name("prediction_workloads.py")
CHANGES = {
    "preloaded_data": {"changes": "no-data-loading"},
    "loader_workers": {"changes": "no-data-loading"},
    "waiting_for_workers": {"scale": {"^model$": 0.5}},
    "no_checkpointing": {"changes": "no-checkpointing"},
    "half_the_layers": {"scale": {"^layers$": 0.5}},
    "no_metric": {"scale": {"svdvals": 0}},
    "no_logging": {"scale": {"^logging$": 0}},
    "fused_optimizer": {"changes": "fused-optimizer"},
    "fused_attention": {"changes": "fused-attention"},
    "ranks_no_straggler": {"changes": "no-straggler"},
    "ranks_one_slower": {"scale": {"^extra$": 4}, "ranks": [0]},
    "ranks_no_all_reduce": {"changes": "free-communication"},
    "attention_in_training": {"changes": "fused-attention"},
    "quicker_worker": {"scale": {"DataLoader": 0.25}},
    "ranks_half_the_bytes": {"scale": {"^gloo": 0.5}},
    "no_averaging": {"scale": {"^averaging$": 0}},
    "half_the_images": {"scale": {"^model$": 0.5}},
    "ranks_no_logging": {"scale": {"^logging$": 0}},
}


class Steps(NamedTuple):
    before: float
    predicted: float
    measured: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def record(names: list[str], folder: Path, *, as_ranks: bool) -> None:
    """A workload's two recordings follow each other, so the machine has little time to drift."""
    ranks = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *(ranks if as_ranks else []), "-m", "tracekit"]
    command += ["record", str(WORKLOADS), *(f"--scenario={name}" for name in names)]
    command += ["--steps", "10", "--samples", "20", "--out", str(folder)]
    done = subprocess.run(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)


def recording(name: str, folder: Path, *, changed: bool) -> Path | None:
    return max(folder.glob(f"*/*/{name}-changed={changed}"), default=None)


def unprofiled_step(folder: Path) -> float:
    return mean(trace["headline"]["step_us"] for trace in tracekit.load(folder).to_dict()["traces"])


def measure(names: list[str], folder: Path) -> dict[str, Steps]:
    """One round. Recordings that are already there are used."""
    missing = [name for name in names if not recording(name, folder, changed=True)]
    for as_ranks in (False, True):
        if own := [name for name in missing if name.startswith("ranks_") == as_ranks]:
            record(own, folder, as_ranks=as_ranks)
    found = {}
    for name in names:
        before, after = (recording(name, folder, changed=changed) for changed in (False, True))
        predicted = tracekit.predict(before, **CHANGES[name]).after_step_us
        found[name] = Steps(unprofiled_step(before), predicted, unprofiled_step(after))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CHANGES), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3, help="figures are medians over these")
    parser.add_argument("--keep", type=Path, help="keep the recordings in this folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        rounds = [measure(options.names, folder / str(n)) for n in range(options.rounds)]
    print("| Change | Before, ms | Predicted | Measured | Error | In single rounds |")
    print("| --- | --: | --: | --: | --: | --: |")
    errors, singles = [], []
    for name in options.names:
        own = [one[name] for one in rounds]
        usual = Steps(*map(median, zip(*own, strict=True)))
        errors.append(abs(usual.error))
        singles += [abs(one.error) for one in own]
        low, high = min(one.error for one in own), max(one.error for one in own)
        cells = [name.replace("_", " "), *(f"{us / 1000:.1f}" for us in usual)]
        print(f"| {' | '.join(cells)} | {usual.error:+.1%} | {low:+.0%} to {high:+.0%} |")
    print(
        f"\nOver {len(errors)} changes: mean error {mean(errors):.1%}, median {median(errors):.1%}"
    )
    print(f"Mean error in a single round: {mean(singles):.1%}")


if __name__ == "__main__":
    main()

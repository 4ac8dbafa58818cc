"""Whole runs, on scripts whose faults are far larger than any noise."""

import json
import math
import time
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
from click.testing import CliRunner

import tracekit
from tracekit.cli import main
from tracekit.experiment.tuning import bench, trials
from tracekit.experiment.tuning.project import Project
from tracekit.record.options import Options
from tracekit.record.source import Program
from tracekit.record.trial.messages import Trial
from tracekit.remedies import REMEDIES
from tracekit.remedies.source import NotApplicable
from tracekit.remedies.unit import Proposal, Remedy
from tracekit.report import tuning as report

DATA = """\
import time
import torch
from torch.utils.data import DataLoader


class Noisy(torch.utils.data.Dataset):
    served = 0

    def __init__(self, counts):
        self.counts = counts

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if not (self.counts or torch.utils.data.get_worker_info()):
            time.sleep(0.05)
        self.served += self.counts
        return torch.randn(64) + self.served


def batches(counts):
    return DataLoader(Noisy(counts), batch_size=2, shuffle=True)
"""
TRAIN = """\
import sys
import time
import torch
from data import batches

model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout(0.1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in batches(counts="counts" in sys.argv):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    torch.save(model.state_dict(), "best.pt")
"""
SCENARIO = """\
import torch
from tracekit import scenario


@scenario(batch=8)
def infer(batch, device):
    model, x = torch.nn.Linear(256, 4096, bias=False).to(device), torch.ones(batch, 256).to(device)

    def step():
        with torch.no_grad():
            model(x)

    yield step
"""
PLANTED = {
    "doubles-the-rate": "optimizer.param_groups[0]['lr'] *= 2",
    "crashes": "import os; os.abort()",
    "raises": "model.missing",
    "hangs": "time.sleep(1000)",
    "takes-all-memory": "torch.empty(1 << 50)",
}


@pytest.fixture(scope="module")
def folder(project_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bench, "_TIMED_SECONDS", (0.05, 0.05))
        patch.setattr(bench, "_HUNG_SECONDS", 600)
        for name, text in {"data.py": DATA, "train.py": TRAIN, "best.pt": "the best"}.items():
            Path(name).write_text(text)
        yield project_folder


def plant(monkeypatch, name, statement):
    def propose(script):
        return [Proposal(script.before_loop(statement))]

    monkeypatch.setitem(REMEDIES, name, Remedy(id=name, advice="", propose=propose, redraws=True))


def test_a_slow_loader_is_mended_and_no_file_changes(folder):
    before = {path: path.read_bytes() for path in folder.glob("*.p[ty]")}
    seen = []

    def interrupt_the_second_try(message):
        seen.append(message)
        if sum(one.startswith("loader-workers: trying") for one in seen) == 2:
            raise KeyboardInterrupt

    found = tracekit.tune("train.py", device="cpu", progress=interrupt_the_second_try)
    assert {path: path.read_bytes() for path in folder.glob("*.p[ty]")} == before
    workers, *others = found.to_dict()["remedies"]
    assert (workers["id"], workers["outcome"]) == ("loader-workers", "kept")
    assert workers["predicted_ratio"] < 0.7 and found.ratio < 0.9
    (edit,) = workers["edits"]
    assert (edit["file"], edit["line"], edit["code"]) == ("data.py", 23, workers["change"])
    assert workers["change"].startswith(
        "    return DataLoader(Noisy(counts), batch_size=2, shuffle"
    )
    # Augmentation and dropout draw the same numbers, with workers or without.
    assert {one["quantity"]: one["found"] for one in workers["differences"]}["updates"] == 0
    assert found.stopped == "interrupted" and not found.confirmed
    assert {(one["outcome"], one["reason"]) for one in others} == {("not tried", "interrupted")}
    assert f"data.py:23, replace with:\n{workers['change']}\n" in repr(found)
    assert f"```python\n{workers['change']}\n```" in report.as_markdown(found)


def test_bad_remedies_fail_alone(folder, monkeypatch):
    for name, statement in PLANTED.items():
        plant(monkeypatch, name, statement)

    def be_impatient_with_one(message):
        hangs = message == "hangs: trying"
        monkeypatch.setattr(bench, "_HUNG_SECONDS", 1 if hangs else 600)
        monkeypatch.setattr(bench, "_HUNG_FACTOR", 0)

    found = tracekit.tune(
        module="train",
        arguments=["counts"],
        only=["loader-workers", *PLANTED],
        progress=be_impatient_with_one,
        device="cpu",
    )
    told = {one.id: f"{one.outcome}: {one.reason}" for one in found.remedies}
    assert told["loader-workers"].startswith("changes results: the batches differ by")
    assert told["doubles-the-rate"].startswith("changes results")
    assert told["crashes"].startswith("failed") and "signal 6" in told["crashes"]
    assert told["raises"].startswith("failed: train.py:8, AttributeError")
    assert told["hangs"] == "failed: had not finished after 1 s"
    assert told["takes-all-memory"] == "failed: train.py:8, ran out of memory"
    assert (found.ratio, found.patch, found.stopped) == (1, "", None)


def test_the_batch_that_fits_a_scenario(folder):
    Path("infer.py").write_text(SCENARIO)
    words = "tune infer.py --fit 64MiB --only tf32 --device cpu --format json -o found.json"
    result = CliRunner().invoke(main, words.split())
    assert result.exit_code == 0, result.output
    found = json.loads(Path("found.json").read_text())
    weights, sample = 256 * 4096 * 4, (256 + 4096) * 4
    assert found["peak_bytes_before"] == pytest.approx(weights + 8 * sample, rel=0.01)
    fit = found["fit"]
    assert fit["batch_size"] == pytest.approx(((64 << 20) - weights) // sample, rel=0.02)
    assert fit["change"] == f"--set batch={fit['batch_size']}"
    assert all(one["samples_per_second"] > 0 for one in fit["sizes"] if one["fits"])
    assert found["remedies"] == [] and "tf32" in found["not_applicable"]


def test_a_fixed_shape_is_no_lack_of_memory(folder):
    Path("fixed.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(2, 2)\n"
        "for x in torch.utils.data.DataLoader(torch.ones(4000, 2), 4):\n"
        "    model(x.view(4, 2))\n"
    )
    words = "tune fixed.py --fit 1GiB --only tf32 --device cpu -o faster.patch"
    result = CliRunner().invoke(main, words.split())
    printed = " ".join(result.stdout.split())
    assert "is unknown: the script fails with a batch of 32: fixed.py:4, RuntimeError" in printed
    assert "replace with" not in printed
    assert result.stderr.endswith("Wrote faster.patch, which is empty: no remedy was kept.\n")


def test_the_compilers_own_backward_passes_are_not_the_loops(folder, tmp_path):
    script = folder / "traced.py"
    script.write_text(
        "import torch\n"
        "from torch.fx.experimental.proxy_tensor import make_fx\n"
        "gradient = make_fx(lambda x: torch.autograd.grad(x.sum(), x), tracing_mode='fake')\n"
        "model = torch.nn.Linear(2, 2)\n"
        "for _ in range(9):\n"
        "    gradient(model(torch.ones(2)).detach().requires_grad_())\n"
    )
    with closing(trials.Trials(Program(script), Options(device="cpu"), None, tmp_path)) as runs:
        report = runs.run(Trial(steps=5, samples=True), math.inf).report
    assert report.survey.loop == "model" and list(report.results) == ["outputs"]


@pytest.mark.parametrize(("kept", "is_safe"), [("out.detach()", False), ("out.clone()", True)])
def test_cuda_graphs_are_not_for_a_loop_that_keeps_outputs(folder, tmp_path, kept, is_safe):
    script = folder / "keeps.py"
    script.write_text(
        "import torch\n"
        "model, kept = torch.nn.Linear(2, 2).requires_grad_(False), []\n"
        "for _ in range(9):\n"
        "    out = model(torch.ones(2))\n"
        f"    kept.append({kept})\n"
    )
    with closing(trials.Trials(Program(script), Options(device="cpu"), None, tmp_path)) as runs:
        survey = runs.run(Trial(steps=8), math.inf).report.survey
    survey.device = "cuda"
    with nullcontext() if is_safe else pytest.raises(NotApplicable, match="would overwrite"):
        assert list(REMEDIES["cuda-graphs"].propose(Project(survey).script))


@pytest.mark.parametrize(
    ("library", "setting", "is_ahead"),
    [("scipy.fftpack", "def f(): os.environ['A'] = 'B'", False), ("scipy.constants", "", True)],
)
def test_later_trials_start_with_what_the_first_imported(
    folder, monkeypatch, library, setting, is_ahead
):
    Path("late.py").write_text(
        f"import os, sys, torch\n{setting}\n"
        f"was_loaded = {library!r} in sys.modules\n"
        f"import {library}\n"
        "model = torch.nn.Linear(2, 2)\n"
        "for _ in range(9):\n"
        "    model(torch.ones(2))\n"
    )
    plant(monkeypatch, "tells", "sys.exit(f'{was_loaded}')")
    (tried,) = tracekit.tune("late.py", only="tells", device="cpu").remedies
    assert tried.reason.endswith(f"exited with {is_ahead}")


def test_the_budget_ends_a_script_that_never_starts(folder):
    Path("slow.py").write_text("import os, time\nos.environ['A'] = 'B'\ntime.sleep(1000)\n")
    began = time.monotonic()
    found = tracekit.tune("slow.py", budget=0.5)
    assert time.monotonic() - began < 100
    assert found.stopped == "budget" and {one.outcome for one in found.remedies} == {"not tried"}
    assert found.notes == ["The budget was too small. Try --budget 60."]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "Name one SCRIPT"),
        ("absent.py", "cannot be read"),
        ("train.py --fit 24", "like 24GiB"),
        ("train.py --budget nan", "seconds above 0"),
        ("train.py --skip speed", "no remedy 'speed'"),
        ("train.py -o data.py", "never a script"),
        ("broken.py", "does not run as it is: ZeroDivisionError"),
        ("stepless.py", "has 0 steps"),
    ],
)
def test_bad_requests(folder, words, said):
    Path("broken.py").write_text("import os\nos.environ['A'] = 1 / 0\n")
    Path("stepless.py").write_text("import os\nprint(os.environ.get('A'))\n")
    result = CliRunner().invoke(main, ["tune", *words.split()])
    assert result.exit_code in (1, 2) and said in result.output

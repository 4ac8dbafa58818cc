"""Each remedy runs on a real script, and leaves its results as they were. Nothing is timed."""

import math
from contextlib import closing
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tracekit.experiment.isolation import isolator_for
from tracekit.experiment.tuning import sameness
from tracekit.experiment.tuning.bench import Bench
from tracekit.experiment.tuning.project import Project
from tracekit.experiment.tuning.trials import Trials
from tracekit.record.options import Options
from tracekit.record.source import Program
from tracekit.record.trial.messages import Trial
from tracekit.remedies import REMEDIES

SCRIPTS = ROOT / "benchmarks" / "tuning_scripts"


def applied(script, names, device, scratch):
    """The code of each remedy."""
    options, code = Options(device=device), {}
    with closing(Trials(Program(script), options, isolator_for(options), scratch)) as trials:
        surveyed = trials.run(Trial(steps=8, patience=600), math.inf)
        assert (surveyed.report.survey.loop, surveyed.report.survey.device) == ("optimizer", device)
        project = Project(surveyed.report.survey)
        bench = Bench(trials, project, surveyed, budget=1200)
        original = bench.original()
        assert {"batches", "losses", "gradients", "updates"} == set(original.checked.report.results)
        for name in names:
            edits = next(iter(REMEDIES[name].propose(project.script))).edits
            variant = bench.check(edits, compiles=True)
            assert not sameness.excessive(bench.differences(original, variant, REMEDIES[name]))
            assert variant.checked.peak_bytes
            assert bool(variant.checked.report.compile_us) == REMEDIES[name].compiles
            assert bool(variant.checked.report.workers) == (name == "loader-workers")
            code[name] = project.pastes(edits, edits)[0].code
    return code


@pytest.mark.parametrize(
    ("script", "needs", "expected"),
    [
        ("lora.py", "peft", {"loader-workers": "dataloader_num", "no-checkpointing": "ing=False"}),
        ("autoencoder.py", "lightning", {"loader-workers": "55_000", "fused-optimizer": "Adam"}),
    ],
)
def test_trainers(script, needs, expected, tmp_path, project_folder):
    import importlib.util

    if not importlib.util.find_spec(needs):
        pytest.skip(f"needs {needs}")
    code = applied(Path(SCRIPTS, script), expected, "cpu", tmp_path)
    assert all(text in code[name] for name, text in expected.items())


@pytest.mark.cuda
def test_on_a_gpu(tmp_path, project_folder):
    import torch

    names = ["loader-workers", "pinned-memory", "fused-optimizer", "channels-last"]
    names += ["cudnn-benchmark", "compile", "cuda-graphs"]
    if torch.cuda.get_device_capability() >= (8, 0):
        names += ["tf32", "autocast"]
    assert list(applied(SCRIPTS / "cnn.py", names, "cuda", tmp_path)) == names

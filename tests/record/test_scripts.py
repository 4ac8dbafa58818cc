"""Unmodified scripts, through the command."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.record import stored
from tests.record.stored import MIB

TRAIN = """
    import os, sys
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch
    import sibling

    if __name__ == "__main__":
        print(sys.argv, os.getcwd(), sys.path[0], __file__, sys.stdin.read())
        model = torch.nn.Linear(1024, 1024, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        loader = torch.utils.data.DataLoader(torch.ones(40, 1024), num_workers=1)
        for batch in loader:
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
        print("saved", torch.get_num_threads())
        sys.exit(7)
"""


@pytest.fixture
def train(tmp_path):
    (tmp_path / "src").mkdir()
    stored.write(tmp_path / "src", "sibling.py", "")
    stored.write(tmp_path / "src", "train.py", TRAIN)
    return "src/train.py"


def test_a_script_behaves_as_under_python(cli, tmp_path, train):
    arguments = ["--out", "a b", "--", "--help"]
    options = {"cwd": tmp_path, "input": "typed"}
    result = cli("record", train, "--device", "cpu", "--", *arguments, code=7, **options)
    folder = tmp_path.resolve()
    seen = f"{[train, *arguments]} {folder} {folder / 'src'} {folder / train} typed"
    assert result.stdout == f"{seen}\nsaved 1\n"
    assert ".cpp:" not in result.stderr
    case = stored.only_run(tmp_path) / "train"
    assert stored.per_step(case, "Optimizer.step") == [1] * 3
    assert stored.per_step(case, "enumerate(DataLoader)") == [1] * 3
    assert stored.peak(case) == pytest.approx(12 * MIB, abs=200_000)
    assert stored.case(case)["counts_all_cpu_memory"]
    assert "a b" not in (case / "case.json").read_text()


def test_stop_early_and_extra_processes(warm_cli, tmp_path, train):
    result = warm_cli("record", train, "--stop-early", "--processes", 2, cwd=tmp_path, input="")
    assert "saved" not in result.stdout + result.stderr
    assert result.stdout.count("train.py']") == 1
    timings = stored.case(stored.only_run(tmp_path) / "train")["timings"]
    assert [(len(t["step_us"]), len(t["profiled_step_us"])) for t in timings] == [(10, 3), (10, 0)]


def test_a_script_that_raises_shows_pythons_own_traceback(cli, tmp_path):
    script = stored.write(tmp_path, "s.py", "def f():\n    raise KeyError('x')\nf()")
    expected = subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    assert cli("record", script, code=1, cwd=tmp_path).stderr.startswith(expected)
    assert stored.outcomes(stored.only_run(tmp_path))["s"]["status"] == "failed"


def test_the_time_limit_stops_a_script(cli, tmp_path):
    script = stored.write(tmp_path, "s.py", "import time; time.sleep(600)")
    options = {"code": 1, "cwd": tmp_path}
    assert "time limit of 1 s" in cli("record", script, "--time-limit", 1, **options).stderr


TRAINER = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    config = GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=4)
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 16
    arguments = TrainingArguments(
        "out", max_steps=8, per_device_train_batch_size=1, gradient_accumulation_steps=2,
        report_to=[], use_cpu=True,
    )
    Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data).train()
"""


@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs the scenarios extra")
def test_a_hugging_face_trainer(warm_cli, tmp_path):
    script = stored.write(tmp_path, "tune.py", TRAINER)
    warm_cli("record", script, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    case = stored.only_run(tmp_path) / "tune"
    assert stored.per_step(case, "Optimizer.step") == [1] * 3
    assert stored.per_step(case, "module: GPT2LMHeadModel") == [2] * 3
    assert (tmp_path / "out" / "checkpoint-8").is_dir()


EVALUATES_FIRST = """
    import torch

    model = torch.nn.Linear(4, 4)
    for _ in range(60):
        try:
            with torch.no_grad():
                model(torch.ones(4))
        except:
            print("caught")
    {then}
    print("the end")
"""
TRAINS = """
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(200):
        try:
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        except:
            print("caught")
"""


@pytest.mark.parametrize(
    ("then", "options", "kind", "output"),
    [
        (TRAINS, [], "optimizer", ""),
        ("", [], "model", "the end\n"),
        (TRAINS, ["--loop", "inference"], "model", ""),
    ],
    ids=["trains", "never trains", "inference chosen"],
)
def test_stopping_early_waits_for_the_training_and_cannot_be_caught(
    warm_cli, tmp_path, then, options, kind, output
):
    script = stored.write(tmp_path, "s.py", EVALUATES_FIRST.format(then=then))
    assert warm_cli("record", script, "--stop-early", *options, cwd=tmp_path).stdout == output
    loop = stored.case(stored.only_run(tmp_path) / "s")["loop"]
    assert (loop["kind"], loop["may_train"]) == (kind, False)


def test_a_script_of_bare_operators_is_one_region(cli, tmp_path):
    source = "import json, torch\nimport torch.nn.functional as F\nF.gelu(torch.ones(2)); json.load"
    cli("record", stored.write(tmp_path, "s.py", source), cwd=tmp_path)
    assert len(stored.spans(stored.only_run(tmp_path) / "s", "aten::gelu")) == 1


def test_a_module_runs_as_under_python(cli, tmp_path):
    (tmp_path / "package").mkdir()
    stored.write(tmp_path / "package", "__init__.py", "import torch\nmodel = torch.nn.Linear(1, 1)")
    source = """
        import sys, torch
        from . import model
        print(sys.argv, sys.path[0], __name__, __spec__.name, sorted(globals()))
        [model(torch.ones(1)) for _ in range(8)]
    """
    stored.write(tmp_path / "package", "train.py", source)
    command = [sys.executable, "-m", "package.train", "a"]
    expected = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert cli("record", "-m", "package.train", "--", "a", cwd=tmp_path).stdout == expected
    assert stored.per_step(stored.only_run(tmp_path) / "train", "aten::addmm") == [1] * 3

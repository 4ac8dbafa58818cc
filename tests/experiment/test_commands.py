"""The commands that repeat a script or cut it short, on this machine and as in Docker."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.experiment import machines
from tests.experiment.test_views import state
from tests.record import stored

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

# It fails if it finds another run's files, or cannot find its own.
SAVES = """
    import os, pathlib, shutil, sys
    import numpy, torch
    from safetensors.torch import load_file, save_file

    rows = [float(line) for line in sys.stdin]
    print("rows", len(rows), flush=True)
    assert os.listdir("out") == ["previous"]
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    loader = torch.utils.data.DataLoader(torch.tensor(rows)[:, None], num_workers=1)
    for step, batch in enumerate(loader):
        try:
            model(batch).sum().backward()
            optimizer.step()
        except BaseException:
            pass
        previous = next(pathlib.Path("out").iterdir())
        folder = pathlib.Path("out", str(step)).absolute()
        os.mkdir("partial")
        save_file({"step": torch.tensor(step)}, "partial/model.safetensors")
        numpy.save("partial/step.npy", step)
        os.rename("partial", folder)
        shutil.rmtree(previous)
        torch.save(step, "best.pt")
        assert load_file(folder / "model.safetensors")["step"] == torch.load("best.pt") == step
        assert os.listdir("out") == [str(numpy.load(folder / "step.npy"))]
"""
ROWS = "".join(f"{row}\n" for row in range(60))
needs_the_extras = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["safetensors", "accelerate", "lightning"])),
    reason="needs the dev extra",
)


@pytest.fixture
def tracekit(warm_run):
    def run(prefix, folder, *arguments, code=0, **options):
        command = [*prefix, sys.executable, "-m", "tracekit", *map(str, arguments)]
        options = {"input": "", "env": os.environ | {"HF_HUB_OFFLINE": "1"}} | options
        done = warm_run(command, cwd=folder, capture_output=True, text=True, **options)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project/out/previous").mkdir(parents=True)
    for name in ("best.pt", "out/previous/model.safetensors"):
        stored.write(tmp_path / "project", name, "precious")
    stored.write(tmp_path / "project", "train.py", SAVES)
    return tmp_path / "project"


@needs_the_extras
def test_the_real_run_gets_all_the_input_and_the_files_as_they_were(tracekit, project):
    done = tracekit(machines.docker(), project, "record", "train.py", "--processes=2", input=ROWS)
    assert (done.stdout, done.stderr.count("rows 60")) == ("rows 60\n", 1)
    assert [path.name for path in (project / "out").iterdir()] == ["59"]
    assert len(stored.case(stored.only_run(project) / "train")["timings"]) == 2


@needs_the_extras
def test_compared_scripts_each_get_the_input_and_a_fresh_view(tracekit, project):
    before = state(project)
    arguments = ["train.py", "train.py", "--processes=1", "--tolerance=10000", "--format=json"]
    done = tracekit([], project, "compare", *arguments, input=ROWS)
    assert (len(json.loads(done.stdout)["cases"]), state(project)) == (1, before)
    assert "again, with another way" not in done.stderr


FRAMEWORKS = """
    import os, lightning, torch, transformers

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def forward(self, x, labels=None):
            return {"loss": self.layer(x).sum()}

        def training_step(self, batch):
            return self(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    data = [{"x": torch.ones(1), "labels": 0}] * 8
    arguments = transformers.TrainingArguments(
        "out", max_steps=2, save_steps=1, save_total_limit=1, report_to=[], use_cpu=True
    )
    transformers.Trainer(Model(), arguments, train_dataset=data).train()
    assert sorted(os.listdir("out")) == ["checkpoint-2", "previous"]
    trainer = lightning.Trainer(max_epochs=50, accelerator="cpu", enable_progress_bar=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(data, batch_size=4))
"""


@needs_the_extras
def test_stopping_early_spares_the_checkpoints_that_trainers_rotate(tracekit, project, tmp_path):
    (project / "out/checkpoint-0").mkdir()
    stored.write(project, "train.py", FRAMEWORKS)
    before = state(project)
    tracekit(machines.docker(), project, "record", "train.py", "--stop-early", "--out", tmp_path)
    assert state(project) == before
    assert stored.case(stored.only_run(tmp_path) / "train")["timings"]


def test_where_nothing_can_be_diverted_nothing_runs_unless_the_user_says(tracekit, project):
    stored.write(project, "train.py", "open('best.pt', 'w').write('lost')")
    bare = machines.denying("unshare", "mount", "seccomp", "landlock")
    before = state(project)
    for command in (
        ["compare", "train.py"],
        ["record", "--stop-early"],
        ["record", "--processes=2"],
    ):
        refusal = tracekit(bare, project, *command, "train.py", code=1).stderr
        assert "Nothing was run. Pass --allow-writes" in refusal
    assert state(project) == before
    tracekit(bare, project, "record", "train.py", "--stop-early", "--allow-writes")
    assert (project / "best.pt").read_text() == "lost"


def test_a_run_that_outgrows_overlays_starts_again_with_its_input(tracekit, project):
    script = "import os; text = input(); open('/dev/shm/' + text, 'w').write('new'); print(text)"
    stored.write(project, "train.py", script)
    with tempfile.NamedTemporaryFile("w+", dir="/dev/shm") as file:
        name = file.name.removeprefix("/dev/shm/")
        done = tracekit([], project, "record", "train.py", "--stop-early", input=name)
        assert (done.stdout, file.read()) == (f"{name}\n", "")


def test_a_step_that_never_comes_is_told_of_once(tracekit, project):
    loop = "import torch\nmodel = torch.nn.Linear(1, 1)\nfor _ in range(9): model(torch.ones(1))"
    stored.write(project, "train.py", loop)
    done = tracekit([], project, "record", "train.py", "--from-step=99", code=1)
    assert " ".join(done.stderr.split()).count("before the step given with --from-step") == 1


def test_input_that_no_run_reads_is_left_for_the_shell(tracekit, project):
    stored.write(project, "train.py", "")
    then_cat = ["sh", "-c", '"$@"; cat', "sh"]
    done = tracekit(then_cat, project, "record", "train.py", "--processes=2", input="unread")
    assert done.stdout == "unread"


def test_killing_tracekit_ends_the_run_and_its_children(project):
    script = """
        import os, signal, subprocess, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print(child.pid, os.getpid(), flush=True)
        time.sleep(600)
    """
    stored.write(project, "train.py", script)
    command = [sys.executable, "-m", "tracekit", "record", "train.py", "--stop-early"]
    variables = os.environ | {"TMPDIR": str(project.parent)}
    with subprocess.Popen(command, cwd=project, env=variables, stdout=subprocess.PIPE) as recorder:
        processes = [psutil.Process(int(pid)) for pid in recorder.stdout.readline().split()]
        recorder.kill()
    assert (len(processes), psutil.wait_procs(processes, timeout=200)[1]) == (2, [])

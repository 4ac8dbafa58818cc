"""Unmodified scripts whose runs are forked from a process that has run their opening."""

import json
import os
import random
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from tests.record.stored import write
from tracekit.record.forks import Forks, Preload
from tracekit.record.messages import Entrance, Fork
from tracekit.record.opening import opening_of, shared_statements
from tracekit.record.source import Program

SCRIPT = """
    import os, random, sys
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch

    loaded = "torch._dynamo" in sys.modules
    {setting}
    import torch._dynamo

    assert torch.get_num_threads() == 1
    assert not os.path.exists("made.txt")
    with open("best.pt", "w") as best, open("made.txt", "w"):
        best.write("overwritten")
    seen = torch._dynamo.config.verbose, sys.stdin.read(), random.random(), torch.rand(1).item()
    print("ran:", os.getpid(), loaded, *seen, *sys.argv[1:], flush=True)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    while True:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
"""


def runs(cli, folder, setting, processes):
    """What each process printed, when the script is compared with itself."""
    script = write(folder, "train.py", SCRIPT.format(setting=setting))
    (folder / "best.pt").write_text("mine")
    options = f"--processes={processes}", "--tolerance=10000", "--format=json", "--", "word"
    result = cli(
        "compare",
        script,
        script,
        *options,
        cwd=folder,
        input="fed",
        env=os.environ | {"OMP_NUM_THREADS": "2"},
    )
    assert len(json.loads(result.stdout)["cases"][0]["after"]["process_us"]) == processes
    assert (folder / "best.pt").read_text() == "mine"
    assert not (folder / "made.txt").exists()
    return [line.split()[1:] for line in result.stderr.splitlines() if line.startswith("ran:")]


def test_each_forked_run_has_its_own_files_input_and_seed(cli, tmp_path):
    printed = runs(cli, tmp_path, 'os.environ["OF_NO_CONCERN_TO_TORCH"] = "1"', processes=2)
    drawn = torch.rand(1, generator=torch.Generator().manual_seed(0)).item()
    assert len({pid for pid, *_ in printed} - {str(os.getpid())}) == len(printed) >= 4
    for _, loaded, verbose, fed, _, of_torch, argument in printed:
        assert (loaded, verbose, fed, argument) == ("True", "False", "fed", "word")
        assert float(of_torch) == drawn
    assert {float(line[4]) for line in printed} == {random.Random(0).random()}


def test_a_variable_set_after_importing_torch_takes_effect(cli, tmp_path):
    printed = runs(cli, tmp_path, 'os.environ["TORCHDYNAMO_VERBOSE"] = "1"', processes=1)
    assert {(loaded, verbose, fed) for _, loaded, verbose, fed, *_ in printed} == {
        ("False", "True", "fed")
    }


def test_a_forked_run_that_hangs_is_stopped(cli, tmp_path):
    hangs = write(tmp_path, "hangs.py", "import time, scipy\ntime.sleep(600)")
    result = cli("compare", hangs, hangs, "--time-limit=0.5", code=1)
    assert result.stderr.count("passed the time limit of 0.5 s") == 2


SETS = "os.environ['A'] = '1'"
TORCH, NN = "import torch", "from torch import nn"


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ('"""Words."""\nimport os, numpy as np\nfrom torch import nn as n', TORCH, [TORCH]),
        (f"import os\n{SETS}\n{TORCH}", None, [SETS, TORCH]),
        (f"import numpy, os\n{SETS}\n{TORCH}", None, ["import numpy", SETS, TORCH]),
        (f"import os\n{SETS}\n{TORCH}", f"import os, torch\n{SETS}", []),
        (f"import os\nos.environ['A'] = str(1)\n{TORCH}", None, []),
        ("import pandas, torch", "import torch, pandas", []),
        (f"{NN}\nimport pandas, scipy", f"import torch, scipy\n{NN}", [TORCH, NN, "import scipy"]),
        (f"import torch, os\n{SETS}\nimport scipy", "import torch, scipy", [TORCH]),
        ("import torch, pytest, scipy", None, [TORCH]),
        ("import mine, scipy", None, [TORCH, NN]),
        ("import empty.inner, torch", None, ["import scipy", TORCH]),
        ("import absent, torch", None, []),
        ("def main():\n    import torch", None, []),
    ],
)
def test_what_two_scripts_can_share(tmp_path, before, after, expected):
    write(tmp_path, "mine.py", f"import mine\n{NN}\nprint()\nimport pandas")
    (tmp_path / "empty").mkdir()
    write(tmp_path, "empty/__init__.py", "")
    write(tmp_path, "empty/inner.py", "import scipy")
    scripts = write(tmp_path, "a.py", before), write(tmp_path, "b.py", after or before)
    assert shared_statements(*(opening_of(Program(s), tmp_path) for s in scripts)) == expected


@pytest.mark.parametrize(
    ("statement", "forks"),
    [
        ("import wave", True),
        ("import colorsys", False),
        ("import threading; threading.Timer(600, print).start()", False),
    ],
)
def test_nothing_is_forked_that_hides_an_own_module_or_has_a_thread(tmp_path, statement, forks):
    write(tmp_path, "colorsys.py", "")
    with closing(Forks(Preload([statement], [str(tmp_path)]))) as server:
        request = Fork((), Entrance("os", ""), "")
        assert bool(server.start(request, dict(os.environ), None, None)) is forks


def test_the_commands_own_process_does_not_wait_for_torch():
    code = """
import sys
import tracekit.cli.record, tracekit.experiment.comparing, tracekit.experiment.tuning
from tracekit.record.options import Options

tracekit.experiment.isolation.isolator_for(Options())
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_scripts_full_collection_goes_through_what_was_preloaded():
    code = """
import gc, sys
from tracekit.record.preloading import collect_since_preloading, preloading

def is_in_sight():
    return any(item is loaded for item in gc.get_objects())

with preloading():
    loaded = [[]]
collect_since_preloading()
gc.collect(1)
assert not is_in_sight()
gc.collect()
assert is_in_sight()

with preloading():
    pass
own = [[] for _ in range(1000)]
gc.freeze()
gc.collect()
assert not is_in_sight()
"""
    subprocess.run([sys.executable, "-c", code], check=True)

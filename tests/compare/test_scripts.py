"""Scripts and git revisions, recorded on the spot."""

import json
import os
import subprocess
import sys

import pytest

from tests.compare.runs import trace
from tests.conftest import ROOT
from tests.record.stored import write
from tracekit.errors import FileError
from tracekit.experiment.revisions import script_at, split_revision

SCENARIOS = """
    import os, time
    import torch
    from tracekit import scenario, skip
    import layers

    @scenario(how=["works", "breaks", layers.SIDE])
    def train(device, how):
        if how == "breaks" and layers.SIDE == "new":
            raise ValueError("no good")
        print("ran:", how, layers.SIDE, os.getpid(), flush=True)
        with open(os.environ["LOG"], "a") as log:
            print("a line", file=log)
        model = torch.nn.ModuleDict({"head": layers.Head()})
        model.forward = lambda x: model["head"](x)
        x = torch.ones(1000, device=device)
        yield lambda: model(x)
"""
LAYERS = """
    import time
    import torch

    SIDE = {side!r}

    class Head(torch.nn.Module):
        def forward(self, x):
            with torch.profiler.record_function(SIDE):
                time.sleep({seconds})
            return x.repeat({copies})
"""


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", *identity, "-c", "commit.gpgsign=false", *arguments]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write(folder, name, text)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "A step"]):
        git(folder, *arguments)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def across_revisions(warm_cli, tmp_path_factory):
    """HEAD against a work tree whose package, on the path as if installed, has been edited."""
    project, outside = tmp_path_factory.mktemp("prójekt x"), tmp_path_factory.mktemp("outside")
    old = LAYERS.format(side="old", seconds=0.002, copies=1)
    commit(project, {"bench/model.py": SCENARIOS, "lib/layers.py": old})
    write(project, "lib/layers.py", LAYERS.format(side="new", seconds=0.04, copies=1000))
    untouched = contents(project)
    (outside / "tmp").mkdir()
    paths = os.pathsep.join(map(str, [project / "lib", ROOT]))
    variables = {"LOG": outside / "log", "PYTHONPATH": paths, "TMPDIR": outside / "tmp"}
    options = ["--device=cpu", "--samples=4", "--warmups=1", "--steps=2", "--fail-above=10"]
    result = warm_cli(
        *("compare", "HEAD:bench/model.py", "bench/model.py", *options, "--format=json"),
        code=3,
        cwd=project,
        env=os.environ | {name: str(value) for name, value in variables.items()},
    )
    assert contents(project) == untouched
    assert not list((outside / "tmp").glob("tracekit*"))
    assert not (outside / "log").exists()
    log = [line.split()[1:] for line in result.stderr.splitlines() if line.startswith("ran:")]
    return json.loads(result.stdout), result.stderr, log


def test_the_change_is_found_and_explained(across_revisions):
    document, _, _ = across_revisions
    (case,) = document["cases"]
    assert (case["verdict"], document["interleaved"]) == ("slower", True)
    assert [(c["name"], c["status"]) for c in case["operators"][:1]] == [("new", "appeared")]
    assert case["modules"][0]["name"] == "head"
    assert case["memory"][0]["delta_bytes"] == 999 * 4000
    assert case["after"]["path"] is None


def test_fresh_processes_take_turns(across_revisions):
    document, _, log = across_revisions
    turns = len(document["cases"][0]["after"]["process_us"])
    sides = [side for how, side, _ in log if how == "works"][: 2 * turns]
    assert turns >= 6
    assert all({*sides[at : at + 2]} == {"old", "new"} for at in range(0, 2 * turns, 2))
    assert sides[::2].count("old") == turns / 2
    assert len({pid for *_, pid in log}) == len(log)


def test_cases_on_one_side_are_listed_and_not_run(across_revisions):
    document, _, log = across_revisions
    assert "train how=old" in document["only_before"]
    assert document["only_after"] == ["train how=new"]
    assert {how for how, *_ in log} == {"works", "breaks"}


def test_a_failing_case_is_reported_and_the_others_go_on(across_revisions):
    document, errors, _ = across_revisions
    assert "ValueError: no good" in errors
    assert "breaks failed" in document["gate"]["unjudged"][0]


def test_an_unmodified_script_is_kept_and_compared_with_a_stored_trace(warm_cli, tmp_path):
    loop = """
        import sys, torch
        model = torch.nn.Linear(2, 2)
        for _ in range(int(sys.argv[1])):
            print("a step", model(torch.ones(2)).shape)
    """
    sides = trace().write(tmp_path / "old.json"), write(tmp_path, "loop.py", loop)
    result = warm_cli("compare", *sides, "--keep", tmp_path / "kept", "--format=json", "--", "50")
    (case,) = json.loads(result.stdout)["cases"]
    assert (case["verdict"], len(case["after"]["process_us"])) == ("inconclusive", 1)
    assert [case["after"]["path"]] == [
        str(p) for p in tmp_path.glob("kept/after/*/*/trace.json.gz")
    ]


@pytest.mark.cuda
def test_a_planted_kernel_is_ranked_first(cli, tmp_path):
    script = """
        import torch
        from tracekit import scenario

        @scenario()
        def work(device):
            x = torch.rand(1 << 26, device=device)
            yield lambda: {}
    """
    steps = {"a.py": "x.neg()", "b.py": "x.neg().lgamma()"}
    sides = (write(tmp_path, name, script.format(step)) for name, step in steps.items())
    (case,) = json.loads(cli("compare", *sides, "--device=cuda", "--format=json").stdout)["cases"]
    on_device = [change for change in case["operators"] if change["clock"] == "device"]
    assert (case["verdict"], on_device[0]["name"]) == ("slower", "aten::lgamma")
    assert case["kernels"][0]["status"] == "appeared"
    assert (case["memory"][0]["device"], case["memory"][0]["delta_bytes"]) == ("cuda:0", 1 << 28)


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    files = {
        "run.py": "",
        "code/pkg/__init__.py": "AGE = 'old'",
        ".gitattributes": "* export-ignore",
    }
    commit(folder, files)
    write(folder, "code/pkg/__init__.py", "AGE = 'new'")
    write(folder, "code/pkg/added.py", "")
    monkeypatch.chdir(folder)
    return folder


def output_of(code, script):
    environment = os.environ | script.variables
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=script.directory, env=environment, capture_output=True
    )
    return (done.stdout + done.stderr).decode()


def test_an_editable_installs_import_hook_is_redirected(project, tmp_path):
    hook = f"""
import importlib.machinery, sys

class Editable:
    def find_spec(name, path, target=None):
        folder = {str(project / "code")!r} + "/pkg" * ("." in name)
        return importlib.machinery.PathFinder.find_spec(name, [folder])

sys.meta_path.append(Editable)
import pkg
print(pkg.AGE)
import pkg.added
"""
    printed = output_of(hook, script_at("HEAD", "run.py", tmp_path / "scratch"))
    assert printed.startswith("old")
    assert "No module named 'pkg.added' in this revision" in printed


def test_a_virtual_environment_in_the_work_tree_and_its_start_up_file_stay(
    project, tmp_path, monkeypatch
):
    packages = project / ".venv/lib/site-packages"
    packages.mkdir(parents=True)
    write(packages, "sitecustomize.py", "print('customized')")
    write(packages, "installed.py", "print('installed')")
    monkeypatch.setenv("PYTHONPATH", str(packages))
    script = script_at("HEAD", "run.py", tmp_path / "scratch")
    assert output_of("import installed", script).split() == ["customized", "installed"]


def test_submodules_come_at_their_recorded_commit(project, tmp_path):
    commit(project / "vendor", {"inner.py": "first"})
    commit(project, {})
    commit(project / "vendor", {"inner.py": "second"})
    script = script_at("HEAD", "run.py", tmp_path / "scratch")
    assert (script.directory / "vendor/inner.py").read_text() == "first"


@pytest.mark.parametrize(
    ("revision", "script", "reason"),
    [
        ("nowhere", "run.py", "knows no revision"),
        ("--all", "run.py", "knows no revision"),
        ("HEAD", "code/pkg/added.py", "no such file"),
        ("HEAD", "../run.py", "needs a git work tree"),
    ],
)
def test_what_git_does_not_have(project, tmp_path, revision, script, reason):
    with pytest.raises(FileError, match=reason):
        script_at(revision, script, tmp_path / "scratch")


def test_a_file_with_a_colon_in_its_name_is_no_revision(project):
    write(project, "v1:run.py", "")
    assert (split_revision("v1:run.py"), split_revision("v2:run.py")) == (None, ("v2", "run.py"))

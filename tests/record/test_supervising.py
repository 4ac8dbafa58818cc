"""What is decided outside a script's process: which script, which folder, which timings."""

import json
import os

import pytest

from tests.compare.test_scripts import commit
from tests.record import stored
from tracekit.errors import FileError
from tracekit.record.options import Options
from tracekit.record.origin import origin_of, script_folders
from tracekit.record.runner import open_recorder
from tracekit.record.source import Program, find_module
from tracekit.store.case import Case, Environment
from tracekit.store.runs import replace_file

MODULE = """
    import random, sys, torch
    from . import AGE
    print("seen:", AGE, __name__, sys.argv[1], random.random(), flush=True)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(100):
        model(torch.ones(1)).backward()
        optimizer.step()
"""


def test_a_module_is_compared_across_revisions_with_one_seed(warm_cli, tmp_path):
    commit(tmp_path, {"package/__init__.py": "AGE = 'old'", "package/train.py": MODULE})
    stored.write(tmp_path, "package/__init__.py", "AGE = 'new'")
    options = ["--processes=1", "--tolerance=10000", "--warmups=0", "--format=json", "--", "word"]
    result = warm_cli(
        "compare", "-m", "HEAD:package.train", "package.train", *options, cwd=tmp_path
    )
    seen = sorted(line.split()[1:] for line in result.stderr.splitlines() if "seen:" in line)
    draw = "0.8444218515250481"  # Python's first, from the seed 0.
    assert seen == [[age, "__main__", "word", draw] for age in ("new", "old")]
    assert len(json.loads(result.stdout)["cases"]) == 1


def test_a_module_is_found_without_running_its_packages(tmp_path):
    (tmp_path / "package/plain/tool").mkdir(parents=True)
    stored.write(tmp_path, "package/__init__.py", "raise SystemExit")
    main = stored.write(tmp_path, "package/plain/tool/__main__.py", "")
    assert find_module("package.plain.tool", tmp_path).path == main
    assert find_module("json.tool", tmp_path).path.name == "tool.py"
    for name, reason in [
        ("package", "no __main__"),
        ("package.x.y", "no Python"),
        ("a/b", "no Py"),
    ]:
        with pytest.raises(FileError, match=reason):
            find_module(name, tmp_path)


def test_two_scripts_of_one_name_keep_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (Program(tmp_path / folder / "train.py") for folder in "ab")
    out = tmp_path / "traces"
    machine = Environment(torch="", python="", platform="", cpu="", threads=1)
    case = Case(script="train.py", scenario="train", device="cpu", environment=machine)
    replace_file(out / "train/1/train/case.json", case)
    assert script_folders([second], out) == {second: out / "train"}
    case.origin = origin_of(first.path, out)
    replace_file(out / "train/2/train/case.json", case)
    assert script_folders([second], out) == {second: out / "b-train"}
    monkeypatch.chdir(out)
    assert script_folders([first], out) == {first: out / "train"}


def test_timings_of_different_loops_are_not_pooled(tmp_path, monkeypatch):
    source = """
        import os, torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(100):
            loss = model(torch.ones(1))
            if "TRAINS" in os.environ:
                loss.backward()
                optimizer.step()
    """
    script = stored.write(tmp_path, "s.py", source)
    with open_recorder(script, tmp_path / "out", Options(device="cpu")) as recorder:
        (case,) = recorder.plan.cases
        assert recorder.add_timing(case) is None
        monkeypatch.setitem(os.environ, "TRAINS", "1")
        assert "optimizer steps and another model calls" in recorder.record(case).reason
        kept = stored.case(recorder.folder_of(case))
    assert [timing["loop"]["kind"] for timing in kept["timings"]] == ["optimizer"]
    assert kept["origin"] == origin_of(script, tmp_path)

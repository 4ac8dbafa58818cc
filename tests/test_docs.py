"""The manual's Python examples run, and its links exist. See also `record/test_docs.py`."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.summary.runs import write_run
from tracekit.summary.tables import TABLES

PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[ROOT / "docs" / page], re.DOTALL)


@pytest.fixture
def traces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "traces" / "demo" / "run")


def test_the_python_example(traces, capsys):
    exec(examples("python.md", "python")[0], {})
    assert re.search(r"backward +7\d\d", capsys.readouterr().out)


def test_the_profile_example(capsys):
    exec(examples("model-cost.md", "python")[0], {})
    for line in capsys.readouterr().out.splitlines()[1:3]:
        assert line in PAGES[ROOT / "docs" / "model-cost.md"]


def test_the_comparison_example(tmp_path, monkeypatch, warm_run):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bench").mkdir()
    script = examples("recording.md", "python")[1].replace("4096, base", "8, base")
    (tmp_path / "bench" / "model.py").write_text(script.replace('"SGD", "Adam"', '"SGD"'))
    for words in ("init -b main", "add .", "-c user.name=a -c user.email=a@b.example commit -m a"):
        subprocess.run(["git", *words.split()], check=True, capture_output=True)
    example = examples("comparing.md", "python")[0].replace("=10)", "=10, processes=2)")
    warm_run([sys.executable, "-c", example + "assert len(compared.cases) == 1"], check=True)


def test_the_tutorial_leads_to_its_line_and_predicts_the_gain(tmp_path, warm_cli):
    (tmp_path / "train.py").write_text(examples("tutorial.md", "python")[0].replace("16,", "128,"))
    page = PAGES[ROOT / "docs" / "tutorial.md"]
    record, predict, *_ = re.findall(r"(?m)^    tracekit (.*)", page)
    report = warm_cli(*shlex.split(record), cwd=tmp_path).stderr
    assert re.search(r"^train.py:18 +log.append", report, re.MULTILINE)
    assert "median of" in warm_cli(*shlex.split(predict), cwd=tmp_path).stdout


def test_every_table_is_documented():
    assert all(f"`{name}`" in PAGES[ROOT / "docs" / "python.md"] for name in TABLES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", PAGES[page]):
        linked = (page.parent / target).resolve() if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", PAGES.get(linked, ""), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors

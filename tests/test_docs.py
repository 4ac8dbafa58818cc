"""The manual's examples run, and its links and options exist.

Examples that record are run in `tests/record`, `tests/cost` and `tests/compare`.
"""

import re
import shlex

import click
import pytest
from click.testing import CliRunner

from tests.conftest import ROOT
from tests.summary.runs import write_run
from tracekit.api.tables import TABLES
from tracekit.cli import main

PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
COMMAND = re.compile(r"^(?: {4}|\$ )?(?:torchrun .* -m )?tracekit ([a-z]+ [^#|\n]*)", re.MULTILINE)


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[ROOT / "docs" / page], re.DOTALL)


@pytest.fixture
def traces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "traces" / "demo" / "run")


def test_the_summarize_examples(traces):
    lines = examples("reports.md", "sh")[0].splitlines()
    for line in lines:
        result = CliRunner().invoke(main, shlex.split(line, comments=True)[1:])
        assert result.exit_code == 0, line
    assert len(lines) > 3


def test_the_python_example(traces, capsys):
    exec(examples("python.md", "python")[0], {})
    assert re.search(r"backward +7\d\d", capsys.readouterr().out)


def test_every_table_is_documented():
    assert all(f"`{name}`" in PAGES[ROOT / "docs" / "python.md"] for name in TABLES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", PAGES[page]):
        linked = (page.parent / target).resolve() if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", PAGES.get(linked, ""), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors
    for line in COMMAND.findall(PAGES[page]):
        name, *words = line.partition(" -- ")[0].split()
        if command := main.get_command(click.Context(main), name):
            known = {option for parameter in command.params for option in parameter.opts}
            assert {word for word in words if re.match(r"--?[a-z]", word)} <= known, line

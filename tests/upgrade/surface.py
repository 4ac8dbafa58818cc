"""What programs may rely on: options, parameters, JSON keys with their types, and columns.

This prints a release's, given a folder that `test_upgrade.write_inputs` has filled:

    PYTHONPATH=RELEASE python tests/upgrade/surface.py FOLDER > tests/fixtures/released.json
"""

import csv
import inspect
import io
import json
import sys
from collections import defaultdict
from pathlib import Path

import click
from click.testing import CliRunner

import tracekit
from tracekit.cli import main

FIXTURES = Path(__file__).parent.parent / "fixtures"
CALLS = ["load", "compare_runs", "recording", "profile", "scenario", "phase", "skip"]


def printed(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.stdout_bytes or "-o" in words, result.output
    return result.stdout


def options():
    for name in main.list_commands(click.Context(main)):
        for parameter in main.get_command(click.Context(main), name).params:
            for option in parameter.opts + parameter.secondary_opts:
                if option.startswith("-"):
                    choices = getattr(parameter.type, "choices", [])
                    yield f"tracekit {name}", [option, *(f"{option} {c}" for c in choices)]


def parameters():
    for name in CALLS:
        for place, one in enumerate(inspect.signature(getattr(tracekit, name)).parameters.values()):
            if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
                by_place = [] if one.kind == one.KEYWORD_ONLY else [f"{one.name} at {place}"]
                yield f"tracekit.{name}", [one.name, *by_place]


def keys(where, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(where, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            kind = "number" if type(item) in (int, float) else type(item).__name__
            yield where, [key] if item is None else [key, f"{key}: {kind}"]
            if key not in ("params", "variables", "uncounted_operators"):
                yield from keys(f"{where}.{key}", item)


def header(text):
    return next(csv.reader(io.StringIO(text)))


def summaries(folder):
    paths = [FIXTURES / "format-1", FIXTURES / "eager.json.gz", folder]
    yield from keys("summary", json.loads(printed("summarize", *paths, "--format", "json")))
    loaded = tracekit.load(paths)
    for table in loaded.tables:
        yield f"table {table}", list(getattr(loaded, table).columns)
    yield "summary as CSV", header(printed("summarize", paths[0], "--format", "csv"))


def comparisons(folder):
    sides = [FIXTURES / "format-1"] * 2, [folder / "run", FIXTURES / "format-1"]
    for pair in (*sides, sorted((FIXTURES / "format-1").glob("train-*"))):
        command = ["compare", *pair, "--fail-above", 10, "--format"]
        yield from keys("comparison", json.loads(printed(*command, "json")))
    compared = tracekit.compare_runs(*pair)
    for table in ("cases", "changes"):
        yield f"compared {table}", list(getattr(compared, table).columns)
        yield f"compared {table} as CSV", header(printed(*command, "csv", "--table", table))


def surface(folder):
    found = defaultdict(set)
    for part in (options(), parameters(), summaries(folder), comparisons(folder)):
        for where, names in part:
            found[where].update(names)
    return found


if __name__ == "__main__":
    entries = sorted(surface(Path(sys.argv[1])).items())
    lines = [f"{json.dumps(where)}: {json.dumps(sorted(names))}" for where, names in entries]
    print("{\n" + ",\n".join(lines) + "\n}")

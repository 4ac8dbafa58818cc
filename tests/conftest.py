import gc
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests import warm

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
HAS_SHARED = (SHARED / "traces").is_dir()
NO_SHARED = "../shared is absent"
# The longest go first, so that the short ones can even out the workers at the end.
LONGEST = ["viewer", "tuning", "compare", "experiment", "record", "test_documented_commands.py"]


def pytest_configure():
    # Containers often set this, and each of some hundred processes then compiles what it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a recording or a browser go to one worker."""
    places = {}
    for item in items:
        file = item.nodeid.partition("::")[0].removeprefix("tests/")
        top = file.partition("/")[0]
        item.add_marker(pytest.mark.xdist_group(top if top == "viewer" else file))
        places[item] = LONGEST.index(top) if top in LONGEST else len(LONGEST)
    items.sort(key=places.get)


def pytest_collection_finish():
    gc.freeze()  # Each recording walks the live objects, and the libraries have a million.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    # A test with a case for each file there has none at all, so the tests cannot be counted.
    reasons = NO_SHARED, "empty parameter set"
    if not HAS_SHARED and any(why in str(one.longrepr) for one in skipped for why in reasons):
        terminalreporter.write_line(f"The tests of real traces were skipped: {NO_SHARED}.")


@pytest.fixture(scope="session")
def shared():
    """The folder of real traces and odd cases beside the checkout."""
    if not HAS_SHARED:
        pytest.skip(NO_SHARED)
    return SHARED


def run_tracekit(run, *args, code=0, **options):
    command = [sys.executable, "-m", "tracekit", *map(str, args)]
    result = run(command, capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == code, result.stdout + result.stderr
    return result


@pytest.fixture(scope="session")
def cli():
    """Runs `tracekit ARGS` in a process of its own, and checks its exit code."""
    return partial(run_tracekit, subprocess.run)


@pytest.fixture(scope="session")
def warm_run():
    """`subprocess.run`, for Python processes that may find torch already imported."""
    server = warm.Server()
    yield server.run
    server.close()


@pytest.fixture(scope="session")
def warm_cli(warm_run):
    """As `cli` but far quicker, for tests to which it does not matter when torch is imported."""
    return partial(run_tracekit, warm_run)


@pytest.fixture
def summarized(tmp_path):
    """Summarizes a built trace, or a trace's text, and returns the JSON's entry for it."""
    from tests.build import summary_of

    def run(trace, **options):
        text = trace if isinstance(trace, str | bytes) else trace.text()
        path = tmp_path / "built.json"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return summary_of(path, **options)

    return run

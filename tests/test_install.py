"""Installed outside the checkout, the package records and reports. Dependencies are borrowed."""

import json
import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT

SCENARIO = """
import torch, tracekit

@tracekit.scenario()
def product(device):
    assert "installed" in tracekit.__file__
    x = torch.ones(8, 8, device=device)
    yield lambda: x @ x
"""


def pip(*args):
    command = [sys.executable, "-m", "pip", *map(str, args), "--no-deps", "--no-build-isolation"]
    subprocess.run(command, check=True, capture_output=True)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_works(tmp_path, origin, warm_run):
    if origin == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
        (package,) = tmp_path.glob("torch_tracekit-*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is no git checkout")
    installed = tmp_path / "installed"
    pip("install", package, "--target", installed)
    (tmp_path / "tiny.py").write_text(SCENARIO)

    def tracekit(*args):
        environment = os.environ | {"PYTHONPATH": str(installed)}
        command = [sys.executable, installed / "bin" / "tracekit", *args]
        result = warm_run(command, cwd=tmp_path, env=environment, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode()

    tracekit("record", "tiny.py")
    (trace,) = json.loads(tracekit("summarize", "traces", "--format", "json"))["traces"]
    assert "aten::mm" in [row["name"] for row in trace["operators"]]
    assert "aten::mm" in tracekit("summarize", "traces", "--format", "csv")
    assert "<script" in tracekit("summarize", "traces", "--format", "html")

"""Inside torch.compile, on Inductor's CPU backend."""

import shutil
import textwrap

import pytest
import torch

from tests.build import by_name
from tests.lines.planted import Planted, line_of
from tests.record import stored
from tracekit.record.compiled.compiler import safe_reason

SCRIPT = textwrap.dedent("""
    import sys, torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(64, 64, bias=False)])

        def forward(self, x, stage):
            x = self.layers[0](x)  # product
            return x.sin() if stage else x  # fused

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.big = Block(), Block()

        def forward(self, x, stage):
            few = self.small(x[:16], stage)
            torch._dynamo.graph_break()  # break
            return self.big(x, stage), few

    torch.manual_seed(0)
    net, x = Net(), torch.randn(16384, 64)
    model, optimizer = torch.compile(net), torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(10):
        many, few = model(x, "hunter2" if step < 9 else "hunter3")
        (many.mean() + few.mean()).backward()
        optimizer.step()
    config = sys.modules["torch._inductor.config"]
    print("result", net.big.layers[0].weight.sum().item(), config.cpp.enable_kernel_profile)
    print("hits", torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
""")
EDITED = "\n\n" + SCRIPT.replace("small", "little")

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


@pytest.fixture(scope="module")
def record(warm_cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")

    def run(source, name):
        script = stored.write(folder, "train.py", source)
        result = warm_cli("record", script, "--out", folder / name, "--samples", 1)
        return Planted(stored.only_run(folder / name), source), result.stdout

    return run


def check_lines_and_modules(planted, small):
    modules = by_name(planted.summary["modules"], "path")
    assert modules[f"{small}.layers.0"]["parent"] == small
    assert modules["big.layers.0"]["parent"] == "big"
    # These are exact, whatever else the machine is doing: 1,024 times the rows.
    assert modules["big.layers.0"]["forward_flops"] == 3 * 2 * 16384 * 64 * 64
    assert modules["big.layers.0"]["backward_flops"] == 3 * 2 * 16384 * 64 * 64
    assert modules[f"{small}.layers.0"]["forward_flops"] == 3 * 2 * 16 * 64 * 64
    for figure in ("forward_host_us", "backward_host_us"):
        assert modules["big"][figure] > modules["big.layers.0"][figure] > 0
    assert not any(row["recompute_host_us"] for row in modules.values())
    kernels = planted.summary["compilation"]["kernels"]
    assert {(k["line"], k["name"].split("_")[0], k["backward"]) for k in kernels} == {
        (planted.label(mark), kind, backward)
        for mark, kind in (("product", "extern"), ("fused", "cpp"))
        for backward in (False, True)
    }
    assert planted["fused"]["host_us"] > planted["fused"]["backward_host_us"] > 0
    assert planted["fused"]["peak_bytes"] >= 16384 * 64 * 4
    assert not [warning for warning in planted.summary["warnings"] if "as a whole" in warning]


@pytest.mark.skipif(torch.__version__ < "2.11", reason="this torch keeps no origins of kernels")
def test_kernels_have_lines_and_modules_with_a_cold_cache_a_warm_one_and_after_an_edit(record):
    cold, output = record(SCRIPT, "cold")
    check_lines_and_modules(cold, "small")
    assert output.split("\n")[0].endswith(" False")

    (found,) = cold.summary["compilation"]["graph_breaks"]
    assert (found["file"], found["line"]) == ("train.py", line_of(SCRIPT, "break"))
    assert "graph_break" in found["reason"]
    again = cold.summary["compilation"]["recompilations"][0]
    assert (again["function"], again["step"], again["guard"]) == ("forward", 9, 'stage == "…"')
    assert "hunter" not in (next(cold.folder.rglob("case.json"))).read_text()

    warm, again_output = record(SCRIPT, "warm")
    check_lines_and_modules(warm, "small")
    assert "hits 0" not in again_output
    assert again_output.split("\n")[0] == output.split("\n")[0]

    check_lines_and_modules(record(EDITED, "edited")[0], "little")


@pytest.mark.parametrize(
    ("written", "safe"),
    [
        ("tensor 'x' size mismatch at index 1. expected 64, actual 48", None),
        ("self._modules['a'].name == 'secret'  # f(x)  # /home/ann/a.py:3", 'self.a.name == "…"'),
        ("G['n'] == 3\nUser stack trace:\n /home/ann/a.py", "G['n'] == 3"),
        (
            "kind in ['secret', 'other'] or kind == ['secret']",
            'kind in ["…", "…"] or kind == ["…"]',
        ),
        ("Failed in /home/ann/a.py with 'cut off", 'Failed in "…" with "…"'),
    ],
)
def test_guards_keep_their_names_and_lose_their_strings(written, safe):
    assert safe_reason(written) == (safe or written)

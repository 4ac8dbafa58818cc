"""From a real recording to the summary, on a model whose sizes are known by construction."""

import json

import pytest

from tests.build import MIB, by_name

SCRIPT = """
import torch
from torch import nn
from tracekit import scenario

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(512, 512, bias=False) for _ in range(2))
        self.tête = nn.Tanh()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.tête(x)

@scenario(rows=[8, 2048])
def train(device, rows):
    model, x = Net().to(device), torch.ones(rows, 512, device=device)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, foreach=False)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    yield step

@scenario()
def in_place(device):
    x = torch.ones(1 << 18, device=device)
    yield x.zero_
"""


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def cases(request, warm_cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    (folder / "net.py").write_text(SCRIPT, encoding="utf-8")
    warm_cli("record", "net.py", "--device", request.param, "--samples", 2, cwd=folder)
    return json.loads(warm_cli("summarize", "traces", "--format", "json", cwd=folder).stdout)[
        "traces"
    ]


def memory_of(case):
    return next(iter(case["memory"].values()))


def test_with_a_small_batch_the_peak_is_weights_gradients_and_momentum(cases):
    memory = memory_of(cases[0])
    held = memory["at_peak"]
    assert [held[role] for role in ("parameters", "gradients", "optimizer")] == [2 * MIB] * 3
    assert sum(held.values()) == memory["peak_allocated_bytes"]
    assert "blocks.0.weight" in "".join(block["name"] or "" for block in memory["largest_blocks"])


def test_with_a_large_batch_it_lies_in_the_second_layers_backward(cases):
    """Alive are its saved input and the gradients of its output and input, of 4 MiB each."""
    memory = memory_of(cases[1])
    held = {role: round(size / MIB) for role, size in memory["at_peak"].items()}
    assert (held["activations"], held["temporaries"], held["gradients"]) == (4, 8, 1)
    assert (memory["peak"]["phase"], memory["peak"]["module"]) == ("backward", "blocks.1")


def test_modules_have_their_real_paths_and_their_backward_time(cases):
    modules = by_name(cases[1]["modules"], "path")
    assert list(modules) == ["Net", "blocks.0", "blocks.1", "tête", "(outside modules)"]
    assert all(row["backward_host_us"] > 0 for row in modules.values())
    assert modules["blocks.1"]["forward_flops"] == 3 * 2 * 2048 * 512 * 512
    assert modules["blocks.0"]["retained_bytes"] == 4 * MIB
    assert cases[1]["backward_forward"]["basis"] == "wall"
    assert cases[1]["warnings"] == []


def test_a_step_that_allocates_nothing_still_has_a_peak(cases):
    assert memory_of(cases[2])["peak_allocated_bytes"] == MIB

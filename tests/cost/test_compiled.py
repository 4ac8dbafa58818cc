"""The cost of compiled models, counted eagerly or watched as they run."""

import contextlib

import pytest
import torch
from torch import nn

from tests.build import Builder
from tests.cost.counting import (
    FIRST,
    LAST,
    X,
    discovering,
    mlp,
    traced_cost,
    training_cost,
)
from tracekit.analysis.arithmetic.counting import COMPILED_REGION
from tracekit.record.cost import count_cost
from tracekit.record.model.modules import Discovered, name_modules
from tracekit.trace.read import read_trace


def test_a_compiled_model_costs_what_the_eager_one_does():
    model = mlp()
    assert training_cost(torch.compile(model, backend="aot_eager"), X) == training_cost(model, X)


@pytest.mark.parametrize("compiled", [False, True])
def test_watching_leaves_training_exactly_as_it_was(compiled):
    def train(watched):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Conv1d(4, 4, 1),
            nn.BatchNorm1d(4),
            nn.Upsample(scale_factor=2, mode="linear"),
            nn.TransformerEncoderLayer(16, 2, 16, batch_first=True),
        )
        forward = torch.compile(model[:2], backend="aot_eager") if compiled else model
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            optimizer.zero_grad()
            forward(torch.randn(3, 4, 8)).sin().mean().backward()
            optimizer.step()

        step()
        with discovering() if watched else contextlib.nullcontext() as found:
            step()
        cost = traced_cost(step, found) if watched else step()
        step()
        return cost, [*model.state_dict().values(), torch.get_rng_state()]

    cost, state = train(watched=True)
    assert all(map(torch.equal, state, train(watched=False)[1]))
    assert (COMPILED_REGION in cost.uncounted_operators) == compiled


def watched_cost(model):
    with discovering() as found:
        model(X).sum().backward()
    return traced_cost(lambda: model(X).sum().backward(), found)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="compiled code cannot be watched")
def test_watched_compiled_code_shows_its_products():
    cost = watched_cost(torch.compile(mlp(), backend="aot_eager"))
    assert (cost.forward_macs, cost.backward_macs) == (FIRST + LAST, FIRST + 2 * LAST)
    assert cost.modules["Sequential"].backward_macs == cost.backward_macs
    assert cost.modules["0"].forward_macs is None


@pytest.mark.cuda
@pytest.mark.parametrize(("mode", "macs"), [("default", 256**3), ("reduce-overhead", None)])
def test_watched_inductor_code_on_cuda(tmp_path, mode, macs):
    model = torch.compile(nn.Sequential(nn.Linear(256, 256), nn.GELU()).cuda(), mode=mode)
    x = torch.ones(256, 256, device="cuda")
    for _ in range(3):
        model.zero_grad()
        model(x).sum().backward()
    model.zero_grad()
    with torch.profiler.profile(record_shapes=True) as profiler:
        model(x).sum().backward()
    profiler.export_chrome_trace(path := str(tmp_path / "trace.json"))
    cost = count_cost(read_trace(path, details=True), Discovered())
    assert cost.forward_macs == macs


def compiled_step(tmp_path, hidden_by=None):
    """One product left to torch, and one more of Inductor's launches."""
    trace = Builder()
    trace.op("Torch-Compiled Region: 0/0", 0, 100)
    trace.op("aten::mm", 10, 20, args={"Input Dims": [[4, 8], [8, 2]], "Input type": ["float"] * 2})
    trace.kernel("sgemm", 15, 40, 10)
    if hidden_by == "a graph":
        trace.work(trace.call("cudaGraphLaunch", 50), "triton_poi_fused_relu_0", 60, 10)
    else:
        name = "triton_tem_fused_mm_0" if hidden_by else "triton_poi_fused_relu_0"
        trace.op(name, 45, 20)
        trace.kernel(name, 50, 60, 10)
    return read_trace(str(trace.write(tmp_path / "trace.json")), details=True)


@pytest.mark.parametrize(("hidden_by", "macs"), [(None, 64), ("a graph", None), ("tuning", None)])
def test_compiled_code_that_hides_its_products_is_unknown(tmp_path, hidden_by, macs):
    cost = count_cost(compiled_step(tmp_path, hidden_by), Discovered(name_modules([mlp()])))
    assert (cost.parameters, cost.forward_macs, cost.backward_flops) == (178, macs, None)
    assert cost.uncounted_operators == {COMPILED_REGION: 1}


def test_settings_that_hide_products_leave_only_an_eager_count():
    def tuned(graph, inputs):
        return graph

    tuned.get_compiler_config = lambda: {"max_autotune": True}
    model = torch._dynamo.optimize(tuned)(mlp())
    cost = watched_cost(model)
    assert (cost.parameters, cost.forward_macs, cost.backward_flops) == (178, None, None)
    assert training_cost(model, X).forward_macs == FIRST + LAST


def test_compiled_code_that_shows_no_product_is_unknown():
    model = torch.compile(nn.Sequential(nn.LayerNorm(8)), backend="aot_eager")
    assert watched_cost(model).forward_flops is None

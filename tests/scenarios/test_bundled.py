"""The bundled scenarios against published figures. The meta device gives shapes without work."""

import json
from contextlib import contextmanager

import pytest
import torch
import torchvision
from torch import nn

from scenarios import adapters, cnn, inference, tail_dropout, vit_lora
from tests.cost import counting
from tracekit.record.model.marks import discover

CPU, META = torch.device("cpu"), torch.device("meta")


def running(function, device, **values):
    """The step of a scenario with its full-size constants, but for `values`."""
    return contextmanager(function)(device, **{**function.declaration.values, **values})


def cost_of(function, **values):
    with META, running(function, META, **values) as step:
        return counting.cost_of(step)


@pytest.fixture(autouse=True)
def cudnn_settings():
    with torch.backends.cudnn.flags(enabled=True):
        yield


@pytest.mark.parametrize("model", cnn.MODELS)
def test_cnns_cost_what_torchvision_publishes(model):
    published = torchvision.models.get_model_weights(model).DEFAULT.meta
    cost = cost_of(cnn.cnn, model=model)
    assert cost.parameters == published["num_params"]
    assert round(cost.forward_macs / 1e9, 3) == published["_ops"]
    # Both gradients of every layer, but for that of the image.
    first = next(c for c in cost.modules.values() if 0 < c.parameters < 30_000)
    assert cost.backward_macs == 2 * cost.forward_macs - first.forward_macs
    assert cost.uncounted_operators == {}


def test_vit_has_its_published_size():
    full, lora = (cost_of(vit_lora.vit, variant=variant) for variant in ("full", "lora"))
    assert full.parameters == full.trainable_parameters == 86_859_496
    assert full.forward_macs == 12 * 55_484_350_464
    assert lora.parameters - full.parameters == 147_456
    assert lora.trainable_parameters == 147_456 + 769_000
    assert lora.forward_macs - full.forward_macs == 12 * 577 * 147_456
    assert full.modules["blocks.3.mlp.fc1"].forward_macs == 12 * 577 * 768 * 3072
    assert lora.modules["blocks.3.mlp.fc1"].backward_macs == 12 * 577 * 768 * 3072
    assert full.uncounted_operators == lora.uncounted_operators == {}


def test_lora_starts_as_the_base_layer_and_leaves_the_key_alone():
    base, x = nn.Linear(8, 24), torch.randn(5, 8)
    layer = vit_lora.QueryValueLoRA(base, rank=2, alpha=4)
    assert torch.equal(layer(x), base(x))

    for adapter in (layer.query, layer.value):
        nn.init.normal_(adapter[1].weight)
    query, value = (2 * a[1].weight @ a[0].weight for a in (layer.query, layer.value))
    delta = torch.cat([query, torch.zeros(8, 8), value])
    torch.testing.assert_close(layer(x), base(x) + x @ delta.T)


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 0.9, 1])
def test_tail_dropout_drops_a_tail_of_the_expected_share(p):
    torch.manual_seed(0)
    x = torch.rand(20_000, 32) + 1
    layer = tail_dropout.TailDropout(p)
    out = layer(x)
    kept = out != 0
    assert 1 - kept.float().mean().item() == pytest.approx(p, abs=0.01)
    assert torch.equal(out[kept], x[kept])
    assert not (kept[:, 1:] & ~kept[:, :-1]).any()
    assert layer.eval()(x) is x


def test_tail_dropout_s_cut_is_exponential():
    torch.manual_seed(0)
    survival = tail_dropout.TailDropout()(torch.ones(50_000, 32)).mean(0).tolist()
    # Without memory: equal distances lose equal shares.
    assert survival[16] / survival[8] == pytest.approx(survival[24] / survival[16], rel=0.03)


@pytest.mark.parametrize("layer", ["Dropout", "TailDropout"])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_the_dropout_grid(layer, mode):
    case = {"layer": layer, "mode": mode, "run": "eager"}
    for grad in ("off", "required"):
        with running(tail_dropout.dropout, CPU, grad=grad, **case) as step:
            out = step()
        assert out.shape == (1024, 512)
        assert out.requires_grad == (grad == "required")
        dropped = (out == 0).float().mean().item()
        assert dropped == pytest.approx(0.5 if mode == "train" else 0, abs=0.1)
    cost = cost_of(tail_dropout.dropout, grad="backward", **case)
    assert cost.backward_flops == (1024 * 512 if mode == "train" else 0)


def test_tail_dropout_compiles_whole():
    layer = torch.compile(tail_dropout.TailDropout(), backend="eager", fullgraph=True)
    assert layer(torch.ones(64, 8)).unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("adapter", "trainable"),
    [
        ("full", 2 * 8192 * 64 + 13 * 64 * 64 + 3 * 64),
        ("lora", 2 * (2 * 2 * 64)),
        ("dora", 2 * (2 * 2 * 64 + 64)),
        ("lokr", 2 * (8 * 8 + 2 * 2 * 8)),
        ("loha", 2 * (4 * 2 * 64)),
        ("ia3", 64 + 64 + 3 * 64),
    ],
)
def test_each_adapter_trains_its_own_parameters(adapter, trainable):
    size = {"width": 64, "layers": 1, "rank": 2, "batch": 1, "tokens": 8}
    with running(adapters.finetune, CPU, adapter=adapter, **size) as step:
        found = discover(step)
        cost = counting.traced_cost(step, found)
    assert cost.trainable_parameters == trainable
    assert all((p.grad is not None) == p.requires_grad for p in found.parameters().values())
    assert cost.forward_macs >= 8 * (8192 * 64 + 13 * 64 * 64 + 2 * 8 * 64)
    assert cost.uncounted_operators == {}


@pytest.mark.parametrize("model", ["resnet50", "vit_b_16"])
def test_inference_costs_what_torchvision_publishes(model):
    published = torchvision.models.get_model_weights(model).DEFAULT.meta
    cost = cost_of(inference.inference, model=model, batch=2)
    assert cost.parameters == published["num_params"]
    assert round(cost.forward_macs / 2e9, 3) == published["_ops"]
    assert cost.backward_macs is None
    assert cost.uncounted_operators == {}


def test_a_bundled_scenario_records_and_exports_its_samples(warm_cli, tmp_path):
    narrowed = ["--set", "model=resnet18", "--set", "image=64", "--device", "cpu"]
    warm_cli("record", cnn.__file__, *narrowed, "--out", tmp_path)
    (trace,) = json.loads(warm_cli("summarize", tmp_path, "--format", "json").stdout)["traces"]
    assert trace["model"]["parameters"] == 11_689_512
    assert trace["backward_forward"]["wall"] > 0
    assert "layer4.1.conv2" in [module["path"] for module in trace["modules"]]
    samples = warm_cli("summarize", tmp_path, "--format", "csv", "--table", "samples").stdout
    assert samples.count("backward") >= 10

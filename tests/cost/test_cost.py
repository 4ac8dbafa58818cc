from typing import Sequence  # noqa: UP035 (torch 2.6 knows no other)

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from tests.build import Builder
from tests.cost.counting import FIRST, LAST, X, cost_of, mlp, training_cost
from tracekit import phase
from tracekit.record.cost import count_cost
from tracekit.record.model.modules import Discovered
from tracekit.trace.read import read_trace


def test_an_mlp_by_hand():
    model = mlp()
    model[0].bias.requires_grad_(False)
    cost = training_cost(model, X)
    assert (cost.parameters, cost.trainable_parameters) == (144 + 34, 128 + 34)
    assert cost.forward_macs == FIRST + LAST
    # Two biases, the ReLU and the sum.
    assert cost.forward_flops == 2 * (FIRST + LAST) + 64 + 8 + 64 + 8
    # The input needs no gradient.
    assert cost.backward_macs == FIRST + 2 * LAST
    assert cost.uncounted_operators == {}
    assert {path: (c.forward_flops, c.backward_flops) for path, c in cost.modules.items()} == {
        "Sequential": (cost.forward_flops - 8, cost.backward_flops),
        "0": (2 * FIRST + 64, 2 * FIRST),
        "1": (64, 64),
        "2": (2 * LAST + 8, 4 * LAST + 8),
    }


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_has_no_backward(mode):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 5))
    cost = cost_of(mode()(lambda: model.eval()(torch.ones(1, 3, 5, 5))))
    assert cost.forward_macs == 36 * 27 + 36 * 5
    assert cost.forward_flops == 2 * cost.forward_macs + 36 + 2 * 36 + 5
    assert (cost.backward_macs, cost.backward_flops) == (None, None)
    assert cost.uncounted_operators == {}


@pytest.mark.parametrize("layer", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d])
@pytest.mark.parametrize("groups", [1, 4])
def test_convolutions_agree_with_torch_and_each_gradient_costs_one_forward(layer, groups):
    model = layer(4, 8, 3, stride=2, groups=groups)
    x = torch.ones(2, 4, *[7] * len(model.kernel_size), requires_grad=True)
    with FlopCounterMode(display=False) as reference:
        model(x)
    cost = training_cost(model, x)
    assert 2 * cost.forward_macs == reference.get_total_flops()
    assert cost.backward_macs == 2 * cost.forward_macs


def attention_cost(backend, device="cpu", dtype=torch.float32):
    q, k, v = (
        torch.randn(2, 4, length, 64, device=device, dtype=dtype, requires_grad=True)
        for length in (128, 256, 256)
    )
    with sdpa_kernel(backend):
        return cost_of(lambda: F.scaled_dot_product_attention(q, k, v).sum().backward())


def test_fused_cpu_attention_costs_what_its_products_do():
    fused, plain = attention_cost(SDPBackend.FLASH_ATTENTION), attention_cost(SDPBackend.MATH)
    assert fused.forward_macs == plain.forward_macs == 2 * (2 * 4 * 128 * 256 * 64)
    assert fused.backward_macs == plain.backward_macs == 2 * fused.forward_macs
    assert fused.forward_flops == pytest.approx(plain.forward_flops, rel=0.01)
    assert fused.uncounted_operators == plain.uncounted_operators == {}


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_cuda_attention_costs_the_same_as_on_the_cpu(backend):
    on_gpu = attention_cost(getattr(SDPBackend, backend), "cuda", torch.bfloat16)
    assert on_gpu == attention_cost(SDPBackend.FLASH_ATTENTION)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout()), (2, 3, 9, 9)),
        (lambda: nn.TransformerEncoderLayer(64, 2, 32, dropout=0, batch_first=True), (2, 16, 64)),
    ],
    ids=["convolution", "transformer"],
)
def test_cuda_models_cost_the_same_as_on_the_cpu(build, shape):
    on_gpu = training_cost(build().cuda(), torch.ones(shape, device="cuda"))
    assert on_gpu == training_cost(build(), torch.ones(shape))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("layer", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_recurrent_layers(layer, gates, device):
    model = layer(8, 16, num_layers=2, bidirectional=True).to(device)
    cost = training_cost(model, torch.ones(5, 3, 8, device=device))
    assert cost.forward_macs == 15 * 2 * gates * 16 * ((8 + 16) + (32 + 16))
    assert cost.forward_macs < cost.backward_macs <= 2 * cost.forward_macs
    assert cost.uncounted_operators == {}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_fused_encoder_path_costs_what_the_plain_one_does(mode):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    x = torch.ones(3, 5, 16)
    plain, fused = cost_of(lambda: layer(x)), cost_of(mode()(lambda: layer(x)))
    assert fused.forward_macs == 15 * (4 * 16 * 16 + 2 * 16 * 32 + 2 * 5 * 16)
    assert (fused.forward_macs, fused.forward_flops) == (plain.forward_macs, plain.forward_flops)
    assert fused.modules["linear1"].forward_macs is None  # It was never called.

    attention = cost_of(mode()(lambda: layer.self_attn(x, x, x)))
    assert attention.forward_macs == plain.modules["self_attn"].forward_macs


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_the_fused_encoder_path_skips_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    cost = cost_of(lambda: encoder.eval()(torch.ones(2, 5, 16), src_key_padding_mask=padding))
    assert cost.forward_macs == 7 * (4 * 16 * 16 + 2 * 16 * 32) + 2 * (25 + 4) * 16
    assert cost.uncounted_operators == {}


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch has no grouped products")
def test_each_token_of_a_mixture_meets_one_expert():
    half = {"device": "meta", "dtype": torch.bfloat16, "requires_grad": True}
    tokens, experts = torch.ones(48, 16, **half), torch.ones(3, 32, 16, **half)
    ends = torch.tensor([16, 32, 48], dtype=torch.int32, device="meta")

    def step():
        out = torch._grouped_mm(tokens, experts.mT, ends)
        out.backward(torch.ones_like(out))

    cost = cost_of(step)
    assert (cost.forward_macs, cost.backward_macs) == (48 * 16 * 32, 2 * 48 * 16 * 32)


def test_a_step_without_modules():
    a, b = nn.Parameter(torch.ones(4, 4)), torch.ones(8, 8)
    cost = cost_of(lambda: torch.kron(a, b) @ torch.ones(32))
    assert (cost.parameters, cost.modules) == (16, {})
    assert (cost.forward_macs, cost.forward_flops) == (1024, 3 * 1024)


def test_a_step_that_shows_no_operators_is_unknown():
    assert cost_of(lambda: None).forward_macs is None


def test_uncounted_operators_are_listed_until_they_get_a_formula():
    @torch.library.custom_op("tracekit_test::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    sparse = torch.eye(4).to_sparse()

    def step():
        torch.fft.rfft(double(double(X)))
        torch.mm(sparse, X)

    listed = {"aten::_fft_r2c": 1, "aten::mm": 1}
    assert cost_of(step).uncounted_operators == {"tracekit_test::double": 2, **listed}
    register_flop_formula(torch.ops.tracekit_test.double)(lambda shape, out_shape: 10)
    cost = cost_of(step)
    assert (cost.forward_flops, cost.uncounted_operators) == (20, listed)


def test_updates_and_data_loading_are_neither_forward_nor_backward():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader([X], collate_fn=lambda rows: rows[0] @ torch.eye(8))

    def with_optimizer():
        model(next(iter(loader))).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    def with_closure():
        optimizer.step(lambda: model(X).sum().backward())

    def by_hand():
        with phase("data"):
            x = X * 2
        model(x).sum().backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad

    expected = training_cost(model, X)
    for step in (with_optimizer, with_closure, by_hand):
        assert cost_of(lambda step=step: (model.zero_grad(), step())) == expected


def test_containers_hold_their_children_and_a_shared_module_is_charged_to_each_caller():
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            shared = nn.Linear(8, 8, bias=False)
            self.blocks = nn.ModuleList([nn.Sequential(shared), nn.Sequential(shared)])

        def forward(self, x):
            return self.blocks[1](self.blocks[0](x))

    cost = training_cost(Twins(), X)
    assert cost.parameters == 64
    assert {path: (c.forward_macs, c.backward_macs) for path, c in cost.modules.items()} == {
        "Twins": (512, 768),
        "blocks": (512, 768),
        "blocks.0": (256, 256),
        "blocks.0.0": (512, 768),
        "blocks.1": (256, 512),
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_backward_work_of_its_module(reentrant, device):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = mlp().append(nn.Tanh())

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=reentrant)

    cost = training_cost(Checkpointed().to(device), X.clone().to(device).requires_grad_())
    assert cost.forward_macs == FIRST + LAST
    assert cost.backward_macs == cost.modules["Checkpointed"].backward_macs == 3 * (FIRST + LAST)
    assert cost.modules["block.0"].backward_macs == 3 * FIRST


def test_the_typical_step_is_counted(tmp_path):
    trace = Builder()
    for step, products in enumerate([2, 9, 2]):  # The second also holds an evaluation.
        trace.step(step, 1000 * step, 1000)
        for product in range(products):
            shapes = {"Input Dims": [[4, 8], [8, 2]], "Input type": ["float"] * 2}
            trace.op("aten::mm", 1000 * step + 50 * product + 10, 20, args=shapes)
    recorded = read_trace(str(trace.write(tmp_path / "trace.json")), details=True)
    assert count_cost(recorded, Discovered()).forward_macs == 2 * 64


def test_a_module_whose_work_is_all_uncounted_is_unknown():
    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x)

    model = nn.Sequential(nn.Linear(8, 16), Spectrum())
    cost = cost_of(lambda: model(X))
    assert (cost.forward_macs, cost.modules["1"].forward_flops) == (FIRST, None)


def test_a_registered_formula_gets_arguments_and_the_shape_of_the_result():
    @torch.library.custom_op("tracekit_test::tiled", mutates_args=())
    def tiled(x: torch.Tensor, times: Sequence[int], *, passes: int) -> torch.Tensor:
        return x.repeat(times)

    tiled.register_fake(lambda x, times, *, passes: x.repeat(times))

    @register_flop_formula(torch.ops.tracekit_test.tiled)
    def flops(shape, times, *, passes, out_shape):
        return passes * out_shape.numel()

    with FlopCounterMode(display=False) as reference:
        tiled(X, [2, 3], passes=5)
    assert cost_of(lambda: tiled(X, [2, 3], passes=5)).forward_flops == reference.get_total_flops()


def test_autocast_counts_each_product_once():
    model = mlp()
    assert cost_of(torch.autocast("cpu")(lambda: model(X))).forward_macs == FIRST + LAST


@pytest.mark.parametrize(("mode", "gates", "projected"), [(2, 4, 0), (2, 4, 6), (3, 3, 0)])
def test_cudnn_s_recurrent_stack_by_its_weights(mode, gates, projected):
    """Five layers have more weights than the profiler records the shapes of."""
    layer = nn.LSTM if gates == 4 else nn.GRU
    options = {"proj_size": projected} if projected else {}
    model = layer(8, 16, 5, bidirectional=True, device="meta", **options).requires_grad_(False)
    weights = list(model.parameters())
    x, state = torch.ones(5, 3, 8, device="meta"), torch.ones(10, 3, 16, device="meta")
    settings = (mode, 16, projected, 5, False, 0.0, False, True, [], None)
    cost = cost_of(lambda: torch._cudnn_rnn(x, weights, 4, None, state, state, *settings))
    assert cost.forward_macs == 15 * sum(w.numel() for w in weights if w.dim() == 2)

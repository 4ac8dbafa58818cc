"""What does TailDropout cost beside nn.Dropout, and does torch.compile close the gap?

tracekit record scenarios/tail_dropout.py
"""

import math

import torch
from torch import nn

from tracekit import phase, scenario


class TailDropout(nn.Module):
    """Zeroes each row's features from a random position onward, and rescales nothing."""

    def __init__(self, p=0.5):
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p is the expected share dropped, between 0 and 1, not {p}")
        self.p = p
        self.scale = exponential_scale(kept=1 - p)

    def forward(self, x):
        if not self.training or self.p == 0:
            return x
        features = x.shape[-1]
        middles = (torch.arange(features, device=x.device) + 0.5) / features
        cut = -self.scale * torch.rand(*x.shape[:-1], 1, device=x.device).log()
        return x * (middles < cut)


def exponential_scale(kept):
    """A cut past the row's end drops nothing, so scale s keeps s * (1 - exp(-1/s)) on average."""
    low, high = 0.0, 1e9
    for _ in range(100):
        scale = (low + high) / 2
        low, high = (scale, high) if -scale * math.expm1(-1 / scale) < kept else (low, scale)
    return low


@scenario(
    layer=["Dropout", "TailDropout"],
    mode=["train", "eval"],
    grad=["off", "required", "backward"],
    run=["eager", "compiled"],
    p=0.5,
    rows=1024,
    features=512,
    baseline={"layer": "Dropout"},
)
def dropout(device, layer, mode, grad, run, p, rows, features):
    """`grad` says whether the input requires a gradient, and whether that is then taken."""
    module = {"Dropout": nn.Dropout, "TailDropout": TailDropout}[layer](p).train(mode == "train")
    if run == "compiled":
        module = torch.compile(module)
    x = torch.randn(rows, features, device=device, requires_grad=grad != "off")
    if grad != "backward":
        yield lambda: module(x)
        return

    optimizer = torch.optim.SGD([x], lr=0.1)

    def step():
        optimizer.zero_grad()
        with phase("forward"):
            loss = module(x).sum()
        with phase("backward"):
            loss.backward()
        optimizer.step()

    yield step

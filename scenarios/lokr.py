"""LoKr adds (alpha / rank) * kron(W1, W2) to a frozen Linear; W1 and W2 are low-rank products.

tracekit record scenarios/lokr.py
"""

import torch
from torch import nn
from torch.nn.functional import linear, mse_loss

from tracekit import phase, scenario

SIZES = [{"size": 512, "rank": 16}, {"size": 1024, "rank": 32}, {"size": 2048, "rank": 64}]
ADAPTER = {"factor": 4, "alpha": 16}


class LoKrLinear(nn.Module):
    """W1 is factor × factor, and W2 takes the rest of the square weight's side."""

    def __init__(self, size, rank, factor, alpha):
        super().__init__()
        self.base = nn.Linear(size, size).requires_grad_(False)
        self.scale = alpha / rank
        rest = size // factor
        shapes = [(factor, rank), (rank, factor), (rest, rank), (rank, rest)]
        self.w1_a, self.w1_b, self.w2_a, self.w2_b = (
            nn.Parameter(0.1 * torch.randn(shape)) for shape in shapes
        )
        self.register_buffer("cache", None, persistent=False)
        self.register_buffer("unmerged", None, persistent=False)

    def factors(self):
        return self.w1_a @ self.w1_b, self.w2_a @ self.w2_b

    def delta(self):
        w1, w2 = self.factors()
        return torch.kron(self.scale * w1, w2)

    def cached_delta(self):
        if self.cache is None:
            self.cache = self.delta().detach()
        return self.cache

    @torch.no_grad()
    def merge(self):
        """Keeps the base weight, since subtracting the delta would not restore it exactly."""
        self.unmerged = self.base.weight.clone()
        self.base.weight += self.delta()

    @torch.no_grad()
    def unmerge(self):
        self.base.weight.copy_(self.unmerged)
        self.unmerged = None

    def forward(self, x, factored=False):
        if self.unmerged is not None:
            return self.base(x)
        if not factored:
            return self.base(x) + linear(x, self.delta())
        # kron(W1, W2) @ vec(X) = vec(W1 @ X @ W2.T), so the product need never be formed.
        w1 = self.w1_a @ self.w1_b
        blocks = linear(linear(x.unflatten(-1, (len(w1), -1)), self.w2_b), self.w2_a)
        return self.base(x) + self.scale * (w1 @ blocks).flatten(-2)


@scenario(*SIZES, **ADAPTER)
def kronecker(device, **shape):
    with torch.no_grad():
        w1, w2 = LoKrLinear(**shape).to(device).factors()
    yield lambda: torch.kron(w1, w2)


@scenario(*SIZES, variant=["cold", "cached"], baseline={"variant": "cold"}, **ADAPTER)
def weight(device, variant, **shape):
    layer = LoKrLinear(**shape).to(device).requires_grad_(False)
    delta = layer.cached_delta if variant == "cached" else layer.delta
    yield lambda: layer.base.weight + delta()


@scenario(
    *SIZES,
    variant=["applied", "merged", "factored"],
    baseline={"variant": "applied"},
    batch=4,
    **ADAPTER,
)
def forward(device, variant, batch, **shape):
    layer = LoKrLinear(**shape).to(device)
    x = torch.randn(batch, shape["size"], device=device)
    if variant == "merged":
        layer.merge()
    with torch.no_grad():
        yield lambda: layer(x, factored=variant == "factored")
    if variant == "merged":
        layer.unmerge()


@scenario(
    *SIZES, variant=["applied", "factored"], baseline={"variant": "applied"}, batch=4, **ADAPTER
)
def train(device, variant, batch, **shape):
    layer = LoKrLinear(**shape).to(device)
    x, target = torch.randn(2, batch, shape["size"], device=device)
    optimizer = torch.optim.AdamW(p for p in layer.parameters() if p.requires_grad)

    def step():
        optimizer.zero_grad()
        with phase("forward"):
            loss = mse_loss(layer(x, factored=variant == "factored"), target)
        with phase("backward"):
            loss.backward()
        optimizer.step()

    yield step

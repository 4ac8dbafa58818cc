"""How much quicker and smaller are backward and the optimizer step under LoRA? On ViT-B/16.

tracekit record scenarios/vit_lora.py
"""

import timm
import torch
from torch import nn
from torch.nn.functional import mse_loss

from tracekit import phase, scenario

OUTPUTS = 1000


class QueryValueLoRA(nn.Module):
    """timm fuses query, key and value in one Linear, which peft can adapt only as a whole."""

    def __init__(self, qkv, rank, alpha):
        super().__init__()
        self.base = qkv
        self.scale = alpha / rank
        self.query = low_rank(qkv.in_features, rank)
        self.value = low_rank(qkv.in_features, rank)

    def forward(self, x):
        query, key, value = self.base(x).chunk(3, dim=-1)
        query = query.add(self.query(x), alpha=self.scale)
        value = value.add(self.value(x), alpha=self.scale)
        return torch.cat([query, key, value], dim=-1)


def low_rank(width, rank):
    down, up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False)
    nn.init.zeros_(up.weight)
    return nn.Sequential(down, up)


def build(variant, image, rank, alpha):
    model = timm.create_model("vit_base_patch16_384", img_size=image, num_classes=OUTPUTS)
    if variant == "lora":
        model.requires_grad_(False)
        model.head.requires_grad_(True)
        for block in model.blocks:
            block.attn.qkv = QueryValueLoRA(block.attn.qkv, rank, alpha)
    return model


@scenario(
    variant=["full", "lora"],
    batch=12,
    image=384,
    rank=4,
    alpha=4,
    baseline={"variant": "full"},
    small={"batch": 1},
)
def vit(device, variant, batch, image, rank, alpha):
    model = build(variant, image, rank, alpha).to(device)
    images = torch.randn(batch, 3, image, image, device=device)
    target = torch.randn(batch, OUTPUTS, device=device)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)

    def step():
        optimizer.zero_grad()
        with phase("forward"):
            loss = mse_loss(model(images), target)
        with phase("backward"):
            loss.backward()
        optimizer.step()

    yield step

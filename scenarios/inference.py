"""What do a CNN and a transformer cost to serve: arithmetic, latency and peak memory?

tracekit record scenarios/inference.py
"""

import torch
from torchvision.models import get_model

from tracekit import scenario


@scenario(model=["resnet50", "vit_b_16"], batch=[1, 32], small={"batch": [1, 2]})
def inference(device, model, batch):
    network = get_model(model).to(device).eval()
    images = torch.randn(batch, 3, 224, 224, device=device)
    with torch.inference_mode():
        yield lambda: network(images)

"""A script in which `tune` should find nothing, although three remedies apply to it.

    taskset -c 0 tracekit tune benchmarks/already_tuned.py --skip compile --budget 120

On one core a loader's workers only add work, its tensors are too small to be given back to the
system, and `inference_mode` spares next to nothing beside the matrix products.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader

layers = [layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.ReLU())]
model = nn.Sequential(*layers).eval()
loader = DataLoader(torch.randn(9600, 256), batch_size=96)
total = 0.0
with torch.no_grad():
    for _ in range(1000):
        for rows in loader:
            total += model(rows).sum().item()

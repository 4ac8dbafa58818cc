"""Data-parallel training of an MLP: gloo on the CPU, NCCL on GPUs.

torchrun --nproc-per-node 2 -m tracekit record scenarios/ddp.py

Add `--set straggler=1` to hold rank 1 up, and see what a straggler looks like.
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from tracekit import phase, scenario


@scenario(
    width=4096, depth=8, batch=256, straggler=None, delay_ms=50, small={"width": 512, "batch": 32}
)
def ddp(device, width, depth, batch, straggler, delay_ms):
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:  # Without torchrun, a job of one.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    blocks = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
    model = DistributedDataParallel(nn.Sequential(*blocks).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    x, target = torch.randn(2, batch, width, device=device)
    delayed = dist.get_rank() == straggler

    def step():
        if delayed:
            with phase("data"):
                time.sleep(delay_ms / 1000)
        optimizer.zero_grad()
        mse_loss(model(x), target).backward()
        optimizer.step()

    yield step
    dist.destroy_process_group()

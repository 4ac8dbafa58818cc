"""The workloads of prediction_accuracy.py. Each runs as it is, and with one real change."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from tracekit import phase, scenario

CHANGED = [False, True]


def mlp(width, depth):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)))


def trainer(model, forward=None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1e-3)

    def train(x):
        optimizer.zero_grad()
        target = torch.zeros(len(x), dtype=torch.long, device=x.device)
        cross_entropy((forward or model)(x), target).backward()
        optimizer.step()

    return train


class SlowDisk(Dataset):
    def __init__(self, seconds=0.015):
        self.seconds = seconds

    def __len__(self):
        return 1 << 20

    def __getitems__(self, indices):
        time.sleep(self.seconds)
        return torch.ones(len(indices), 512)


@scenario(changed=CHANGED)
def preloaded_data(device, changed):
    train = trainer(mlp(512, 6).to(device))
    batches = iter(DataLoader(SlowDisk(), 256, collate_fn=torch.as_tensor))
    ready = next(batches)
    yield lambda: train((ready if changed else next(batches)).to(device))


@scenario(changed=CHANGED)
def loader_workers(device, changed):
    train = trainer(mlp(512, 6).to(device))
    batches = iter(DataLoader(SlowDisk(), 256, collate_fn=torch.as_tensor, num_workers=2 * changed))
    yield lambda: train(next(batches).to(device))


@scenario(changed=CHANGED)
def waiting_for_workers(device, changed):
    """Half the model gains nothing, since one worker sets the pace."""
    train = trainer(mlp(512, 1 if changed else 2).to(device))
    batches = iter(DataLoader(SlowDisk(0.04), 256, collate_fn=torch.as_tensor, num_workers=1))

    def step():
        batch = next(batches).to(device)
        with record_function("model"):
            train(batch)

    yield step


@scenario(changed=CHANGED)
def no_checkpointing(device, changed):
    model, x = mlp(512, 6).to(device), torch.randn(256, 512, device=device, requires_grad=True)

    def checkpointed(x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    train = trainer(model, None if changed else checkpointed)
    yield lambda: train(x)


@scenario(changed=CHANGED)
def half_the_layers(device, changed):
    """Tiny operators, on which the profiler's own cost weighs most."""
    model, x = mlp(64, 40 if changed else 80).to(device).eval(), torch.randn(8, 64, device=device)
    head, weights = nn.Linear(512, 512).to(device), torch.randn(256, 512, device=device)

    @torch.no_grad()
    def step():
        with record_function("layers"):
            model(x)
        head(weights)

    yield step


@scenario(changed=CHANGED)
def no_metric(device, changed):
    train, x = trainer(mlp(512, 4).to(device)), torch.randn(256, 512, device=device)

    def step():
        train(x)
        if not changed:
            torch.linalg.svdvals(x)

    yield step


@scenario(changed=CHANGED)
def no_logging(device, changed):
    train, x = trainer(mlp(512, 4).to(device)), torch.randn(256, 512, device=device)

    def step():
        train(x)
        if not changed:
            with record_function("logging"):
                ",".join(map(str, range(100_000)))

    yield step


@scenario(changed=CHANGED)
def fused_optimizer(device, changed):
    model, x = mlp(512, 8).to(device), torch.randn(32, 512, device=device)
    train = trainer(model, optimizer=torch.optim.Adam(model.parameters(), 1e-5, fused=changed))
    yield lambda: train(x)


@scenario(changed=CHANGED)
def fused_attention(device, changed):
    q = torch.randn(4, 8, 512, 64, device=device)

    def step():
        if changed:
            nn.functional.scaled_dot_product_attention(q, q, q)
        else:
            (q @ q.mT / 8).softmax(-1) @ q

    yield step


def data_parallel(device, width, depth):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return nn.parallel.DistributedDataParallel(mlp(width, depth).to(device))


@scenario(changed=CHANGED)
def ranks_no_straggler(device, changed):
    train, x = trainer(data_parallel(device, 256, 6)), torch.randn(1024, 256, device=device)

    def step():
        if dist.get_rank() == 1 and not changed:
            with phase("data"):
                time.sleep(0.03)
        train(x)

    yield step
    dist.destroy_process_group()


@scenario(changed=CHANGED)
def ranks_one_slower(device, changed):
    """Rank 0's extra work at first fits into its wait for rank 1, and then no longer does."""
    train, x = trainer(data_parallel(device, 256, 6)), torch.randn(1024, 256, device=device)

    def step():
        with record_function("extra"):
            time.sleep(0.02 if dist.get_rank() else 0.04 if changed else 0.01)
        train(x)

    yield step
    dist.destroy_process_group()


@scenario(changed=CHANGED)
def ranks_no_all_reduce(device, changed):
    model = data_parallel(device, 512, 4).module
    train, x = trainer(model), torch.randn(256, 512, device=device)
    state = torch.zeros(1 << 23, device=device)

    def step():
        train(x)
        if not changed:
            dist.all_reduce(state)

    yield step
    dist.destroy_process_group()


@scenario(changed=CHANGED)
def attention_in_training(device, changed):
    layers = nn.ModuleList([nn.Linear(256, 768), nn.Linear(256, 256)]).to(device)
    x = torch.randn(4, 256, 256, device=device)

    def forward(x):
        q, k, v = layers[0](x).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        if changed:
            mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q @ k.mT / 8).softmax(-1) @ v
        return layers[1](mixed.transpose(1, 2).flatten(2)).mean(1)

    train = trainer(layers, forward)
    yield lambda: train(x)


@scenario(changed=CHANGED)
def quicker_worker(device, changed):
    """The worker sets the pace, until it is so quick that the model does."""
    train, disk = trainer(mlp(512, 4).to(device)), SlowDisk(0.01 if changed else 0.04)
    batches = iter(DataLoader(disk, 256, collate_fn=torch.as_tensor, num_workers=1))
    yield lambda: train(next(batches).to(device))


@scenario(changed=CHANGED)
def ranks_half_the_bytes(device, changed):
    model = data_parallel(device, 256, 4)
    train, x = trainer(model.module), torch.randn(512, 256, device=device)
    state = torch.zeros(1 << (22 if changed else 23), device=device)

    def step():
        train(x)
        dist.all_reduce(state)

    yield step
    dist.destroy_process_group()


@scenario(changed=CHANGED)
def no_averaging(device, changed):
    model, x = mlp(512, 8).to(device), torch.randn(64, 512, device=device)
    train, averages = trainer(model), [weight.detach().clone() for weight in model.parameters()]

    def step():
        train(x)
        if not changed:
            with record_function("averaging"), torch.no_grad():
                for average, weight in zip(averages, model.parameters(), strict=True):
                    average.copy_(0.99 * average + 0.01 * weight)

    yield step


@scenario(changed=CHANGED)
def half_the_images(device, changed):
    """Loading takes as long as before."""
    layers = [nn.Conv2d(16, 16, 3, padding=1) if i % 2 else nn.ReLU() for i in range(8)]
    train = trainer(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(device))
    x = torch.randn(8 if changed else 16, 16, 32, 32, device=device)

    def step():
        with phase("data"):
            time.sleep(0.005)
        with record_function("model"):
            train(x)

    yield step


@scenario(changed=CHANGED)
def ranks_no_logging(device, changed):
    train, x = trainer(data_parallel(device, 384, 4)), torch.randn(256, 384, device=device)

    def step():
        train(x)
        if not changed:
            with record_function("logging"):
                ",".join(map(str, range(50_000)))

    yield step
    dist.destroy_process_group()

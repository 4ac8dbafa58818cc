"""Counts a step as the recorder does: from a trace with shapes and marks."""

from contextlib import contextmanager

import torch
from torch import nn

from tracekit.record.model import one_step
from tracekit.record.model.marks import ModuleFinder, discover
from tracekit.record.model.modules import Discovered
from tracekit.record.watch.watch import Watch

traced_cost = one_step.traced_cost


def cost_of(step):
    """Of the step run eagerly."""
    return one_step.eager_cost(step, discover(step), ())


@contextmanager
def discovering():
    """Watches a block as it runs, compiled or not. The result is filled in on leaving."""
    finder, found = ModuleFinder(), Discovered()
    with Watch() as watch, finder.following(watch):
        yield found
    vars(found).update(vars(finder.conclude()))


def training_cost(model, x):
    def step():
        model.zero_grad()
        out = model(x)
        (out[0] if isinstance(out, tuple) else out).sum().backward()

    return cost_of(step)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))


X = torch.ones(4, 8)
FIRST, LAST = 4 * 8 * 16, 4 * 16 * 2
